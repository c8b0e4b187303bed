"""What a node's body and seams are given."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, TypeAlias

from calfkit_core.budget import Budget, Spend
from calfkit_core.content.history import Cell
from calfkit_core.content.parts import ContentPart, is_retry, retry_text_part, value_of
from calfkit_core.content.state import State
from calfkit_core.events import Allow, BackendEvent, Deny, PermissionRequest, TextChunk, TurnEnd
from calfkit_core.faults import ErrorReport, render_fault_for_model
from calfkit_core.formats.rows import Heartbeat
from calfkit_core.formats.run_events import ProgressEvent, StepEvent
from calfkit_core.formats.wire import CallMessage, ToolCallRef
from calfkit_worker.contract.actions import Answer, Request

MessageKind: TypeAlias = Literal["call", "return", "fault"]


@dataclass(frozen=True)
class CalleeResult:
    """How one call ended. If a seam gave a substitute, `fault` is set and `handled` is true."""

    frame_id: str
    target_topic: str | None
    tag: str | None
    parts: list[ContentPart]
    fault: ErrorReport | None = None
    handled: bool = False

    @property
    def value(self) -> Any:
        """The output: the content of a single part, or a list for several."""
        return value_of(self.parts)


@dataclass(frozen=True, kw_only=True)
class ToolCallResult(CalleeResult):
    """How a call that a model asked for ended."""

    call: ToolCallRef = field(repr=False)
    denied: bool = field(repr=False)
    edited: bool = field(repr=False)

    @property
    def outcome(self) -> Literal["success", "failed", "denied"]:
        if self.denied:
            return "denied"
        return "failed" if is_retry(self.parts) or (self.fault and not self.handled) else "success"

    @property
    def shown(self) -> list[ContentPart]:
        """The result as the model would be told it."""
        if self.fault and not self.handled:
            return [retry_text_part(render_fault_for_model(self.fault))]
        return self.parts


def result_of(call_id: str, request: Request, answer: Answer) -> CalleeResult:
    result = CalleeResult(
        frame_id=call_id,
        target_topic=request.topic,
        tag=request.tag,
        parts=answer.parts or [],
        fault=answer.report,
        handled=answer.report is not None and answer.parts is not None,
    )
    if request.tool_call is None:
        return result
    return ToolCallResult(
        **vars(result),
        call=request.tool_call,
        denied=bool(answer.denied),
        edited=bool(request.edited),
    )


class StepServices(Protocol):
    """What the host of a node does for it during a step."""

    @property
    def resources(self) -> Mapping[str, Any]: ...

    @property
    def hosted(self) -> Any:
        """What the node's `hosted()` gave."""

    def now(self) -> float: ...

    def emit(self, call: CallMessage, event: StepEvent, *, may_wait: bool = False) -> None:
        """With `may_wait`, it waits a moment to share a request with whatever is sent next."""

    def token_secret(self) -> str:
        """Give the secret that signs completion tokens, or raise a fault that says why not."""

    async def live(self, kind: str) -> Mapping[str, Heartbeat]:
        """Look up the nodes of one kind that are online."""

    def ask(
        self, call: CallMessage, request: PermissionRequest, timeout: float | None
    ) -> Awaitable[Allow | Deny]:
        """Wait for a person, without leaving the step."""


def step_event(
    kind: Callable[..., StepEvent], node: str, call: CallMessage, **fields: Any
) -> StepEvent:
    hop = {"depth": len(call.callers), "frame_id": call.frame_id, "emitter": node}
    return kind(correlation_id=call.correlation_id, **hop, **fields)


@dataclass
class StepState:
    """The framework's side of a step. Changes to `memo` and `spent` are journaled with it."""

    node: str
    call: CallMessage
    services: StepServices
    memo: dict[str, Any]
    spent: Spend
    budget: Budget | None
    repeated: bool
    """An earlier attempt at this step began, and may have been heard."""
    withholds_text: bool
    """No event may have a model's words: this node, or one that called it, may yet hide them."""
    may_have_acted: bool = False
    """The body began, and did not itself say that it had failed."""
    has_token: bool = False
    """The body has asked for its call's completion token."""
    events: list[StepEvent] = field(default_factory=list)
    """Sent once the step is journaled, or sooner by `flush()`."""
    answer: list[Cell] = field(default_factory=list)
    """The messages in which the body gave its output."""

    def note(self, kind: Callable[..., StepEvent], **fields: Any) -> None:
        if self.call.inbox:
            self.events.append(step_event(kind, self.node, self.call, **fields))

    def flush(self, *, may_wait: bool = False) -> None:
        """Send the events so far, ahead of slow work. None is ever sent twice."""
        events, self.events = self.events, []
        for event in () if self.repeated else events:
            self.services.emit(self.call, event, may_wait=may_wait)

    def progress(self, event: BackendEvent, *, held: bool = False) -> None:
        if self.withholds_text and isinstance(event, TurnEnd):
            event, held = replace(event, text="", message=None), True
        if self.call.progress and not (self.withholds_text and isinstance(event, TextChunk)):
            turn = self.memo.get("turn", 0)
            made = step_event(
                ProgressEvent, self.node, self.call, event=event, turn=turn, held=held
            )
            self.services.emit(self.call, made)


@dataclass(kw_only=True)
class SeamContext:
    """The context of a seam, and of a custom node's body. Only `state` is yours to change."""

    state: State
    deps: Mapping[str, Any]
    resources: Mapping[str, Any]
    payload: Any
    route: str | None
    delivery_kind: MessageKind
    callee_results: list[CalleeResult]
    node_id: str
    correlation_id: str
    emitter_node_id: str | None
    awaiting_reply: bool
    failing_call: CalleeResult | None = None
    exception: BaseException | None = None
    _step: StepState = field(repr=False)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _FIXED and name in vars(self):
            raise AttributeError(f"ctx.{name} is read-only. Pass changes on in ctx.state.")
        if name == "state" and not isinstance(value, State):
            raise TypeError(f"ctx.state is a State, not {type(value).__name__}.")
        super().__setattr__(name, value)

    @property
    def callee_result(self) -> CalleeResult | None:
        """The result, when exactly one call was made."""
        return self.callee_results[0] if len(self.callee_results) == 1 else None

    @property
    def idempotency_key(self) -> str:
        """The same on every delivery and replay of the call that opened this frame."""
        return self._step.call.idempotency_key


_FIXED = SeamContext.__annotations__.keys() - {"state", "failing_call", "exception"}


def step_of(ctx: SeamContext) -> StepState:
    """Return the framework's side of a context, which users' code is not shown."""
    return ctx._step  # noqa: SLF001
