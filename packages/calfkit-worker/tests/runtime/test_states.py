from itertools import product

import pytest

from calfkit.models import TextPart
from calfkit_core.events import PermissionRequest
from calfkit_core.formats.wire import CallMessage
from calfkit_worker.contract.actions import Answer, Request
from calfkit_worker.engine.entries import Ending, Entry, Parked, Terms
from calfkit_worker.engine.frame import CANCEL_MEMORY, Frame
from calfkit_worker.engine.states import TRANSITIONS, IllegalMoveError, Move, Status, Wait, after
from calfkit_worker.engine.timers import Timer, timers_of

CALLS = {"batch": dict.fromkeys("ab", Request(topic="tool")), "sent": {"a": Terms(deadline=50)}}
PARKED = {"parked": {"b": Parked(request=PermissionRequest("approval", "pay"), expires=70)}}
DONE = {"end": Ending(parts=[TextPart("Done.")])}


def frame_after(*changes):
    frame = Frame(CallMessage(correlation_id="run", frame_id="frame", deadline=100))
    for step, change in enumerate(changes):
        frame.apply(Entry(frame_id="frame", step=step, source=("input", 0), **change))
    return frame


def test_every_unlisted_move_raises():
    unlisted = [(s, m) for s, m in product(Status, Move) if m not in TRANSITIONS[s]]
    assert (Status.CLOSED, Move.CALL) in unlisted
    for status, move in unlisted:
        with pytest.raises(IllegalMoveError, match=f"{status.name} cannot {move.name}"):
            after(status, move)


@pytest.mark.parametrize(
    "changes", [(DONE, CALLS), (DONE, DONE), (CALLS, {"queued": True}), ({"answers": {}},)]
)
def test_a_frame_refuses_an_entry_that_cannot_follow(changes):
    with pytest.raises(IllegalMoveError):
        frame_after(*changes)


def test_a_frame_that_waits_for_its_key_has_an_entry_but_has_not_run():
    frame = frame_after({"queued": True})
    assert (frame.status, frame.steps, frame.has_run) == (Status.WAITING, 1, False)
    assert frame.waits() == {(Wait.KEY, "")}


def test_timers_follow_from_the_frame():
    waiting = CALLS | PARKED
    assert set(timers_of(frame_after(waiting))) == {Timer(50), Timer(70, "approval"), Timer(100)}
    answered = frame_after(waiting, {"answers": {"a": Answer()}})
    assert set(timers_of(answered)) == {Timer(70, "approval"), Timer(100)}
    cancelled = frame_after(waiting, {"cancelled_at": 10})
    assert set(timers_of(cancelled)) == {Timer(50), Timer(10 + CANCEL_MEMORY)}
    assert timers_of(frame_after(waiting, DONE)) == []
