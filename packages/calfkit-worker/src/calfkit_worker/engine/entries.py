"""What a journal holds."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import ConfigDict, Field

from calfkit_core.budget import Budget, Spend
from calfkit_core.content.history import History
from calfkit_core.content.parts import ContentPart
from calfkit_core.events import PermissionRequest, RetryEvent
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.rows import TickRule
from calfkit_core.formats.run_rows import CallOutcome, Decided, Timing
from calfkit_core.formats.wire import Address, CallMessage, Decision, Deferral, Timestamp, Topic
from calfkit_core.values import Frozen, Versioned
from calfkit_worker.contract.actions import Answer, Request

SourceTopic: TypeAlias = Literal["input", "returns"]
Count: TypeAlias = Annotated[int, Field(ge=0, lt=2**63)]
Source: TypeAlias = tuple[SourceTopic, Count]
"""One of a node's two topics, and an offset in it."""

SOURCE_TOPICS: tuple[SourceTopic, SourceTopic] = ("input", "returns")


class Terms(Frozen):
    """The limits that a call was sent with."""

    deadline: float | None = None
    budget: Budget | None = None
    is_share: bool | None = Field(default=None, description="There may be more than `budget`.")
    approved: bool | None = Field(default=None, description="A person allowed it.")
    partition: int | None = None
    attempt: int | None = None
    resumes: Address | None = Field(default=None, description="The callee's frame, which failed.")


class Edit(Frozen):
    """A person has allowed a call with other arguments. What was said before no longer counts."""

    question: dict[str, Any] = Field(description="What the policy had added to their request.")
    asked: int = Field(description="How many requests there had been for the call.")


class Parked(Frozen):
    """A call that waits for a person. `decisions` are the answers that its policy has had."""

    request: PermissionRequest
    expires: float | None = None
    decisions: list[Decision] = Field(default_factory=list)
    edit: Edit | None = None
    requested_at: float | None = None


class Retrying(Frozen):
    """A body that has failed `attempt` times, and waits to run again."""

    attempt: int
    since: float
    due: float
    last_try: float | None = Field(default=None, description="No wait goes beyond this time.")
    reason: str
    throttled: bool | None = Field(default=None, description="Other calls would fail as well.")

    def event(self) -> RetryEvent:
        return RetryEvent(self.attempt, round(max(self.due - self.since, 0), 3), self.reason)


class Extras(Frozen):
    """The state apart from its history."""

    temp_instructions: str | None = None
    metadata: Any = None


class Rewind(Frozen):
    """Takes the state back to what a body was given."""

    keep: int | None = None
    added: History | None = None
    extras: Extras | None = None


class Plain(Frozen):
    """What `publish_as` made of an output, or why it could not. With neither, it skipped it."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    value: bytes | None = None
    failure: ErrorReport | None = None


class Ending(Frozen):
    """An output, a fault, or the topic that takes the frame over. With none, it was declined."""

    parts: list[ContentPart] | None = None
    report: ErrorReport | None = None
    handoff: str | None = None
    partition: int | None = Field(default=None, description="Of the topic that takes it over.")
    deferred: Deferral | None = Field(default=None, description="Someone else is to answer.")
    kept_until: float | None = Field(default=None, description="It can be resumed until then.")
    rewind: Rewind | None = None
    plain: Plain | None = Field(default=None, description="Version 2.")
    wants_budget: bool | None = Field(default=None, description="With more, it would go on.")

    @property
    def passes_on(self) -> bool:
        """Whether the caller is to have its answer from another."""
        return bool(self.handoff or self.deferred)


class Sleeping(Frozen):
    """A frame that has nothing to do before a set time."""

    until: Timestamp
    then: Ending | None = Field(default=None, description="Without it, the body has yet to run.")


class Stamp(Frozen):
    """What the run index is told of a step, and no frame needs."""

    timing: Timing
    heard: dict[str, CallOutcome] | None = Field(default=None, description="From its input.")
    decided: Decided | None = None
    own_spend: Spend | None = None


class EntryHead(Versioned):
    """Where an entry belongs."""

    kind: Literal["entry"] = "entry"
    frame_id: str
    step: Count
    source: Source


class Entry(EntryHead):
    """What one step changed in its frame. Whatever is absent is unchanged."""

    call: CallMessage | None = Field(default=None, description="In step 0 and a resume. No state.")

    inherits: int | None = Field(
        default=None, description="So many of its conversation's messages come first. Version 2."
    )
    keep: int | None = Field(default=None, description="How many earlier messages remain.")
    added: History | None = None
    extras: Extras | None = None
    memo: dict[str, Any] | None = None
    spent: Spend | None = None

    batch: dict[str, Request] | None = Field(default=None, description="By callee frame id.")
    edited: dict[str, Request] | None = Field(
        default=None, description="Calls of the earlier batch, as a person left them. Version 2."
    )
    sent: dict[str, Terms] | None = None
    parked: dict[str, Parked] | None = None
    answers: dict[str, Answer] | None = None

    queued: bool | None = Field(default=None, description="It waits for its key. Version 2.")
    prompted: bool | None = Field(default=None, description="`call` is now filled. Version 2.")
    retry: Retrying | None = Field(default=None, description="Version 2.")
    sleep: Sleeping | None = Field(default=None, description="Version 2.")
    asleep: str | None = Field(default=None, description="A call whose callee has gone to sleep.")
    deferred: dict[str, float | None] | None = Field(
        default=None, description="Calls that wait for an outside answer, and until when."
    )
    cancelled_at: float | None = None
    end: Ending | None = None
    trace: dict[str, str] | None = None
    stamp: Stamp | None = None


class Closed(Versioned):
    """What remains of a frame for the dedup window."""

    kind: Literal["closed"] = "closed"
    frame_id: str
    at: Timestamp
    inbox: str | None = None
    start_id: str | None = None
    digest: str | None = None
    run: str | None = Field(default=None, description="Set if the run ended with this frame.")
    handed_off: bool | None = None
    successor: Address | None = Field(default=None, description="The frame that took a start over.")
    once: bool | None = Field(default=None, description="The call was not safe to repeat.")
    attempt: int | None = None
    undone: bool | None = Field(default=None, description="It failed, and had no effect.")
    erased: str | None = Field(
        default=None, description="This conversation's earlier turns are void."
    )


class TurnHead(Versioned):
    """One run of a conversation, with what is needed to erase it from other topics. Version 2."""

    kind: Literal["turn"] = "turn"
    conversation: str
    frame_id: str = Field(description="A later turn with the same id replaces this one.")
    run: str
    at: Timestamp
    attempt: int | None = None
    inboxes: list[Topic] = Field(default_factory=list)
    has_peers: bool | None = Field(default=None, description="They may keep frames that failed.")
    is_kept: bool | None = Field(default=None, description="Its own frame failed, and is kept.")
    keep: Count | None = Field(
        default=None, description="How many earlier messages remain. Absent if it changed nothing."
    )


class Turn(TurnHead):
    """What one run added to its conversation."""

    added: History | None = None
    extras: Extras | None = None


class Position(Frozen):
    """How far a topic was handled. Below `next`, only the offsets in `open` are unfinished."""

    next: int
    open: dict[int, tuple[int, int]] | None = Field(
        default=None, description="How often each was started, and how often that crashed."
    )
    newest: int | None = Field(default=None, description="The latest timestamp that was read.")
    topic_id: str | None = Field(default=None, description="The log that these offsets are of.")


class Ticks(Frozen):
    """Where a schedule stands."""

    rule: TickRule
    after: Timestamp = Field(description="No tick up to this time is still to fire.")
    firing: Timestamp | None = Field(default=None, description="The tick whose run goes on.")


class Forgotten(Frozen):
    """A journal took the place of one that was deleted. This is how its input then stood."""

    at: Timestamp
    end: int
    topic_id: str | None = None


class Progress(Versioned):
    """A partition's positions. The one with the highest `serial` stands."""

    kind: Literal["progress"] = "progress"
    serial: int
    input: Position
    returns: Position
    ticks: Ticks | None = None
    forgotten: Forgotten | None = None
    has_lost_input: bool | None = Field(default=None, description="Handoffs may be among it.")
    has_lost_replies: bool | None = Field(default=None, description="Calls are to be sent again.")


class Seal(Versioned):
    """An owner's first value: what it took over. Anything else from an older epoch is stale."""

    kind: Literal["seal"] = "seal"
    last: dict[int, tuple[int, int]] = Field(
        description="For each epoch, the append and the place of its last value that counts."
    )


JournalRecord: TypeAlias = Annotated[Entry | Closed | Turn | Progress, Field(discriminator="kind")]
