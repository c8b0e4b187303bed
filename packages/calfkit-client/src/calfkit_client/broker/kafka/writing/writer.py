"""Writes records, in order within each partition.

aiokafka's producer takes twice the CPU for a request. It also brings a deleted inbox back to life
on a broker that creates topics when asked, and once idempotent it never recovers from a refusal.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import TypeVar
from weakref import WeakValueDictionary

from aiokafka import errors

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.line import NO_ANSWER
from calfkit_client.broker.kafka.options import CODECS
from calfkit_client.broker.kafka.writing.batch import Batch, NewRecord, size_of
from calfkit_client.broker.kafka.writing.layouts import Layouts
from calfkit_client.broker.kafka.writing.leader import Leader
from calfkit_client.broker.kafka.writing.stamps import NO_STAMP, OUT_OF_STEP, Stamps
from calfkit_client.broker.transport import Headers, TopicPartition, partition_of
from calfkit_core.exceptions import MeshUnavailableError, MissingTopicsError
from calfkit_core.polling import try_until_it_works

_T = TypeVar("_T")

_LAST_WRITES = 1.0


class KafkaWriter:
    """Each partition has one batch in flight. Records that come meanwhile share the next."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._options = cluster.link.options
        self._settings = settings = self._options.producer()
        self._codec = CODECS.index(settings.get("compression_type"))
        self._batch_bytes = min(settings["max_batch_size"], self._options.max_message_bytes)
        self._layouts = Layouts(cluster, settings["metadata_max_age_ms"] / 1000)
        # The broker may come back empty, and Tansu is harmed by a write to a topic that it lacks.
        settings["on_close"] = lambda *_: self._layouts.forget_all()
        self._stamps = Stamps(cluster) if settings.get("enable_idempotence") else None
        self._leaders: dict[int, Leader] = {}
        self._queues: dict[TopicPartition, deque[Batch]] = {}
        self._deliveries: set[asyncio.Task[None]] = set()
        self._lookups: WeakValueDictionary[tuple[str, bytes | None], asyncio.Lock] = (
            WeakValueDictionary()
        )
        self._is_closed = False

    async def start(self) -> None:
        if self._stamps:
            await self._with_retries(self._stamps.first, time.monotonic())

    async def close(self) -> None:
        self._is_closed = True
        if self._deliveries:
            await asyncio.wait(self._deliveries, timeout=_LAST_WRITES)
        for delivery in self._deliveries:
            delivery.cancel()
        leaders = (leader.close() for leader in self._leaders.values())
        await asyncio.gather(self._layouts.close(), *leaders)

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
                room = self._batch_bytes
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
            layout = await self._with_retries(partial(self._layouts.find, needed), began)
            return layout.info.partitions

    def _queue(self, to: TopicPartition, records: Sequence[NewRecord]) -> Awaitable[int]:
        if self._is_closed:
            raise errors.KafkaConnectionError("the client is closed")
        if (size := sum(map(size_of, records))) > self._options.max_message_bytes:
            raise errors.MessageSizeTooLargeError(f"It is {size} bytes.")
        if (queue := self._queues.get(to)) is None:
            queue = self._queues[to] = deque()
            self._deliveries.add(delivery := asyncio.create_task(self._deliver_all(to, queue)))
            delivery.add_done_callback(partial(self._after_delivery, to))
        if not (queue and queue[-1].has_room(size, self._batch_bytes)):
            queue.append(Batch())
        return queue[-1].add(records, size)

    async def _deliver_all(self, to: TopicPartition, queue: deque[Batch]) -> None:
        while queue:
            batch = queue[0]
            if (linger := self._settings.get("linger_ms")) and len(queue) == 1:
                await asyncio.sleep(batch.opened_at + linger / 1000 - time.monotonic())
            try:
                offset = await self._with_retries(partial(self._try, to, batch), batch.opened_at)
            except Exception as error:
                batch.fail(error)
                if self._stamps:
                    self._stamps.begin_again(to)
            else:
                batch.land_at(offset)
            queue.popleft()
        del self._queues[to]

    def _after_delivery(self, to: TopicPartition, delivery: "asyncio.Task[None]") -> None:
        self._deliveries.remove(delivery)
        if delivery.cancelled():
            for batch in self._queues.pop(to):
                batch.fail(errors.KafkaConnectionError("the client is closed"))

    async def _try(self, to: TopicPartition, batch: Batch) -> int:
        stamps = self._stamps
        try:
            broker = await self._layouts.leader_of(to)
            stamp = await stamps.next_for(to) if stamps else NO_STAMP
            if broker not in self._leaders:
                self._leaders[broker] = Leader(self._cluster, broker, self._settings)
            offset = await self._leaders[broker].write(
                to, partial(batch.encode, self._codec, stamp)
            )
        except Exception as error:
            self._layouts.doubt(to.topic)
            if stamps and isinstance(error, OUT_OF_STEP):
                stamps.begin_again(to)
            if isinstance(error, errors.UnknownError):  # Tansu's word for a topic that is gone.
                await self._layouts.find(to)
            raise
        if stamps:
            stamps.advance(to, stamp, batch.count)
        return offset

    async def _with_retries(self, attempt: Callable[[], Awaitable[_T]], began: float) -> _T:
        """Try for a request timeout, and twice at the least."""
        failures = count(1)

        def may_pass(error: Exception) -> bool:
            is_late = (
                next(failures) > 1 and time.monotonic() > began + self._options.request_timeout
            )
            return _is_passing(error) and not (is_late or self._is_closed)

        pause = self._settings.get("retry_backoff_ms", 100) / 1000
        async with asyncio.timeout(began + self._options.patience - time.monotonic()):
            return await try_until_it_works(attempt, may_pass, every=pause)


def _is_passing(error: Exception) -> bool:
    is_retriable = isinstance(error, errors.KafkaError) and error.retriable
    return is_retriable or isinstance(error, (*NO_ANSWER, *OUT_OF_STEP))
