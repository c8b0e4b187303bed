"""One invocation of one node. It changes only by `apply`, both live and in a replay."""

from dataclasses import dataclass, field
from typing import Any

from calfkit_core.budget import Spend
from calfkit_core.content.history import Cell, cells_of, history_of
from calfkit_core.content.state import State
from calfkit_core.formats.wire import CallMessage, ReplyMessage, SignalMessage
from calfkit_core.ids import derive_id
from calfkit_worker.contract.actions import Answer, Request
from calfkit_worker.engine import states
from calfkit_worker.engine.entries import Ending, Entry, Extras, Parked, Terms
from calfkit_worker.engine.states import Input, Status, Wait

CANCEL_MEMORY = 7 * 24 * 3600.0
"""How long a cancel waits for workers that are down."""

_NO_EXTRAS = Extras()
_NO_SPEND = Spend()


@dataclass(slots=True)
class Frame:
    """Each call of the current `batch` is in exactly one of `sent`, `parked` and `answers`."""

    call: CallMessage
    status: Status = Status.NEW
    steps: int = 0
    """How many entries it has, which need not mean that its body has run."""
    has_run: bool = False
    is_queued: bool = False
    place: int = 0
    """The offset of its call, which orders the frames that share a key."""
    messages: list[Cell] = field(default_factory=list)
    extras: Extras = _NO_EXTRAS
    memo: dict[str, Any] = field(default_factory=dict)
    spent: Spend = _NO_SPEND

    batch: dict[str, Request] = field(default_factory=dict)
    batch_step: int = 0
    sent: dict[str, Terms] = field(default_factory=dict)
    parked: dict[str, Parked] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)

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
        self.sent, self.parked = self._awaited_after(entry)
        self.steps, self.unsent, self.is_queued = entry.step + 1, entry, bool(entry.queued)
        if entry.call:
            self.call, self.place = entry.call, entry.source[1]
        if entry.keep is not None:
            del self.messages[entry.keep :]
        if entry.added:
            self.messages += cells_of(entry.added)
        self.extras = entry.extras or self.extras
        self.memo = self.memo if entry.memo is None else entry.memo
        self.spent = entry.spent or self.spent
        if entry.batch is not None:
            self.batch, self.answers, self.has_run = entry.batch, {}, True
            self.batch_step = entry.step
        self.answers |= entry.answers or {}
        self.cancelled_at = entry.cancelled_at or self.cancelled_at
        self.end = entry.end or self.end
        self.withdrawn = tuple(sorted(waited_for.keys() - self.approvals().keys()))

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
            message_history=history_of(self.messages),
            temp_instructions=self.extras.temp_instructions,
            metadata=self.extras.metadata,
        )

    def callee_id(self, node: str, step: int, place: int | str) -> str:
        """A correlation id that is used again after the dedup window gets calls of its own."""
        return derive_id(node, self.call.frame_id, self.call.start_id or "", step, place)

    def first_callee_id(self, node: str, step: int, place: int | str) -> str | None:
        """In a dead letter's replay, the id that this callee had before."""
        first = self.call.replay_of
        return first and derive_id(node, first, self.call.start_id or "", step, place)

    def approvals(self) -> dict[str, str]:
        """Map the id of each approval that it waits for to the id of the parked call."""
        return {parked.request.id: call_id for call_id, parked in self.parked.items()}

    def waits(self) -> set[tuple[Wait, str]]:
        """What it waits for: each callee's topic, each approval's id, or its key."""
        if self.has_ended:
            return set()
        waits = {(Wait.CALLEE, self.batch[call_id].topic or "") for call_id in self.sent}
        waits |= {(Wait.PERSON, approval_id) for approval_id in self.approvals()}
        return waits | {(Wait.KEY, "")} if self.is_queued else waits

    @property
    def waits_until(self) -> float | None:
        return self.cancelled_at + CANCEL_MEMORY if self.cancelled_at else self.call.deadline

    @property
    def has_ended(self) -> bool:
        return self.status in (Status.FAILED, Status.CLOSED)

    def ends_run(self, *, publishes: bool) -> bool:
        """Whether nothing of the run outlives this closed frame, so that a cancel can be dropped.

        Any number of agents may take up a published output, and none knows of the others.
        """
        call, end = self.call, self.end or Ending()
        in_pipeline = bool(call.handoffs) and call.inbox is None
        passed_on = bool(end.handoff) or (publishes and end.parts is not None)
        return call.is_root and not (in_pipeline or passed_on)

    def expired(self, at: float) -> list[str]:
        """List the calls that are not waited for past this time."""
        if self.cancelled_at and self.cancelled_at + CANCEL_MEMORY <= at:
            return list(self.sent)
        return [i for i, terms in self.sent.items() if terms.deadline and terms.deadline <= at]

    def is_moved_by(self, message: Input | None) -> bool:
        """Whether this input has anything to do. A repeated or late one has not."""
        match message:
            case _ if self.status in (Status.NEW, Status.RUNNING):
                return True
            case ReplyMessage():
                return message.call_id in self.sent
            case SignalMessage():
                return message.approval_id in self.approvals() or bool(self.expired(message.at))
        return False


def state_change(frame: Frame, state: State) -> dict[str, Any]:
    """Return the fields of an entry that take the frame to `state`."""
    old, new = frame.messages, cells_of(state.message_history)
    keep = len(old)
    if new[:keep] != old:
        same = [a is b or a.raw == b.raw for a, b in zip(old, new, strict=False)]
        keep = [*same, False].index(False)
    extras = Extras(temp_instructions=state.temp_instructions, metadata=state.metadata)
    return {
        "keep": keep if keep < len(old) else None,
        "added": history_of(new[keep:]) or None,
        # As JSON, since Python takes 1, 1.0 and True for the same value.
        "extras": None if extras.model_dump_json() == frame.extras.model_dump_json() else extras,
    }
