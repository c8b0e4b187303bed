"""Sends what an entry calls for, and returns once the broker has it all."""

from collections.abc import Sequence
from contextlib import suppress

from calfkit_core.events import RetryEvent
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.rows import ApprovalRow
from calfkit_core.formats.wire import Address, CallMessage, ReplyMessage, SignalMessage
from calfkit_worker import telemetry
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Entry, Terms
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.outputs import calls_of, outputs_of
from calfkit_worker.engine.states import Input
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.runtime.step_services import PartitionServices
from calfkit_worker.services.outbox import REFUSED
from calfkit_worker.streams.publisher import Publisher
from calfkit_worker.tasks import all_of
from calfkit_worker.waits.lost_calls import LostCalls

_FEW_CALLS = 4
_BYTES_AT_ONCE = 4 * 1024 * 1024


class Sender:
    def __init__(
        self, hosted: HostedNode, partition: int, events: PartitionServices, lost_calls: LostCalls
    ) -> None:
        self._node = hosted.node
        self._outbox = hosted.services.outbox
        self._indexer = hosted.services.indexer
        self._control = hosted.services.control
        self._publisher = Publisher(
            hosted.node, self._outbox, hosted.services.transport, hosted.services.retry
        )
        self._partition = partition
        self._events = events
        self._lost_calls = lost_calls

    async def send(self, frame: Frame, entry: Entry, cause: Delivery, *, first_time: bool) -> None:
        node = self._node
        self._events.send_events()
        outputs = outputs_of(node, self._partition, frame, entry)
        if not first_time:
            outputs.calls = _repeated(outputs.calls, entry.stamp.timing.began if entry.stamp else 0)
        if entry.sent:
            self._lost_calls.note(frame.call.correlation_id, (to.topic for to, _ in outputs.calls))
        offset = None
        if entry.end and entry.end.handoff:  # Its row says where the broker has put the call.
            offset = await self._send_call(*outputs.calls.pop())
        # First, so that whoever hears of a step is likely to find it in the index.
        work = self._indexer.tell_of(node, self._partition, frame, entry, offset)
        if outputs.calls:
            work.append(self._send_calls(outputs.calls))
        work += [self._list(frame.call, row, first_time) for row in outputs.approvals]
        work += [self._control.withdraw(i, is_final=not frame.kept_until) for i in frame.withdrawn]
        if outputs.reply:
            work.append(self._answer(frame, entry, outputs.reply, cause))
        if outputs.notice and frame.call.reply_to:
            work.append(self._tell(frame.call.reply_to, outputs.notice))
        work += [
            self._publisher.publish(frame, Address(topic=to), copy) for to, copy in outputs.copies
        ]
        await all_of(work)

    async def respond(self, frame: Frame, message: Input | None) -> None:
        """Do what an input asks of a frame without changing it."""
        again: dict[str, Terms] = {}
        match message:
            case SignalMessage(resend=True):
                again = frame.sent
            case SignalMessage(retry=RetryEvent() as event):
                self._events.emit_progress(frame.call, event)
            case ReplyMessage(call_id=str() as call_id) if not frame.is_answered_by(message):
                # Its callee was still at an earlier attempt, so took the resume for a repeat.
                if terms := frame.sent.get(call_id):
                    kept = message.resume_at and message.resume_at.frame_id and message.resume_at
                    again = {call_id: terms.model_copy(update={"resumes": kept or terms.resumes})}
        if again:
            calls = calls_of(self._node, self._partition, frame, again, None)
            await self._send_calls(_repeated(calls, 0))

    async def _tell(self, caller: Address, notice: SignalMessage) -> None:
        with suppress(*REFUSED):  # The reply will meet the same refusal, and report it.
            await self._outbox.send(caller, notice)

    async def _send_calls(self, calls: Sequence[tuple[Address, CallMessage]]) -> None:
        at_once = _FEW_CALLS
        if len(calls) > at_once:
            # Each carries the deps, and some the history, so together they may not fit in memory.
            samples = {call.state is None: call for _, call in calls}.values()
            at_once = max(1, _BYTES_AT_ONCE // max(len(call.encode()) for call in samples))
        for start in range(0, len(calls), at_once):
            some = calls[start : start + at_once]
            await all_of([self._send_call(*each) for each in some])

    async def _send_call(self, address: Address, call: CallMessage) -> int | None:
        """Give the call's offset, unless it was refused."""
        sent = await self._outbox.call(self._node.name, address, call)
        if not isinstance(sent, ErrorReport):
            return sent
        await self._indexer.overrule(self._node, self._partition, call, sent)
        return None

    async def _list(self, call: CallMessage, row: ApprovalRow, first_time: bool) -> None:
        await self._control.put(self._control.approvals, row.request.id, row)
        if first_time:
            self._events.emit_progress(call, row.request)

    async def _answer(
        self, frame: Frame, entry: Entry, reply: ReplyMessage, cause: Delivery
    ) -> None:
        name, call, to = self._node.name, frame.call, frame.call.reply_to
        if report := reply.report:
            telemetry.faults.add(1, {"calfkit.node": name, "error.type": report.error_type})
            is_unreadable = call.is_unread and report.error_type == FaultTypes.DELIVERY_UNDECODABLE
            if is_unreadable or not self._publisher.takes_faults(to):
                to = None
            if to is None and endings.is_cancel_of(report, call.correlation_id):
                return  # Someone asked for this, so it is no dead letter.
            own = report.origin_frame_id == call.frame_id
            is_abandoned = own and report.error_type == FaultTypes.DELIVERY_ABANDONED
            is_to_blame = entry.source == cause.source and (is_abandoned or entry.step == 0)
            blamed = cause if is_to_blame else None
            is_kept = (is_abandoned or to is None) and await self._keep(call, report, blamed)
            if is_kept and to is None:
                return
        if to and call.is_root and not call.inbox:
            fault = await self._publisher.publish(frame, to, reply)
        else:
            fault = await self._outbox.reply(name, to, reply)
        if fault and not report:
            spent = call.model_copy(update={"spent": reply.spent})
            await self._indexer.overrule(self._node, self._partition, spent, fault)

    async def _keep(self, call: CallMessage, report: ErrorReport, cause: Delivery | None) -> bool:
        """Make a dead letter of the call's record, or else of the input. Say if there was one."""
        if await self._publisher.dead_letter(call, report):
            return True
        if cause:
            record = await self._outbox.whole(cause.record)
            await self._outbox.dead_letter(self._node.name, report, record, cause.replay_to)
        return cause is not None


def _repeated(
    calls: Sequence[tuple[Address, CallMessage]], since: float
) -> list[tuple[Address, CallMessage]]:
    """A callee that has lost its journal since then could not know them for repeats."""
    return [(to, call.model_copy(update={"first_sent": since})) for to, call in calls]
