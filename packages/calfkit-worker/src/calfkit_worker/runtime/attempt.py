"""Takes one input through its frame: decide, journal, send, and again while the frame is ready."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from calfkit_client import tracing
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.wire import SignalMessage
from calfkit_core.limits import MAX_ATTEMPTS
from calfkit_worker import telemetry
from calfkit_worker.engine import endings, resuming
from calfkit_worker.engine.entries import Ending, Entry
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.states import Input, Situation, Status, reason_to_refuse, reason_to_stop
from calfkit_worker.engine.step import Step
from calfkit_worker.runtime.conversations import ConversationKeeper
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery, prompt_of
from calfkit_worker.runtime.scheduler import Turns
from calfkit_worker.runtime.sender import Sender
from calfkit_worker.runtime.step_clock import StepClock
from calfkit_worker.runtime.step_services import PartitionServices
from calfkit_worker.store.journal import Journal, UnrecordableError
from calfkit_worker.store.offsets import OffsetTracker
from calfkit_worker.waits.cancels import Interruption
from calfkit_worker.waits.waits import Waits

_Decided = tuple[Step, Entry]


@dataclass(frozen=True)
class PartitionParts:
    """What an attempt uses of the partition that it belongs to."""

    hosted: HostedNode
    journal: Journal
    waits: Waits
    services: PartitionServices
    sender: Sender
    runs: Turns
    conversations: ConversationKeeper


class Attempt:
    def __init__(
        self, parts: PartitionParts, delivery: Delivery, offsets: OffsetTracker, frame: Frame
    ) -> None:
        self._parts = parts
        self._hosted = parts.hosted
        self._node = parts.hosted.node
        self._services = parts.hosted.services
        self._journal = parts.journal
        self._delivery = delivery
        self._frame = parts.journal.with_past(frame)
        self._offsets = offsets
        self._offset = delivery.record.offset
        self._earlier = offsets.attempts(self._offset)
        self._held = AsyncExitStack()
        self._slot = AsyncExitStack()
        self._clock = StepClock(parts.hosted, delivery, frame, self._earlier.starts)
        self._has_begun = False
        self._may_be_blamed = False
        self._is_cut_short = False
        self._may_have_acted = self._earlier.starts > 0 or delivery.has_run or frame.has_run

    async def run(self) -> None:
        frame, message = self._frame, self._delivery.message
        self._hosted.threads.use()
        async with self._held, self._slot:
            if frame.unsent:
                await self._finish_sending(frame.unsent)
            if frame.has_ended and await self._revisit(message):
                message = None
            elif not frame.has_ended:
                await self._parts.sender.respond(frame, message)
            while not frame.has_ended and (decided := await self._decide(message)):
                await self._apply(message, *decided)
                message = None
            if resuming.is_over(frame, message, self._services.transport.now()):
                self._journal.retire(frame, may_have_acted=self._may_have_acted)
            self._offsets.finish(self._offset)
            if self._is_last:
                await self._journal.flush()  # Before anything else can crash the process.

    def cut_short(self) -> None:
        """The partition is closing. Whatever the step's code makes of that, it decides nothing."""
        self._is_cut_short = True
        self._forgive()

    @property
    def _is_last(self) -> bool:
        return self._earlier.crashes == MAX_ATTEMPTS - 1

    async def _finish_sending(self, entry: Entry) -> None:
        """Never decide twice: a crash may have come between an entry and its outputs."""
        report = entry.end and entry.end.report
        is_given_up = report and report.error_type == FaultTypes.DELIVERY_ABANDONED
        if (entry.sent or entry.end) and not is_given_up:
            if self._earlier.crashes >= MAX_ATTEMPTS:
                return await self._apply(None, *self._halt(None, endings.abandoned()))
            await self._begin()
        return await self._send(entry, first_time=False)

    async def _revisit(self, message: Input | None) -> bool:
        """Return whether this input changed a frame that had ended."""
        source, now = self._delivery.source, self._services.transport.now()
        if not (entry := resuming.entry_for(self._node, self._frame, source, message, now)):
            return False
        await self._journal.write(self._frame, entry := self._clock.stamped(entry, message))
        await self._send(entry, first_time=True)
        return True

    async def _decide(self, message: Input | None) -> _Decided | None:
        frame, situation = self._frame, self._situation(message)
        stop = reason_to_stop(situation)
        if not self._is_moved_by(message) and (stop is None or frame.cancelled_at):
            return None
        if not stop and frame.sleep and frame.sleep.then:  # No code runs, so nothing is refused.
            return (step := self._step()), step.finish(frame.sleep.then)
        if stop := stop or reason_to_refuse(situation):
            return self._halt(message, stop)
        if frame.is_early(situation.now):
            return (step := self._step()), step.postpone()
        run, deadline = frame.call.correlation_id, frame.call.deadline
        seconds = deadline and deadline - situation.now
        try:
            async with self._services.transport.clock.timeout(seconds, "work") as timeout:
                limit = Interruption(timeout)
                with self._parts.waits.cancels.interruptible(run, limit):
                    return await self._take_in_turn(message, limit)
        except TimeoutError:
            if not limit.timeout.expired():
                raise
        self._raise_if_cut_short()
        stop = endings.cancelled(run) if limit.cancelled else endings.past_deadline()
        return self._halt(message, stop)

    def _is_moved_by(self, message: Input | None) -> bool:
        if self._frame.is_queued:
            # Only by a signal, so that after a crash the attempt which began comes first again.
            return isinstance(message, SignalMessage) and self._parts.waits.keys.take(self._frame)
        return self._frame.is_moved_by(message)

    def _situation(self, message: Input | None) -> Situation:
        frame, node = self._frame, self._node
        # A leaf's frame closes by itself, and a trigger's record can wait where it is.
        needs_room = frame.status is Status.NEW and not (node.is_leaf or self._delivery.is_trigger)
        is_cancelled = self._parts.waits.cancels.is_cancelled(frame.call.correlation_id)
        return Situation(
            call=frame.call,
            steps=frame.steps,
            message=message,
            now=self._services.transport.now(),
            is_cancelled=is_cancelled or frame.cancelled_at is not None,
            may_have_run=self._earlier.starts > 0 and not node.is_repeat_safe(frame.call),
            has_run=self._delivery.has_run and not node.is_repeat_safe(frame.call),
            crashes=self._earlier.crashes,
            has_no_room=needs_room and self._hosted.open_frames.is_full,
        )

    async def _take_in_turn(self, message: Input | None, limit: Interruption) -> _Decided | None:
        frame = self._frame

        def raise_if_cut_short() -> None:
            self._raise_if_cut_short()
            if limit.timeout.expired():
                raise asyncio.CancelledError

        if frame.status is Status.NEW:
            if self._delivery.is_trigger and not self._node.is_leaf:
                await self._held.enter_async_context(self._hosted.open_frames.room_for_one())
            if not await self._parts.waits.keys.wait_for_turn(frame, self._offset):
                return (step := self._step()), step.queue()
        elif frame.sleep and not self._parts.waits.keys.take_on_waking(frame):
            return (step := self._step()), step.queue()
        if decided := await self._open_conversation(message):
            return decided
        await self._begin()
        if stop := reason_to_stop(self._situation(message)):
            return self._halt(message, stop)
        with self._services.quarantine.stalls.during_step(self._node.name):
            if frame.status is Status.NEW and self._delivery.needs_prompt:
                prompt = await prompt_of(self._node, self._delivery)
                raise_if_cut_short()
                if not await self._use_prompt(prompt):
                    return None
            step = self._step()
            try:
                entry = await self._traced(step, message, raise_if_cut_short)
            finally:
                self._may_have_acted |= step.step_state.may_have_acted
        raise_if_cut_short()  # User code can swallow a cancel.
        return step, entry

    async def _open_conversation(self, message: Input | None) -> _Decided | None:
        call, keeper = self._frame.call, self._parts.conversations
        if call.conversation and call.action == "erase":
            await keeper.erase(call.conversation.id)
            step = self._step()
            return step, step.finish(Ending(parts=[]))
        is_unopened = call.turn_of and self._frame.inherited is None
        report = await keeper.open_turn(self._frame) if is_unopened else None
        return self._halt(message, report) if report else None

    async def _begin(self) -> None:
        """Wait for a slot, and write down that something which may kill the process comes next."""
        if self._has_begun:
            return
        call, pool, quarantine = self._frame.call, self._hosted.pool, self._services.quarantine
        if not self._node.overlaps(call):
            await self._slot.enter_async_context(self._parts.runs.of(call.correlation_id))
        await pool.acquire(urgent=self._delivery.topic == "returns")
        self._slot.callback(pool.release)
        self._held.enter_context(pool.finishing())
        company = quarantine.alone() if self._is_last else quarantine.among_others()
        await self._held.enter_async_context(company)
        if not self._node.only_observes:
            await self._services.control.read_cancels(always=not self._node.is_repeat_safe(call))
        self._offsets.start(self._offset)
        self._has_begun = self._may_be_blamed = True
        await self._journal.flush()
        if self._earlier == (1, 1):
            self._held.enter_context(quarantine.second_try(self._forgive))

    async def _use_prompt(self, prompt: object) -> bool:
        """Return whether the record starts a run."""
        if isinstance(prompt, ErrorReport):
            record, replay_to = self._delivery.record, self._delivery.replay_to
            await self._services.outbox.dead_letter(self._node.name, prompt, record, replay_to)
            await self._services.indexer.refuse(
                self._node, record.partition, self._frame.call, prompt
            )
            return False
        self._frame.call = self._frame.call.model_copy(update={"body": prompt})
        return prompt is not None

    async def _traced(
        self, step: Step, message: Input | None, raise_if_cut_short: Callable[[], None]
    ) -> Entry:
        call, kind = self._frame.call, tracing.SpanKind.CONSUMER
        name, attributes = self._node.span()
        attributes["calfkit.correlation_id"] = call.correlation_id
        started = time.perf_counter()
        with (
            self._clock.running(message),
            tracing.span(name, attributes, parent=call.trace, kind=kind) as span,
        ):
            entry = await step.take(message, self._hosted.throttle, raise_if_cut_short)
            if entry.end and entry.end.report:
                tracing.mark_failed(span, entry.end.report.error_type)
        labels = {"calfkit.node": self._node.name}
        telemetry.steps.add(1, labels)
        telemetry.step_duration.record(time.perf_counter() - started, labels)
        return entry

    async def _apply(self, message: Input | None, step: Step, entry: Entry) -> None:
        frame = self._frame
        if frame.status_after(entry) is not Status.RUNNING:
            await self._slot.aclose()
        entry = await self._hosted.placement.placed(frame, entry)
        try:
            await self._record(entry := self._clock.stamped(entry, message))
        except UnrecordableError as error:
            if frame.status is Status.NEW:
                frame.call = frame.call.model_copy(update={"body": None, "deps": {}, "state": None})
            step = self._step()
            entry = step.halt(message, endings.unrecordable(str(error)), may_resume=False)
            await self._slot.aclose()
            await self._record(entry := self._clock.stamped(entry, message))
        for event in step.step_state.events:
            self._parts.services.emit(frame.call, event)
        await self._send(entry, first_time=True)

    async def _record(self, entry: Entry) -> None:
        is_answer = entry.end is not None and entry.end.handoff is None
        # A cancel's row goes once every call has answered, so a repeat would not find it.
        if self._node.is_leaf and is_answer and self._has_begun and not entry.cancelled_at:
            self._frame.apply(entry)  # Its caller keeps the first reply, and drops any other.
            return
        if self._has_begun:
            self._offsets.forget_crashes(self._offset)
        # Journal first: after a crash, replay must find every call that was sent.
        await self._journal.write(self._frame, entry)

    async def _send(self, entry: Entry, *, first_time: bool) -> None:
        await self._parts.sender.send(self._frame, entry, self._delivery, first_time=first_time)
        if not self._frame.has_ended or self._frame.kept_until:
            self._journal.frames.mark_sent(self._frame)

    def _halt(self, message: Input | None, report: ErrorReport) -> _Decided:
        step = self._step()
        return step, step.halt(message, report)

    def _step(self) -> Step:
        source, repeated = self._delivery.source, self._earlier.starts > 0
        frame, services = self._frame, self._parts.services
        reader = self._journal.conversations.under_way.get(frame.call.turn_of or "")
        begins = frame.inherited is None and reader == frame.call.frame_id
        return Step(self._node, frame, source, services, repeated=repeated, begins_turn=begins)

    def _forgive(self) -> None:
        if self._may_be_blamed:
            self._may_be_blamed = False
            self._offsets.forgive_crash(self._offset)
            self._journal.flush_soon()

    def _raise_if_cut_short(self) -> None:
        if self._is_cut_short:
            raise asyncio.CancelledError
