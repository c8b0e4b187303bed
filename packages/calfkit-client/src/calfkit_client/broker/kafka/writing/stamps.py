"""Numbers an idempotent producer's batches, so that a broker knows a second try from a new one."""

from typing import NamedTuple

from aiokafka import errors
from aiokafka.protocol.transaction import InitProducerIdRequest

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.transport import TopicPartition

OUT_OF_STEP = (
    errors.DuplicateSequenceNumber,
    errors.InvalidProducerEpoch,
    errors.OutOfOrderSequenceNumber,
    errors.UnknownProducerId,
)

_SEQUENCES = 2**31
_MOST_PARTITIONS = 10_000
"""Inboxes come and go, so past this many every partition begins again."""


class Stamp(NamedTuple):
    producer_id: int = -1
    epoch: int = -1
    sequence: int = 0


NO_STAMP = Stamp()


class Stamps:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._first: Stamp | None = None
        self._next: dict[TopicPartition, Stamp] = {}

    async def first(self) -> Stamp:
        """The stamp with which a partition begins."""
        if self._first is None:
            answer = await self._cluster.ask(InitProducerIdRequest(None, _SEQUENCES - 1))
            if answer.error_code:
                raise errors.for_code(answer.error_code)()
            self._first = Stamp(answer.producer_id, answer.producer_epoch)
        return self._first

    async def next_for(self, partition: TopicPartition) -> Stamp:
        if partition not in self._next:
            if len(self._next) >= _MOST_PARTITIONS:
                self._first, self._next = None, {}
            first = await self.first()
            self._next[partition] = first
        return self._next[partition]

    def advance(self, partition: TopicPartition, used: Stamp, count: int) -> None:
        self._next[partition] = used._replace(sequence=(used.sequence + count) % _SEQUENCES)

    def begin_again(self, partition: TopicPartition) -> None:
        """The broker may or may not have counted the last batch, so only a new id is sure to do."""
        if self._next.pop(partition, None):
            self._first = None
