"""Folds a run's rows into its frames and calls. Their order and repeats make no difference."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from calfkit_core.budget import Spend
from calfkit_core.formats.run_rows import Callee, CallOutcome, RunRow
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.formats.wire import RunStart


@dataclass(eq=False)
class ApprovalHistory:
    id: str
    asked_in: RunRow
    decided_in: RunRow | None = None

    @property
    def is_edited(self) -> bool:
        return bool(self.decided_in and self.decided_in.decided and self.decided_in.decided.edited)


@dataclass(eq=False)
class CallHistory:
    id: str
    callee: Callee
    made_in: RunRow
    sent_in: list[RunRow] = field(default_factory=list)
    """More than one if it was resumed."""
    approvals: dict[str, ApprovalHistory] = field(default_factory=dict)
    is_parked: bool = False
    deferred_in: RunRow | None = None
    heard_in: RunRow | None = None
    outcome: CallOutcome | None = None
    frames: "list[FrameHistory]" = field(default_factory=list)
    """Its callee, and those that it was handed off to. A tool that simply answers has none."""


@dataclass(eq=False)
class FrameHistory:
    rows: list[RunRow]
    calls: dict[str, CallHistory] = field(default_factory=dict)
    batch: list[CallHistory] = field(default_factory=list)

    @property
    def last(self) -> RunRow:
        return self.rows[-1]

    @property
    def awaited(self) -> list[CallHistory]:
        last = self.last
        is_past_them = last.end or last.handoff or last.pause
        return [] if is_past_them else [call for call in self.batch if call.outcome is None]


@dataclass(eq=False)
class RunHistory:
    """One start under a correlation id. Each agent of a chain has a start of its own."""

    start: RunStart
    frames: list[FrameHistory]
    """The first agent's, and one more for each handoff."""
    is_erased: bool = False
    is_given_up: bool = False
    """It failed, and has since been cancelled, or its conversation has gone on."""

    @property
    def last(self) -> RunRow:
        return self.frames[-1].last

    def waiting_for(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(_waits_of(self.frames[-1])))

    def spent(self) -> Spend:
        return _spent_by(self.frames[-1])


def histories_of(rows: Iterable[RunRow]) -> list[RunHistory]:
    """Give the starts of one correlation id, oldest first, but for those that were made again."""
    steps: dict[object, dict[object, RunRow]] = defaultdict(dict)
    for row in sorted(rows, key=_rank_of):
        steps[row.start, row.node, row.frame_id][row.attempt, row.step] = row
    roots: dict[RunStart, list[FrameHistory]] = defaultdict(list)
    callees: dict[str | None, list[FrameHistory]] = defaultdict(list)
    for frame in (_frame_of(list(each.values())) for each in steps.values()):
        start = frame.last.start
        (roots[start] if start else callees[frame.last.call_id]).append(frame)
    latest = {(start.agent, start.frame_id): start for start in roots}
    unvisited = [frame for start in latest.values() for frame in roots[start]]
    while unvisited:
        for call in unvisited.pop().calls.values():
            call.frames = callees.pop(call.id, [])
            unvisited += call.frames
    starts = sorted(latest.values(), key=lambda start: (start.at, start.agent, start.frame_id))
    return [RunHistory(start, roots[start]) for start in starts]


def name_of(callee: Callee) -> str:
    return _kind_and_name(callee)[1]


def _describe(callee: Callee) -> str:
    return " ".join(_kind_and_name(callee))


def _kind_and_name(callee: Callee) -> tuple[str, str]:
    node = NodeTopics.containing(callee.topic or "")
    if node and node.kind not in ("tool", "toolbox"):
        return node.kind, node.name
    name = callee.name or (node and node.name)
    return ("tool", name) if name else ("topic", str(callee.topic))


def _rank_of(row: RunRow) -> tuple[float, ...]:
    """Orders the rows of one line of handoffs. A step's decision outranks word that it began."""
    started, timing = row.start.at if row.start else 0, row.timing
    return started, row.attempt or 0, row.handoffs or 0, row.step, timing.ended or 0, timing.began


def _frame_of(rows: list[RunRow]) -> FrameHistory:
    frame = FrameHistory(rows)
    for row in rows:
        if row.batch is not None:
            frame.batch = [CallHistory(i, callee, row) for i, callee in row.batch.items()]
            frame.calls |= {call.id: call for call in frame.batch}
        for call_id in {*(row.sent or ()), *(row.parked or ()), *(row.heard or ())}:
            if call := frame.calls.get(call_id):
                _update(call, row)
        for call in filter(None, map(frame.calls.get, row.deferred or ())):
            call.deferred_in = call.deferred_in or row
    return frame


def _update(call: CallHistory, row: RunRow) -> None:
    if call.outcome and call.id in (row.heard or ()):
        return  # A resume tells again of every answer.
    call.outcome = (row.heard or {}).get(call.id)
    call.heard_in = row if call.outcome else None
    call.is_parked = call.id in (row.parked or ())
    if row.decided and (approval := call.approvals.get(row.decided.approval_id)):
        approval.decided_in = row
    if approval_id := (row.parked or {}).get(call.id):
        call.approvals.setdefault(approval_id, ApprovalHistory(approval_id, row))
    if call.id in (row.sent or ()) and call.id not in (row.deferred or ()):
        call.sent_in.append(row)
        call.deferred_in = None


def _waits_of(frame: FrameHistory) -> Iterator[str]:
    last = frame.last
    if last.handoff:
        yield _describe(Callee(topic=last.handoff))
    if last.queued:
        yield f"its turn at {last.node}"
    if last.pause:
        yield f"retry of {last.node}"
    if last.sleeps_until:
        yield f"sleep of {last.node}"
    for call in frame.awaited:
        if call.is_parked:
            yield f"approval of {call.callee.name}"
        else:
            yield _describe(call.callee)
            if call.deferred_in:
                yield f"outside answer to {name_of(call.callee)}"
            yield from _waits_of(call.frames[-1]) if call.frames else ()


def _spent_by(frame: FrameHistory) -> Spend:
    """A frame counts what a callee spent only once that has answered."""
    unanswered = (call.frames[-1] for call in frame.awaited if call.frames)
    return sum(map(_spent_by, unanswered), frame.last.spent or Spend())
