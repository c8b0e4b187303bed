"""Writes records, through a producer that is replaced when it can no longer write."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from aiokafka import AIOKafkaProducer, errors

from calfkit_client.broker.kafka.cluster import LOOKS, Cluster
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.line import NO_ANSWER, RETRY_PAUSE, Line
from calfkit_client.broker.transport import Headers, TopicPartition, partition_of
from calfkit_core.exceptions import MeshUnavailableError, MissingTopicsError
from calfkit_core.polling import poll, try_until_it_works

_T = TypeVar("_T")

# aiokafka never takes a new producer id. So after one batch of an idempotent producer is refused
# or expires, the broker refuses all later ones for that partition.
_OUT_OF_STEP = (errors.OutOfOrderSequenceNumber, errors.UnknownProducerId, errors.ProducerFenced)


class KafkaWriter:
    """The producer is only ever given topics that it already knows.

    It then refreshes by listing all topics rather than asking for some by name, which would bring
    a deleted inbox back to life on a broker that creates topics when asked.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._options = cluster.link.options
        self._line = Line(
            cluster.link,
            lambda: AIOKafkaProducer(**cluster.link.with_servers(self._options.producer())),
            AIOKafkaProducer.start,
            AIOKafkaProducer.stop,
        )
        self._order_locks: WeakValueDictionary[tuple[str, int | bytes | None], asyncio.Lock] = (
            WeakValueDictionary()
        )

    async def start(self) -> None:
        await self._line.connect()

    async def close(self) -> None:
        await self._line.close()

    async def send(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        partition: int | None,
        headers: Headers,
    ) -> int:
        number = partition

        async def write(producer: AIOKafkaProducer) -> int:
            nonlocal number
            count = _known_count(producer, topic)
            # While one record waits to hear of a new topic, the key's next must not overtake it.
            if count <= (partition or 0) or (topic, key) in self._order_locks:
                async with self._order_locks.setdefault((topic, key), asyncio.Lock()):
                    count = await self._count(producer, topic, partition)
            # A second try goes where the first did, even if the topic has grown meanwhile.
            if number is None or number >= count:
                number = partition_of(key or b"", count)
            sent = await producer.send(topic, value, key, number, headers=list(headers))
            return await self._acknowledged(producer, TopicPartition(topic, number), sent)

        return await self._write(topic, write)

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        offsets: list[int] = []
        # A batch lands whole or not at all, and the next is sent only once it has.
        while len(offsets) < len(records):
            write = partial(self._send_batch, partition, records[len(offsets) :])
            offsets += await self._write(partition.topic, write)
        return offsets

    async def _send_batch(
        self,
        partition: TopicPartition,
        records: Sequence[tuple[bytes, bytes | None]],
        producer: AIOKafkaProducer,
    ) -> range:
        batch = producer.create_batch()
        for key, value in records:
            if batch.append(key=key, value=value, timestamp=None) is None:
                break
        if batch.size() > self._options.max_message_bytes:
            raise errors.MessageSizeTooLargeError(f"It is {batch.size()} bytes.")
        count = batch.record_count()
        # Batches that queue inside aiokafka wake one another, and each waking is charged the
        # whole wait so far, so a few hundred of them time out within a second.
        async with self._order_locks.setdefault(partition, asyncio.Lock()):
            await self._count(producer, *partition)
            sent = await producer.send_batch(batch, partition.topic, partition=partition.partition)
        first = await self._acknowledged(producer, partition, sent)
        return range(first, first + count)

    async def _write(self, topic: str, write: Callable[[AIOKafkaProducer], Awaitable[_T]]) -> _T:
        troubles, key = self._cluster.troubles, (self, topic)
        try:
            with translated(self._options, topic):
                written = await self._with_retries(partial(self._with_producer, write))
        except MeshUnavailableError as error:
            is_silence = isinstance(error.__cause__, NO_ANSWER)
            troubles.note(key, f"Cannot write to {topic!r}. {error}", is_silence=is_silence)
            raise
        except MissingTopicsError:
            troubles.clear(key)
            raise
        troubles.clear(key)
        return written

    async def _with_retries(self, write: Callable[[AIOKafkaProducer], Awaitable[_T]]) -> _T:
        """Try for a request timeout, and with two producers at the least."""
        began = time.monotonic()
        try:
            return await self._line.ask_once(write)
        except NO_ANSWER:
            if self._line.is_closed:
                raise

        def may_pass(error: Exception) -> bool:
            is_late = time.monotonic() > began + self._options.request_timeout
            return isinstance(error, NO_ANSWER) and not (self._line.is_closed or is_late)

        async with asyncio.timeout(began + self._options.patience - time.monotonic()):
            again = partial(self._line.ask_once, write)
            return await try_until_it_works(again, may_pass, every=RETRY_PAUSE)

    async def _with_producer(
        self, write: Callable[[AIOKafkaProducer], Awaitable[_T]], producer: AIOKafkaProducer
    ) -> _T:
        try:
            return await write(producer)
        except errors.KafkaError as error:
            # A bare KafkaError says that the producer's sending task has died.
            is_dead = type(error) in (errors.KafkaError, errors.ProducerClosed)
            if is_dead or isinstance(error, _OUT_OF_STEP):
                raise errors.KafkaConnectionError(f"the producer failed with {error!r}") from error
            raise

    async def _acknowledged(
        self, producer: AIOKafkaProducer, partition: TopicPartition, sent: "asyncio.Future[Any]"
    ) -> int:
        sent.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([sent], timeout=0.5)
        while not sent.done():
            # It may have been deleted, and even be back with fewer partitions.
            if await self._count(producer, partition.topic, None) <= partition.partition:
                raise errors.NodeNotReadyError(f"no broker has {partition}")
            await asyncio.wait([sent], timeout=0.5)
        return int(sent.result().offset)

    async def _count(self, producer: AIOKafkaProducer, topic: str, needed: int | None) -> int:
        """Count a topic's partitions, which must include the one that is needed."""
        highest = needed or 0

        async def count_afresh() -> int:
            if not await producer.client.force_metadata_update():
                raise errors.KafkaConnectionError("no broker gave its topics")
            return _known_count(producer, topic)

        if (count := _known_count(producer, topic)) <= highest:
            count = await poll(count_afresh, lambda found: found > highest, times=LOOKS)
        if count > highest:
            return count
        # A listing leaves out what the user may not see, as if it were deleted.
        await self._cluster.describe([topic])
        if topic in self._cluster.forbidden:
            raise errors.TopicAuthorizationFailedError(topic)
        raise MissingTopicsError([topic])


def _known_count(producer: AIOKafkaProducer, topic: str) -> int:
    return len(producer.client.cluster.partitions_for_topic(topic) or ())
