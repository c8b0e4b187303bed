"""Puts a run together from its rows in the index, and the records that they lead to."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import aclosing
from datetime import UTC, datetime

from calfkit_cli.operate.trace.streamed import steps_of
from calfkit_cli.operate.trace.tree import Branch, Trace
from calfkit_cli.output.terminal import note
from calfkit_client.connection import Connection
from calfkit_client.index.contents import Contents
from calfkit_client.index.history import (
    ApprovalHistory,
    CallHistory,
    FrameHistory,
    RunHistory,
    describe,
)
from calfkit_client.index.run_info import info_of
from calfkit_client.runs.catalog import why_not_resumable
from calfkit_core.content.parts import text_of
from calfkit_core.faults import ErrorReport, render_fault_for_model
from calfkit_core.formats.run_events import StepEvent
from calfkit_core.formats.run_rows import Callee, RunRow
from calfkit_core.formats.topics import EPHEMERAL_INBOX


async def read_traces(connection: Connection, run_id: str) -> list[Trace]:
    """Give one trace, or in a chain one for each agent."""
    runs = await connection.index.histories(run_id)
    if is_erased := any(run.is_erased for run in runs):
        note("Its conversation has been erased, so no text is shown.")
    async with aclosing(Contents(connection.transport, run_id, is_erased=is_erased)) as contents:
        now = connection.transport.now()
        traces = [await _Builder(run, contents).trace(now) for run in runs]
    if unread := sorted(t for t in contents.unread if not t.startswith(EPHEMERAL_INBOX)):
        named = ", ".join(map(connection.namespace.topic, unread))
        note(f"Some text is left out, since these are gone or may not be read: {named}")
    return traces


class _Builder:
    def __init__(self, run: RunHistory, contents: Contents) -> None:
        self._run = run
        self._contents = contents
        self._events: dict[str, list[tuple[float, StepEvent]]] = defaultdict(list)

    async def trace(self, now: float) -> Trace:
        run, info, contents = self._run, info_of(self._run), self._contents
        for at, event in await contents.events(list(_rows_under(run.frames))):
            self._events[event.frame_id].append((self._offset(at), event))
        prompt = await contents.prompt(run)
        agents = [await self._agent(frame) for frame in run.frames]
        agents[0].at = 0
        answer = await contents.answer(run)
        fault = None
        if info.error_type:
            brief = ErrorReport(error_type=info.error_type, message=info.error_message or "")
            fault = answer if isinstance(answer, ErrorReport) else brief
        return Trace(
            correlation_id=info.correlation_id,
            status=info.status,
            started=run.start.at,
            seconds=(info.ended_at - info.started_at).total_seconds() if info.ended_at else None,
            agents=agents,
            spent=spent if (spent := run.spent()).turns else None,
            output=text_of(answer) if isinstance(answer, list) and not fault else None,
            fault=fault,
            prompt=prompt,
            waiting_for=info.waiting_for,
            can_resume=info.status == "failed" and not why_not_resumable(run, now),
        )

    async def _agent(self, frame: FrameHistory) -> Branch:
        last, at = frame.last, self._offset(frame.rows[0].timing.arrived)
        agent = Branch("agent", last.node, at, steps=await self._steps(frame))
        if last.end or last.handoff:
            agent.seconds = max(self._offset(last.timing.latest) - at, 0)
        return agent

    async def _steps(self, frame: FrameHistory) -> list[Branch]:
        streamed = steps_of(self._events[frame.last.frame_id])
        reasons = [step.text for step in streamed if step.kind == "handoff"]
        steps: list[Branch] = []
        turns, failures, earlier = 0, 0, frame.rows[0]
        for row in frame.rows:
            ended = self._offset(row.timing.latest)
            if row.attempt != earlier.attempt:
                steps.append(Branch("resume", row.node, ended))
                failures = 0
            turns += bool(row.own_spend and row.own_spend.turns and not row.pause)
            if step := self._step(frame, row, turns, failures):
                steps.append(step)
            failures, earlier = row.pause.attempt if row.pause else 0, row
            steps += [await self._call(frame.calls[call_id]) for call_id in row.batch or ()]
            if row.handoff:
                target = describe(Callee(topic=row.handoff)).partition(" ")[2]
                steps.append(Branch("handoff", target, ended, text=next(iter(reasons), None)))
            if row.end and row is not frame.last:
                error_type, message = row.end.error_type or "", row.end.error_message
                steps.append(Branch("fault", error_type, ended, text=message))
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
        )
        if row.queued:
            return Branch("queue", row.node, step.at)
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

    async def _call(self, call: CallHistory) -> Branch:
        made, heard = call.made_in.timing.latest, call.heard_in
        if call.callee.takes_over:
            agents = [await self._agent(frame) for frame in call.frames]
            target = describe(call.callee).partition(" ")[2]
            return Branch("handoff", target, self._offset(made), steps=agents)
        request, result = await self._contents.arguments(call), await self._contents.result(call)
        name = call.callee.name or (request and request.name) or call.callee.topic or "?"
        branch = Branch("call", name, self._offset(made), outcome=call.outcome)
        branch.args = request.shown_args if request else None
        branch.attempts = len(call.sent_in) or 1
        if heard:
            sent = call.sent_in[-1].timing.latest if call.sent_in else made
            branch.seconds = max(heard.timing.arrived - sent, 0)
        if result is not None:
            branch.text = (
                render_fault_for_model(result)
                if isinstance(result, ErrorReport)
                else text_of(result)
            )
        branch.steps = [await self._approval(each, name) for each in call.approvals.values()]
        for frame in call.frames:
            if frame.last.kind == "agent":
                branch.steps.append(await self._agent(frame))
            else:
                steps = await self._steps(frame)
                branch.steps += [step for step in steps if step.kind in ("retry", "queue", "sleep")]
                branch.attempts += max((step.attempts for step in steps), default=1) - 1
        if call.deferred_in:
            branch.steps.append(
                Branch("defer", name, self._offset(call.deferred_in.timing.arrived))
            )
        return branch

    async def _approval(self, approval: ApprovalHistory, name: str) -> Branch:
        asked, row = approval.asked_in.timing.latest, approval.decided_in
        branch = Branch("approval", name, self._offset(asked), text=approval.id)
        if row and (decided := row.decided):
            at = decided.at or row.timing.arrived
            branch.seconds, branch.by = max(at - asked, 0), decided.by
            branch.decided_at = datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
            branch.outcome = "allowed" if decided.allowed else "denied"
            if decided.edited:
                decision = await self._contents.decision(approval)
                branch.args = decision.args if decision else "…"
        return branch

    def _offset(self, time: float) -> float:
        return max(time - self._run.start.at, 0)


def _rows_under(frames: list[FrameHistory]) -> Iterator[RunRow]:
    for frame in frames:
        yield from frame.rows
        for call in frame.calls.values():
            yield from _rows_under(call.frames)


def _place_of(extra: Branch, steps: list[Branch]) -> int:
    """An event is sent once its step is journaled, so it goes by the step and not by the calls."""
    begun = [
        n for n, s in enumerate(steps) if s.kind in ("turn", "step") and s.at <= extra.at + 1e-3
    ]
    place = begun[-1] + 1 if begun else 0
    while place < len(steps) and steps[place].kind in (extra.kind, "message", "gate"):
        place += 1
    return place
