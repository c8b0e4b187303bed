"""What a caller sees of a run: its steps, and then one terminal."""

from typing import Annotated, Any, Literal, TypeAlias, get_args

from pydantic import Field, field_serializer, field_validator

from calfkit_core.content.parts import ContentPart, adapter_for
from calfkit_core.events import BackendEvent
from calfkit_core.faults import ErrorReport
from calfkit_core.values import Frozen

DISCARDED = "discarded"
"""The `stop_reason` of a `TurnEnd` that takes back the text of its turn."""

_BACKEND_EVENTS = {kind.__name__: kind for kind in get_args(BackendEvent)}


class _StepEvent(Frozen):
    correlation_id: str
    depth: int
    frame_id: str
    emitter: str


class AgentMessageEvent(_StepEvent):
    """What an agent said before it made its calls."""

    kind: Literal["agent_message"] = "agent_message"
    parts: list[ContentPart]


class AgentThinkingEvent(_StepEvent):
    """An agent's reasoning. The name is reserved: nothing emits it."""

    kind: Literal["agent_thinking"] = "agent_thinking"
    parts: list[ContentPart]


class ToolCallEvent(_StepEvent):
    """A model asked for a tool. If the call is not valid, `args` is exactly what it wrote."""

    kind: Literal["tool_call"] = "tool_call"
    tool_call_id: str
    name: str
    args: str | dict[str, Any] | None = None


class ToolResultEvent(_StepEvent):
    """What the model is told about one of its calls."""

    kind: Literal["tool_result"] = "tool_result"
    tool_call_id: str
    name: str
    parts: list[ContentPart]
    outcome: Literal["success", "failed", "denied"] = "success"


class HandoffEvent(_StepEvent):
    """An agent passed the run to `target`."""

    kind: Literal["handoff"] = "handoff"
    target: str
    reason: str


class ProgressEvent(_StepEvent):
    """A `calfkit.events` event from a run that was started with `progress=True`.

    `turn` numbers the frame's model turns. `held` marks text that a seam or gate may yet change.
    """

    kind: Literal["progress"] = "progress"
    event: BackendEvent
    turn: int = 0
    held: bool = False

    @field_serializer("event")
    def _tag(self, event: BackendEvent) -> dict[str, Any]:
        kind: type = type(event)
        return {"type": kind.__name__, **adapter_for(kind).dump_python(event)}

    @field_validator("event", mode="plain", json_schema_input_type=dict[str, Any])
    @classmethod
    def _untag(cls, value: Any) -> Any:
        if isinstance(value, BackendEvent):
            return value
        if not isinstance(value, dict) or value.get("type") not in _BACKEND_EVENTS:
            raise ValueError(f"expected one of {', '.join(_BACKEND_EVENTS)}")
        return adapter_for(_BACKEND_EVENTS[value["type"]]).validate_python(value)


class RunCompleted(Frozen):
    """The run ended with `output`, which is not yet read as any `output_type`."""

    kind: Literal["run_completed"] = "run_completed"
    output: Any = None
    correlation_id: str
    agent: str | None = None


class RunFailed(Frozen):
    """The run ended with a fault."""

    kind: Literal["run_failed"] = "run_failed"
    report: ErrorReport
    correlation_id: str


StepEvent: TypeAlias = Annotated[
    AgentMessageEvent | ToolCallEvent | ToolResultEvent | HandoffEvent | ProgressEvent,
    Field(discriminator="kind"),
]
RunEvent: TypeAlias = (
    RunCompleted | RunFailed | AgentMessageEvent | ToolCallEvent | ToolResultEvent | HandoffEvent
)
"""What a run streams. With `progress=True` there are `ProgressEvent`s too."""
