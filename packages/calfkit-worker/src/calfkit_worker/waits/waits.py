"""All the waits of one partition, from its restore until it closes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import Transport
from calfkit_core.formats.namespace import Namespace
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.states import Status
from calfkit_worker.scheduling.buffer import Buffer
from calfkit_worker.services import control
from calfkit_worker.services.control import RunControl
from calfkit_worker.steps.retries import Throttle
from calfkit_worker.tasks import every
from calfkit_worker.waits import lost_calls
from calfkit_worker.waits.approvals import Approvals
from calfkit_worker.waits.cancels import Cancels, Interruption
from calfkit_worker.waits.keys import Keys
from calfkit_worker.waits.lost_calls import LostCalls
from calfkit_worker.waits.ticker import Ticker
from calfkit_worker.waits.timers import Timers
from calfkit_worker.waits.waker import Waker


class Waits:
    def __init__(
        self,
        waker: Waker,
        transport: Transport,
        tables: RunControl,
        retry: BrokerRetry,
        namespace: Namespace,
        throttle: Throttle,
        keys_are_in_the_way: Callable[[int], bool],
        calls: Buffer,
    ) -> None:
        self.cancels = Cancels(waker, tables)
        self.approvals = Approvals(waker, tables, retry)
        self.keys = Keys(waker, keys_are_in_the_way, calls)
        self.lost_calls = LostCalls(waker, transport)
        self.timers = Timers(waker, throttle, self.approvals.expire)
        timetable = waker.node.timetable if waker.partition == 0 else None
        self._ticker = Ticker(waker, timetable, namespace) if timetable else None
        self._waker = waker
        self._tables = tables

    def open(self) -> None:
        waker = self._waker
        self._tables.cancellations.listeners.append(self.cancels.on_row)
        self._tables.approvals.listeners.append(self.approvals.on_row)
        self._tables.approvals.wipe_listeners.append(self.approvals.on_wipe)
        # Their inputs are to come again, but retention may have removed them.
        waker.journal.frames.set_unsent_due(waker.now() + control.SWEEP_INTERVAL)
        waker.tasks.start(self.timers.run())
        waker.tasks.start(self._watch())
        if waker.journal.has_lost_replies:
            self.lost_calls.resend_all_soon()
        if self._ticker:
            waker.tasks.start(self._ticker.run())

    def close(self) -> None:
        self._tables.cancellations.listeners.remove(self.cancels.on_row)
        self._tables.approvals.listeners.remove(self.approvals.on_row)
        self._tables.approvals.wipe_listeners.remove(self.approvals.on_wipe)

    def after_input(self, frame: Frame, written_at: float) -> None:
        """Act on what an input has made of a frame."""
        if self._ticker and frame.end:  # A cancelled run may still wait for a tool that is down.
            self._ticker.on_end(frame, written_at)
        if frame.has_left_key or frame.status in (Status.NEW, Status.ASLEEP):
            self.keys.release(frame)
            self.cancels.forget_if_ended(frame.call.correlation_id)
        elif frame.is_queued and not self._waker.journal.offsets["input"].is_rereading:
            self.keys.wake_if_first(frame)
        self.timers.review(frame)

    async def wait_to_resume(self, frame: Frame) -> None:
        """Return when a failed frame has its key again, or its run is cancelled."""
        run = frame.call.correlation_id
        if self.cancels.is_cancelled(run):
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as timeout:
                with self.cancels.interruptible(run, Interruption(timeout)):
                    await self.keys.wait_to_resume(frame)

    async def _watch(self) -> None:
        """Start what searches all the frames."""
        tasks = self._waker.tasks
        await self._waker.journal.backlog.emptied.wait()
        self.timers.review_restored()
        tasks.start(self._sweep())
        tasks.start(every(control.SWEEP_INTERVAL, self._sweep))
        if not self._waker.node.is_leaf:
            tasks.start(every(lost_calls.CHECK_INTERVAL, self.lost_calls.check))

    async def _sweep(self) -> None:
        """Compare the frames with the tables, after a restore and in case a signal was lost."""
        self.cancels.sweep()
        self.approvals.sweep()
        self.keys.sweep()
