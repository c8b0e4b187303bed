"""What workers write so that a run can be found, followed and resumed."""

from typing import Any, Literal, TypeAlias

from pydantic import Field

from calfkit_core.budget import Spend
from calfkit_core.content.parts import ContentPart
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.wire import (
    Address,
    Envelope,
    Moment,
    RunStart,
    Timestamp,
    ToolCallRef,
    Topic,
)
from calfkit_core.values import Frozen, Versioned

EXCERPT_HEADER = "calf.excerpt"

CallOutcome: TypeAlias = Literal["success", "failed", "denied"]
EndStatus: TypeAlias = Literal["completed", "failed", "cancelled"]


class Timing(Frozen):
    """When a step's input was written, when the step began, and when it had decided."""

    arrived: Timestamp
    began: Moment
    ended: Moment | None = Field(default=None, description="Absent while it is under way.")
    attempts: int | None = Field(default=None, description="If crashes made it more than one.")

    @property
    def latest(self) -> float:
        return self.ended or self.began


class Callee(Frozen):
    """Whom a call is for. One that a model wrote wrongly has neither name nor topic."""

    name: str | None = Field(default=None, description="The tool, as the model knows it.")
    topic: Topic | None = None
    takes_over: bool | None = Field(default=None, description="A turn is handed off to it.")


class Pause(Frozen):
    """A body has failed `attempt` times, and runs again at `due`."""

    attempt: int
    due: Timestamp
    reason: str


class Decided(Frozen):
    """What was said of a call that waited for a person."""

    approval_id: str
    allowed: bool
    by: str | None = None
    at: Moment | None = None
    edited: bool | None = None


class End(Frozen):
    """How a frame answered."""

    status: EndStatus
    error_type: str | None = None
    error_message: str | None = None
    kept_until: Moment | None = Field(default=None, description="It can be resumed until then.")


class Successor(Frozen):
    """The call that a handoff has written, as far as it takes to answer it if it is lost."""

    frame_id: str
    partition: int | None = None
    offset: int | None = Field(default=None, description="Where it lies in that partition.")
    start_id: str | None = None
    reply_to: Address | None = None


class RunRow(Versioned):
    """One step of one frame, with none of its content. Keyed by the correlation id."""

    correlation_id: str
    start: RunStart | None = Field(default=None, description="Set if its reply ends the run.")
    call_id: str | None = Field(default=None, description="Otherwise, the call that it answers.")
    node: str
    kind: str
    partition: int = Field(ge=0)
    frame_id: str
    handoffs: int | None = None
    attempt: int | None = Field(default=None, description="How often the run has been resumed.")
    step: int
    timing: Timing
    inbox: Topic | None = None

    spent: Spend | None = Field(default=None, description="By the frame and its callees so far.")
    own_spend: Spend | None = Field(default=None, description="By this step alone.")

    heard: dict[str, CallOutcome] | None = Field(default=None, description="By call id.")
    batch: dict[str, Callee] | None = Field(default=None, description="The calls that it made.")
    sent: list[str] | None = None
    parked: dict[str, str] | None = Field(default=None, description="Each call's approval id.")
    deferred: list[str] | None = Field(default=None, description="They wait for outside answers.")
    decided: Decided | None = None
    queued: bool | None = None
    pause: Pause | None = None
    sleeps_until: Timestamp | None = None
    handoff: Topic | None = None
    successor: Successor | None = None
    end: End | None = None


class Excerpt(Envelope):
    """What a step took or gave that no lasting topic holds. It goes to the node's return topic.

    To a worker that does not know its header it is a reply to no frame, and so is dropped.
    """

    kind: Literal["reply"] = "reply"
    of_frame: str
    step: int
    prompt: Any = Field(default=None, description="What was made of a subscribed record.")
    held: dict[str, ToolCallRef] | None = Field(default=None, description="Calls not sent.")
    refusals: dict[str, list[ContentPart]] | None = None
    answer: list[ContentPart] | None = None
    fault: ErrorReport | None = None
