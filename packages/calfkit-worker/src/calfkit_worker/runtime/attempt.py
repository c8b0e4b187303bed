"""Takes one input through its frame: decide, journal, send, and again while the frame is ready."""

from calfkit_core.faults import FaultTypes
from calfkit_core.formats.wire import CallMessage
from calfkit_core.limits import MAX_ATTEMPTS
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Entry
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.states import Input, Status
from calfkit_worker.runtime.decider import Decider
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.runtime.parts import PartitionParts
from calfkit_worker.runtime.permit import Permit
from calfkit_worker.runtime.step_clock import StepClock
from calfkit_worker.steps import resuming
from calfkit_worker.steps.step import Step
from calfkit_worker.store.journal import UnrecordableError
from calfkit_worker.store.offsets import OffsetTracker


class Attempt:
    def __init__(
        self, parts: PartitionParts, delivery: Delivery, offsets: OffsetTracker, frame: Frame
    ) -> None:
        self._parts = parts
        self._hosted = parts.hosted
        self._node = parts.hosted.node
        self._now = parts.hosted.services.transport.now
        self._journal = parts.journal
        self._delivery = delivery
        self._frame = frame = parts.journal.with_past(frame)
        self._permit = Permit(parts, delivery, offsets)
        self._clock = StepClock(parts.hosted, delivery, frame, self._permit.earlier.starts)
        self._decider = Decider(parts, delivery, frame, self._permit, self._clock)

    async def run(self) -> None:
        frame, message = self._frame, self._delivery.message
        self._hosted.threads.use()
        async with self._permit:
            if frame.unsent:
                await self._finish_sending(frame.unsent)
            if frame.has_ended and await self._revisit(message):
                message = None
            elif not frame.has_ended:
                await self._parts.sender.respond(frame, message)
            while not frame.has_ended and (decided := await self._decider.decide(message)):
                await self._apply(message, *decided)
                message = None
            if resuming.is_over(frame, message, self._now()):
                if frame.call.is_root and (frame.kept_until or 0) > self._now():
                    await self._hosted.services.indexer.give_up(frame.call.correlation_id)
                self._journal.retire(frame, may_have_acted=self._decider.may_have_acted)
            await self._permit.finish()

    def cut_short(self) -> None:
        """The partition is closing. Whatever the step's code makes of that, it decides nothing."""
        self._decider.is_cut_short = True
        self._permit.forgive_crash()

    async def _finish_sending(self, entry: Entry) -> None:
        """Never decide twice: a crash may have come between an entry and its outputs."""
        report = entry.end and entry.end.report
        is_given_up = report and report.error_type == FaultTypes.DELIVERY_ABANDONED
        if (entry.sent or entry.end) and not is_given_up:
            if self._permit.earlier.crashes >= MAX_ATTEMPTS:
                return await self._apply(None, *self._decider.halt(None, endings.abandoned()))
            await self._permit.begin(self._frame.call)
        return await self._send(entry, first_time=False)

    async def _revisit(self, message: Input | None) -> bool:
        """Return whether this input changed a frame that had ended."""
        if isinstance(message, CallMessage) and self._frame.is_resumed_by(message):
            await self._parts.waits.wait_to_resume(self._frame)
        source, now = self._delivery.source, self._now()
        if not (entry := resuming.entry_for(self._node, self._frame, source, message, now)):
            return False
        await self._journal.write(self._frame, entry := self._clock.stamped(entry, message))
        await self._send(entry, first_time=True)
        return True

    async def _apply(self, message: Input | None, step: Step, entry: Entry) -> None:
        frame = self._frame
        if frame.status_after(entry) is not Status.RUNNING:
            await self._permit.free_slot()
        entry = await self._hosted.placement.placed(frame, entry)
        try:
            await self._record(entry := self._clock.stamped(entry, message))
        except UnrecordableError as error:
            if frame.status is Status.NEW:
                frame.call = frame.call.model_copy(update={"body": None, "deps": {}, "state": None})
            step = self._decider.new_step()
            entry = step.halt(message, endings.unrecordable(str(error)), may_resume=False)
            await self._permit.free_slot()
            await self._record(entry := self._clock.stamped(entry, message))
        for event in step.step_state.events:
            self._parts.services.emit(frame.call, event)
        await self._send(entry, first_time=True)

    async def _record(self, entry: Entry) -> None:
        is_answer = entry.end is not None and not entry.end.passes_on
        # A cancel's row goes once every call has answered, so a repeat would not find it.
        if self._node.is_leaf and is_answer and self._permit.has_begun and not entry.cancelled_at:
            self._frame.apply(entry)  # Its caller keeps the first reply, and drops any other.
            return
        self._permit.forget_crashes()
        # Journal first: after a crash, replay must find every call that was sent.
        await self._journal.write(self._frame, entry)

    async def _send(self, entry: Entry, *, first_time: bool) -> None:
        if entry.end and self._frame.call.turn_of:
            await self._parts.conversations.close_turn(self._frame)
        await self._parts.sender.send(self._frame, entry, self._delivery, first_time=first_time)
        if not self._frame.has_ended or self._frame.kept_until:
            self._journal.frames.mark_sent(self._frame)
