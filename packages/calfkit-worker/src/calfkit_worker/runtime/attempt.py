"""Takes one input through its frame: decide, journal, send, and again while the frame is ready."""

import asyncio
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from calfkit_client import tracing
from calfkit_core.faults import ErrorReport, FaultTypes, report_exception
from calfkit_core.formats.rows import ApprovalRow
from calfkit_core.formats.wire import ReplyMessage, SignalMessage
from calfkit_core.limits import MAX_ATTEMPTS
from calfkit_core.values import json_value
from calfkit_worker import telemetry
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Entry
from calfkit_worker.engine.frame import Frame, Input
from calfkit_worker.engine.outputs import outputs_of
from calfkit_worker.engine.step import Step
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.runtime.step_services import PartitionServices
from calfkit_worker.runtime.timers import Interruption, Timers
from calfkit_worker.store.journal import Journal
from calfkit_worker.tasks import all_of
from calfkit_worker.user_code import call_user, is_failure


@dataclass(frozen=True)
class Tenure:
    """What exists for as long as this process owns a partition."""

    site: HostedNode
    partition: int
    journal: Journal
    alarms: Timers
    services: PartitionServices


class Attempt:
    def __init__(self, tenure: Tenure, delivery: Delivery, frame: Frame) -> None:
        self._tenure = tenure
        self._site = tenure.site
        self._node = tenure.site.node
        self._services = tenure.site.services
        self._journal = tenure.journal
        self._delivery = delivery
        self._frame = frame
        self._offsets = tenure.journal.offsets[delivery.inlet]
        self._earlier = self._offsets.attempts(delivery.record.offset)
        self._held = AsyncExitStack()
        self._begun = False

    async def run(self) -> None:
        frame, offset = self._frame, self._delivery.record.offset
        message = self._delivery.message
        self._site.threads.use()
        async with self._held:
            try:
                if frame.unsent:  # Never decide twice: a crash may have come before the sending.
                    await self._send(frame.unsent, first_time=False)
                while not frame.is_closed and (decided := await self._decide(message)):
                    await self._apply(*decided)
                    message = None
            except asyncio.CancelledError:
                if self._begun:
                    self._offsets.forgive_crash(offset)
                raise
            if frame.is_closed:
                ends_run = frame.ends_run(publishes=bool(self._node.publish_topic))
                self._journal.close(frame, ends_run=ends_run)
            self._offsets.finish(offset)
            if self._is_last:
                await self._journal.flush()  # Before anything else can crash the process.

    @property
    def _is_last(self) -> bool:
        return self._earlier.crashes == MAX_ATTEMPTS - 1

    async def _apply(self, step: Step, entry: Entry) -> None:
        is_answer = entry.step == 0 and entry.end is not None and entry.end.handoff is None
        # A cancel's row goes once every call has answered, so a repeat would not find it.
        if self._node.is_leaf and is_answer and self._begun and not entry.cancelled_at:
            self._frame.apply(entry)  # Its caller keeps the first reply, and drops any other.
        else:
            # Journal first: after a crash, replay must find every call that was sent.
            await self._journal.write(self._frame, entry)
        for event in step.scope.events:
            self._tenure.services.emit(self._frame.call, event)
        await self._send(entry, first_time=True)

    async def _decide(self, message: Input | None) -> tuple[Step, Entry] | None:
        frame = self._frame
        stop = self._reason_to_stop(message)
        if not frame.is_moved_by(message) and (stop is None or frame.cancelled_at):
            return None
        stop = stop or self._reason_to_refuse()
        if stop is None:
            deadline = frame.call.deadline
            limit = Interruption(asyncio.timeout(deadline and deadline - self._now()))
            try:
                async with limit.timeout:
                    with self._tenure.alarms.interruptible(frame.call.correlation_id, limit):
                        await self._begin()
                        if (stop := self._reason_to_stop(message)) is None:
                            decided = await self._take(message)
                            if not limit.timeout.expired():  # User code can swallow a cancel.
                                return decided
            except TimeoutError:
                if not limit.timeout.expired():
                    raise
            if stop is None:
                run = frame.call.correlation_id
                stop = endings.cancelled(run) if limit.cancelled else endings.past_deadline()
        step = self._step()
        return step, step.halt(message, stop)

    def _reason_to_stop(self, message: Input | None) -> ErrorReport | None:
        call = self._frame.call
        signal = message if isinstance(message, SignalMessage) else None
        report = message.report if isinstance(message, ReplyMessage) else None
        if (
            self._frame.cancelled_at
            or self._tenure.alarms.is_cancelled(call.correlation_id)
            or endings.is_cancel_of(report, call.correlation_id)
            or (signal and signal.cancel)
        ):
            return endings.cancelled(call.correlation_id)
        if call.deadline and call.deadline <= max(self._now(), signal.at if signal else 0):
            return endings.past_deadline()
        return None

    def _reason_to_refuse(self) -> ErrorReport | None:
        if self._earlier.starts and not self._node.is_repeat_safe(self._frame.call):
            return endings.interrupted()
        if self._earlier.crashes >= MAX_ATTEMPTS:
            return endings.abandoned()
        return endings.over_limit(self._frame, self._site.open_frames)

    async def _begin(self) -> None:
        """Wait for a slot, and write down that user code is about to run."""
        if self._begun:
            return
        pool, quarantine = self._site.pool, self._services.quarantine
        await pool.acquire(urgent=self._delivery.inlet == "returns")
        self._held.callback(pool.release)
        if self._is_last:
            await self._held.enter_async_context(quarantine.alone())
        else:
            await quarantine.running.acquire(urgent=False)
            self._held.callback(quarantine.running.release)
        if not self._node.only_observes:
            repeat_safe = self._node.is_repeat_safe(self._frame.call)
            await self._services.control.read_cancels(always=not repeat_safe)
        self._offsets.start(self._delivery.record.offset)
        self._begun = True
        await self._journal.flush()

    async def _take(self, message: Input | None) -> tuple[Step, Entry] | None:
        frame = self._frame
        if self._delivery.needs_prompt and frame.steps == 0 and not await self._read_prompt():
            return None
        name, attributes = self._node.span()
        kind = tracing.SpanKind.CONSUMER
        attributes["calfkit.correlation_id"] = frame.call.correlation_id
        started = time.perf_counter()
        with tracing.span(name, attributes, parent=frame.call.trace, kind=kind) as span:
            step = self._step()
            entry = await step.take(message)
            if entry.end and entry.end.report:
                tracing.mark_failed(span, entry.end.report.error_type)
        labels = {"calfkit.node": self._node.name}
        telemetry.steps.add(1, labels)
        telemetry.step_duration.record(time.perf_counter() - started, labels)
        return step, entry

    async def _read_prompt(self) -> bool:
        """Put what `prompt_from` makes of the record in the call. Return whether there is a run."""
        read: Any = self._node.prompt_from
        try:
            prompt = json_value(await call_user(read, self._delivery.as_trigger()), "The prompt")
        except BaseException as error:
            if not is_failure(error):
                raise
            cause = report_exception(error)
            message = f"prompt_from raised {type(error).__name__}: {cause.message}"
            undecodable = FaultTypes.DELIVERY_UNDECODABLE
            await self._keep(ErrorReport(error_type=undecodable, message=message, causes=[cause]))
            return False
        self._frame.call = self._frame.call.model_copy(update={"body": prompt})
        return prompt is not None

    def _step(self) -> Step:
        source, repeated = self._delivery.source, self._earlier.starts > 0
        return Step(self._node, self._frame, source, self._tenure.services, repeated=repeated)

    async def _send(self, entry: Entry, *, first_time: bool) -> None:
        frame, node, outbox = self._frame, self._node, self._services.outbox
        outputs = outputs_of(node, self._tenure.partition, frame, entry)
        work = [outbox.call(node.name, topic, call) for topic, call in outputs.calls]
        work += [self._list(row, first_time) for row in outputs.approvals]
        work += map(self._services.control.withdraw, frame.withdrawn)
        if outputs.reply:
            work.append(self._answer(entry, outputs.reply))
        if outputs.tap and node.publish_topic:
            work.append(outbox.publish(node.name, node.publish_topic, outputs.tap))
        await all_of(work)
        frame.unsent = None

    async def _list(self, row: ApprovalRow, first_time: bool) -> None:
        control = self._services.control
        await control.put(control.approvals, row.request.id, row)
        if first_time:
            self._tenure.services.emit_request(self._frame.call, row.request)

    async def _answer(self, entry: Entry, reply: ReplyMessage) -> None:
        call, report = self._frame.call, reply.report
        kept = False
        if report:
            labels = {"calfkit.node": self._node.name, "error.type": report.error_type}
            telemetry.faults.add(1, labels)
            if call.reply_to is None and endings.is_cancel_of(report, call.correlation_id):
                return  # Someone asked for this, so it is no dead letter.
            own = report.origin_frame_id == call.frame_id
            abandoned = own and report.error_type == FaultTypes.DELIVERY_ABANDONED
            unheard = call.reply_to is None and entry.step == 0
            if kept := entry.source == self._delivery.source and (abandoned or unheard):
                await self._keep(report)
        if call.reply_to or not kept:
            await self._services.outbox.reply(self._node.name, call.reply_to, reply)

    async def _keep(self, report: ErrorReport) -> None:
        """Make a dead letter of the record, from which a call can be replayed."""
        outbox, delivery = self._services.outbox, self._delivery
        await outbox.dead_letter(self._node.name, report, delivery.record, delivery.replay_to)

    def _now(self) -> float:
        return self._services.transport.now()
