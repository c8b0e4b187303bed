"""One writer and one admin client, and the readers, groups and tables made from their options."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import aiokafka
from aiokafka import errors

from calfkit_client.broker.clock import Clock
from calfkit_client.broker.kafka.admin import KafkaAdmin
from calfkit_client.broker.kafka.cluster import FIRST, LAST, Cluster
from calfkit_client.broker.kafka.errors import explain_failure_to_connect, translated
from calfkit_client.broker.kafka.group import KafkaMembership
from calfkit_client.broker.kafka.noise import hushed
from calfkit_client.broker.kafka.options import KafkaOptions, check_options
from calfkit_client.broker.kafka.profile import PROFILES, profile_for
from calfkit_client.broker.kafka.reading.reader import KafkaReader
from calfkit_client.broker.kafka.reading.reader_watch import ReaderWatch
from calfkit_client.broker.kafka.reading.watch import KafkaWatch
from calfkit_client.broker.kafka.writing.writer import KafkaWriter
from calfkit_client.broker.transport import (
    GroupInfo,
    GroupListener,
    Headers,
    KTableReaderTuning,
    OnJump,
    OnRecords,
    OnRow,
    ProvisionReport,
    Record,
    TopicInfo,
    TopicPartition,
    TopicSpec,
    Trouble,
    Watch,
)
from calfkit_client.broker.urls import parse_servers
from calfkit_core.exceptions import MeshUnavailableError, Remedy

_CONNECT_TIMEOUT = 8.0


class KafkaTransport:
    """`Transport` on Kafka."""

    clock = Clock()
    _cluster: Cluster
    _writer: KafkaWriter
    _admin: KafkaAdmin

    def __init__(self, options: KafkaOptions) -> None:
        self.options = options
        self._profile = PROFILES["kafka"]
        self._started = False
        self._starting = asyncio.Lock()

    @property
    def max_message_bytes(self) -> int:
        return self.options.max_message_bytes

    @property
    def sends_pieces(self) -> bool:
        return self.options.chosen_limit is None

    @property
    def waits_for_replicas(self) -> bool:
        return self.options.producer()["acks"] in ("all", -1)

    def troubles(self) -> list[Trouble]:
        return self._cluster.troubles.all() if self._started else []

    def check_allowed(self, topic: str) -> None:
        if topic in self._cluster.forbidden:
            with translated(self.options, topic):
                raise errors.TopicAuthorizationFailedError(topic)

    def now(self) -> float:
        return time.time()

    def fork(
        self,
        *,
        servers: str | None = None,
        producer: Mapping[str, Any] | None = None,
        consumer: Mapping[str, Any] | None = None,
    ) -> "KafkaTransport":
        options = replace(
            self.options,
            servers=parse_servers(servers or self.options.servers),
            producer_only=check_options(
                producer or {}, "extra_publish_kwargs", aiokafka.AIOKafkaProducer
            ),
            consumer_only=check_options(
                consumer or {}, "extra_subscribe_kwargs", aiokafka.AIOKafkaConsumer
            ),
        )
        return KafkaTransport(options)

    async def start(self) -> None:
        async with self._starting:
            if not self._started:
                with hushed():
                    await self._connect()

    async def _connect(self) -> None:
        cluster = self._cluster = Cluster(self.options)
        # aiokafka tries the servers one by one, and gives a silent one a whole request timeout.
        timeout = _CONNECT_TIMEOUT + (len(self.options.servers) - 1) * self.options.request_timeout
        try:
            async with asyncio.timeout(timeout):
                cluster_id = await cluster.start()
            self._profile = self.options.profile or profile_for(cluster_id)
            cluster.link.options = replace(self.options, profile=self._profile)
            self._admin = KafkaAdmin(cluster, is_minimal=self._profile.is_minimal)
            self._writer = KafkaWriter(cluster)
            async with asyncio.timeout(timeout):
                await self._writer.start()
        except BaseException as error:
            await cluster.close()
            if isinstance(error, errors.KafkaError | OSError):
                raise await explain_failure_to_connect(self.options, error) from error
            raise
        self._started = True

    async def close(self) -> None:
        if self._started:
            self._started = False
            await asyncio.gather(self._writer.close(), self._admin.close(), self._cluster.close())

    async def send(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        *,
        partition: int | None = None,
        headers: Headers = (),
    ) -> int:
        return await self._writer.send(topic, key, value, partition, headers)

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        return await self._writer.append(partition, records)

    async def describe(self, topics: Sequence[str]) -> dict[str, TopicInfo]:
        with translated(self.options):
            found = await self._cluster.describe(topics)
        return {topic: found[topic].info for topic in topics if topic in found}

    async def topics(self) -> list[str]:
        with translated(self.options):
            return sorted((await self._cluster.look(None)).topics)

    async def groups(self) -> list[str]:
        return await self._admin.groups()

    async def group(self, name: str, partitions: Sequence[TopicPartition] | None) -> GroupInfo:
        if partitions is None and self._profile.is_minimal:  # It must be asked for each.
            found = await self.describe(await self.topics())
            partitions = [TopicPartition(t, n) for t in found for n in range(found[t].partitions)]
        return await self._admin.group(name, partitions)

    async def configs(self, topic: str) -> Mapping[str, str] | None:
        return await self._admin.configs(topic)

    async def create(self, topics: Sequence[TopicSpec], timeout_ms: int) -> ProvisionReport:
        return await self._admin.create(topics, timeout_ms)

    async def amend(self, topic: TopicSpec) -> None:
        await self._admin.amend(topic)

    async def auto_create(self, topics: Sequence[str]) -> None:
        await self._admin.auto_create(topics)

    async def delete(self, topic: str) -> None:
        await self._admin.delete(topic)

    async def offsets(self, partition: TopicPartition) -> range:
        committed = self._cluster.link.options.reads_committed
        first = await self._cluster.offset(partition, FIRST, committed=committed)
        end = await self._cluster.offset(partition, LAST, committed=committed)
        if self._profile.end_offset_lags and end > first:
            end = await self._end_of_batch(partition, end - 1)
        return range(first, end)

    async def offset_at(self, partition: TopicPartition, time: float) -> int | None:
        offset = await self._cluster.offset(partition, max(int(time * 1000), 0), committed=False)
        return offset if offset >= 0 else None

    async def _end_of_batch(self, partition: TopicPartition, offset: int) -> int:
        batches: asyncio.Queue[Sequence[Record]] = asyncio.Queue()
        reader = self.reader(lambda _, records: batches.put_nowait(records))
        reader.follow(partition, offset)
        try:
            with translated(self.options, partition.topic):
                return (await asyncio.wait_for(batches.get(), 30))[-1].offset + 1
        finally:
            await reader.close()

    def reader(
        self,
        on_records: OnRecords,
        tuning: KTableReaderTuning | None = None,
        on_jump: OnJump | None = None,
    ) -> KafkaReader:
        tuning = tuning or KTableReaderTuning()
        return KafkaReader(self._cluster, self._profile, tuning, on_records, on_jump)

    async def join(
        self, group: str, topics: Sequence[str], listener: GroupListener
    ) -> KafkaMembership:
        membership = KafkaMembership(
            self._cluster, self._admin, self._profile, group, topics, listener
        )
        with translated(self.options):
            try:
                await membership.join()
            except errors.GroupAuthorizationFailedError as error:
                problem = f"This user may not join the consumer group {group!r}."
                raise MeshUnavailableError(problem, Remedy.GRANT_GROUP) from error
        return membership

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
        wait = tuning.fetch_max_wait_ms or self._profile.table_fetch_wait_ms
        tuning = replace(tuning, fetch_max_wait_ms=wait)
        table = topic, on_row, on_wipe or (lambda: None), tuning, timeout

        async def started(watch: KafkaWatch | ReaderWatch) -> Watch:
            with translated(self.options, topic):
                try:
                    await watch.start()
                except BaseException:
                    await watch.close()
                    raise
            return watch

        async def on_a_reader() -> Watch:
            return await started(ReaderWatch(self._cluster, self._profile, *table))

        if is_log or self._profile.shows_gaps:
            return await on_a_reader()
        return await started(KafkaWatch(self._cluster, *table, on_a_reader))
