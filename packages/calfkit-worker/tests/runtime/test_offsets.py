from hypothesis import given, settings
from hypothesis import strategies as st

from calfkit_worker.engine.entries import Position
from calfkit_worker.store.offsets import OffsetTracker

LOGS = st.lists(st.integers(0, 60), unique=True, max_size=25).map(sorted)
MOVES = st.lists(
    st.tuples(
        st.sampled_from(["read", "read", "start", "finish", "finish", "stop", "crash"]),
        st.integers(0, 30),
    ),
    min_size=20,
    max_size=120,
)


def restored(tracker):
    return OffsetTracker(Position.model_validate_json(tracker.position().model_dump_json()))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(LOGS, MOVES)
def test_whatever_the_order_a_restore_admits_exactly_the_unfinished(log, moves):
    tracker = OffsetTracker(Position(next=0))
    unread, admitted, running, finished = list(log), [], set(), set()
    starts, crashes = dict.fromkeys(log, 0), dict.fromkeys(log, 0)
    for move, choice in moves:
        offset = admitted[choice % len(admitted)] if admitted else None
        resumed_at = tracker.resume_at
        if move == "read" and unread:
            offset = unread.pop(0)
            assert tracker.admit(offset, 1000 + offset) == (offset not in finished)
            if offset not in finished:
                admitted.append(offset)
                assert tracker.attempts(offset) == (starts[offset], crashes[offset])
        elif move == "start" and admitted and offset not in running:
            tracker.start(offset)
            running.add(offset)
            starts[offset] += 1
        elif move == "finish" and admitted:
            tracker.finish(offset)
            admitted.remove(offset)
            running.discard(offset)
            finished.add(offset)
        elif move in ("stop", "crash"):
            for offset in running:
                crashes[offset] += move == "crash"
                if move == "stop":
                    tracker.forgive_crash(offset)
            tracker, admitted, running = restored(tracker), [], set()
            unread = [offset for offset in log if offset >= tracker.resume_at]
        assert tracker.resume_at >= resumed_at
        assert {offset for offset in log if offset < tracker.resume_at} <= finished
        assert {offset for offset in log if tracker.is_finished(offset)} == finished
        assert finished.isdisjoint(tracker.position().open or ())


def test_one_slow_record_does_not_make_the_position_grow():
    tracker = OffsetTracker(Position(next=0))
    for offset in range(10_000):
        tracker.admit(offset, offset)
        if offset != 5:
            tracker.finish(offset)
    assert (tracker.resume_at, list(tracker.position().open)) == (5, [5])


def test_a_record_that_retention_removed_is_not_waited_for():
    tracker = OffsetTracker(Position(next=10, open={3: (1, 1), 8: (0, 0)}))
    assert tracker.admit(8, 1)
    tracker.finish(8)
    assert tracker.resume_at == 10


def test_a_log_that_began_again_is_read_from_its_new_records():
    tracker = OffsetTracker(Position(next=50, newest=2000))
    assert not tracker.admit(0, 1999)
    assert tracker.admit(1, 2001)
    assert tracker.resume_at == 1
