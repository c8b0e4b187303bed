"""Reads chosen partitions, outside any consumer group."""

import asyncio
import time

import aiokafka
from aiokafka.errors import OffsetOutOfRangeError

from calfkit_client.broker.kafka.closing import close_quickly
from calfkit_client.broker.kafka.gaps import Gaps
from calfkit_client.broker.kafka.noise import hushed
from calfkit_client.broker.kafka.options import KafkaOptions
from calfkit_client.broker.kafka.profile import BrokerProfile
from calfkit_client.broker.transport import KTableReaderTuning, OnRecords, TopicPartition
from calfkit_core.logs import get_logger

logger = get_logger("kafka")

_IDLE_AFTER = 3.0
_LONGEST_WAIT_MS = 4000


class KafkaReader:
    """Keeps its own positions, so that it can replace its consumer at any moment.

    It does so after an error, and to change the fetch wait on a broker that polls its log. There
    a short wait is quick but dear, and delivers nothing once listing the log takes longer than
    the wait. So the wait is short while records flow, long when idle, and doubles when starved.
    """

    def __init__(
        self,
        connection: KafkaOptions,
        profile: BrokerProfile,
        tuning: KTableReaderTuning,
        on_records: OnRecords,
    ) -> None:
        options = connection.consumer()
        chosen = tuning.fetch_max_wait_ms or options.get("fetch_max_wait_ms")
        self._options = options | {"auto_offset_reset": "none", "enable_auto_commit": False}
        self._busy_wait: int = chosen or profile.fetch_wait_ms
        self._idle_wait = profile.idle_fetch_wait_ms
        self._poll_ms = tuning.poll_timeout_ms or 500
        self._patience = connection.patience
        self._asked_at = 0.0
        self._on_records = on_records
        self._positions: dict[TopicPartition, int] = {}
        self._shows_gaps = profile.shows_gaps
        self._gaps: dict[TopicPartition, Gaps] = {}
        self._paused: set[TopicPartition] = set()
        self._consumer: aiokafka.AIOKafkaConsumer | None = None
        self._reassignment: asyncio.TimerHandle | None = None
        self._last_record = time.monotonic()
        self._behind_since: dict[TopicPartition, float] = {}
        with hushed():
            self._task = asyncio.create_task(self._run())

    def follow(self, partition: TopicPartition, offset: int, topic_id: str | None = None) -> None:
        self._positions[partition] = offset
        self._gaps[partition] = Gaps()
        self._paused.discard(partition)
        self._reassign_soon()

    def drop(self, partition: TopicPartition) -> None:
        self._gaps.pop(partition, None)
        if self._positions.pop(partition, None) is not None:
            self._reassign_soon()

    def pause(self, partition: TopicPartition) -> None:
        self._paused.add(partition)
        if self._consumer and not self._reassignment and partition in self._positions:
            self._consumer.pause(aiokafka.TopicPartition(*partition))

    def resume(self, partition: TopicPartition) -> None:
        self._paused.discard(partition)
        self._asked_at = time.time()
        if self._consumer and not self._reassignment and partition in self._positions:
            self._consumer.resume(aiokafka.TopicPartition(*partition))

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    def _reassign_soon(self) -> None:
        # Changes come in bursts, and each new assignment waits behind the fetch in flight.
        if self._consumer and not self._reassignment:
            self._reassignment = asyncio.get_running_loop().call_later(0.02, self._assign)

    def _assign(self) -> None:
        if self._reassignment:
            self._reassignment.cancel()
            self._reassignment = None
        if self._consumer:
            self._asked_at = time.time()
            self._consumer.assign([aiokafka.TopicPartition(*p) for p in self._positions])
            for partition, offset in self._positions.items():
                self._consumer.seek(aiokafka.TopicPartition(*partition), offset)
                if partition in self._paused:
                    self.pause(partition)

    async def _run(self) -> None:
        warned = False
        while True:
            wait = self._wait()
            self._behind_since.clear()
            consumer = aiokafka.AIOKafkaConsumer(**self._options | {"fetch_max_wait_ms": wait})
            try:
                await consumer.start()
                self._consumer = consumer
                self._assign()
                while wait == self._wait():
                    await self._poll(consumer, wait)
                    if not self._reassignment and self._is_answered(consumer, wait):
                        warned = False
            except Exception as error:
                topics = sorted({partition.topic for partition in self._positions})
                log = logger.debug if warned else logger.warning
                log("Cannot read %s, and will keep trying: %r", topics, error)
                warned = True
                self._consumer = None
                await asyncio.sleep(1)
            finally:
                self._consumer = None
                await close_quickly(consumer.stop())

    def _is_answered(self, consumer: aiokafka.AIOKafkaConsumer, wait: int) -> bool:
        """Raise if no fetch has been answered for too long.

        aiokafka does not say when its fetching task has died, and never goes back to the
        bootstrap servers when every broker that it knew has gone.
        """
        active = [aiokafka.TopicPartition(*p) for p in self._positions if p not in self._paused]
        answered = max((consumer.last_poll_timestamp(p) or 0 for p in active), default=0) / 1000
        silence = time.time() - max(answered, self._asked_at)
        if active and silence > self._patience + wait / 1000:
            raise TimeoutError(f"no fetch was answered for {silence:.0f} s")
        return answered > 0

    def _wait(self) -> int:
        if self._idle_wait and time.monotonic() - self._last_record > _IDLE_AFTER:
            return max(self._idle_wait, self._busy_wait)
        return self._busy_wait

    async def _poll(self, consumer: aiokafka.AIOKafkaConsumer, wait: int) -> None:
        timeout = min(self._poll_ms, 4 * wait) if self._idle_wait else self._poll_ms
        try:
            batches = await consumer.getmany(timeout_ms=timeout)
        except OffsetOutOfRangeError as error:
            await self._start_over(consumer, *error.args[0])
            return
        for fetched, records in batches.items():
            partition = TopicPartition(*fetched)
            if self._reassignment:
                return  # These may come from an old position. The new assignment refetches.
            self._last_record = time.monotonic()
            self._behind_since.pop(partition, None)
            position, safe = self._positions[partition], records
            if self._shows_gaps:
                end = consumer.highwater(fetched) or 0
                safe = self._gaps[partition].safe_prefix(position, records, end)
            if safe:
                position = self._positions[partition] = safe[-1].offset + 1
            if len(safe) < len(records):
                consumer.seek(fetched, position)
            if safe:
                self._on_records(partition, safe)
        if self._idle_wait and not self._reassignment and self._starved(consumer, wait):
            self._busy_wait = min(2 * self._busy_wait, _LONGEST_WAIT_MS)

    async def _start_over(
        self, consumer: aiokafka.AIOKafkaConsumer, fetched: aiokafka.TopicPartition
    ) -> None:
        """Go to the first record that is left. aiokafka would do so without a word."""
        partition = TopicPartition(*fetched)
        if self._reassignment:
            return  # The new assignment will find out for itself.
        missing = self._positions[partition]
        first = (await consumer.beginning_offsets([fetched]))[fetched]
        if self._reassignment or self._positions.get(partition) != missing:
            return
        if missing:
            logger.warning(
                "Partition %d of %r no longer has offset %d, so reading goes on from %d. Records "
                "may have been removed unread: check the topic's retention.",
                *(partition.partition, partition.topic, missing, first),
            )
        self._positions[partition] = first
        consumer.seek(fetched, first)

    def _starved(self, consumer: aiokafka.AIOKafkaConsumer, wait: int) -> bool:
        """Whether any partition, however busy the others, has had news for several fetches."""
        now = time.monotonic()
        self._behind_since = {
            partition: self._behind_since.get(partition, now)
            for partition, offset in self._positions.items()
            if partition not in self._paused
            and (consumer.highwater(aiokafka.TopicPartition(*partition)) or 0) > offset
        }
        return now - min(self._behind_since.values(), default=now) > 0.1 + 3 * wait / 1000
