"""What an inbox holds already, found by run."""

import asyncio
import heapq
from collections.abc import Collection
from dataclasses import dataclass, field
from zlib import crc32

from calfkit_client.broker.pieces import whole
from calfkit_client.broker.ranges import RangeReader
from calfkit_client.broker.transport import (
    KTableReaderTuning,
    Record,
    TopicPartition,
    Transport,
    describe_existing,
)
from calfkit_core.formats.wire import ERASURE_HEADER

_SLOTS = 2**16
# A reader moves to another offset only once its fetch in flight is answered.
_QUICK_TO_MOVE = KTableReaderTuning(fetch_max_wait_ms=50)


@dataclass
class _Index:
    """Where the runs of one partition lie. Runs that share a slot only widen what is read."""

    topic_id: str | None
    read_to: int = 0
    spans: dict[int, range] = field(default_factory=dict)

    def note(self, record: Record) -> None:
        slot = crc32(record.key or b"") % _SLOTS
        first = self.spans[slot].start if slot in self.spans else record.offset
        self.spans[slot] = range(first, record.offset + 1)
        self.read_to = record.offset + 1

    def span_of(self, keys: Collection[bytes]) -> range:
        spans = [span for key in keys if (span := self.spans.get(crc32(key) % _SLOTS))]
        if not spans:
            return range(0)
        return range(min(span.start for span in spans), max(span.stop for span in spans))


@dataclass(eq=False)
class _Request:
    key: bytes
    records: list[Record] | None = None


@dataclass
class _Shelf:
    """One topic's indexes, and the requests that wait for the next pass over it."""

    indexes: dict[int, _Index] = field(default_factory=dict)
    requests: set[_Request] = field(default_factory=set)


class Archive:
    """Reads a topic through once, and from then on only where a run lies and what is new.

    It has one reader for all requests. That is not the live one, which must never fall behind.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._reader = RangeReader(transport, tuning=_QUICK_TO_MOVE)
        self._shelves: dict[str, _Shelf] = {}
        self._lock = asyncio.Lock()

    async def read(self, topic: str, correlation_id: str) -> list[Record]:
        """Return every record of a run that was written before this call, oldest first."""
        shelf = self._shelves.setdefault(topic, _Shelf())
        request = _Request(correlation_id.encode())
        shelf.requests.add(request)
        try:
            async with self._lock:
                if request.records is None:
                    batch = [each for each in shelf.requests if each.records is None]
                    found = await self._scan(topic, shelf, {each.key for each in batch})
                    for each in batch:
                        each.records = found[each.key]
        finally:
            shelf.requests.remove(request)
        records = _since_erasure(request.records or [])
        return [await whole(self._transport, record) for record in records]

    def keep_only(self, topics: Collection[str]) -> None:
        self._shelves = {topic: shelf for topic, shelf in self._shelves.items() if topic in topics}

    async def close(self) -> None:
        await self._reader.close()

    async def _scan(self, topic: str, shelf: _Shelf, keys: set[bytes]) -> dict[bytes, list[Record]]:
        info = await describe_existing(self._transport, topic)
        # Every partition, since a run's key moves when the topic is given more.
        logs = [
            await self._scan_partition(TopicPartition(topic, number), info.id, shelf, keys)
            for number in range(info.partitions)
        ]
        found: dict[bytes, list[Record]] = {key: [] for key in keys}
        for record in heapq.merge(*logs, key=lambda record: record.timestamp):
            found[record.key or b""].append(record)
        return found

    async def _scan_partition(
        self, partition: TopicPartition, topic_id: str | None, shelf: _Shelf, keys: set[bytes]
    ) -> list[Record]:
        stored = await self._transport.offsets(partition)
        index = shelf.indexes.get(partition.partition)
        if index is None or index.topic_id != topic_id or index.read_to > stored.stop:
            index = shelf.indexes[partition.partition] = _Index(topic_id)
        found: list[Record] = []

        def keep(record: Record) -> None:
            if record.offset >= index.read_to:
                index.note(record)
            if record.key in keys:
                found.append(record)

        for span in index.span_of(keys), range(index.read_to, stored.stop):
            await self._reader.read(
                partition, range(max(span.start, stored.start), span.stop), keep
            )
        return found


def _since_erasure(records: list[Record]) -> list[Record]:
    """Of a run that was erased, only word of that remains, until its id is used again."""
    marks = [n for n, record in enumerate(records) if ERASURE_HEADER in dict(record.headers)]
    return (records[marks[-1] + 1 :] or records[-1:]) if marks else records
