"""What a writer knows of the topics that it has lately written to."""

import asyncio
import time
from functools import partial
from typing import NamedTuple

from aiokafka import errors

from calfkit_client.broker.kafka.cluster import LOOKS, Cluster
from calfkit_client.broker.kafka.protocol import Metadata, TopicLayout
from calfkit_client.broker.transport import TopicPartition
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.polling import poll


class _Known(NamedTuple):
    layout: TopicLayout
    until: float


class Layouts:
    def __init__(self, cluster: Cluster, max_age: float) -> None:
        self._cluster = cluster
        self._max_age = max_age
        self._known: dict[str, _Known] = {}
        """The oldest first."""
        self._doubted: set[str] = set()
        self._looks: dict[str, asyncio.Task[Metadata]] = {}

    def count(self, topic: str) -> int:
        """Count a topic's partitions, without asking. It is 0 if that is not known."""
        known = self._known.get(topic)
        return known.layout.info.partitions if known and known.until > time.monotonic() else 0

    def doubt(self, topic: str) -> None:
        """A write has failed, so the leaders may have moved, or the topic gone."""
        if topic in self._known:
            self._doubted.add(topic)

    def forget_all(self) -> None:
        self._known, self._doubted = {}, set()

    def known_leader(self, partition: TopicPartition) -> int | None:
        topic, number = partition
        is_known = self.count(topic) > number and topic not in self._doubted
        return self._known[topic].layout.leaders.get(number) if is_known else None

    async def leader_of(self, partition: TopicPartition) -> int:
        if (broker := self.known_leader(partition)) is None:
            broker = (await self.find(partition)).leaders.get(partition.partition)
        if broker is None:
            raise errors.LeaderNotAvailableError(partition.topic)
        return broker

    async def find(self, partition: TopicPartition) -> TopicLayout:
        """Ask for the layout of a topic, which must have this partition."""
        topic, number = partition

        def has_it(seen: Metadata) -> bool:
            return topic in seen.topics and seen.topics[topic].info.partitions > number

        seen = await poll(partial(self._shared_look, topic), has_it, times=LOOKS)
        self._note(topic, seen.topics.get(topic))
        if has_it(seen):
            return seen.topics[topic]
        if seen.errors.get(topic) == errors.TopicAuthorizationFailedError.errno:
            raise errors.TopicAuthorizationFailedError(topic)
        raise MissingTopicsError([topic])

    async def close(self) -> None:
        for look in self._looks.values():
            look.cancel()
        await asyncio.gather(*self._looks.values(), return_exceptions=True)

    async def _shared_look(self, topic: str) -> Metadata:
        if topic not in self._looks:
            look = self._looks[topic] = asyncio.create_task(self._cluster.look([topic]))
            look.add_done_callback(lambda _: self._looks.pop(topic).cancelled() or look.exception())
        await asyncio.wait([look := self._looks[topic]])
        if look.cancelled():
            raise errors.KafkaConnectionError("the client is closed")
        return look.result()

    def _note(self, topic: str, layout: TopicLayout | None) -> None:
        now = time.monotonic()
        self._forget(topic)
        while self._known and self._known[oldest := next(iter(self._known))].until < now:
            self._forget(oldest)
        if layout:
            self._known[topic] = _Known(layout, now + self._max_age)

    def _forget(self, topic: str) -> None:
        self._known.pop(topic, None)
        self._doubted.discard(topic)
