"""One invocation of one node. It changes only by `apply`, both live and in a replay."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from calfkit_core.budget import Spend
from calfkit_core.content.history import Cell, cells_of, history_of
from calfkit_core.content.state import State
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.wire import Address, CallMessage, Deferral, ReplyMessage, SignalMessage
from calfkit_core.ids import derive_id
from calfkit_core.limits import LATE_ANSWER_PATIENCE
from calfkit_worker.contract.actions import Answer, Request
from calfkit_worker.engine import states
from calfkit_worker.engine.endings import NO_ANSWER
from calfkit_worker.engine.entries import (
    Ending,
    Entry,
    Extras,
    Parked,
    Retrying,
    Rewind,
    Sleeping,
    Terms,
)
from calfkit_worker.engine.states import Input, Status, Wait

CANCEL_MEMORY = 7 * 24 * 3600.0
"""How long a cancel waits for workers that are down."""

THROTTLED = "throttled"

_UNDECODABLE = FaultTypes.DELIVERY_UNDECODABLE
_NO_EXTRAS = Extras()
_NO_SPEND = Spend()


class Past(NamedTuple):
    """What the earlier turns of a conversation have left."""

    messages: Sequence[Cell] = ()
    metadata: Any = None


@dataclass(slots=True)
class Frame:
    """Each call of the current `batch` is in exactly one of `sent`, `parked` and `answers`."""

    call: CallMessage
    status: Status = Status.NEW
    steps: int = 0
    """How many entries it has, which need not mean that its body has run."""
    idle_steps: int = 0
    """Those that only waited, which must not change the ids of its calls."""
    first_start_id: str | None = None
    has_run: bool = False
    is_queued: bool = False
    place: int = 0
    """The offset of its call, which orders the frames that share a key."""
    past: Callable[[], Past] = Past
    """It stays the same for as long as the frame holds its conversation's key."""
    inherited: int | None = None
    """How many messages of the past come before its own. `None` until its turn has begun."""
    messages: list[Cell] = field(default_factory=list)
    extras: Extras = _NO_EXTRAS
    memo: dict[str, Any] = field(default_factory=dict)
    spent: Spend = _NO_SPEND
    reported: Spend = _NO_SPEND
    """What it had spent when it ended. Answers that come later add to `spent`."""

    batch: dict[str, Request] = field(default_factory=dict)
    batch_step: int = 0
    sent: dict[str, Terms] = field(default_factory=dict)
    parked: dict[str, Parked] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)
    terms: dict[str, Terms] = field(default_factory=dict)
    """How each call of the batch was last sent, even if it has been answered."""
    left_parked: dict[str, Parked] = field(default_factory=dict)
    """What was parked as the frame failed."""

    has_peers: bool = False
    """It has called a node that is no tool."""

    retry: Retrying | None = None
    sleep: Sleeping | None = None
    asleep: set[str] = field(default_factory=set)
    """The calls whose callees have said that they sleep."""
    deferred: dict[str, float | None] = field(default_factory=dict)
    """The sent calls that someone outside is to answer, and when each times out."""
    cancelled_at: float | None = None
    end: Ending | None = None

    unsent: Entry | None = None
    """The last entry, until its outputs are acknowledged."""
    withdrawn: tuple[str, ...] = ()
    """The approvals that the last entry put an end to."""

    def status_after(self, entry: Entry) -> Status:
        """Raises `IllegalMoveError` if the entry cannot follow those so far."""
        sent, parked = self._awaited_after(entry)
        move = states.move_of(entry, calls_out=bool(sent), parked=bool(parked))
        return states.after(self.status, move)

    def apply(self, entry: Entry) -> None:
        waited_for = self.approvals()
        self.status = self.status_after(entry)
        if entry.end:
            answered = entry.answers or ()
            self.left_parked = {i: p for i, p in self.parked.items() if i not in answered}
        self.sent, self.parked = self._awaited_after(entry)
        self.steps, self.unsent, self.is_queued = entry.step + 1, entry, bool(entry.queued)
        if entry.call:
            self.call, self.place, self.end = entry.call, entry.source[1], None
        if entry.step == 0:
            self.first_start_id = self.call.start_id
        self.retry, self.sleep = entry.retry, entry.sleep
        self.idle_steps += bool(entry.retry or entry.queued or entry.sleep or entry.prompted)
        self.has_run |= bool(entry.sleep and entry.sleep.then)
        self.asleep = {i for i in self.sent if i in self.asleep or i == entry.asleep}
        still_out = self.sent.keys() - (entry.sent or {}).keys()
        self.deferred = {i: until for i, until in self.deferred.items() if i in still_out}
        self.deferred |= {i: until for i, until in (entry.deferred or {}).items() if i in self.sent}
        self._apply_to_history(entry)
        self.extras = entry.extras or self.extras
        self.memo = self.memo if entry.memo is None else entry.memo
        self.spent = entry.spent or self.spent
        self.reported = self.spent if entry.end else self.reported
        if entry.edited:
            self.batch = self.batch | entry.edited
        if entry.batch is not None:
            self.batch, self.answers, self.terms, self.has_run = entry.batch, {}, {}, True
            self.batch_step = entry.step
            self.has_peers |= any(r.topic and not r.tool for r in entry.batch.values())
        for call_id, terms in (entry.sent or {}).items():
            self.terms[call_id] = terms
            self.answers.pop(call_id, None)
        self.answers |= entry.answers or {}
        self.cancelled_at = entry.cancelled_at or self.cancelled_at
        self.end = entry.end or self.end
        self.withdrawn = tuple(sorted(waited_for.keys() - self.approvals().keys()))

    def _apply_to_history(self, entry: Entry) -> None:
        if entry.inherits is not None or entry.queued:
            self.inherited = entry.inherits
        if entry.keep is not None:
            del self.messages[max(entry.keep - (self.inherited or 0), 0) :]
            self.inherited = self.inherited and min(self.inherited, entry.keep)
        if entry.added:
            self.messages += cells_of(entry.added)

    def _awaited_after(self, entry: Entry) -> tuple[dict[str, Terms], dict[str, Parked]]:
        sent, parked = (dict(self.sent), dict(self.parked)) if entry.batch is None else ({}, {})
        for call_id in (*(entry.sent or ()), *(entry.answers or ())):
            sent.pop(call_id, None)
            parked.pop(call_id, None)
        is_over = entry.end or entry.cancelled_at
        return sent | (entry.sent or {}), {} if is_over else parked | (entry.parked or {})

    def state(self) -> State:
        """Return the state. Its history is a new list, and its metadata is the frame's own."""
        if self.status is Status.NEW:
            return self.call.state or State()
        return State(
            message_history=history_of(self.history(self.inherited)),
            temp_instructions=self.extras.temp_instructions,
            metadata=self.extras.metadata,
        )

    def history(self, inherited: int | None) -> list[Cell]:
        return [*self.past().messages[:inherited], *self.messages] if inherited else self.messages

    def callee_id(self, node: str, step: int, place: int | str) -> str:
        """A correlation id that is used again after the dedup window gets calls of its own."""
        return self._derive(node, self.call.frame_id, step, place)

    def first_callee_id(self, node: str, step: int, place: int | str) -> str | None:
        """In a dead letter's replay, the id that this callee had before."""
        first = self.call.replay_of
        return first and self._derive(node, first, step, place)

    def successor(self, node: str) -> Address | None:
        """The frame that its last entry handed it off to."""
        if not (self.end and self.end.handoff):
            return None
        frame_id = self.callee_id(node, self.steps - 1, "handoff")
        return Address(topic=self.end.handoff, partition=self.end.partition, frame_id=frame_id)

    def _derive(self, node: str, frame_id: str, step: int, place: int | str) -> str:
        start_id = self.first_start_id if self.steps else self.call.start_id
        return derive_id(node, frame_id, start_id or "", step - self.idle_steps, place)

    def approvals(self) -> dict[str, str]:
        """Map the id of each approval that it waits for to the id of the parked call."""
        return {parked.request.id: call_id for call_id, parked in self.parked.items()}

    def waits(self) -> set[tuple[Wait, str]]:
        """What it waits for, each with the name by which it is looked up."""
        if self.has_ended:
            return {(Wait.RESUME, "")} if self.kept_until else set()
        if self.retry:
            return {(Wait.TIME, THROTTLED if self.retry.throttled else "")}
        if self.is_queued:
            return {(Wait.KEY, "")}
        waits = {
            (
                Wait.OUTSIDE if call_id in self.deferred else Wait.CALLEE,
                self.batch[call_id].topic or "",
            )
            for call_id in self.sent
        }
        if self.is_asleep:
            waits.add((Wait.SLEEP, self.call.turn_of or ""))
        elif any(self.batch[call_id].hands_over for call_id in self.sent):
            waits.add((Wait.HANDOFF, ""))
        return waits | {(Wait.PERSON, approval_id) for approval_id in self.approvals()}

    def is_early(self, now: float) -> bool:
        """Whether it is ready for its first step, but its call has a delay."""
        is_ready = self.status in (Status.NEW, Status.RUNNING) and not self.has_run
        return is_ready and now < (self.call.not_before or 0)

    @property
    def is_asleep(self) -> bool:
        """Whether it sleeps, or waits for nothing but callees that do, and outside answers."""
        idle = self.asleep | self.deferred.keys()
        return bool(self.sleep) or 0 < len(idle) == len(self.sent) + len(self.parked)

    @property
    def waits_until(self) -> float | None:
        if not self.cancelled_at:
            return self.call.deadline
        if self.call.conversation is None:
            return self.cancelled_at + CANCEL_MEMORY
        # The next turn waits for this one, and this one for an agent that it was handed to.
        return self.cancelled_at + LATE_ANSWER_PATIENCE / (1 if self.call.turn_of else 2)

    @property
    def kept_until(self) -> float | None:
        return self.end.kept_until if self.end else None

    @property
    def has_ended(self) -> bool:
        return self.status in (Status.FAILED, Status.CLOSED)

    @property
    def has_left_key(self) -> bool:
        """A cancelled record does not keep the next waiting for a tool that may never answer."""
        return self.has_ended or bool(self.end and self.call.is_ordered)

    def ends_run(self, *, publishes: bool) -> bool:
        """Whether nothing of the run outlives this closed frame, so that a cancel can be dropped.

        Any number of agents may take up a published output, and none knows of the others.
        """
        call, end = self.call, self.end or Ending()
        in_pipeline = bool(call.handoffs and (call.inbox is None or call.also_to))
        passed_on = end.handoff or ((publishes or call.also_to) and end.parts is not None)
        gave_up = self.has_peers or NO_ANSWER in self.answers.values()
        may_have_calls_out = call.conversation and self.cancelled_at and gave_up
        return call.is_root and not (in_pipeline or passed_on or may_have_calls_out)

    def expired(self, at: float) -> list[str]:
        """List the calls that are not waited for past this time."""
        if self.cancelled_at and (self.waits_until or 0) <= at:
            return list(self.sent)
        return [call_id for call_id in self.sent if (end := self.timeout_of(call_id)) and end <= at]

    def timeout_of(self, call_id: str) -> float | None:
        ends = self.sent[call_id].deadline, self.deferred.get(call_id)
        return min(filter(None, ends), default=None)

    def deferred_by(self, message: Input | None) -> dict[str, float | None]:
        """Give the call that this input says is deferred, if that is news."""
        notice = message.deferred if isinstance(message, SignalMessage) else None
        if not notice or notice.call_id in self.deferred or notice.call_id not in self.sent:
            return {}
        is_current = (notice.attempt or 0) >= (self.sent[notice.call_id].attempt or 0)
        return {notice.call_id: notice.until} if is_current else {}

    def decided_by(self, signal: SignalMessage) -> str | None:
        """Give the call that it decides. A resume asks anew, which a stale owner does not know."""
        is_current = (signal.attempt or 0) >= (self.call.attempt or 0)
        return self.approvals().get(signal.approval_id or "") if is_current else None

    def is_moved_by(self, message: Input | None) -> bool:
        """Whether this input has anything to do. A repeated or late one has not."""
        match message:
            case _ if self.status in (Status.NEW, Status.RUNNING):
                return True
            case ReplyMessage():
                return self.is_answered_by(message)
            case SignalMessage(deferred=Deferral()):
                return bool(self.deferred_by(message))
            case SignalMessage(asleep=str() as call_id):
                return call_id in self.sent.keys() - self.asleep and not self.cancelled_at
            case SignalMessage() if self.sleep:
                return message.at >= self.sleep.until
            case SignalMessage() if self.retry:
                return message.at >= self.retry.due
            case SignalMessage():
                return bool(self.decided_by(message) or self.expired(message.at))
        return False

    def is_answered_by(self, reply: ReplyMessage) -> bool:
        """A fault from before a resume is no answer. A result is one, whenever it comes."""
        if (terms := self.sent.get(reply.call_id or "")) is None:
            return False
        is_current = reply.completes or (reply.attempt or 0) >= (terms.attempt or 0)
        # A worker that cannot read a resume does not know to say which attempt it answers.
        return is_current or not reply.report or reply.report.error_type == _UNDECODABLE

    def is_resumed_by(self, call: CallMessage) -> bool:
        return bool(self.kept_until) and (call.attempt or 0) > (self.call.attempt or 0)


def rewind_between(left: State, given: State) -> Rewind | None:
    change = _change(cells_of(left.message_history), _extras_of(left), given)
    return Rewind(**change) if any(value is not None for value in change.values()) else None


def state_change(frame: Frame, state: State, inherits: int | None) -> dict[str, Any]:
    """Return the fields of an entry that take the frame to `state`."""
    old = frame.history(frame.inherited if inherits is None else inherits)
    return _change(old, frame.extras, state) | {"inherits": inherits}


def _extras_of(state: State) -> Extras:
    return Extras(temp_instructions=state.temp_instructions, metadata=state.metadata)


def _change(old: list[Cell], old_extras: Extras, state: State) -> dict[str, Any]:
    new, extras = cells_of(state.message_history), _extras_of(state)
    keep = len(old)
    if new[:keep] != old:
        same = [a is b or a.raw == b.raw for a, b in zip(old, new, strict=False)]
        keep = [*same, False].index(False)
    return {
        "keep": keep if keep < len(old) else None,
        "added": history_of(new[keep:]) or None,
        # As JSON, since Python takes 1, 1.0 and True for the same value.
        "extras": None if extras.model_dump_json() == old_extras.model_dump_json() else extras,
    }
