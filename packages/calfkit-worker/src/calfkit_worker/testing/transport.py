"""`Transport` on the in-memory broker."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from aiokafka.errors import MessageSizeTooLargeError

from calfkit_client.broker.transport import (
    GroupListener,
    Headers,
    KTableReaderTuning,
    Membership,
    OnRecords,
    OnRow,
    ProvisionReport,
    Reader,
    Record,
    TopicInfo,
    TopicPartition,
    TopicSpec,
    Watch,
    partition_of,
)
from calfkit_core.limits import DEFAULT_MAX_MESSAGE_BYTES
from calfkit_worker.testing.broker import Log, Member, MemoryBroker

_RECORD_OVERHEAD = 100


class MemoryTransport:
    """Every operation passes through `travel`, where a simulation can delay or fail it."""

    waits_for_replicas = True

    def __init__(
        self, broker: MemoryBroker, max_message_bytes: int = DEFAULT_MAX_MESSAGE_BYTES
    ) -> None:
        self.broker = broker
        self.max_message_bytes = max_message_bytes

    async def travel(self) -> None:
        await asyncio.sleep(0)

    def now(self) -> float:
        return self.broker.now()

    def fork(
        self,
        *,
        servers: str | None = None,
        producer: Mapping[str, Any] | None = None,
        consumer: Mapping[str, Any] | None = None,
    ) -> "MemoryTransport":
        return self

    async def start(self) -> None:
        """There is nothing to connect to."""

    async def close(self) -> None:
        """Readers, members and watches are closed by whoever opened them."""

    async def send(
        self,
        topic: str,
        key: bytes,
        value: bytes | None,
        *,
        partition: int | None = None,
        headers: Headers = (),
    ) -> None:
        self._check_size(topic, key, value, *(content for _, content in headers))
        await self.travel()
        if partition is None:
            partition = partition_of(key, len(self.broker.partitions(topic)))
        self.broker.append(TopicPartition(topic, partition), key, value, headers)

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        for record in records:
            self._check_size(partition.topic, *record)
        await self.travel()
        return [self.broker.append(partition, key, value) for key, value in records]

    def _check_size(self, topic: str, *pieces: bytes | None) -> None:
        if sum(len(piece or b"") for piece in pieces) + _RECORD_OVERHEAD > self.max_message_bytes:
            raise MessageSizeTooLargeError(
                f"A message for {topic!r} is too large. Send less, or raise max_message_bytes "
                f"(now {self.max_message_bytes})."
            )

    async def describe(self, topics: Sequence[str]) -> dict[str, TopicInfo]:
        await self.travel()
        specs = self.broker.specs
        return {topic: TopicInfo(specs[topic].partitions, 1) for topic in topics if topic in specs}

    async def configs(self, topic: str) -> Mapping[str, str] | None:
        return self.broker.specs[topic].configs

    async def create(self, topics: Sequence[TopicSpec], timeout_ms: int) -> ProvisionReport:
        report = ProvisionReport()
        for spec in topics:
            (report.created if self.broker.create(spec) else report.existing).append(spec.name)
        return report

    async def auto_create(self, topics: Sequence[str]) -> None:
        """Like a production broker, this one creates nothing unasked."""

    async def delete(self, topic: str) -> None:
        self.broker.delete(topic)

    async def offsets(self, partition: TopicPartition) -> range:
        await self.travel()
        return range(self.broker.log(partition).end)

    def reader(self, on_records: OnRecords, tuning: KTableReaderTuning | None = None) -> Reader:
        return MemoryReader(self, on_records)

    async def join(self, group: str, topics: Sequence[str], listener: GroupListener) -> Membership:
        member = Member(self.broker.group(group), topics, listener)
        await member.join()
        return member

    async def watch(
        self, topic: str, on_row: OnRow, tuning: KTableReaderTuning, timeout: float
    ) -> Watch:
        watch = MemoryWatch(self, TopicPartition(topic, 0), on_row)
        await watch.sync()
        watch.follow()
        return watch


class MemoryReader:
    def __init__(self, transport: MemoryTransport, on_records: OnRecords) -> None:
        self._transport = transport
        self._on_records = on_records
        self._logs: dict[TopicPartition, Log] = {}
        self._positions: dict[TopicPartition, int] = {}
        self._paused: set[TopicPartition] = set()
        self._news = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    def follow(self, partition: TopicPartition, offset: int) -> None:
        self.drop(partition)
        log = self._logs[partition] = self._transport.broker.log(partition)
        log.on_append.append(self._news.set)
        self._positions[partition] = offset
        self.resume(partition)

    def drop(self, partition: TopicPartition) -> None:
        if log := self._logs.pop(partition, None):
            log.on_append.remove(self._news.set)

    def pause(self, partition: TopicPartition) -> None:
        self._paused.add(partition)

    def resume(self, partition: TopicPartition) -> None:
        self._paused.discard(partition)
        self._news.set()

    async def close(self) -> None:
        for partition in list(self._logs):
            self.drop(partition)
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        while True:
            await self._news.wait()
            try:
                await self._transport.travel()
            except ConnectionError:
                await asyncio.sleep(0.1)
                continue
            self._news.clear()
            for partition in list(self._logs):
                log = None if partition in self._paused else self._logs.get(partition)
                if log and (records := log.read(self._positions[partition])):
                    self._positions[partition] = records[-1].offset + 1
                    self._news.set()
                    self._on_records(partition, records)


class MemoryWatch:
    def __init__(
        self, transport: MemoryTransport, partition: TopicPartition, on_row: OnRow
    ) -> None:
        self._transport = transport
        self._partition = partition
        self._on_row = on_row
        self._position = 0
        self._reader: Reader | None = None

    def follow(self) -> None:
        self._reader = self._transport.reader(lambda _, records: self._apply(records))
        self._reader.follow(self._partition, self._position)

    async def sync(self) -> None:
        await self._transport.travel()
        while records := self._transport.broker.log(self._partition).read(self._position):
            self._apply(records)

    async def close(self) -> None:
        if self._reader:
            await self._reader.close()

    def _apply(self, records: Sequence[Record]) -> None:
        for record in records:
            if record.offset >= self._position:
                self._position = record.offset + 1
                self._on_row((record.key or b"").decode(), record.value)
