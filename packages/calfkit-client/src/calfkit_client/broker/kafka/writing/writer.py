"""Writes records, in order within each partition.

aiokafka's producer takes twice the CPU for a request. It also brings a deleted inbox back to life
on a broker that creates topics when asked, and once idempotent it never recovers from a refusal.
"""

import asyncio
import time
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from weakref import WeakValueDictionary

from aiokafka import errors

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.line import NO_ANSWER
from calfkit_client.broker.kafka.writing.batch import NewRecord, size_of
from calfkit_client.broker.kafka.writing.delivery import Delivery
from calfkit_client.broker.kafka.writing.layouts import Layouts
from calfkit_client.broker.transport import Headers, TopicPartition, partition_of
from calfkit_core.exceptions import MeshUnavailableError, MissingTopicsError


class KafkaWriter:
    """Finds each record's partition, and says in Calfkit's words why a write has failed."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._options = cluster.link.options
        settings = self._options.producer()
        self._layouts = Layouts(cluster, settings["metadata_max_age_ms"] / 1000)
        # The broker may come back empty, and Tansu is harmed by a write to a topic that it lacks.
        settings["on_close"] = lambda *_: self._layouts.forget_all()
        self._delivery = Delivery(cluster, self._layouts, settings)
        self._lookups: WeakValueDictionary[tuple[str, bytes | None], asyncio.Lock] = (
            WeakValueDictionary()
        )

    async def start(self) -> None:
        await self._delivery.start()

    async def close(self) -> None:
        await self._delivery.close()
        await self._layouts.close()

    async def send(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        partition: int | None,
        headers: Headers,
    ) -> int:
        record = key, value, headers
        with self._reporting(topic):
            while True:
                count = self._layouts.count(topic)
                # While one record waits to hear of its topic, the key's next must not overtake it.
                if count <= (partition or 0) or (topic, key) in self._lookups:
                    count = await self._look_up(TopicPartition(topic, partition or 0), key)
                number = partition_of(key or b"", count) if partition is None else partition
                try:
                    return await self._queue(TopicPartition(topic, number), [record])
                except MissingTopicsError:
                    # If the topic is back with fewer partitions, the key has a new place.
                    if partition is not None or not self._layouts.count(topic):
                        raise

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        offsets: list[int] = []
        with self._reporting(partition.topic):
            for some in self._in_batches(records):  # Each is sent only once the last has landed.
                first = await self._queue(partition, some)
                offsets += range(first, first + len(some))
        return offsets

    def _in_batches(self, records: Sequence[tuple[bytes, bytes | None]]) -> list[list[NewRecord]]:
        batches: list[list[NewRecord]] = []
        room = -1
        for key, value in records:
            size = size_of(record := (key, value, ()))
            if size > room:
                batches.append([])
                room = self._delivery.batch_bytes
            batches[-1].append(record)
            room -= size
        return batches

    @contextmanager
    def _reporting(self, topic: str) -> Iterator[None]:
        troubles, key = self._cluster.troubles, (self, topic)
        try:
            with translated(self._options, topic):
                yield
        except MeshUnavailableError as error:
            is_silence = isinstance(error.__cause__, NO_ANSWER)
            troubles.note(key, f"Cannot write to {topic!r}. {error}", is_silence=is_silence)
            raise
        except MissingTopicsError:
            troubles.clear(key)
            raise
        troubles.clear(key)

    async def _look_up(self, needed: TopicPartition, key: bytes | None) -> int:
        began = time.monotonic()
        async with self._lookups.setdefault((needed.topic, key), asyncio.Lock()):
            if (count := self._layouts.count(needed.topic)) > needed.partition:
                return count
            find = partial(self._layouts.find, needed)
            return (await self._delivery.with_retries(find, began)).info.partitions

    def _queue(self, to: TopicPartition, records: Sequence[NewRecord]) -> Awaitable[int]:
        if (size := sum(map(size_of, records))) > self._options.max_message_bytes:
            raise errors.MessageSizeTooLargeError(f"It is {size} bytes.")
        return self._delivery.queue(to, records, size)
