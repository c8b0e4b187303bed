"""An entry in the making. It never changes its frame, so one that is dropped leaves no trace."""

from collections.abc import Sequence
from typing import Any

from calfkit_client.tracing import current_trace
from calfkit_core.budget import Budget, share
from calfkit_core.content.history import history_of
from calfkit_core.content.state import State
from calfkit_core.formats.wire import CallMessage, ReplyMessage
from calfkit_worker.contract.actions import Answer, Request
from calfkit_worker.contract.node import Node
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Ending, Entry, Parked, Retrying, Sleeping, Source, Terms
from calfkit_worker.engine.frame import Frame, state_change
from calfkit_worker.engine.states import Status


class Draft:
    def __init__(self, node: Node, frame: Frame, source: Source) -> None:
        is_new = frame.status is Status.NEW
        self.call: CallMessage = frame.call
        self.state: State | None = frame.state() if is_new else None
        self.inherits: int | None = None
        self.memo = dict(frame.memo)
        self.spent = (frame.call.spent if is_new else None) or frame.spent
        self.batch: dict[str, Request] | None = None
        self.edited: dict[str, Request] = {}
        self.sent: dict[str, Terms] = {}
        self.parked: dict[str, Parked] = {}
        self.answers: dict[str, Answer] = {}
        self.queued: bool | None = None
        self.prompted: bool | None = None
        self.retry: Retrying | None = None
        self.sleep: Sleeping | None = None
        self.asleep: str | None = None
        self.deferred: dict[str, float | None] = {}
        self.cancelled_at: float | None = None
        self.end: Ending | None = None
        self._node = node
        self._frame = frame
        self._source = source

    @property
    def requests(self) -> dict[str, Request]:
        if self.batch is not None:
            return self.batch
        return self._frame.batch | self.edited if self.edited else self._frame.batch

    def begin_turn(self) -> None:
        """Put the conversation so far ahead of the frame's own messages."""
        past, own = self._frame.past(), self._frame.state()
        self.inherits = len(past.messages)
        self.state = State(
            message_history=history_of(past.messages) + own.message_history,
            temp_instructions=own.temp_instructions,
            metadata=past.metadata,
        )

    def note(self, reply: ReplyMessage) -> Answer:
        """Take in a reply as it is."""
        call_id = reply.call_id or ""
        request, report = self._frame.batch[call_id], reply.report
        if reply.spent:
            self.spent += reply.spent
        if request.takes_state and reply.state_elided:
            report = report or endings.state_too_large(request)
        if request.takes_state and reply.state and (request.hands_over or not report):
            self.state = reply.state
        self.answers[call_id] = answer = Answer(
            parts=None if report else reply.parts,
            report=report,
            resume_at=reply.resume_at,
            wants_budget=(reply.resume_at and reply.wants_budget) or None,
            emitter=(reply.emitter_node_id, reply.emitter_node_kind)
            if request.hands_over
            else None,
        )
        return answer

    def terms_for(self, call_id: str, peers: Sequence[str], now: float) -> Terms:
        """`peers` are the calls that share what is left of the budget."""
        timeout, budget = self.requests[call_id].timeout, None
        if call_id in peers and (whole := self._node.budget_for(self.call.budget)):
            budget = share(whole, self.spent, len(peers), peers.index(call_id))
        deadlines = self.call.deadline, timeout and now + timeout
        is_share = bool(budget and (len(peers) > 1 or self.call.share)) or None
        deadline = min(filter(None, deadlines), default=None)
        return Terms(deadline=deadline, budget=budget, is_share=is_share)

    def lend(self, answers: dict[str, Answer], budgets: Sequence[Budget]) -> None:
        """Resume each of these consults, with its budget."""
        for (call_id, answer), budget in zip(answers.items(), budgets, strict=True):
            terms = self._frame.terms[call_id]
            again = {"attempt": (terms.attempt or 0) + 1, "resumes": answer.resume_at}
            self.sent[call_id] = terms.model_copy(update={"budget": budget, **again})
            self.answers.pop(call_id, None)

    def entry(self) -> Entry:
        frame = self._frame
        change: dict[str, Any] = (
            state_change(frame, self.state, self.inherits) if self.state else {}
        )
        has_call = frame.status is Status.NEW or self.call is not frame.call
        return Entry(
            v=2 if self._would_be_misread() else 1,
            frame_id=frame.call.frame_id,
            step=frame.steps,
            source=self._source,
            call=self._recorded_call() if has_call else None,
            memo=None if self.memo == frame.memo else self.memo,
            spent=None if self.spent is frame.spent else self.spent,
            batch=self.batch,
            edited=self.edited or None,
            sent=self.sent or None,
            parked=self.parked or None,
            answers=self.answers or None,
            queued=self.queued,
            prompted=self.prompted,
            retry=self.retry,
            sleep=self.sleep,
            asleep=self.asleep,
            deferred=self.deferred or None,
            cancelled_at=self.cancelled_at,
            end=self.end,
            trace=current_trace(),
            **change,
        )

    def _recorded_call(self) -> CallMessage:
        """A record is kept only if it has yet to run, or its fault would be a dead letter."""
        call, node = self.call, self._node
        trigger, publishes_faults = call.trigger, node.publish_topic and not node.publish_as
        if trigger and publishes_faults and not (self.queued or call.is_unread):
            trigger = trigger.model_copy(update={"record": None})
        return call.model_copy(update={"state": None, "trigger": trigger})

    def _would_be_misread(self) -> bool:
        """By a reader of version 1, which knows none of these."""
        needs_approval = any(request.needs_approval for request in (self.batch or {}).values())
        lends = any(terms.resumes for terms in self.sent.values())
        lends |= any(answer.wants_budget for answer in self.answers.values())
        waits = self.queued or self.retry or self.sleep
        hands_over = any(request.hands_over for request in (self.batch or {}).values())
        streams = hands_over or self.prompted or (self.end and self.end.plain)
        return bool(streams or needs_approval or self.edited or lends or waits or self.call.v > 1)
