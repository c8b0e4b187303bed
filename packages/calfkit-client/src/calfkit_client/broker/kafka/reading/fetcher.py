"""Fetches from one broker, and decodes as much as can be.

aiokafka's consumer takes twice the CPU for a fetch, cannot change its wait, and names neither the
partition nor the offset of a batch that it cannot decode.
"""

import random
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from aiokafka import errors
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.record.memory_records import MemoryRecords

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.direct.broker_line import BrokerLine
from calfkit_client.broker.kafka.direct.packed import FetchRequest
from calfkit_client.broker.transport import Record, TopicPartition

_NAMES_A_REPLICA = 11


class Fetched(NamedTuple):
    """What came for one partition."""

    error: type[errors.BrokerResponseError] | None
    end: int
    """Where the log ends."""
    replica: int | None
    """The broker that the leader would have it read from, as it is in the client's rack."""
    records: list[Record]
    next_offset: int
    """It is past any markers and aborted records, and past a batch that has `damage`."""
    damage: Exception | None = None


class Fetcher:
    def __init__(self, cluster: Cluster, broker: int) -> None:
        self._options = cluster.link.options
        self._settings = self._options.consumer()
        self._line = BrokerLine(cluster, broker, self._settings)

    async def close(self) -> None:
        await self._line.close()

    async def fetch(
        self, offsets: Mapping[TopicPartition, int], wait_ms: int, *, by_rack: bool
    ) -> dict[TopicPartition, Fetched]:
        request = self._request(
            offsets, wait_ms, self._settings.get("client_rack") if by_rack else None
        )
        response = await self._line.ask(request)
        names_a_replica, fetched = response.API_VERSION >= _NAMES_A_REPLICA, {}
        for topic, answers in response.topics:
            for answer in answers:
                number, code, end, *_, data = answer
                partition = TopicPartition(topic, number)
                error = errors.for_code(code) if code else None
                replica = answer[-2] if names_a_replica and answer[-2] >= 0 else None
                offset = offsets[partition]
                found = self._decode(partition, offset, answer) if data else ([], offset, None)
                fetched[partition] = Fetched(error, end, replica, *found)
        return fetched

    def _request(
        self, offsets: Mapping[TopicPartition, int], wait_ms: int, rack: str | None
    ) -> FetchRequest:
        # Only the first partition with news is sure of room, so each must have its turn at that.
        shuffled, settings = list(offsets.items()), self._settings
        random.shuffle(shuffled)
        topics = defaultdict(list)
        for (topic, number), offset in shuffled:
            topics[topic].append((number, offset, settings["max_partition_fetch_bytes"]))
        return FetchRequest(
            wait_ms,
            settings.get("fetch_min_bytes", 1),
            settings["fetch_max_bytes"],
            self._options.reads_committed,
            list(topics.items()),
            rack or "",
        )

    def _decode(
        self, partition: TopicPartition, offset: int, answer: tuple[Any, ...]
    ) -> tuple[list[Record], int, Exception | None]:
        data, aborted = answer[-1], next((f for f in answer if isinstance(f, list)), None)
        checks, committed = self._settings.get("check_crcs", True), self._options.reads_committed
        records = PartitionRecords(
            partition, MemoryRecords(data), aborted, offset, None, None, checks, committed
        )
        good: list[Record] = []
        try:
            good.extend(records)
        except Exception as error:  # Each codec's library has errors of its own.
            return good, _end_of_batch(data, records.next_fetch_offset), error
        return good, records.next_fetch_offset, None


def _end_of_batch(data: bytes, offset: int) -> int:
    batches = MemoryRecords(data)
    with suppress(errors.CorruptRecordException):
        while batches.has_next():
            if (end := int(batches.next_batch().next_offset)) > offset:
                return end
    return offset + 1
