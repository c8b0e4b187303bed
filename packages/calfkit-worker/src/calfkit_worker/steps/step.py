"""One step of a frame: an input goes in, and the entry that records it comes out."""

from collections.abc import Callable
from copy import copy
from functools import partial

from calfkit_core.content.parts import retry_text_part, without_snapshots
from calfkit_core.content.state import copy_state
from calfkit_core.events import Deny
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.run_events import ProgressEvent, ToolResultEvent
from calfkit_core.formats.wire import CallMessage, Decision, ReplyMessage, SignalMessage
from calfkit_core.limits import FAILED_FRAME_MEMORY
from calfkit_core.values import json_value
from calfkit_worker.contract.actions import Answer, Batch
from calfkit_worker.contract.context import (
    MessageKind,
    SeamContext,
    StepServices,
    StepState,
    ToolCallResult,
    result_of,
)
from calfkit_worker.contract.node import Node
from calfkit_worker.engine import endings, shares, turns
from calfkit_worker.engine.entries import Ending, Entry, Parked, Retrying, Rewind, Sleeping, Source
from calfkit_worker.engine.frame import Frame, rewind_between
from calfkit_worker.engine.states import Input
from calfkit_worker.steps.contexts import context_of
from calfkit_worker.steps.draft import Draft
from calfkit_worker.steps.permissions import Said, check, hear
from calfkit_worker.steps.publishing import with_plain_record
from calfkit_worker.steps.retries import Throttle, Try
from calfkit_worker.steps.seams import Outcome, answer_fault, run_node
from calfkit_worker.user_code import is_failure


class Step:
    def __init__(
        self,
        node: Node,
        frame: Frame,
        source: Source,
        services: StepServices,
        *,
        repeated: bool = False,
        begins_turn: bool = False,
    ) -> None:
        self._node = node
        self._frame = frame
        self._source = source
        self._draft = Draft(node, frame, source)
        if begins_turn:
            self._draft.begin_turn()
        self.step_state = StepState(
            node=node.name,
            call=frame.call,
            services=services,
            memo=dict(frame.memo),
            spent=self._draft.spent,
            budget=node.budget_for(frame.call.budget),
            repeated=repeated,
            withholds_text=bool(frame.call.withholds_text) or node.withholds_text(),
        )

    async def take(
        self, message: Input | None, throttle: Throttle, raise_if_cut_short: Callable[[], None]
    ) -> Entry:
        """Take in the input, and run the node's body if that leaves nothing to wait for."""
        frame = self._frame
        try:
            await self._receive(message)
            if len(frame.answers) + len(self._draft.answers) == len(frame.batch):
                body = Try(self._node, frame, throttle, self.step_state.services.now)
                await self._advance(body, raise_if_cut_short)
        except BaseException as error:
            if not is_failure(error):
                raise
            self._fail(self._node.report_of(error))
        try:
            return self._draft.entry()
        except (ValueError, TypeError) as error:
            self._draft = Draft(self._node, frame, self._source)
            self.step_state.events.clear()
            return self.halt(message, endings.unrecordable(str(error)), may_resume=False)

    def queue(self) -> Entry:
        """Leave a new frame to wait for its key."""
        self._draft.queued = True
        return self._draft.entry()

    def fill(self, call: CallMessage) -> Entry:
        """Give a frame that has waited for its key what `prompt_from` made of its record."""
        self._draft.call, self._draft.prompted = call, True
        return self._draft.entry()

    def postpone(self) -> Entry:
        """Leave a frame to sleep until its call's delay is over."""
        self._draft.sleep = Sleeping(until=self._frame.call.not_before or 0)
        return self._draft.entry()

    def finish(self, ending: Ending) -> Entry:
        """End a frame that needs nothing more of its node's body."""
        self._draft.end = ending
        return self._draft.entry()

    def halt(self, message: Input | None, report: ErrorReport, *, may_resume: bool = True) -> Entry:
        """End the frame with a fault that no seam may recover from."""
        frame, draft = self._frame, self._draft
        is_cancel = report.error_type == FaultTypes.RUN_CANCELLED
        if isinstance(message, ReplyMessage) and frame.is_answered_by(message):
            draft.note(message)
        elif isinstance(message, SignalMessage) and is_cancel:
            draft.answers = dict.fromkeys(frame.expired(message.at), endings.NO_ANSWER)
        draft.deferred = frame.deferred_by(message)
        if is_cancel:  # No worker holds a deferred call, so none would answer it.
            draft.answers = (
                dict.fromkeys(frame.deferred | draft.deferred, endings.NO_ANSWER) | draft.answers
            )
        if (is_cancel and not frame.call.conversation) or not may_resume:
            draft.answers = dict.fromkeys(draft.answers, endings.NO_ANSWER)
        if is_cancel:
            draft.cancelled_at = frame.cancelled_at or self.step_state.services.now()
            # The caller hears at once. Inner frames answer only when their own callees have.
            if len(draft.answers) < len(frame.sent) and not frame.call.is_root:
                return draft.entry()
        if frame.end is None or frame.has_ended:
            self._fail(report, may_resume=may_resume and not (is_cancel or frame.has_ended))
        return draft.entry()

    async def _receive(self, message: Input | None) -> None:
        frame = self._frame
        if isinstance(message, ReplyMessage) and frame.is_answered_by(message):
            answer = self._draft.note(message)
            self.step_state.spent = self._draft.spent
            if not answer.wants_budget:  # Which is settled when the whole batch has answered.
                await self._hear(message.call_id or "", answer)
        elif isinstance(message, SignalMessage):
            self._draft.asleep, self._draft.deferred = message.asleep, frame.deferred_by(message)
            for call_id in frame.expired(message.at):
                await self._hear(call_id, Answer(report=endings.timed_out(frame.batch[call_id])))
            parked = frame.decided_by(message)
            if parked and message.decision:
                await self._decided(parked, message.decision)

    async def _decided(self, call_id: str, decision: Decision) -> None:
        request, parked = self._frame.batch[call_id], self._frame.parked[call_id]
        heard = await hear(self._node, request, parked, decision, self.step_state.services)
        if isinstance(heard, Deny):
            return self._deny(call_id, heard)
        said, edited = heard
        if edited:
            self._draft.edited[call_id] = edited
        return await self._dispatch(call_id, said)

    async def _hear(self, call_id: str, answer: Answer) -> None:
        if answer.report is None:
            return self._settle(call_id, answer)
        report = self._with_origin(answer.report)
        answer = answer.model_copy(update={"report": report})
        if self._node.seams["on_callee_error"] and not self._frame.batch[call_id].hands_over:
            self._draft.answers.pop(call_id, None)  # The seam sees it as the failing call alone.
            ctx = self._context("fault")
            ctx.failing_call = result_of(call_id, self._frame.batch[call_id], answer)
            handled = await answer_fault(self._node, ctx, report)
            answer = handled.model_copy(update={"resume_at": answer.resume_at})
            if len(self._frame.batch) == 1:  # Siblings end in any order, so theirs are dropped.
                self._draft.state = copy_state(ctx.state)
        return self._settle(call_id, answer)

    async def _advance(self, body: Try, raise_if_cut_short: Callable[[], None]) -> None:
        frame = self._frame
        if await self._lend():
            return None
        answers = frame.answers | self._draft.answers
        if report := endings.escalation(frame.batch, answers):
            return self._fail(report)
        if handed := turns.answer_of_successor(frame.batch, answers):
            return await self._pass_on(handed)
        if frame.call.relays_to:
            return await self._open(turns.hand_over(self._node.topics.input))
        faulted = any(answer.report for answer in answers.values())
        ctx = self._context("call" if not frame.has_run else "fault" if faulted else "return")
        if not frame.has_run and (passed := turns.to_last_speaker(self._node, ctx)):
            return await self._conclude(passed, ctx)
        outcome = body.held_back() or await run_node(self._node, ctx, body, raise_if_cut_short)
        if isinstance(outcome, Retrying):
            return self._try_later(outcome)
        if isinstance(outcome, Ending):
            outcome = await with_plain_record(self._node, ctx, outcome, None)
        return await self._conclude(outcome, ctx)

    async def _pass_on(self, handed: Answer) -> None:
        """End with the output of the node that took the run over."""
        ending = Ending(parts=handed.parts or [])
        ending = await with_plain_record(self._node, self._context("return"), ending, handed)
        if ending.report:
            self._fail(ending.report)
        else:
            self._draft.end = ending

    async def _lend(self) -> bool:
        """Find more budget for the consults that want it. Return whether that ends the step."""
        node, frame, draft = self._node, self._frame, self._draft
        answers = frame.answers | draft.answers
        wanting = {i: answers[i] for i in frame.batch if answers[i].wants_budget}
        if wanting and not shares.is_lost(answers):
            if budgets := shares.lent(node, frame.call, draft.spent, len(wanting)):
                draft.lend(wanting, budgets)
                return True
            report = endings.escalation(frame.batch, answers)
            if report and shares.may_ask(node, frame.call, draft.spent):
                self._fail(report, wants_budget=True)
                return True
        for call_id, answer in wanting.items():
            await self._hear(call_id, answer.model_copy(update={"wants_budget": None}))
        return False

    async def _conclude(self, outcome: Outcome, ctx: SeamContext) -> None:
        given = self._draft
        given.spent = self.step_state.spent
        if isinstance(outcome, Ending) and outcome.report:
            self._node.record_fault(ctx)
            # The fault shows the state that the body left. A resume needs what the body was given,
            # and so does a conversation, which must not keep an answer that was rejected.
            rewind = None
            if not self._frame.call.conversation:
                left = copy_state(ctx.state)
                rewind = rewind_between(left, given.state or self._frame.state())
                given.state = left
            is_short = outcome.report.error_type == FaultTypes.BUDGET_EXCEEDED and shares.is_short(
                self._node, self._frame.call, given.spent
            )
            return self._fail(outcome.report, rewind=rewind, wants_budget=is_short)
        left = copy_state(ctx.state)
        self._draft = draft = copy(given)
        # The body has seen the answers, so the journal need not.
        draft.state, draft.memo, draft.answers = left, self.step_state.memo, {}
        if (
            isinstance(outcome, Ending)
            and outcome.handoff
            and turns.stays_open(self._node, self._frame.call)
        ):
            outcome = turns.hand_over(outcome.handoff)
        if isinstance(outcome, Ending):
            draft.end = outcome
            return None
        if isinstance(outcome, Sleeping):
            draft.sleep = outcome
            return None
        try:
            return await self._open(outcome)
        except BaseException:
            self._draft = given
            raise

    def _try_later(self, retry: Retrying) -> None:
        """Of a try that failed, only its tokens count."""
        draft = self._draft
        draft.retry = retry
        if self.step_state.spent.usage != draft.spent.usage:
            draft.spent = self.step_state.spent.model_copy(update={"turns": draft.spent.turns})
        if self._frame.call.progress:
            turn = draft.memo.get("turn", 0) + 1
            self.step_state.note(ProgressEvent, event=retry.event(), turn=turn)

    async def _open(self, batch: Batch) -> None:
        id_of = partial(self._frame.callee_id, self._node.topics.input, self._frame.steps)
        calls = {id_of(place): call for place, call in enumerate(batch.calls)}
        draft = self._draft
        draft.batch = {call_id: request for call_id, (request, _) in calls.items()}
        draft.sent, draft.parked = {}, {}
        for call_id, (_, answer) in calls.items():
            if answer is None:
                await self._dispatch(call_id, Said())
            else:
                self._settle(call_id, answer)

    async def _dispatch(self, call_id: str, said: Said) -> None:
        draft, now = self._draft, self.step_state.services.now
        request = draft.requests[call_id]
        context = partial(self._context, "return" if self._frame.has_run else "call")
        verdict = await check(self._node, call_id, request, said, now(), context)
        if isinstance(verdict, Parked):
            draft.parked[call_id] = verdict
        elif isinstance(verdict, Deny):
            self._deny(call_id, verdict)
        else:
            every = () if request.tool else draft.requests.items()
            terms = draft.terms_for(call_id, [i for i, r in every if r.topic and not r.tool], now())
            draft.sent[call_id] = terms.model_copy(update={"approved": said.is_allowed or None})

    def _deny(self, call_id: str, denial: Deny) -> None:
        reason = json_value(f"The call was denied. {denial.reason or ''}".strip())
        self._settle(call_id, Answer(parts=[retry_text_part(reason)], denied=True))

    def _settle(self, call_id: str, answer: Answer) -> None:
        self._draft.answers[call_id] = answer
        request = self._draft.requests[call_id]
        if isinstance(result := result_of(call_id, request, answer), ToolCallResult):
            is_peers_text = result.outcome == "success" and not request.tool
            is_withheld = is_peers_text and self.step_state.withholds_text
            self.step_state.note(
                ToolResultEvent,
                tool_call_id=result.call.tool_call_id,
                name=result.call.name,
                parts=[] if is_withheld else without_snapshots(result.shown),
                outcome=result.outcome,
            )

    def _fail(
        self,
        report: ErrorReport,
        *,
        may_resume: bool = True,
        rewind: Rewind | None = None,
        wants_budget: bool = False,
    ) -> None:
        draft, kept = self._draft, may_resume and not self._node.is_leaf
        draft.sent, draft.parked = {}, {}
        draft.end = Ending(
            report=self._with_origin(report),
            kept_until=self.step_state.services.now() + FAILED_FRAME_MEMORY if kept else None,
            rewind=rewind if kept else None,
            wants_budget=wants_budget or None,
        )

    def _with_origin(self, report: ErrorReport) -> ErrorReport:
        node = self._node
        return endings.with_origin(report, node.name, node.topics.input, self._frame.call)

    def _context(self, kind: MessageKind) -> SeamContext:
        return context_of(self._node, self._frame, self._draft, self.step_state, kind)
