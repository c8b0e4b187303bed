"""What backends are asked, and what they report. Models and coding agents share these types."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, runtime_checkable

from pydantic import FiniteFloat

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class ToolSpec:
    """A tool that a model may ask for. `schema` is the JSON Schema of its arguments."""

    name: str
    description: str = ""
    schema: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ToolCallSpec:
    """One of the calls in an assistant's `Message`."""

    id: str
    name: str
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Message:
    """A chat message in no provider's format.

    An assistant lists what it asked for in `tool_calls`. Each answer has the role `"tool"` and
    names its call in `tool_call_id`.
    """

    role: Role
    content: str = ""
    tool_calls: tuple[ToolCallSpec, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None


@dataclass(frozen=True, slots=True)
class TextRequest:
    """A request that is one prompt."""

    text: str


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """A request that is a conversation, with the tools on offer and any model settings."""

    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class TextChunk:
    """The next piece of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool use. A model leaves it for you to run; a coding agent runs it and tells you."""

    id: str
    name: str
    args: dict[str, Any] = field(default_factory=dict)
    title: str | None = None


@dataclass(frozen=True, slots=True)
class ToolResult:
    """How the `ToolCall` with this id went, from a backend that runs its own tools."""

    id: str
    status: Literal["ok", "error", "pending"] = "ok"
    content: Any = None


@dataclass(frozen=True, slots=True)
class PermissionOption:
    """An answer that a coding agent accepts. `kind` is such as `allow_once` or `reject_once`."""

    option_id: str
    name: str
    kind: str


@dataclass(frozen=True, slots=True)
class PermissionRequest:
    """A tool use that waits for a policy's decision. Its arguments are `detail["args"]`."""

    id: str
    tool: str
    options: tuple[PermissionOption, ...] = ()
    detail: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens and cost. `None` means that nobody reported the figure."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    total_tokens: int | None = None
    cost_usd: float | None = None

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            _sum(self.input_tokens, other.input_tokens),
            _sum(self.output_tokens, other.output_tokens),
            _sum(self.total_tokens, other.total_tokens),
            _sum(self.cost_usd, other.cost_usd),
        )


_Figure = TypeVar("_Figure", int, float)


def _sum(a: _Figure | None, b: _Figure | None) -> _Figure | None:
    return b if a is None else a if b is None else a + b


@dataclass(frozen=True, slots=True)
class TurnEnd:
    """The last event of a turn: its whole text, why it stopped and what it used."""

    text: str = ""
    stop_reason: str | None = None
    message: Message | None = None
    usage: Usage | None = None


@dataclass(frozen=True, slots=True)
class ErrorEvent:
    """A failure that leaves the backend usable. A lost connection raises instead."""

    message: str
    detail: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class GateEvent:
    """A quality gate `started`, `passed`, `failed` or `escalated`. Attempts count from 1."""

    gate: str
    phase: str
    attempt: int = 0
    score: float | None = None
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class RetryEvent:
    """A model's turn or a tool's call has failed `attempt` times, and waits `delay` seconds."""

    attempt: int
    delay: FiniteFloat
    reason: str


@dataclass(frozen=True, slots=True)
class Allow:
    """Let the tool run.

    `option_id` picks one of a coding agent's options. Without it the call is allowed once, or
    with `remember=True` by the agent's lasting option, if it offers one.
    """

    option_id: str | None = None
    remember: bool = False


@dataclass(frozen=True, slots=True)
class Deny:
    """Do not let the tool run. The model is told the reason."""

    reason: str | None = None


BackendRequest: TypeAlias = TextRequest | ChatRequest
BackendEvent: TypeAlias = (
    TextChunk
    | ToolCall
    | ToolResult
    | PermissionRequest
    | TurnEnd
    | ErrorEvent
    | GateEvent
    | RetryEvent
)


class Backend(Protocol):
    """Anything that answers a request with events that end in one `TurnEnd`."""

    async def start(self) -> None: ...

    async def close(self) -> None: ...

    def invoke(self, request: BackendRequest) -> AsyncIterator[BackendEvent]: ...


@runtime_checkable
class StatefulBackend(Protocol):
    """A backend that remembers its conversation, so that each run needs a copy of its own."""

    def fork(self) -> Backend:
        """Return an unstarted backend with the same settings and no conversation."""
