"""Finds the batch that a consumer could not decode. Its error names no partition and no offset."""

from contextlib import suppress
from typing import NamedTuple

import aiokafka
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.errors import CorruptRecordException
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.memory_records import MemoryRecords

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.transport import Record, TopicPartition

_WAIT_MS = 100


class Damage(NamedTuple):
    before: list[Record]
    end: int
    error: Exception


async def find_damage(cluster: Cluster, partition: TopicPartition, offset: int) -> Damage | None:
    """Fetch once more as the consumer did, and decode as far as it goes."""
    committed, size = cluster.link.options.reads_committed, cluster.link.options.max_message_bytes
    wanted = [(partition.topic, [(partition.partition, offset, size)])]
    answer = await cluster.ask_leader(partition, FetchRequest(_WAIT_MS, 1, size, committed, wanted))
    data, aborted = answer[-1] or b"", next((f for f in answer if isinstance(f, list)), None)
    where = aiokafka.TopicPartition(*partition)
    good: list[Record] = []
    records = PartitionRecords(
        where, MemoryRecords(data), aborted, offset, None, None, True, committed
    )
    try:
        good.extend(records)
    except Exception as error:
        return Damage(good, _end_of_batch(data, records.next_fetch_offset), error)
    return None


def _end_of_batch(data: bytes, offset: int) -> int:
    batches = MemoryRecords(data)
    with suppress(CorruptRecordException):
        while batches.has_next():
            if (end := int(batches.next_batch().next_offset)) > offset:
                return end
    return offset + 1
