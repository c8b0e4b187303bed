"""Fails the runs whose handoff the broker removed before it was served.

No frame waits for a handoff, so nobody would send it again. But its successor knows when its input
has lost records, and the run index says which runs were passed to it.
"""

from collections.abc import Callable
from contextlib import suppress

from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import (
    Record,
    TopicPartition,
    Transport,
    describe_one,
    partition_of,
)
from calfkit_core.exceptions import CalfkitError
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats import wire
from calfkit_core.formats.run_rows import RunRow, Successor
from calfkit_core.formats.wire import CallMessage
from calfkit_core.logs import get_logger
from calfkit_worker.engine.entries import Position
from calfkit_worker.services.indexer import Indexer
from calfkit_worker.waits.waker import Waker

logger = get_logger("worker")


class LostHandoffs:
    """`is_in_hand` says whether an input for a frame has been read, and is not yet finished."""

    def __init__(
        self,
        waker: Waker,
        transport: Transport,
        retry: BrokerRetry,
        indexer: Indexer,
        is_in_hand: Callable[[str], bool],
    ) -> None:
        self._waker = waker
        self._journal = waker.journal
        self._input = TopicPartition(waker.node.topics.input, waker.partition)
        self._transport = transport
        self._retry = retry
        self._indexer = indexer
        self._is_in_hand = is_in_hand
        self._searches = 0

    def open(self) -> None:
        if self._journal.has_lost_input:
            self.search_soon(Position(next=0))  # How far it had come by then is not kept.

    def search_soon(self, before: Position) -> None:
        """`before` is how far the input had been handled when it lost records."""
        if not self._waker.node.is_leaf:
            self._journal.has_lost_input = True
            self._searches += 1
            self._waker.tasks.start(self._search(before))

    async def _search(self, before: Position) -> None:
        try:
            lost = await self._retry(lambda: self._find(before))
        except (CalfkitError, TimeoutError) as error:
            # A reader that may not read waits in vain. The next owner looks again.
            why = str(error) or "Check that this user may read it."
            name = self._waker.node.name
            logger.warning("%r cannot look for lost handoffs in the run index. %s", name, why)
            return
        for row, successor in lost:
            await self._fail(row, successor)
        self._searches -= 1
        if not self._searches:
            self._journal.has_lost_input = False
            self._journal.flush_later()

    async def _find(self, before: Position) -> list[tuple[RunRow, Successor]]:
        topic, number = self._input
        # What has no row and was not finished is in the input, in hand, or lost.
        unfinished = self._journal.offsets["input"].resume_at
        rows = await self._indexer.handoffs_to(topic)
        rows = [row for row in rows if not _was_finished(row, number, before)]
        if not (info := rows and await describe_one(self._transport, topic)):
            return []
        missing = {
            row.successor.frame_id: (row, row.successor)
            for row in rows
            if row.successor and _partition(row, row.successor, info.partitions) == number
        }

        def see(record: Record) -> None:
            found = wire.salvage(record.value)
            if found and found.frame_id in missing and not _is_question(record):
                del missing[found.frame_id]

        if missing:
            stored = await self._transport.offsets(self._input)
            first = unfinished if stored.start <= unfinished <= stored.stop else stored.start
            await read_range(self._transport, self._input, range(first, stored.stop), see)
            await self._journal.flush()  # A stale owner does not know what has been served.
        return [each for frame_id, each in missing.items() if not self._is_known(frame_id)]

    def _is_known(self, frame_id: str) -> bool:
        frames, marks = self._journal.frames, self._journal.marks
        return bool(self._is_in_hand(frame_id) or frames.get(frame_id) or marks.get(frame_id))

    async def _fail(self, row: RunRow, successor: Successor) -> None:
        node, topic = self._waker.node, self._input.topic
        message = (
            f"{row.node!r} handed this run to {node.name!r}, but the broker removed that from "
            f"{topic!r} before it was served. Check the topic's retention, and that nothing "
            "deletes it."
        )
        report = ErrorReport(error_type=FaultTypes.DELIVERY_FAILED, message=message)
        call = CallMessage(
            **row.model_dump(include={"correlation_id", "start", "inbox", "attempt", "spent"}),
            **successor.model_dump(exclude={"partition"}),
            handoffs=(row.handoffs or 0) + 1,
        )
        await self._waker.outbox.fail(node.name, topic, call, report)
        await self._indexer.refuse(node, self._input.partition, call, report)


def _is_question(record: Record) -> bool:
    with suppress(ValueError):
        message = wire.decode(record.value)
        return isinstance(message, CallMessage) and message.is_question
    return False


def _was_finished(row: RunRow, partition: int, position: Position) -> bool:
    """A worker that may not write the index leaves no row, and a mark lasts only a day."""
    to = row.successor
    if to is None or to.offset is None or to.partition != partition:
        return False
    # One that is newer than all that was read has its offset in a later log.
    is_same_log = row.timing.began * 1000 < (position.newest or 0) + 1
    return is_same_log and 0 <= to.offset < position.next and to.offset not in (position.open or ())


def _partition(row: RunRow, successor: Successor, count: int) -> int:
    if successor.partition is not None and successor.partition < count:
        return successor.partition
    return partition_of(row.correlation_id.encode(), count)
