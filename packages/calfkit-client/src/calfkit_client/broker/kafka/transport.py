"""One writer and one admin client, and the readers, groups and tables made from their options."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import aiokafka
from aiokafka import errors
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from calfkit_client.broker.kafka.closing import close_quickly
from calfkit_client.broker.kafka.errors import explain_failure_to_connect, translated
from calfkit_client.broker.kafka.group import KafkaMembership
from calfkit_client.broker.kafka.noise import hushed
from calfkit_client.broker.kafka.options import KafkaOptions, check_options
from calfkit_client.broker.kafka.profile import PROFILES, profile_for
from calfkit_client.broker.kafka.reader import KafkaReader
from calfkit_client.broker.kafka.reader_watch import ReaderWatch
from calfkit_client.broker.kafka.watch import KafkaWatch
from calfkit_client.broker.kafka.writer import KafkaWriter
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
from calfkit_core.exceptions import MeshUnavailableError, TopicConfigError
from calfkit_core.logs import get_logger

logger = get_logger("kafka")

_CONNECT_TIMEOUT = 8.0
_LOOKS = 20
_UNAUTHORIZED = (errors.TopicAuthorizationFailedError, errors.ClusterAuthorizationFailedError)


async def _from_any_broker(ask: Callable[[], Awaitable[Any]]) -> Any:
    """The admin client asks one broker, once, and a cluster still lists one that just died."""
    for _ in range(_LOOKS):
        try:
            return await ask()
        except (errors.RequestTimedOutError, TimeoutError):
            break  # By now the cluster has dropped it, so one more try is enough.
        except (errors.NodeNotReadyError, errors.KafkaConnectionError):
            await asyncio.sleep(0.05)
    return await ask()


class KafkaTransport:
    """`Transport` on Kafka."""

    _writer: KafkaWriter
    _admin: AIOKafkaAdminClient
    _offsets: aiokafka.AIOKafkaConsumer

    def __init__(self, options: KafkaOptions) -> None:
        self.options = options
        self._profile = PROFILES["kafka"]
        self._started = False
        self._starting = asyncio.Lock()
        self._described: set[str] = set()

    @property
    def max_message_bytes(self) -> int:
        return self.options.max_message_bytes

    @property
    def waits_for_replicas(self) -> bool:
        producer = self.options.producer()
        return bool(producer.get("enable_idempotence")) or producer.get("acks") in ("all", -1)

    def troubles(self) -> list[Trouble]:
        return []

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
        self._writer = KafkaWriter(self.options)
        self._admin = AIOKafkaAdminClient(**self.options.admin())
        self._offsets = aiokafka.AIOKafkaConsumer(**self.options.admin(), consumer_timeout_ms=10**4)
        # aiokafka tries the servers one by one, and gives a silent one a whole request timeout.
        timeout = _CONNECT_TIMEOUT + (len(self.options.servers) - 1) * self.options.patience / 2
        try:
            for client in self._admin, self._offsets, self._writer:
                async with asyncio.timeout(timeout):
                    await client.start()
            async with asyncio.timeout(timeout):
                cluster = await _from_any_broker(self._admin.describe_cluster)
        except BaseException as error:
            await self._disconnect()
            if isinstance(error, errors.KafkaError | OSError):
                raise await explain_failure_to_connect(self.options, error) from error
            raise
        self._profile = self.options.profile or profile_for(cluster.get("cluster_id"))
        self._started = True

    async def close(self) -> None:
        if self._started:
            self._started = False
            await self._disconnect()

    async def _disconnect(self) -> None:
        closing = self._writer.close(), self._admin.close(), self._offsets.stop()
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
        await self._writer.send(topic, key, value, partition, headers)

    async def append(
        self, partition: TopicPartition, records: Sequence[tuple[bytes, bytes | None]]
    ) -> list[int]:
        return await self._writer.append(partition, records)

    async def describe(self, topics: Sequence[str]) -> dict[str, TopicInfo]:
        # Each look asks any broker, which may not have heard of a topic that another has listed.
        wanted = set(topics)
        expected, found = wanted & self._described, await self._look_for(wanted)
        for _ in range(_LOOKS):
            if expected.issubset(found):
                break
            await asyncio.sleep(0.1)
            found |= await self._look_for(wanted)
        self._described -= expected
        self._described.update(found)
        return found

    async def _look_for(self, wanted: set[str]) -> dict[str, TopicInfo]:
        with translated(self.options):
            listed = await _from_any_broker(self._admin.describe_topics)
        return {
            topic["topic"]: TopicInfo(len(partitions), len(partitions[0]["replicas"]))
            for topic in listed
            if topic["topic"] in wanted and (partitions := topic["partitions"])
        }

    async def group(self, name: str, partitions: Sequence[TopicPartition]) -> GroupInfo:
        try:
            [described] = await self._admin.describe_consumer_groups([name])
            found = await self._admin.list_consumer_group_offsets(name, None, list(partitions))
        except errors.KafkaError:
            return GroupInfo(0, {})
        offsets = {TopicPartition(*p): at.offset for p, at in found.items() if at.offset >= 0}
        return GroupInfo(len(described.groups[0][5]), offsets)

    async def amend(self, topic: TopicSpec) -> None:
        try:
            await self._admin.create_partitions({topic.name: NewPartitions(topic.partitions)})
        except errors.KafkaError as error:
            raise TopicConfigError(f"Could not change topic {topic.name!r}: {error}") from error

    async def configs(self, topic: str) -> Mapping[str, str] | None:
        # Asking for particular keys makes Tansu drop the connection, so ask for all.
        resource = ConfigResource(ConfigResourceType.TOPIC, topic)
        ask = partial(self._admin.describe_configs, [resource])
        with translated(self.options, topic):
            for _ in range(_LOOKS):
                [response] = await _from_any_broker(ask)
                code, _, _, _, entries = response.resources[0]
                if code != errors.UnknownTopicOrPartitionError.errno:
                    break
                await asyncio.sleep(0.1)  # Not every broker has heard of a new topic yet.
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
            response = await _from_any_broker(lambda: self._admin.create_topics(wanted, timeout_ms))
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
            await _from_any_broker(lambda: self._admin.describe_topics(list(topics)))

    async def delete(self, topic: str) -> None:
        self._described.discard(topic)
        with translated(self.options, topic):
            response = await _from_any_broker(lambda: self._admin.delete_topics([topic]))
        error = errors.for_code(response.topic_error_codes[0][1])
        if error not in (errors.NoError, errors.UnknownTopicOrPartitionError):
            logger.warning("The broker would not delete %r: %s", topic, error.__name__)

    async def offsets(self, partition: TopicPartition) -> range:
        asked = aiokafka.TopicPartition(*partition)
        with translated(self.options, partition.topic):
            await self._writer.expect(partition)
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
        self,
        on_records: OnRecords,
        tuning: KTableReaderTuning | None = None,
        on_jump: OnJump | None = None,
    ) -> KafkaReader:
        tuning = tuning or KTableReaderTuning()
        return KafkaReader(self.options, self._profile, tuning, on_records)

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
        self,
        topic: str,
        on_row: OnRow,
        tuning: KTableReaderTuning,
        timeout: float,
        on_wipe: Callable[[], None] | None = None,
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
