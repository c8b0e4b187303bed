"""Copies a node's public topics into its private input, which the journal protects."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import count

from aiokafka.errors import MessageSizeTooLargeError

from calfkit_client.broker.transport import Membership, Record, TopicPartition
from calfkit_client.control.deadletters import ORIGIN_HEADER, Origin
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.logs import get_logger
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import producers_headers
from calfkit_worker.tasks import Tasks, all_of

logger = get_logger("worker")

_SLICE = 64


def forwarding_group(group: str, node: str) -> str:
    """Two nodes that share a `group_id` and a topic must each still get all of it."""
    return f"{group}.forward" if group == node else f"{group}.{node}.forward"


class Forwarder:
    """A record may be copied twice. It carries its origin, by which the node drops the second."""

    def __init__(self, hosted: HostedNode, load: Callable[[], int], *, from_start: bool) -> None:
        self._hosted = hosted
        self._load = load
        self._from_start = from_start
        self._transport = hosted.services.transport
        self._reader = self._transport.reader(self._on_records)
        self._membership: Membership | None = None
        self._first_offsets: dict[TopicPartition, int] = {}
        self._queues: dict[TopicPartition, asyncio.Queue[Sequence[Record]]] = {}
        self._tasks = Tasks(lambda error: logger.error("Forwarding has stopped: %r", error))
        self._unfixed: set[TopicPartition] = set()
        self._fixed = asyncio.Event()

    async def start(self) -> None:
        """Return once it is fixed where reading starts, so that nothing written later is missed."""
        topics = self._hosted.node.public_topics
        if not self._from_start:
            found = await self._transport.describe(topics)
            partitions = [TopicPartition(t, n) for t in found for n in range(found[t].partitions)]
            spans = await asyncio.gather(*map(self._transport.offsets, partitions))
            self._first_offsets = {p: span.stop for p, span in zip(partitions, spans, strict=True)}
        group = forwarding_group(self._hosted.group, self._hosted.node.name)
        self._membership = await self._transport.join(group, topics, self)
        await self._fixed.wait()

    async def close(self) -> None:
        await self.before_rebalance()
        leaving = [self._membership.leave()] if self._membership else []
        await asyncio.gather(self._reader.close(), *leaving)
        await self._tasks.cancel()

    async def before_rebalance(self) -> None:
        for partition in self._queues:
            self._reader.drop(partition)
        self._queues = {}
        await self._tasks.cancel()

    async def assigned(self, membership: Membership, partitions: list[TopicPartition]) -> None:
        await self.before_rebalance()
        self._unfixed = set(partitions)
        for partition in partitions:
            self._queues[partition] = asyncio.Queue()
            self._tasks.start(self._forward(membership, partition))
        if not partitions:
            self._fixed.set()

    def _on_records(self, partition: TopicPartition, records: Sequence[Record]) -> None:
        if queue := self._queues.get(partition):
            queue.put_nowait(records)
            if queue.qsize() > 1:
                self._reader.pause(partition)

    async def _forward(self, membership: Membership, partition: TopicPartition) -> None:
        queue = self._queues[partition]
        self._reader.follow(partition, await self._start_of(membership, partition))
        self._unfixed.discard(partition)
        if not self._unfixed:
            self._fixed.set()
        while True:
            records = await queue.get()
            for start in range(0, len(records), _SLICE):
                while self._load() >= self._hosted.buffer_size:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
                by_key: dict[object, list[Record]] = {}
                for record in (some := records[start : start + _SLICE]):
                    by_key.setdefault(record.key or record.offset, []).append(record)
                await all_of([self._copy_in_order(same) for same in by_key.values()])
                await membership.commit({partition: some[-1].offset + 1})
            if queue.empty():
                self._reader.resume(partition)

    async def _start_of(self, membership: Membership, partition: TopicPartition) -> int:
        # A partition that was added since the start is new, and is read whole.
        first = self._first_offsets.get(partition, 0)
        for attempt in count():
            await asyncio.sleep(min(attempt * 0.1, 2))
            try:
                if (committed := await membership.committed(partition)) is not None:
                    return committed
            except Exception as error:
                logger.warning(
                    "Cannot read the offset of %r, and will try again: %r", partition, error
                )
                continue
            if await membership.commit({partition: first}):
                break
        return first

    async def _copy_in_order(self, records: list[Record]) -> None:
        for record in records:
            while True:
                try:
                    await self._copy(record)
                    break
                except Exception as error:
                    logger.error("Cannot forward %r, and will try again: %r", record.topic, error)
                    await asyncio.sleep(5)

    async def _copy(self, record: Record) -> None:
        node, outbox = self._hosted.node, self._hosted.services.outbox
        headers = [*producers_headers(record), (ORIGIN_HEADER, Origin.at(record).encode())]
        key = record.key or b"%d.%d" % (record.partition, record.offset)
        try:
            await outbox.send_bytes(node.topics.input, key, record.value, None, headers)
        except MessageSizeTooLargeError as error:
            report = ErrorReport(error_type=FaultTypes.DELIVERY_FAILED, message=str(error))
            await outbox.dead_letter(node.name, report, record, None)
