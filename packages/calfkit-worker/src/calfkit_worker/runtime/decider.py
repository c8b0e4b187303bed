"""Decides what an input does to its frame: nothing, a fault, a wait, or a step in its turn."""

import asyncio
import time
from collections.abc import Callable

from calfkit_client import tracing
from calfkit_core.faults import ErrorReport
from calfkit_core.formats.wire import CallMessage, SignalMessage
from calfkit_worker import telemetry
from calfkit_worker.engine import endings
from calfkit_worker.engine.entries import Ending, Entry
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.states import Input, Situation, Status, reason_to_refuse, reason_to_stop
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.runtime.parts import PartitionParts
from calfkit_worker.runtime.permit import Permit
from calfkit_worker.runtime.step_clock import StepClock
from calfkit_worker.steps.step import Step
from calfkit_worker.waits.cancels import Interruption

Decided = tuple[Step, Entry]


class Decider:
    def __init__(
        self,
        parts: PartitionParts,
        delivery: Delivery,
        frame: Frame,
        permit: Permit,
        clock: StepClock,
    ) -> None:
        self.may_have_acted = permit.earlier.starts > 0 or delivery.has_run or frame.has_run
        # What was known of an earlier attempt is not in the entry that has ended this one.
        self.may_have_acted |= delivery.is_forgotten or frame.has_ended
        self.is_cut_short = False
        self._parts = parts
        self._hosted = parts.hosted
        self._node = parts.hosted.node
        self._services = parts.hosted.services
        self._delivery = delivery
        self._frame = frame
        self._permit = permit
        self._clock = clock

    async def decide(self, message: Input | None) -> Decided | None:
        frame, situation = self._frame, self._situation(message)
        if self._node.is_leaf and frame.steps and isinstance(message, CallMessage):
            return None  # A signal began its last try, and alone knows if a crash cut that off.
        stop = reason_to_stop(situation)
        # Only this input knows that it began, and the key's last holder may not have let go again.
        was_cut_off = frame.is_queued and situation.may_have_run
        if not (self._is_moved_by(message) or was_cut_off) and (stop is None or frame.cancelled_at):
            return None
        if not stop and frame.sleep and frame.sleep.then:  # No code runs, so nothing is refused.
            return (step := self.new_step()), step.finish(frame.sleep.then)
        if frame.status is Status.NEW and (frame.call.is_ordered or frame.call.turn_of):
            # Even if it does not run now: a record's fault is in order, and an erase finds a turn.
            self._parts.waits.keys.line_up(frame, self._delivery.record.offset)
        if stop := stop or reason_to_refuse(situation):
            return self.halt(message, stop)
        if frame.is_early(situation.now):
            return (step := self.new_step()), step.postpone()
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
        return self.halt(message, stop)

    def halt(self, message: Input | None, report: ErrorReport) -> Decided:
        step = self.new_step()
        return step, step.halt(message, report)

    def new_step(self) -> Step:
        source, repeated = self._delivery.source, self._permit.earlier.starts > 0
        frame, services = self._frame, self._parts.services
        reader = self._parts.journal.conversations.under_way.get(frame.call.turn_of or "")
        begins = frame.inherited is None and reader == frame.call.frame_id
        return Step(self._node, frame, source, services, repeated=repeated, begins_turn=begins)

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
            may_have_run=self._permit.earlier.starts > 0 and not node.is_repeat_safe(frame.call),
            has_run=self._delivery.has_run and not node.is_repeat_safe(frame.call),
            is_forgotten=self._delivery.is_forgotten and not node.is_repeat_safe(frame.call),
            crashes=self._permit.earlier.crashes,
            has_no_room=needs_room and self._hosted.open_frames.is_full,
        )

    async def _take_in_turn(self, message: Input | None, limit: Interruption) -> Decided | None:
        frame = self._frame

        def raise_if_cut_short() -> None:
            self._raise_if_cut_short()
            if limit.timeout.expired():
                raise asyncio.CancelledError

        if frame.status is Status.NEW:
            if not await self._parts.waits.keys.wait_for_turn(frame, self._delivery.record.offset):
                return (step := self.new_step()), step.queue()
            await self._wait_for_room()
        elif frame.sleep and not self._parts.waits.keys.take_on_waking(frame):
            return (step := self.new_step()), step.queue()
        if decided := await self._open_conversation(message):
            return decided
        await self._permit.begin(self._frame.call)
        if stop := reason_to_stop(self._situation(message)):
            return self.halt(message, stop)
        with self._services.quarantine.stalls.during_step(self._node.name):
            if frame.call.is_unread:
                call = await self._parts.prompter.read(frame.call)
                raise_if_cut_short()
                if not (frame.status is Status.NEW and isinstance(call, CallMessage)):
                    return self._after_prompt(call)
                frame.call = call
            step = self.new_step()
            try:
                entry = await self._traced(step, message, raise_if_cut_short)
            finally:
                self.may_have_acted |= step.step_state.may_have_acted
        raise_if_cut_short()  # User code can swallow a cancel.
        return step, entry

    async def _wait_for_room(self) -> None:
        if not self._delivery.is_trigger or self._node.is_leaf:
            return
        # The frames that fill a node may be the very ones that wait for this one's key.
        if not self._parts.journal.keys.has_company(self._frame.call.frame_id):
            await self._permit.enter_async_context(self._hosted.open_frames.room_for_one())

    async def _open_conversation(self, message: Input | None) -> Decided | None:
        call, keeper = self._frame.call, self._parts.conversations
        if call.conversation and call.action == "erase":
            place = self._frame.place if self._frame.steps else self._delivery.record.offset
            await keeper.cancel_delayed(call.conversation.id, place)
            await keeper.erase(call.conversation.id)
            step = self.new_step()
            return step, step.finish(Ending(parts=[]))
        is_unopened = call.turn_of and self._frame.inherited is None
        report = await keeper.open_turn(self._frame) if is_unopened else None
        return self.halt(message, report) if report else None

    def _after_prompt(self, call: CallMessage | ErrorReport | None) -> Decided | None:
        step = self.new_step()
        if isinstance(call, ErrorReport):
            return step, step.halt(None, call, may_resume=False)
        if call:
            return step, step.fill(call)
        return None if self._frame.status is Status.NEW else (step, step.finish(Ending()))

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

    def _raise_if_cut_short(self) -> None:
        if self.is_cut_short:
            raise asyncio.CancelledError
