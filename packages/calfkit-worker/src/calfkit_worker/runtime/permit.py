"""What an input needs before it runs code: a slot, and a record that counts a crash against it."""

from contextlib import AbstractAsyncContextManager, AsyncExitStack, suppress

from calfkit_core.formats.wire import CallMessage
from calfkit_core.limits import MAX_ATTEMPTS
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.runtime.parts import PartitionParts
from calfkit_worker.scheduling.quarantine import Quarantine
from calfkit_worker.store.journal import JournalClosedError
from calfkit_worker.store.offsets import OffsetTracker
from calfkit_worker.tasks import all_of


class Permit(AsyncExitStack):
    """Whatever is entered into it is held until the input is finished. The slot may go sooner."""

    def __init__(self, parts: PartitionParts, delivery: Delivery, offsets: OffsetTracker) -> None:
        super().__init__()
        self.earlier = offsets.attempts(delivery.record.offset)
        self.has_begun = False
        self._parts = parts
        self._is_urgent = delivery.topic == "returns"
        self._offsets = offsets
        self._offset = delivery.record.offset
        self._slot = AsyncExitStack()
        self._may_be_blamed = False
        self._is_forgiven = False
        self.push_async_callback(self.free_slot)

    @property
    def is_last(self) -> bool:
        return self.earlier.crashes == MAX_ATTEMPTS - 1

    async def begin(self, call: CallMessage) -> None:
        """Wait for a slot, and write down that something which may kill the process comes next."""
        if self.has_begun:
            return
        hosted = self._parts.hosted
        node, pool, quarantine = hosted.node, hosted.pool, hosted.services.quarantine
        if not node.overlaps(call):
            await self._slot.enter_async_context(self._parts.run_locks.of(call.correlation_id))
        await pool.acquire(urgent=self._is_urgent)
        self._slot.callback(pool.release)
        self.enter_context(pool.finishing())
        await self.enter_async_context(self._isolation(quarantine))
        control, beside = hosted.services.control, []
        if not (node.only_observes or node.is_repeat_safe(call)):
            await control.read_cancels()  # First, as a stop after the mark leaves it interrupted.
        elif not node.only_observes and control.are_cancels_stale:
            beside.append(control.refresh_cancels())
        self._offsets.start(self._offset)
        self.has_begun = self._may_be_blamed = True
        if self._is_forgiven:
            self.forgive_crash()
        await all_of([self._parts.journal.flush(), *beside])

    async def free_slot(self) -> None:
        await self._slot.aclose()

    def forget_crashes(self) -> None:
        if self.earlier.crashes:
            self._offsets.forget_crashes(self._offset)

    def forgive_crash(self) -> None:
        if self._may_be_blamed:
            self._may_be_blamed = False
            self._offsets.forgive_crash(self._offset)
            self._parts.journal.flush_soon()

    async def finish(self) -> None:
        self._offsets.finish(self._offset)
        if self.is_last:
            await self._parts.journal.flush()  # Before anything else can crash the process.

    def _isolation(self, quarantine: Quarantine) -> AbstractAsyncContextManager[None]:
        if not self.is_last:
            return quarantine.among_others()
        if self.earlier.starts > self.earlier.crashes:  # A try may have been forgiven already.
            return quarantine.alone()
        return quarantine.alone_unless_slow(self._forgive_this_try)

    async def _forgive_this_try(self) -> None:
        self._is_forgiven = True
        if self._may_be_blamed:
            self.forgive_crash()
            with suppress(JournalClosedError):
                await self._parts.journal.flush()
