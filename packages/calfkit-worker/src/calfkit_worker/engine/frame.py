"""One invocation of one node. It changes only by `apply`, both live and in a replay."""

from dataclasses import dataclass, field
from typing import Any

from calfkit_core.budget import Spend
from calfkit_core.content.history import Cell, cells_of, history_of
from calfkit_core.content.state import State
from calfkit_core.formats.wire import CallMessage, ReplyMessage, SignalMessage
from calfkit_core.ids import derive_id
from calfkit_worker.contract.actions import Answer, Request
from calfkit_worker.engine.entries import Ending, Entry, Extras, Parked, Terms

CANCEL_MEMORY = 7 * 24 * 3600.0
"""How long a cancel waits for workers that are down."""

Input = CallMessage | ReplyMessage | SignalMessage

_NO_EXTRAS = Extras()
_NO_SPEND = Spend()


@dataclass(slots=True)
class Frame:
    """Each call of the current `batch` is in exactly one of `sent`, `parked` and `answers`."""

    call: CallMessage
    steps: int = 0
    messages: list[Cell] = field(default_factory=list)
    extras: Extras = _NO_EXTRAS
    memo: dict[str, Any] = field(default_factory=dict)
    spent: Spend = _NO_SPEND

    batch: dict[str, Request] = field(default_factory=dict)
    sent: dict[str, Terms] = field(default_factory=dict)
    parked: dict[str, Parked] = field(default_factory=dict)
    answers: dict[str, Answer] = field(default_factory=dict)

    cancelled_at: float | None = None
    end: Ending | None = None

    unsent: Entry | None = None
    """The last entry, until its outputs are acknowledged."""
    withdrawn: tuple[str, ...] = ()
    """The approvals that the last entry put an end to."""

    def apply(self, entry: Entry) -> None:
        waited_for = self.approvals()
        self.steps, self.unsent = entry.step + 1, entry
        self.call = entry.call or self.call
        if entry.keep is not None:
            del self.messages[entry.keep :]
        if entry.added:
            self.messages += cells_of(entry.added)
        self.extras = entry.extras or self.extras
        self.memo = self.memo if entry.memo is None else entry.memo
        self.spent = entry.spent or self.spent
        if entry.batch is not None:
            self.batch, self.sent, self.parked, self.answers = entry.batch, {}, {}, {}
        for call_id in (*(entry.sent or ()), *(entry.answers or ())):
            self.parked.pop(call_id, None)
            self.sent.pop(call_id, None)
        self.sent |= entry.sent or {}
        self.parked |= entry.parked or {}
        self.answers |= entry.answers or {}
        self.cancelled_at = entry.cancelled_at or self.cancelled_at
        self.end = entry.end or self.end
        if self.end or self.cancelled_at:
            self.parked = {}
        self.withdrawn = tuple(sorted(waited_for.keys() - self.approvals().keys()))

    def state(self) -> State:
        """Return the state. Its history is a new list, and its metadata is the frame's own."""
        if self.steps == 0:
            return self.call.state or State()
        return State(
            message_history=history_of(self.messages),
            temp_instructions=self.extras.temp_instructions,
            metadata=self.extras.metadata,
        )

    def callee_id(self, node: str, step: int, place: int | str) -> str:
        """A correlation id that is used again after the dedup window gets calls of its own."""
        return derive_id(node, self.call.frame_id, self.call.start_id or "", step, place)

    def approvals(self) -> dict[str, str]:
        """Map the id of each approval that it waits for to the id of the parked call."""
        return {parked.request.id: call_id for call_id, parked in self.parked.items()}

    @property
    def is_ready(self) -> bool:
        """Whether the node's body is to run without waiting for anything."""
        return not (self.sent or self.parked or self.end or self.cancelled_at)

    @property
    def is_closed(self) -> bool:
        # A cancel is remembered until the run closes, so that waits for every queued call.
        return self.end is not None and not (self.cancelled_at and self.sent)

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

    def wakes_at(self) -> float | None:
        own = self.cancelled_at + CANCEL_MEMORY if self.cancelled_at else self.call.deadline
        return min(filter(None, [own, *(t.deadline for t in self.sent.values())]), default=None)

    def is_moved_by(self, message: Input | None) -> bool:
        """Whether this input has anything to do. A repeated or late one has not."""
        match message:
            case _ if self.is_ready:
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
