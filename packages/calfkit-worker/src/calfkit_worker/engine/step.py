"""One step of a frame: an input goes in, and the entry that records it comes out."""

from collections.abc import Callable
from functools import partial
from typing import Any

from calfkit_client.tracing import current_trace
from calfkit_core.budget import share
from calfkit_core.content.parts import retry_text_part, without_snapshots
from calfkit_core.content.state import State, copy_state
from calfkit_core.events import Deny
from calfkit_core.exceptions import NodeFaultError
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.run_events import ToolResultEvent
from calfkit_core.formats.wire import Decision, ReplyMessage, SignalMessage
from calfkit_core.values import json_value
from calfkit_worker.contract.actions import Answer, Batch, Request
from calfkit_worker.contract.context import (
    CalleeResult,
    MessageKind,
    SeamContext,
    StepServices,
    StepState,
    ToolCallResult,
)
from calfkit_worker.contract.node import Node
from calfkit_worker.contract.read_only import read_only
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Ending, Entry, Parked, Source, Terms
from calfkit_worker.engine.frame import Frame, state_change
from calfkit_worker.engine.permissions import check
from calfkit_worker.engine.seams import answer_fault, run_node
from calfkit_worker.engine.states import Input, Status
from calfkit_worker.user_code import is_failure


class Step:
    """Drafts one entry. It never changes the frame, so a step that is cut short leaves no trace."""

    def __init__(
        self,
        node: Node,
        frame: Frame,
        source: Source,
        services: StepServices,
        *,
        repeated: bool = False,
    ) -> None:
        call, is_new = frame.call, frame.status is Status.NEW
        self.step_state = StepState(
            node=node.name,
            call=call,
            services=services,
            memo=dict(frame.memo),
            spent=(call.spent if is_new else None) or frame.spent,
            budget=node.budget_for(call.budget),
            repeated=repeated,
            withholds_text=bool(call.withholds_text) or node.withholds_text(),
        )
        self._node = node
        self._frame = frame
        self._source = source
        self._state: State | None = frame.state() if is_new else None
        self._batch: dict[str, Request] | None = None
        self._sent: dict[str, Terms] = {}
        self._parked: dict[str, Parked] = {}
        self._answers: dict[str, Answer] = {}
        self._cancelled_at: float | None = None
        self._end: Ending | None = None

    async def take(self, message: Input | None, raise_if_cut_short: Callable[[], None]) -> Entry:
        """Take in the input, and run the node's body if that leaves nothing to wait for."""
        try:
            await self._receive(message)
            if len(self._frame.answers) + len(self._answers) == len(self._frame.batch):
                await self._advance(raise_if_cut_short)
        except BaseException as error:
            if not is_failure(error):
                raise
            self._batch, self._sent, self._parked = None, {}, {}
            minted = isinstance(error, NodeFaultError) and error.report
            self._fail(minted or self._node.describe(error))
        try:
            return self._entry()
        except (ValueError, TypeError) as error:
            afresh = Step(self._node, self._frame, self._source, self.step_state.services)
            self.step_state.events.clear()
            return afresh.halt(message, endings.unrecordable(str(error)))

    def queue(self) -> Entry:
        """Leave a new frame to wait for its key."""
        return self._entry().model_copy(update={"v": 2, "queued": True})

    def halt(self, message: Input | None, report: ErrorReport) -> Entry:
        """End the frame with a fault that no seam may recover from."""
        frame = self._frame
        if isinstance(message, ReplyMessage) and message.call_id in frame.sent:
            self._count(message)
            self._answers[message.call_id] = endings.NO_ANSWER
        elif isinstance(message, SignalMessage):
            self._answers = dict.fromkeys(frame.expired(message.at), endings.NO_ANSWER)
        if report.error_type == FaultTypes.RUN_CANCELLED:
            self._cancelled_at = frame.cancelled_at or self.step_state.services.now()
            # The caller hears at once. Inner frames answer only when their own callees have.
            if len(self._answers) < len(frame.sent) and not frame.call.is_root:
                return self._entry()
        if frame.end is None or frame.has_ended:
            self._fail(report)
        return self._entry()

    async def _receive(self, message: Input | None) -> None:
        frame = self._frame
        if isinstance(message, ReplyMessage) and message.call_id in frame.sent:
            self._count(message)
            request, report = frame.batch[message.call_id], message.report
            if request.takes_state and message.state_elided:
                report = report or endings.state_too_large(request)
            if report:
                await self._on_fault(message.call_id, report)
                return
            if request.takes_state and message.state:
                self._state = message.state
            self._settle(message.call_id, Answer(parts=message.parts))
        elif isinstance(message, SignalMessage):
            for call_id in frame.expired(message.at):
                await self._on_fault(call_id, endings.timed_out(frame.batch[call_id]))
            parked = frame.approvals().get(message.approval_id or "")
            if parked and message.decision:
                await self._dispatch(parked, [*frame.parked[parked].decisions, message.decision])

    async def _on_fault(self, call_id: str, report: ErrorReport) -> None:
        answer = Answer(report=self._stamped(report))
        if self._node.seams["on_callee_error"]:
            ctx = self._context("fault")
            ctx.failing_call = self._result(call_id, answer)
            answer = await answer_fault(self._node, ctx, self._stamped(report))
            if len(self._frame.batch) == 1:  # Siblings end in any order, so theirs are dropped.
                self._state = copy_state(ctx.state)
        self._settle(call_id, answer)

    async def _advance(self, raise_if_cut_short: Callable[[], None]) -> None:
        frame = self._frame
        answers = frame.answers | self._answers
        if report := endings.escalation(frame.batch, answers):
            self._fail(report)
            return
        faulted = any(answer.report for answer in answers.values())
        ctx = self._context("call" if not frame.has_run else "fault" if faulted else "return")
        outcome = await run_node(self._node, ctx, raise_if_cut_short)
        self._state = copy_state(ctx.state)
        self._answers = {}  # The body has seen them, so the journal need not.
        if isinstance(outcome, Batch):
            await self._open(outcome)
        elif outcome.report:
            self._fail(outcome.report)
        else:
            self._end = outcome

    async def _open(self, batch: Batch) -> None:
        id_of = partial(self._frame.callee_id, self._node.topics.input, self._frame.steps)
        calls = {id_of(place): call for place, call in enumerate(batch.calls)}
        self._batch = {call_id: request for call_id, (request, _) in calls.items()}
        for call_id, (_, answer) in calls.items():
            if answer is None:
                await self._dispatch(call_id, [])
            else:
                self._settle(call_id, answer)

    async def _dispatch(self, call_id: str, decisions: list[Decision]) -> None:
        request, now = self._requests()[call_id], self.step_state.services.now
        verdict = await check(self._node, call_id, request, decisions, now())
        if isinstance(verdict, Parked):
            self._parked[call_id] = verdict
        elif isinstance(verdict, Deny):
            reason = json_value(f"The call was denied. {verdict.reason or ''}".strip())
            self._settle(call_id, Answer(parts=[retry_text_part(reason)], denied=True))
        else:
            deadlines = self._frame.call.deadline, request.timeout and now() + request.timeout
            budget = None
            if self.step_state.budget and not request.tool:
                peers = [i for i, r in self._requests().items() if r.topic and not r.tool]
                budget = share(
                    self.step_state.budget, self.step_state.spent, len(peers), peers.index(call_id)
                )
            deadline = min(filter(None, deadlines), default=None)
            approved = True if decisions and decisions[-1].allow else None
            self._sent[call_id] = Terms(deadline=deadline, budget=budget, approved=approved)

    def _settle(self, call_id: str, answer: Answer) -> None:
        self._answers[call_id] = answer
        result = self._result(call_id, answer)
        if isinstance(result, ToolCallResult):
            is_peers_text = result.outcome == "success" and not self._requests()[call_id].tool
            is_withheld = is_peers_text and self.step_state.withholds_text
            self.step_state.note(
                ToolResultEvent,
                tool_call_id=result.call.tool_call_id,
                name=result.call.name,
                parts=[] if is_withheld else without_snapshots(result.shown),
                outcome=result.outcome,
            )

    def _count(self, reply: ReplyMessage) -> None:
        if reply.spent:
            self.step_state.spent += reply.spent

    def _fail(self, report: ErrorReport) -> None:
        self._end = Ending(report=self._stamped(report))

    def _stamped(self, report: ErrorReport) -> ErrorReport:
        node = self._node
        return endings.stamped(report, node.name, node.topics.input, self._frame.call)

    def _requests(self) -> dict[str, Request]:
        return self._frame.batch if self._batch is None else self._batch

    def _result(self, call_id: str, answer: Answer) -> CalleeResult:
        request = self._requests()[call_id]
        result = CalleeResult(
            frame_id=call_id,
            target_topic=request.topic,
            tag=request.tag,
            parts=answer.parts or [],
            fault=answer.report,
            handled=answer.report is not None and answer.parts is not None,
        )
        if request.tool_call is None:
            return result
        return ToolCallResult(**vars(result), call=request.tool_call, denied=bool(answer.denied))

    def _context(self, kind: MessageKind) -> SeamContext:
        frame, call = self._frame, self._frame.call
        answers = frame.answers | self._answers
        body = json_value(call.body) if isinstance(call.body, dict | list) else call.body
        return self._node.context_type(
            state=copy_state(self._state or frame.state()),
            deps=read_only(call.deps),
            resources=self.step_state.services.resources,
            payload=self._node.payload(body),
            route=call.route if kind == "call" else None,
            delivery_kind=kind,
            callee_results=[self._result(i, answers[i]) for i in frame.batch if i in answers],
            node_id=self._node.name,
            correlation_id=call.correlation_id,
            emitter_node_id=call.emitter_node_id,
            awaiting_reply=call.reply_to is not None,
            _step=self.step_state,
        )

    def _entry(self) -> Entry:
        frame, step = self._frame, self.step_state
        change: dict[str, Any] = state_change(frame, self._state) if self._state else {}
        # An older worker would send such a call unmarked, and its tool would fault the run.
        needs_approval = any(request.needs_approval for request in (self._batch or {}).values())
        return Entry(
            v=2 if needs_approval else 1,
            frame_id=frame.call.frame_id,
            step=frame.steps,
            source=self._source,
            call=None if frame.steps else frame.call.model_copy(update={"state": None}),
            memo=None if step.memo == frame.memo else step.memo,
            spent=None if step.spent is frame.spent else step.spent,
            batch=self._batch,
            sent=self._sent or None,
            parked=self._parked or None,
            answers=self._answers or None,
            cancelled_at=self._cancelled_at,
            end=self._end,
            trace=current_trace(),
            **change,
        )
