"""Writes records, through a producer that is replaced when it can no longer write."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from aiokafka import AIOKafkaProducer, errors
from aiokafka.protocol.metadata import MetadataRequest

from calfkit_client.broker.kafka.closing import close_quickly
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.options import KafkaOptions
from calfkit_client.broker.transport import Headers, TopicPartition, partition_of
from calfkit_core.exceptions import MissingTopicsError

# Brokers hear of a new topic one by one. Looks are counted, not timed, since a process that was
# paused would otherwise take a single old answer as final, and drop a reply.
_LOOKS = 10

# aiokafka never takes a new producer id. So after one batch of an idempotent producer is refused
# or expires, the broker refuses all later ones for that partition.
_OUT_OF_STEP = (errors.OutOfOrderSequenceNumber, errors.UnknownProducerId, errors.ProducerFenced)


class KafkaWriter:
    """The producer is only ever given topics that it already knows.

    It then refreshes by listing all topics rather than asking for some by name, which would bring
    a deleted inbox back to life on a broker that creates topics when asked.
    """

    def __init__(self, options: KafkaOptions) -> None:
        self._options = options
        self._producer = AIOKafkaProducer(**options.producer())
        self._is_closed = False
        self._replacing = asyncio.Lock()
        self._turns: WeakValueDictionary[tuple[str, int | bytes], asyncio.Lock] = (
            WeakValueDictionary()
        )

    async def start(self) -> None:
        await self._producer.start()

    async def close(self) -> None:
        self._is_closed = True
        await self._producer.stop()

    async def send(
        self, topic: str, key: bytes, value: bytes | None, partition: int | None, headers: Headers
    ) -> None:
        async def write(producer: AIOKafkaProducer) -> None:
            # While one record waits to hear of a new topic, the key's next must not overtake it.
            turn = self._turns.setdefault((topic, key), asyncio.Lock())
            async with asyncio.timeout(self._options.patience), turn:
                count = await self._count(producer, topic, partition)
            number = partition_of(key, count) if partition is None else partition
            sent = await producer.send(topic, value, key, number, headers=list(headers))
            await self._acknowledged(producer, topic, sent)

        await self._with_producer(topic, write)

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        topic, number = partition
        offsets: list[int] = []

        async def write(producer: AIOKafkaProducer) -> None:
            # A batch lands whole or not at all, and the next is sent only once it has.
            while len(offsets) < len(records):
                batch = producer.create_batch()
                for key, value in records[len(offsets) :]:
                    if batch.append(key=key, value=value, timestamp=None) is None:
                        break
                if batch.size() > self._options.max_message_bytes:
                    raise errors.MessageSizeTooLargeError(f"It is {batch.size()} bytes.")
                count = batch.record_count()
                # Batches that queue inside aiokafka wake one another, and each waking is charged
                # the whole wait so far, so a few hundred of them time out within a second.
                turn = self._turns.setdefault(partition, asyncio.Lock())
                async with asyncio.timeout(self._options.patience), turn:
                    await self._count(producer, topic, number)
                    sent = await producer.send_batch(batch, topic, partition=number)
                first = (await self._acknowledged(producer, topic, sent)).offset
                offsets.extend(range(first, first + count))

        await self._with_producer(topic, write)
        return offsets

    async def expect(self, partition: TopicPartition) -> None:
        """Raise `MissingTopicsError` unless the partition exists."""
        await self._count(self._producer, *partition)

    async def _with_producer(
        self, topic: str, write: Callable[[AIOKafkaProducer], Awaitable[None]]
    ) -> None:
        producer = self._producer
        with translated(self._options, topic):
            try:
                return await write(producer)
            except errors.KafkaError as error:
                # A bare KafkaError says that the producer's sending task has died.
                if not (isinstance(error, _OUT_OF_STEP) or type(error) is errors.KafkaError):
                    raise
            await self._replace(producer)
            return await write(self._producer)

    async def _replace(self, broken: AIOKafkaProducer) -> None:
        async with asyncio.timeout(self._options.patience), self._replacing:
            if self._producer is broken:
                spare = AIOKafkaProducer(**self._options.producer())
                try:
                    await spare.start()
                    if not self._is_closed:
                        spare, self._producer = broken, spare
                finally:
                    await close_quickly(spare.stop())

    async def _acknowledged(
        self, producer: AIOKafkaProducer, topic: str, sent: "asyncio.Future[Any]"
    ) -> Any:
        sent.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([sent], timeout=0.5)
        if not sent.done():
            async with asyncio.timeout(self._options.patience):  # Idempotent writes never expire.
                while not sent.done():
                    await self._count(producer, topic, None)  # It may have been deleted.
                    await asyncio.wait([sent], timeout=0.5)
        return sent.result()

    async def _count(self, producer: AIOKafkaProducer, topic: str, needed: int | None) -> int:
        """Count a topic's partitions, which must include the one that is needed."""
        client = producer.client
        looks = 0
        while len(known := client.cluster.partitions_for_topic(topic) or ()) <= (needed or 0):
            if looks == _LOOKS:
                await _check_access(producer, topic)
                raise MissingTopicsError([topic])
            await asyncio.sleep(0.1 if looks else 0)
            # A producer that was replaced or closed meanwhile never answers this.
            async with asyncio.timeout(self._options.patience):
                if not await client.force_metadata_update():
                    raise errors.KafkaConnectionError("no broker gave its topics")
            looks += 1
        return len(known)


async def _check_access(producer: AIOKafkaProducer, topic: str) -> None:
    """A listing leaves out what the user may not see, so a forbidden topic looks deleted."""
    request = MetadataRequest([topic], allow_auto_topic_creation=False)
    response = await producer.client.send(producer.client.get_random_node(), request)
    if response.topics[0][0] == errors.TopicAuthorizationFailedError.errno:
        raise errors.TopicAuthorizationFailedError(topic)
