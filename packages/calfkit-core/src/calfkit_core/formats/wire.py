"""The messages that cross Kafka. A record's key is its correlation id."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, ConfigDict, Field, ValidationError

from calfkit_core.budget import Budget, Share, Spend
from calfkit_core.content.parts import ContentPart, adapter_for, explain
from calfkit_core.content.state import State
from calfkit_core.events import Allow, Deny, RetryEvent
from calfkit_core.faults import ErrorReport, FaultTypes, FrameRef
from calfkit_core.formats.pieces import is_head
from calfkit_core.formats.run_events import StepEvent
from calfkit_core.limits import check_topic
from calfkit_core.values import Frozen, Versioned

CONVERSATION_HEADER = "calf.conversation"
ERASURE_HEADER = "calf.erasure"
KEEPER = "conversation"
"""The `emitter_node_kind` of a reply that ends no run, but a read or an erase."""

Topic: TypeAlias = Annotated[str, AfterValidator(check_topic)]
Timestamp: TypeAlias = Annotated[float, Field(allow_inf_nan=False)]
LAST_MOMENT = 2**37
Moment: TypeAlias = Annotated[float, Field(ge=0, le=LAST_MOMENT)]
"""A time that can be shown as a date."""


class Address(Frozen):
    """Where a reply goes. A node's address names its frame and call; a client's has neither."""

    topic: Topic
    partition: int | None = Field(default=None, ge=0)
    frame_id: str | None = None
    call_id: str | None = None


class ToolCallRef(Frozen):
    """The payload of a call to a tool."""

    name: str
    args: dict[str, Any] = Field(default_factory=dict)
    tool_call_id: str | None = None
    retry: int = 0

    checked: bool | None = Field(
        default=None, description="It was permitted for its arguments, so it must run with those."
    )
    read_as: dict[str, Any] | None = Field(
        default=None, description="The arguments that were permitted, if not `args` as written."
    )
    turn: int | None = None
    spent: Spend | None = Field(default=None, description="By the caller, before this call.")

    @property
    def shown_args(self) -> dict[str, Any]:
        """The arguments that a policy and a person decide on."""
        return self.args if self.read_as is None else self.read_as


class Decision(Frozen):
    """An `Allow` or a `Deny`, as it is stored."""

    allow: Allow | None = None
    deny: Deny | None = None
    by: str | None = None
    at: Moment | None = None
    args: dict[str, Any] | None = Field(
        default=None, description="It allows the call only with these. Version 2."
    )

    @classmethod
    def of(cls, verdict: Allow | Deny, **facts: Any) -> "Decision":
        facts["allow" if isinstance(verdict, Allow) else "deny"] = verdict
        return cls(**facts)

    @property
    def version(self) -> Literal[1, 2]:
        """That of a record which holds it. A reader of 1 would allow the call unedited."""
        return 1 if self.args is None else 2

    @property
    def verdict(self) -> Allow | Deny:
        return self.deny or self.allow or Deny()


class Deferral(Frozen):
    """A tool has left a call for someone else to answer."""

    call_id: str
    attempt: int | None = None
    until: Timestamp | None = Field(default=None, description="When the tool's timeout ends.")


class ConversationRef(Frozen):
    """The conversation that a call is a turn of, or that it reads or erases."""

    id: str
    action: Literal["read", "erase"] | None = None
    follows: bool | None = Field(default=None, description="Hand it to whoever answered last.")
    is_relayed: bool | None = Field(
        default=None, description="It is a turn though no root: a record's frame waits for it."
    )


class KeptRecord(Frozen):
    """A record as it was in a node's input."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    value: bytes
    headers: list[tuple[str, bytes]]


class Trigger(Frozen):
    """What a call has of the record, in a subscribed topic, that started its run."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    key: bytes | None = None
    is_ordered: bool | None = Field(
        default=None, description="The frame holds `key` until it ends."
    )
    record: KeptRecord | None = Field(default=None, description="For a prompt or a dead letter.")
    is_unread: bool | None = Field(default=None, description="`prompt_from` has yet to see it.")
    conversation: str | None = Field(default=None, description="It is handed to this. Version 2.")
    partition: int | None = Field(default=None, ge=0, description="That has the conversation.")
    published_to: Topic | None = Field(
        default=None, description="Where the frame that handed the run over will publish."
    )


class RunStart(Frozen):
    """Where and when a run began. With the correlation id, the first two name it in the index."""

    agent: str
    frame_id: str
    at: Moment
    conversation: str | None = None


class Envelope(Versioned):
    """What every message has."""

    correlation_id: str
    start_id: str | None = Field(
        default=None, description="Tells apart the starts that share a correlation id."
    )


class CallMessage(Envelope):
    """Opens the frame `frame_id` on the node that reads it."""

    kind: Literal["call"] = "call"
    frame_id: str
    replay_of: str | None = Field(
        default=None, description="In a dead letter's replay, the frame id that it had at first."
    )
    reply_to: Address | None = None
    emitter_node_id: str | None = None
    emitter_node_kind: str | None = None
    callers: list[FrameRef] = Field(default_factory=list)
    handoffs: int | None = None
    conversation: ConversationRef | None = Field(default=None, description="In a root, version 2.")
    trigger: Trigger | None = None
    start: RunStart | None = Field(default=None, description="Set by a run's first node.")

    route: str | None = None
    body: Any = None
    deps: dict[str, Any] = Field(default_factory=dict)
    state: State | None = None
    wants_state: bool | None = None
    parallel: bool | None = Field(default=None, description="It may overlap others of its run.")
    digest: str | None = Field(default=None, description="Of what a client's start asks for.")
    approved: bool | None = Field(default=None, description="A person allowed this very call.")

    attempt: int | None = Field(default=None, description="Counts resumes. Version 2.")
    resumes: bool | None = Field(default=None, description="It has no body, and opens no frame.")
    first_sent: Timestamp | None = Field(
        default=None, description="It may be a repeat, of one that was sent no sooner than this."
    )
    also_to: Topic | None = Field(default=None, description="Where it answered before a resume.")

    inbox: Topic | None = Field(default=None, description="Where the run's step events go.")
    progress: bool | None = None
    withholds_text: bool | None = Field(default=None, description="Events hold no model's words.")
    not_before: Timestamp | None = Field(default=None, description="It sleeps first. Version 2.")
    deadline: Timestamp | None = Field(default=None, description="When the frame must have ended.")
    budget: Budget | None = None
    share: Share | None = None
    spent: Spend | None = Field(default=None, description="Spent of `budget` before a handoff.")
    trace: dict[str, str] | None = None

    @property
    def idempotency_key(self) -> str:
        return self.replay_of or self.frame_id

    @property
    def is_root(self) -> bool:
        """Whether this frame's reply ends the run."""
        return self.reply_to is None or self.reply_to.frame_id is None

    @property
    def is_question(self) -> bool:
        """Whether it only asks if the run has ended. If so, its `body` is sent to its `inbox`."""
        return bool(self.resumes and self.inbox and not (self.attempt or self.reply_to))

    @property
    def turn_of(self) -> str | None:
        """The conversation that it adds to. An agent that a turn is handed to keeps none."""
        ref = self.conversation
        return ref.id if ref and (self.is_root or ref.is_relayed) and not ref.action else None

    @property
    def is_unread(self) -> bool:
        """Whether it is empty until `prompt_from` has read its record."""
        return bool(self.trigger and self.trigger.is_unread)

    @property
    def relays_to(self) -> str | None:
        """The conversation in which its record is to run, while this frame holds the key."""
        return self.trigger.conversation if self.trigger else None

    @property
    def is_ordered(self) -> bool:
        return bool(self.trigger and self.trigger.is_ordered)

    @property
    def action(self) -> Literal["read", "erase"] | None:
        """What it does to a conversation, if it is no run."""
        return self.conversation.action if self.conversation else None


class ReplyMessage(Envelope):
    """Answers the call `call_id` of the frame `frame_id`, or else a client."""

    kind: Literal["reply"] = "reply"
    frame_id: str | None = None
    call_id: str | None = None
    emitter_node_id: str | None = None
    emitter_node_kind: str | None = None

    parts: list[ContentPart] = Field(default_factory=list)
    report: ErrorReport | None = None
    state: State | None = None
    state_elided: bool | None = None
    wants_budget: bool | None = Field(default=None, description="With more, it would go on.")
    deps: dict[str, Any] | None = None
    spent: Spend | None = None
    handoffs: int | None = None
    trace: dict[str, str] | None = None

    attempt: int | None = Field(default=None, description="That of the call.")
    completes: bool | None = Field(default=None, description="By a token, so for any attempt.")
    resume_at: Address | None = Field(
        default=None, description="The frame that failed. With none named, repeat the whole call."
    )


class SignalMessage(Envelope):
    """Tells a frame of a cancel, the time, or a decision. It queues up with the frame's replies."""

    kind: Literal["signal"] = "signal"
    frame_id: str
    at: Timestamp
    cancel: bool | None = None
    approval_id: str | None = None
    decision: Decision | None = None
    attempt: int | None = Field(default=None, description="That which asked for the decision.")
    resend: bool | None = Field(default=None, description="Its calls may have been lost.")
    retry: RetryEvent | None = Field(default=None, description="A tool waits to try again.")
    asleep: str | None = Field(default=None, description="The call whose callee has gone to sleep.")
    deferred: Deferral | None = None


class EventMessage(Envelope):
    """Carries a step event to the run's inbox."""

    kind: Literal["event"] = "event"
    event: StepEvent


class DuplicateMessage(Envelope):
    """Tells a client that the run it started exists already, and reports to `inbox`."""

    kind: Literal["duplicate"] = "duplicate"
    inbox: Topic
    first_start_id: str | None = None
    differs: bool | None = Field(default=None, description="The first start had another digest.")
    ended: bool | None = Field(
        default=None, description="Whether the run's reply has been sent, if that is known."
    )


class ErasureMessage(Envelope):
    """Tells the readers of a topic to show nothing of this run that came before."""

    kind: Literal["erasure"] = "erasure"
    at: Timestamp
    only_steps: bool | None = Field(
        default=None, description="Its text may be shown, but it can no longer be resumed."
    )


WireMessage: TypeAlias = Annotated[
    CallMessage | ReplyMessage | SignalMessage | EventMessage | DuplicateMessage | ErasureMessage,
    Field(discriminator="kind"),
]


def decode(data: bytes | None) -> WireMessage:
    """Read a message, or raise a `ValueError` that says why it is not one."""
    if is_head(data):
        raise ValueError(
            "it was sent in pieces, which could not be put together. Either the topic's retention "
            "has removed some, or the worker ran out of memory at each try"
        )
    try:
        message: WireMessage = adapter_for(WireMessage).validate_json(data or b"")
    except ValidationError as error:
        raise ValueError(explain(_version_error(data) or error)[:1000]) from None
    except TypeError as error:  # A part lacks a field that its constructor requires.
        raise ValueError(str(error)[:1000]) from None
    return message


def _version_error(data: bytes | None) -> ValidationError | None:
    """A newer version may have other kinds and fields, which are then not what is wrong."""
    try:
        Versioned.model_validate_json(data or b"")
    except ValidationError as error:
        return error
    return None


class Salvage(Frozen):
    """What is needed to answer for a message that cannot be read whole. No version changes it."""

    kind: str | None = None
    correlation_id: str
    start_id: str | None = None
    frame_id: str | None = None
    call_id: str | None = None
    reply_to: Address | None = None
    attempt: int | None = None


def reply_to(call: CallMessage | Salvage, **fields: Any) -> ReplyMessage:
    address = call.reply_to
    return ReplyMessage(
        correlation_id=call.correlation_id,
        start_id=call.start_id,
        frame_id=address.frame_id if address else None,
        call_id=(address and address.call_id) or call.frame_id,
        attempt=call.attempt,
        **fields,
    )


def salvage(data: bytes | None) -> Salvage | None:
    try:
        return Salvage.model_validate_json(data or b"")
    except ValidationError:
        return None


def unreadable_reply(data: bytes | None, reason: str) -> ReplyMessage | None:
    """Stand a fault in for a reply that cannot be read, so that nobody waits for it."""
    found = salvage(data)
    if found is None or found.kind != "reply":
        return None
    return ReplyMessage(
        correlation_id=found.correlation_id,
        start_id=found.start_id,
        frame_id=found.frame_id,
        call_id=found.call_id,
        attempt=found.attempt,
        report=ErrorReport(
            error_type=FaultTypes.DELIVERY_UNDECODABLE,
            message=f"The reply could not be read: {reason}",
        ),
    )
