"""What a run streams to a caller. The last event is `Completed` or `Failed`."""

from typing import Any, Literal, TypeAlias

from pydantic import Field

from calfkit_core.events import Usage
from calfkit_server.service.views import Answer, Approval, RunError, View


class _Event(View):
    id: str = Field(default="", exclude=True)
    """Any server can go on after it. `Waiting` and `Running` have that of the event before."""


class _Step(_Event):
    agent: str
    depth: int = Field(description="0 for the agent that answers, and one more in each consult.")


class Text(_Event):
    """The next piece of what is meant for the caller. Together they end with the whole output."""

    type: Literal["text"] = "text"
    text: str


class ToolCall(_Step):
    type: Literal["tool_call"] = "tool_call"
    call_id: str
    name: str
    args: Any = Field(default=None, description="For an operator.")


class ToolResult(_Step):
    type: Literal["tool_result"] = "tool_result"
    call_id: str
    name: str
    outcome: Literal["success", "failed", "denied"]
    result: str | None = Field(default=None, description="For an operator.")


class Handoff(_Step):
    type: Literal["handoff"] = "handoff"
    target: str
    reason: str | None = Field(default=None, description="For an operator.")


class Retry(_Step):
    type: Literal["retry"] = "retry"
    attempt: int
    delay: float
    reason: str | None = Field(default=None, description="For an operator.")


class Waiting(_Event):
    """The run waits for a person now. It comes again when the approvals change."""

    type: Literal["waiting"] = "waiting"
    approvals: list[Approval] = Field(description="Empty but for an operator.")


class Running(_Event):
    """The run no longer waits for a person."""

    type: Literal["running"] = "running"


class Completed(Answer, _Event):
    type: Literal["completed"] = "completed"
    agent: str | None = None
    usage: Usage = Usage()


class Failed(_Event):
    type: Literal["failed"] = "failed"
    status: Literal["failed", "cancelled"]
    error: RunError
    text: str | None = Field(
        default=None, description="What came, if the agent's own model refused or was cut off."
    )
    usage: Usage = Usage()


Ending: TypeAlias = Completed | Failed
Event: TypeAlias = Text | ToolCall | ToolResult | Handoff | Retry | Waiting | Running | Ending
