"""Every state of a frame, every move between two, and every reason not to take a step."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from calfkit_core.faults import ErrorReport
from calfkit_core.formats.wire import CallMessage, ReplyMessage, SignalMessage
from calfkit_core.limits import MAX_ATTEMPTS
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Entry

Input = CallMessage | ReplyMessage | SignalMessage


class Status(Enum):
    NEW = auto()
    """Its call has been read, and the journal has nothing of it."""
    RUNNING = auto()
    """Its next step needs no input."""
    WAITING = auto()
    """For one or more kinds of `Wait`."""
    ASLEEP = auto()
    """Until a set time, before its body runs or after. It holds no key."""
    CANCELLING = auto()
    """Its callees have yet to answer. The cancel is kept until then, so that they all see it."""
    FAILED = auto()
    """Its caller has its fault. One that makes calls is kept, so that it can be resumed."""
    CLOSED = auto()
    """It has answered, handed off, deferred, declined or been cancelled."""


class Wait(StrEnum):
    CALLEE = auto()
    PERSON = auto()
    OUTSIDE = auto()
    """The answer to a deferred call."""
    HANDOFF = auto()
    """Its callee has taken the run over."""
    KEY = auto()
    TIME = auto()
    SLEEP = auto()
    """Its own, or that of every callee that it waits for."""
    RESUME = auto()


class Move(Enum):
    """What an entry does to its frame."""

    QUEUE = auto()
    """Another frame holds its key, or it is a turn that is resumed and must take it again."""
    PROMPT = auto()
    """It has waited for its key, and `prompt_from` has now read its record."""
    CALL = auto()
    """The body made calls, of which some are sent or wait for a person."""
    GO_ON = auto()
    """The body left nothing to wait for, as when every call was denied."""
    RETRY = auto()
    """The body failed, or may not run yet, and is to be tried later."""
    SLEEP = auto()
    """Its call has a delay, or the body gave a result for later."""
    HEAR = auto()
    """A reply, a decision or a timeout came, and more is awaited."""
    END = auto()
    FAIL = auto()
    RECALL = auto()
    """The run is cancelled, and calls are still out."""
    CANCEL = auto()
    """The run is cancelled, and no call is out."""
    RESEND = auto()
    """It is resumed, and repeats the calls that failed."""
    RERUN = auto()
    """It is resumed, and no call had failed."""


_AFTER_A_STEP = {
    Move.CALL: Status.WAITING,
    Move.GO_ON: Status.RUNNING,
    Move.PROMPT: Status.RUNNING,
    Move.RETRY: Status.WAITING,
    Move.SLEEP: Status.ASLEEP,
    Move.END: Status.CLOSED,
    Move.FAIL: Status.FAILED,
    Move.CANCEL: Status.CLOSED,
}
_IF_SENDING_KILLS = {Move.FAIL: Status.FAILED}

TRANSITIONS: dict[Status, dict[Move, Status]] = {
    Status.NEW: {**_AFTER_A_STEP, Move.QUEUE: Status.WAITING},
    Status.RUNNING: _AFTER_A_STEP,
    Status.WAITING: {**_AFTER_A_STEP, Move.HEAR: Status.WAITING, Move.RECALL: Status.CANCELLING},
    Status.ASLEEP: {**_AFTER_A_STEP, Move.QUEUE: Status.WAITING},
    Status.CANCELLING: {Move.RECALL: Status.CANCELLING, Move.CANCEL: Status.CLOSED},
    Status.FAILED: {
        **_IF_SENDING_KILLS,
        Move.HEAR: Status.FAILED,
        Move.QUEUE: Status.WAITING,
        Move.RESEND: Status.WAITING,
        Move.RERUN: Status.RUNNING,
    },
    Status.CLOSED: _IF_SENDING_KILLS,
}


class IllegalMoveError(Exception):
    """An entry would make a move that `TRANSITIONS` does not list."""


def after(status: Status, move: Move) -> Status:
    if move not in TRANSITIONS[status]:
        raise IllegalMoveError(f"A frame that is {status.name} cannot {move.name}.")
    return TRANSITIONS[status][move]


def move_of(entry: Entry, *, calls_out: bool, parked: bool) -> Move:
    """`calls_out` and `parked` say what the frame is left with."""
    if entry.cancelled_at:
        return Move.RECALL if calls_out else Move.CANCEL
    if entry.end:
        return Move.FAIL if entry.end.report else Move.END
    if entry.queued:
        return Move.QUEUE
    if entry.prompted:
        return Move.PROMPT
    if entry.retry:
        return Move.RETRY
    if entry.sleep:
        return Move.SLEEP
    if entry.call and entry.step:
        return Move.RESEND if calls_out or parked else Move.RERUN
    if entry.batch is None:
        return Move.HEAR
    return Move.CALL if calls_out or parked else Move.GO_ON


@dataclass(frozen=True, slots=True, kw_only=True)
class Situation:
    """What is known as a frame is about to take an input."""

    call: CallMessage
    steps: int
    message: Input | None
    now: float
    is_cancelled: bool
    may_have_run: bool
    """An earlier attempt at this input began, and the call is not safe to repeat."""
    has_run: bool
    """The same, for an attempt before a resume that did not end in a plain failure."""
    is_forgotten: bool
    """The same, for one of which only a deleted journal could have told."""
    crashes: int
    has_no_room: bool


def reason_to_stop(situation: Situation) -> ErrorReport | None:
    """The fault that ends a frame whatever it is doing. No seam may recover from it."""
    call, message = situation.call, situation.message
    signal = message if isinstance(message, SignalMessage) else None
    report = message.report if isinstance(message, ReplyMessage) else None
    if (
        situation.is_cancelled
        or endings.is_cancel_of(report, call.correlation_id)
        or (signal and signal.cancel)
    ):
        return endings.cancelled(call.correlation_id)
    if call.deadline and call.deadline <= max(situation.now, signal.at if signal else 0):
        return endings.past_deadline()
    return None


def reason_to_refuse(situation: Situation) -> ErrorReport | None:
    """The fault that ends a frame in place of a step that it would otherwise take."""
    if situation.may_have_run:
        return endings.interrupted()
    if situation.has_run:
        return endings.not_repeated()
    if situation.is_forgotten:
        return endings.forgotten()
    if situation.crashes >= MAX_ATTEMPTS:
        return endings.abandoned()
    if situation.has_no_room:
        return endings.no_room()
    return endings.over_limit(situation.call, situation.steps)
