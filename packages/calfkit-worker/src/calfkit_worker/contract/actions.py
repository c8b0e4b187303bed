"""What a node's body may return, besides a plain value."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from calfkit_core.content.parts import ContentPart
from calfkit_core.content.state import State
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.wire import Address, ToolCallRef
from calfkit_core.limits import check_delay, check_topic
from calfkit_core.values import Frozen


@dataclass(frozen=True)
class Call:
    """Call the node on `target_topic`, then run again. Return a list of calls to fan out.

    The state that the callee ends with replaces this frame's, unless `isolate_state` is set or
    the call is in a list. `tag` comes back on the call's `CalleeResult`.
    """

    target_topic: str
    state: State
    _: KW_ONLY
    route: str | None = None
    body: Any = None
    tag: str | None = None
    isolate_state: bool = False

    def __post_init__(self) -> None:
        check_topic(self.target_topic)
        _check_state(self.state)
        for name in ("route", "tag"):
            if not isinstance(value := getattr(self, name), str | None):
                raise TypeError(f"A call's {name} is a string, not {type(value).__name__}.")


@dataclass(frozen=True)
class TailCall:
    """Pass the frame on. The node on `target_topic` answers this node's caller."""

    target_topic: str
    state: State

    def __post_init__(self) -> None:
        check_topic(self.target_topic)
        _check_state(self.state)


@dataclass(frozen=True)
class ReturnCall:
    """Answer the caller with `value`, and end in `state`."""

    state: State
    value: Any = None

    def __post_init__(self) -> None:
        _check_state(self.state)
        if is_action(self.value):
            raise TypeError("ReturnCall takes an output. Return an action by itself.")


@dataclass(frozen=True)
class Next:
    """Decline the call, so that a more general route may take it."""


@dataclass(frozen=True)
class Sleep:
    """Return this from a tool: `result` is its result, `seconds` later. No worker waits for it."""

    seconds: float
    result: Any = None

    def __post_init__(self) -> None:
        check_delay("A Sleep's seconds", self.seconds)
        if is_action(self.result):
            raise TypeError("A Sleep ends in a result, and not in an action or another Sleep.")


class Answer(Frozen):
    """How one call ended. `parts` beside a `report` is the substitute that a seam gave."""

    parts: list[ContentPart] | None = None
    report: ErrorReport | None = None
    denied: bool | None = None
    resume_at: Address | None = None
    wants_budget: bool | None = None
    emitter: tuple[str | None, str | None] | None = None
    """The name and kind of the node that answered in the frame's place."""


class Request(Frozen):
    """One call of a batch, as the journal holds it. One with no `topic` is never sent."""

    topic: str | None = None
    route: str | None = None
    body: Any = None
    tag: str | None = None
    timeout: float | None = None
    parallel: bool | None = None

    state: State | None = None
    shares_state: bool | None = None
    """Send the frame's own state, which the journal has already."""
    takes_state: bool | None = None
    hands_over: bool | None = None
    """A handoff whose answer must come back, since the frame keeps the conversation."""

    tool_call: ToolCallRef | None = None
    """The model's call that this stands for."""
    tool: str | None = None
    """The tool's name at its host, if the callee is a tool. The body is then `tool_call`."""
    needs_approval: bool | None = None
    """A person must allow it, even if the policy does."""
    edited: bool | None = None
    """The arguments in `tool_call` are a person's, and not the model's."""


@dataclass(frozen=True)
class Batch:
    """Make these calls, then run again. Some may come with their answer, and there may be none."""

    calls: list[tuple[Request, Answer | None]]


def is_action(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, (Call, TailCall, ReturnCall, Next, Batch, Sleep)) for item in items)


def _check_state(state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(f"An action takes a State, such as ctx.state, not {type(state).__name__}.")
