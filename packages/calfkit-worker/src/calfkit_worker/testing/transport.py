"""`Transport` on the in-memory broker."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aiokafka.errors import MessageSizeTooLargeError

from calfkit_client.broker.transport import (
    GroupInfo,
    GroupListener,
    Headers,
    KTableReaderTuning,
    Membership,
    OnJump,
    OnRecords,
    OnRow,
    ProvisionReport,
    Reader,
    TopicInfo,
    TopicPartition,
    TopicSpec,
    Trouble,
    Watch,
    partition_of,
)
from calfkit_core.limits import DEFAULT_MAX_MESSAGE_BYTES
from calfkit_worker.testing.broker import Member, MemoryBroker
from calfkit_worker.testing.readers import MemoryReader, MemoryWatch

_RECORD_OVERHEAD = 100


class MemoryTransport:
    """Every operation passes through `travel`, where a simulation can delay or fail it."""

    waits_for_replicas = True

    def __init__(self, broker: MemoryBroker, max_message_bytes: int | None = None) -> None:
        self.broker = broker
        self.max_message_bytes = max_message_bytes or DEFAULT_MAX_MESSAGE_BYTES
        self.sends_pieces = max_message_bytes is None
        self.clock = broker.clock
        self.reported: list[Trouble] = []

    def troubles(self) -> list[Trouble]:
        return list(self.reported)

    async def travel(self) -> None:
        await asyncio.sleep(0)

    def check_allowed(self, topic: str) -> None:
        """This broker has no ACLs."""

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
        key: bytes | None,
        value: bytes | None,
        *,
        partition: int | None = None,
        headers: Headers = (),
    ) -> int:
        self._check_size(topic, key, value, *(content for _, content in headers))
        await self.travel()
        if partition is None:
            partition = partition_of(key or b"", len(self.broker.partitions(topic)))
        return self.broker.append(TopicPartition(topic, partition), key, value, headers)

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
        specs, ids = self.broker.specs, self.broker.ids
        return {t: TopicInfo(specs[t].partitions, 1, ids[t]) for t in topics if t in specs}

    async def topics(self) -> list[str]:
        await self.travel()
        return sorted(self.broker.specs)

    async def groups(self) -> list[str]:
        await self.travel()
        return sorted(self.broker.groups)

    async def group(self, name: str, partitions: Sequence[TopicPartition] | None) -> GroupInfo:
        await self.travel()
        group = self.broker.group(name)
        offsets = {p: n for p, n in group.offsets.items() if partitions is None or p in partitions}
        return GroupInfo(len(group.members), offsets)

    async def configs(self, topic: str) -> Mapping[str, str] | None:
        spec = self.broker.specs.get(topic)
        return spec.configs if spec else None

    async def create(self, topics: Sequence[TopicSpec], timeout_ms: int) -> ProvisionReport:
        report = ProvisionReport()
        for spec in topics:
            (report.created if self.broker.create(spec) else report.existing).append(spec.name)
        return report

    async def amend(self, topic: TopicSpec) -> None:
        size = len(self.broker.partitions(topic.name))
        if topic.configs:
            self.broker.specs[topic.name] = replace(topic, partitions=size)
        if size < topic.partitions:
            self.broker.add_partitions(topic.name, topic.partitions)

    async def auto_create(self, topics: Sequence[str]) -> None:
        """Like a production broker, this one creates nothing unasked."""

    async def delete(self, topic: str) -> None:
        if topic in self.broker.specs:
            self.broker.delete(topic)

    async def offsets(self, partition: TopicPartition) -> range:
        await self.travel()
        log = self.broker.log(partition)
        return range(log.start, log.end)

    async def offset_at(self, partition: TopicPartition, time: float) -> int | None:
        await self.travel()
        records = self.broker.log(partition).records
        return next((each.offset for each in records if each.timestamp >= int(time * 1000)), None)

    def reader(
        self,
        on_records: OnRecords,
        tuning: KTableReaderTuning | None = None,
        on_jump: OnJump | None = None,
    ) -> Reader:
        return MemoryReader(self, on_records, on_jump)

    async def join(self, group: str, topics: Sequence[str], listener: GroupListener) -> Membership:
        member = Member(self.broker.group(group), topics, listener)
        await member.join()
        return member

    async def watch(
        self,
        topic: str,
        on_row: OnRow,
        tuning: KTableReaderTuning,
        timeout: float,
        on_wipe: Callable[[], None] | None = None,
        *,
        is_log: bool = False,
    ) -> Watch:
        watch = MemoryWatch(self, TopicPartition(topic, 0), on_row, on_wipe)
        await watch.sync()
        watch.follow()
        return watch
