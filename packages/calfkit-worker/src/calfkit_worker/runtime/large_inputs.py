"""Fetches the inputs of one partition that were sent in pieces, as there is room for them."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from calfkit_client.broker.pieces import size_of
from calfkit_client.broker.transport import Record
from calfkit_core.formats.pieces import is_head
from calfkit_core.formats.wire import CONVERSATION_HEADER
from calfkit_core.limits import MAX_ATTEMPTS
from calfkit_worker.engine.entries import SourceTopic
from calfkit_worker.runtime import intake
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.scheduling.scheduler import KeyedLocks
from calfkit_worker.store.journal import Journal
from calfkit_worker.store.offsets import OffsetTracker


class LargeInputs:
    """Only the records of its run or conversation wait behind one, and until it is read."""

    def __init__(self, hosted: HostedNode, journal: Journal, on_reread: Callable[[], None]) -> None:
        self.calls_held = 0
        self._hosted = hosted
        self._journal = journal
        self._on_reread = on_reread
        self._lanes = KeyedLocks()

    @asynccontextmanager
    async def delivery(
        self, topic: SourceTopic, record: Record, offsets: OffsetTracker
    ) -> AsyncIterator[Delivery]:
        node, is_large = self._hosted.node, is_head(record.value)
        lane = topic, dict(record.headers).get(CONVERSATION_HEADER, record.key)
        if not (is_large or self._lanes.is_taken(lane)):
            yield intake.read(node, topic, record)
            return
        async with AsyncExitStack() as held:
            with offsets.reading(record.offset) as is_read_again:
                async with self._lanes.of(lane):
                    # After its last attempt, one is fetched once more to be given up in order.
                    if is_large and offsets.attempts(record.offset).crashes <= MAX_ATTEMPTS:
                        await held.enter_async_context(self._room_for(topic, record))
                        delivery = await self._fetch(topic, record, offsets)
                    else:
                        delivery = intake.read(node, topic, record)
            if is_read_again and not offsets.is_rereading:
                self._on_reread()
            yield delivery

    @asynccontextmanager
    async def _room_for(self, topic: SourceTopic, head: Record) -> AsyncIterator[None]:
        async with self._hosted.rooms[topic].taken(size_of(head)):
            self.calls_held += topic == "input"
            try:
                yield
            finally:
                self.calls_held -= topic == "input"

    async def _fetch(self, topic: SourceTopic, head: Record, offsets: OffsetTracker) -> Delivery:
        """Reading one may be what runs the process out of memory, so a crash counts against it."""
        stays_blamed = False
        offsets.blame(head.offset)
        try:
            await self._journal.flush()
            record = await self._hosted.services.outbox.whole(head)
            delivery = intake.read(self._hosted.node, topic, record)
            stays_blamed = offsets.attempts(head.offset).crashes > MAX_ATTEMPTS
        finally:
            if not stays_blamed:
                offsets.forgive_crash(head.offset)
                self._journal.flush_soon()
        if not delivery.problem:
            delivery.record = head  # Only a dead letter needs the bytes again.
        return delivery
