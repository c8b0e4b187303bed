"""One producer and one admin client, and the readers, groups and tables made from their options."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import aiokafka
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from calfkit_client.kafka.closing import close_quickly
from calfkit_client.kafka.errors import explain_failure_to_connect, translated
from calfkit_client.kafka.group import KafkaMembership
from calfkit_client.kafka.noise import hushed
from calfkit_client.kafka.options import KafkaOptions, check_options
from calfkit_client.kafka.profile import PROFILES, profile_for
from calfkit_client.kafka.reader import KafkaReader
from calfkit_client.kafka.reader_watch import ReaderWatch
from calfkit_client.kafka.watch import KafkaWatch
from calfkit_client.transport import (
    GroupListener,
    Headers,
    KTableReaderTuning,
    OnRecords,
    OnRow,
    ProvisionReport,
    Record,
    TopicInfo,
    TopicPartition,
    TopicSpec,
    Watch,
    partition_of,
)
from calfkit_client.urls import parse_servers
from calfkit_core.exceptions import MeshUnavailableError, MissingTopicsError, TopicConfigError

_CONNECT_TIMEOUT = 8.0
_METADATA_LAG = 1.0
_UNAUTHORIZED = (errors.TopicAuthorizationFailedError, errors.ClusterAuthorizationFailedError)


async def _from_any_broker(ask: Callable[[], Awaitable[Any]]) -> Any:
    """The admin client asks one broker, at random, and a cluster still lists one that just died."""
    give_up = time.monotonic() + _METADATA_LAG
    while True:
        try:
            return await ask()
        except errors.NodeNotReadyError:
            if time.monotonic() > give_up:
                raise
            await asyncio.sleep(0.05)


class KafkaTransport:
    """`Transport` on Kafka.

    The producer is only ever given topics that it already knows. It then refreshes by listing all
    topics rather than asking for some by name, which would bring a deleted inbox back to life on
    a broker that creates topics when asked.
    """

    _producer: aiokafka.AIOKafkaProducer
    _admin: AIOKafkaAdminClient
    _offsets: aiokafka.AIOKafkaConsumer

    def __init__(self, options: KafkaOptions) -> None:
        self.options = options
        self._profile = PROFILES["kafka"]
        self._started = False
        self._starting = asyncio.Lock()
        self._turns: WeakValueDictionary[TopicPartition, asyncio.Lock] = WeakValueDictionary()

    @property
    def max_message_bytes(self) -> int:
        return self.options.max_message_bytes

    @property
    def waits_for_replicas(self) -> bool:
        producer = self.options.producer()
        return bool(producer.get("enable_idempotence")) or producer.get("acks") in ("all", -1)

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
        self._producer = aiokafka.AIOKafkaProducer(**self.options.producer())
        self._admin = AIOKafkaAdminClient(**self.options.admin())
        self._offsets = aiokafka.AIOKafkaConsumer(**self.options.admin(), consumer_timeout_ms=10**4)
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                await self._admin.start()
                await self._offsets.start()
                await self._producer.start()
                cluster = await _from_any_broker(self._admin.describe_cluster)
        except BaseException as error:
            await self._disconnect()
            if isinstance(error, errors.KafkaError | OSError):
                raise await explain_failure_to_connect(self.options) from error
            raise
        self._profile = self.options.profile or profile_for(cluster.get("cluster_id"))
        self._started = True

    async def close(self) -> None:
        if self._started:
            self._started = False
            await self._disconnect()

    async def _disconnect(self) -> None:
        closing = self._producer.stop(), self._admin.close(), self._offsets.stop()
        await asyncio.gather(*map(close_quickly, closing))

    async def send(
        self,
        topic: str,
        key: bytes,
        value: bytes | None,
        *,
        partition: int | None = None,
        headers: Headers = (),
    ) -> None:
        with translated(self.options, topic):
            count = await self._partition_count(topic, partition)
            if partition is None:
                partition = partition_of(key, count)
            sent = await self._producer.send(topic, value, key, partition, headers=list(headers))
            await self._acknowledged(topic, sent)

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        topic, number = partition
        offsets: list[int] = []
        with translated(self.options, topic):
            # A batch lands whole or not at all, and the next is sent only once it has.
            while len(offsets) < len(records):
                batch = self._producer.create_batch()
                for key, value in records[len(offsets) :]:
                    if batch.append(key=key, value=value, timestamp=None) is None:
                        break
                if batch.size() > self.max_message_bytes:
                    raise errors.MessageSizeTooLargeError(f"It is {batch.size()} bytes.")
                count = batch.record_count()
                # Batches that queue inside aiokafka wake one another, and each waking is charged
                # the whole wait so far, so a few hundred of them time out within a second.
                turn = self._turns.setdefault(partition, asyncio.Lock())
                async with asyncio.timeout(self.options.patience), turn:
                    await self._partition_count(topic, number)
                    sent = await self._producer.send_batch(batch, topic, partition=number)
                first = (await self._acknowledged(topic, sent)).offset
                offsets += range(first, first + count)
        return offsets

    async def _acknowledged(self, topic: str, sent: "asyncio.Future[Any]") -> Any:
        sent.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([sent], timeout=0.5)
        if not sent.done():
            async with asyncio.timeout(self.options.patience):  # Idempotent writes never expire.
                while not sent.done():
                    await self._partition_count(topic, None)  # It may have been deleted meanwhile.
                    await asyncio.wait([sent], timeout=0.5)
        return sent.result()

    async def _partition_count(self, topic: str, needed: int | None) -> int:
        client = self._producer.client
        give_up = None
        while len(known := client.cluster.partitions_for_topic(topic) or ()) <= (needed or 0):
            if give_up is None:
                give_up = time.monotonic() + _METADATA_LAG
            elif time.monotonic() > give_up:
                raise MissingTopicsError([topic])
            else:
                await asyncio.sleep(0.1)
            await self._refresh()
        return len(known)

    async def _refresh(self) -> None:
        if not await self._producer.client.force_metadata_update():
            raise errors.KafkaConnectionError("no broker gave its topics")

    async def describe(self, topics: Sequence[str]) -> dict[str, TopicInfo]:
        with translated(self.options):
            listed = await _from_any_broker(self._admin.describe_topics)
        wanted = set(topics)
        return {
            topic["topic"]: TopicInfo(len(partitions), len(partitions[0]["replicas"]))
            for topic in listed
            if topic["topic"] in wanted and (partitions := topic["partitions"])
        }

    async def configs(self, topic: str) -> Mapping[str, str] | None:
        # Asking for particular keys makes Tansu drop the connection, so ask for all.
        resource = ConfigResource(ConfigResourceType.TOPIC, topic)
        with translated(self.options, topic):
            [response] = await _from_any_broker(lambda: self._admin.describe_configs([resource]))
        code, _, _, _, entries = response.resources[0]
        return None if code else {entry[0]: entry[1] for entry in entries}

    async def create(self, topics: Sequence[TopicSpec], timeout_ms: int) -> ProvisionReport:
        report = ProvisionReport()
        if not topics:
            return report
        with translated(self.options):
            brokers = len((await _from_any_broker(self._admin.describe_cluster))["brokers"])
            wanted = [
                NewTopic(t.name, t.partitions, t.replicas or min(brokers, 3), None, dict(t.configs))
                for t in topics
            ]
            response = await self._admin.create_topics(wanted, timeout_ms)
        for topic, code, *reason in response.topic_errors:
            error = errors.for_code(code)
            if error is errors.NoError:
                report.created.append(topic)
            elif error is errors.TopicAlreadyExistsError:
                report.existing.append(topic)
            elif error in _UNAUTHORIZED:
                report.unauthorized.append(topic)
            else:
                kind = MeshUnavailableError if error.retriable else TopicConfigError
                raise kind(f"Could not create topic {topic!r}: {next(iter(reason), error())}")
        await self._until_listed(report.created, timeout_ms / 1000)
        return report

    async def _until_listed(self, topics: Sequence[str], timeout: float) -> None:
        # The controller answers before the brokers have heard of a new topic.
        with translated(self.options):
            async with asyncio.timeout(timeout):
                while topics:
                    listed = await self.describe(topics)
                    if topics := [topic for topic in topics if topic not in listed]:
                        await asyncio.sleep(0.02)

    async def auto_create(self, topics: Sequence[str]) -> None:
        with translated(self.options):
            await self._admin.describe_topics(list(topics))

    async def delete(self, topic: str) -> None:
        with translated(self.options, topic):
            await self._admin.delete_topics([topic])

    async def offsets(self, partition: TopicPartition) -> range:
        asked = aiokafka.TopicPartition(*partition)
        with translated(self.options, partition.topic):
            await self._partition_count(*partition)
            first = (await self._offsets.beginning_offsets([asked]))[asked]
        end = await self._latest_offset(partition)
        if self._profile.end_offset_lags and end > first:
            end = await self._end_of_batch(partition, end - 1)
        return range(first, end)

    async def _latest_offset(self, partition: TopicPartition) -> int:
        asked = aiokafka.TopicPartition(*partition)
        with translated(self.options, partition.topic):
            latest: int = (await self._offsets.end_offsets([asked]))[asked]
        return latest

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
        self, on_records: OnRecords, tuning: KTableReaderTuning | None = None
    ) -> KafkaReader:
        tuning = tuning or KTableReaderTuning()
        return KafkaReader(self.options.consumer(), self._profile, tuning, on_records)

    async def join(
        self, group: str, topics: Sequence[str], listener: GroupListener
    ) -> KafkaMembership:
        membership = KafkaMembership(self.options, self._profile, group, listener)
        with translated(self.options):
            try:
                await membership.join(topics)
            except errors.GroupAuthorizationFailedError as error:
                raise MeshUnavailableError(
                    f"This user may not join the consumer group {group!r}. Grant it Read on the "
                    "group, or choose another with Worker(group_id=...)."
                ) from error
        return membership

    async def watch(
        self, topic: str, on_row: OnRow, tuning: KTableReaderTuning, timeout: float
    ) -> Watch:
        wait = tuning.fetch_max_wait_ms or self._profile.table_fetch_wait_ms
        tuning = replace(tuning, fetch_max_wait_ms=wait)
        latest = partial(self._latest_offset, TopicPartition(topic, 0))
        watch = (
            ReaderWatch(partial(self.reader, tuning=tuning), topic, on_row, timeout, latest)
            if self._profile.shows_gaps
            else KafkaWatch(self.options, topic, on_row, tuning, timeout, latest)
        )
        with translated(self.options, topic):
            try:
                await watch.start()
            except BaseException:
                await watch.close()
                raise
        return watch
