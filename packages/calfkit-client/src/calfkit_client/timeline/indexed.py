"""Puts a run's steps together from its rows in the index. They hold none of its words."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

from calfkit_client.index.history import (
    ApprovalHistory,
    CallHistory,
    FrameHistory,
    RunHistory,
    name_of,
)
from calfkit_client.timeline.streamed import steps_of
from calfkit_client.timeline.tree import Branch
from calfkit_core.formats.run_events import StepEvent
from calfkit_core.formats.run_rows import Callee, RunRow


def outline_of(run: RunHistory, events: Iterable[tuple[float, StepEvent]] = ()) -> list[Branch]:
    """Give the agents that held the run in turn. Events add the steps that only streamed."""
    return _Builder(run, events).agents()


class _Builder:
    def __init__(self, run: RunHistory, events: Iterable[tuple[float, StepEvent]]) -> None:
        self._run = run
        self._events: dict[str, list[tuple[float, StepEvent]]] = defaultdict(list)
        for at, event in events:
            self._events[event.frame_id].append((self._offset(at), event))

    def agents(self) -> list[Branch]:
        agents = list(map(self._agent, self._run.frames))
        first = agents[0]
        first.seconds = None if first.seconds is None else first.seconds + first.at
        first.at = 0
        return agents

    def _agent(self, frame: FrameHistory) -> Branch:
        last, at = frame.last, self._offset(frame.rows[0].timing.arrived)
        agent = Branch("agent", last.node, at, steps=self._steps(frame), source=frame.rows[0])
        if last.end or last.handoff:
            agent.seconds = max(self._offset(last.timing.latest) - at, 0)
        return agent

    def _steps(self, frame: FrameHistory) -> list[Branch]:
        streamed = steps_of(self._events[frame.last.frame_id])
        reasons = [step.text for step in streamed if step.kind == "handoff"]
        steps: list[Branch] = []
        turns, failures, earlier = 0, 0, frame.rows[0]
        for row in frame.rows:
            ended = self._offset(row.timing.latest)
            if row.attempt != earlier.attempt:
                steps.append(Branch("resume", row.node, ended, source=row))
                failures = 0
            turns += bool(row.own_spend and row.own_spend.turns and not row.pause)
            if step := self._step(frame, row, turns, failures):
                steps.append(step)
            failures, earlier = row.pause.attempt if row.pause else 0, row
            steps += [self._call(frame.calls[call_id]) for call_id in row.batch or ()]
            if row.handoff:
                target = name_of(Callee(topic=row.handoff))
                reason = next(iter(reasons), None)
                steps.append(Branch("handoff", target, ended, text=reason, source=row))
            if row.end and row is not frame.last:
                error_type, message = row.end.error_type or "", row.end.error_message
                steps.append(Branch("fault", error_type, ended, text=message, source=row))
        # A coding agent runs its own tools, within a step.
        wanted = ("message", "gate") if frame.calls else ("message", "gate", "call")
        for extra in (step for step in streamed if step.kind in wanted):
            steps.insert(_place_of(extra, steps), extra)
        return steps

    def _step(self, frame: FrameHistory, row: RunRow, turns: int, failures: int) -> Branch | None:
        timing, own, pause = row.timing, row.own_spend, row.pause
        step = Branch(
            "step",
            row.node,
            self._offset(timing.began),
            seconds=timing.ended and max(timing.ended - timing.began, 0),
            usage=own.usage if own else None,
            attempts=failures + (timing.attempts or 1),
            outcome=row.end.status if row.end and row.end.status != "completed" else None,
            source=row,
        )
        if row.queued:
            return Branch("queue", row.node, step.at, source=row)
        if row.sleeps_until:
            step.kind, step.seconds = "sleep", max(row.sleeps_until - timing.latest, 0)
        elif pause:
            step.kind, step.attempts, step.text = "retry", pause.attempt, pause.reason
            step.args = {"delay": round(max(pause.due - timing.latest, 0), 3)}
        elif own and own.turns:
            step.kind, step.name = "turn", str(turns)
        elif step.outcome and (frame.calls or step.outcome == "cancelled") and not failures:
            return None  # It only passes on what became of its calls.
        elif timing.ended and row.batch is None and not (row.end or row.handoff):
            return None  # It only heard of one of several calls.
        return step

    def _call(self, call: CallHistory) -> Branch:
        made, heard = call.made_in.timing.latest, call.heard_in
        if call.callee.takes_over:
            agents = [self._agent(frame) for frame in call.frames]
            target = name_of(call.callee)
            return Branch("handoff", target, self._offset(made), steps=agents, source=call)
        name = call.callee.name or call.callee.topic or "?"
        branch = Branch("call", name, self._offset(made), outcome=call.outcome, source=call)
        branch.attempts = len(call.sent_in) or 1
        if heard:
            sent = call.sent_in[-1].timing.latest if call.sent_in else made
            branch.seconds = max(heard.timing.arrived - sent, 0)
        branch.steps = [self._approval(each, name) for each in call.approvals.values()]
        for frame in call.frames:
            if frame.last.kind == "agent":
                branch.steps.append(self._agent(frame))
            else:
                steps = self._steps(frame)
                branch.steps += [step for step in steps if step.kind in ("retry", "queue", "sleep")]
                branch.attempts += max((step.attempts for step in steps), default=1) - 1
        if call.deferred_in:
            at = self._offset(call.deferred_in.timing.arrived)
            branch.steps.append(Branch("defer", name, at, source=call))
        return branch

    def _approval(self, approval: ApprovalHistory, name: str) -> Branch:
        asked, row = approval.asked_in.timing.latest, approval.decided_in
        branch = Branch("approval", name, self._offset(asked), text=approval.id, source=approval)
        if row and (decided := row.decided):
            at = decided.at or row.timing.arrived
            branch.seconds, branch.by = max(at - asked, 0), decided.by
            branch.decided_at = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
            branch.outcome = "allowed" if decided.allowed else "denied"
        return branch

    def _offset(self, time: float) -> float:
        return max(time - self._run.start.at, 0)


def _place_of(extra: Branch, steps: list[Branch]) -> int:
    """An event is sent once its step is journaled, so it goes by the step and not by the calls."""
    begun = [
        n for n, s in enumerate(steps) if s.kind in ("turn", "step") and s.at <= extra.at + 1e-3
    ]
    place = begun[-1] + 1 if begun else 0
    while place < len(steps) and steps[place].kind in (extra.kind, "message", "gate"):
        place += 1
    return place
