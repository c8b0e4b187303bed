"""Brings each partition's batches to its leader in order, and tries again where that helps."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, TypeAlias, TypeVar

from aiokafka import errors

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.line import NO_ANSWER
from calfkit_client.broker.kafka.options import CODECS
from calfkit_client.broker.kafka.writing.batch import Batch, NewRecord
from calfkit_client.broker.kafka.writing.layouts import Layouts
from calfkit_client.broker.kafka.writing.leader import Leader
from calfkit_client.broker.kafka.writing.stamps import NO_STAMP, OUT_OF_STEP, Stamp, Stamps
from calfkit_client.broker.transport import TopicPartition
from calfkit_core.polling import try_until_it_works

_T = TypeVar("_T")
_Offset: TypeAlias = "asyncio.Future[int]"

_LAST_WRITES = 1.0


class Delivery:
    """Records that come while their partition has a batch in flight share the next."""

    def __init__(self, cluster: Cluster, layouts: Layouts, settings: Mapping[str, Any]) -> None:
        self._cluster = cluster
        self._options = cluster.link.options
        self._layouts = layouts
        self._settings = settings
        self.batch_bytes = min(settings["max_batch_size"], self._options.max_message_bytes)
        self._codec = CODECS.index(settings.get("compression_type"))
        self._linger = settings.get("linger_ms", 0) / 1000
        self._stamps = Stamps(cluster) if settings.get("enable_idempotence") else None
        self._leaders: dict[int, Leader] = {}
        self._queues: dict[TopicPartition, deque[Batch]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._drained: asyncio.Event | None = None
        """There is one from when it is asked to close."""

    async def start(self) -> None:
        if self._stamps:
            await self.with_retries(self._stamps.first, time.monotonic())

    async def close(self) -> None:
        self._drained = asyncio.Event()
        if self._queues:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WRITES):
                    await self._drained.wait()
        for task in self._tasks:
            task.cancel()
        while self._queues:
            for batch in self._queues.popitem()[1]:
                batch.fail(errors.KafkaConnectionError("the client is closed"))
        await asyncio.gather(*(leader.close() for leader in self._leaders.values()))

    def queue(self, to: TopicPartition, records: Sequence[NewRecord], size: int) -> _Offset:
        if self._drained:
            raise errors.KafkaConnectionError("the client is closed")
        is_idle = not (queue := self._queues.setdefault(to, deque()))
        if is_idle or not queue[-1].has_room(size, self.batch_bytes):
            queue.append(Batch())
        offset = queue[-1].add(records, size)
        if is_idle:
            self._send_next(to)  # Last, since an eager task would encode the batch at once.
        return offset

    async def with_retries(self, attempt: Callable[[], Awaitable[_T]], began: float) -> _T:
        """Try for a request timeout, and twice at the least."""
        failures = count(1)

        def may_pass(error: Exception) -> bool:
            is_late = (
                next(failures) > 1 and time.monotonic() > began + self._options.request_timeout
            )
            return _is_passing(error) and not (is_late or self._drained)

        pause = self._settings.get("retry_backoff_ms", 100) / 1000
        async with asyncio.timeout(began + self._options.patience - time.monotonic()):
            return await try_until_it_works(attempt, may_pass, every=pause)

    def _send_next(self, to: TopicPartition) -> None:
        """Most batches can leave at once and land at the first try, and those need no task.

        That try is bounded by its connection's own timeouts.
        """
        broker = self._layouts.known_leader(to)
        if broker is None or self._stamps or self._linger:
            self._start_task(to, [])
        else:
            self._write(broker, to, NO_STAMP).add_done_callback(partial(self._after_try, to))

    def _after_try(self, to: TopicPartition, written: _Offset) -> None:
        has_failed = not written.cancelled() and written.exception() is not None
        if to not in self._queues:
            return
        if written.cancelled():
            self._fail(to, _cancelled())
        elif has_failed:
            self._start_task(to, [written])
        else:
            self._queues[to][0].land_at(written.result())
            self._move_on(to)

    def _start_task(self, to: TopicPartition, tried: list[_Offset]) -> None:
        self._tasks.add(task := asyncio.create_task(self._deliver(to, tried)))
        task.add_done_callback(partial(self._after_task, to))

    def _after_task(self, to: TopicPartition, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if task.cancelled() and to in self._queues:
            self._fail(to, _cancelled())

    async def _deliver(self, to: TopicPartition, tried: list[_Offset]) -> None:
        batch = (queue := self._queues[to])[0]
        if self._linger and len(queue) == 1:
            await asyncio.sleep(batch.opened_at + self._linger - time.monotonic())
        try:
            batch.land_at(await self.with_retries(partial(self._try, to, tried), batch.opened_at))
        except Exception as error:
            self._fail(to, error)
        else:
            self._move_on(to)

    async def _try(self, to: TopicPartition, tried: list[_Offset]) -> int:
        try:
            return await (tried.pop() if tried else self._find_and_write(to))
        except Exception as error:
            self._layouts.doubt(to.topic)
            if self._stamps and isinstance(error, OUT_OF_STEP):
                self._stamps.begin_again(to)
            if isinstance(error, errors.UnknownError):  # Tansu's word for a topic that is gone.
                await self._layouts.find(to)
            raise

    async def _find_and_write(self, to: TopicPartition) -> int:
        broker = await self._layouts.leader_of(to)
        stamp = await self._stamps.next_for(to) if self._stamps else NO_STAMP
        offset = await self._write(broker, to, stamp)
        if self._stamps:
            self._stamps.advance(to, stamp, self._queues[to][0].count)
        return offset

    def _write(self, broker: int, to: TopicPartition, stamp: Stamp) -> _Offset:
        if broker not in self._leaders:
            self._leaders[broker] = Leader(self._cluster, broker, self._settings)
        encode = partial(self._queues[to][0].encode, self._codec, stamp)
        return self._leaders[broker].write(to, encode)

    def _fail(self, to: TopicPartition, error: Exception) -> None:
        self._queues[to][0].fail(error)
        if self._stamps:
            self._stamps.begin_again(to)
        self._move_on(to)

    def _move_on(self, to: TopicPartition) -> None:
        self._queues[to].popleft()
        if self._queues[to]:
            self._send_next(to)
            return
        del self._queues[to]
        if self._drained and not self._queues:
            self._drained.set()


def _cancelled() -> errors.KafkaConnectionError:
    return errors.KafkaConnectionError("the write was cancelled")


def _is_passing(error: Exception) -> bool:
    is_retriable = isinstance(error, errors.KafkaError) and error.retriable
    return is_retriable or isinstance(error, (*NO_ANSWER, *OUT_OF_STEP))
