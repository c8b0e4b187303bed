"""Membership of a consumer group."""

import asyncio
from collections.abc import Collection, Mapping, Sequence

import aiokafka
from aiokafka import errors
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from calfkit_client.kafka.closing import close_quickly
from calfkit_client.kafka.errors import translated
from calfkit_client.kafka.options import KafkaOptions
from calfkit_client.kafka.profile import BrokerProfile
from calfkit_client.transport import GroupListener, TopicPartition
from calfkit_core.logs import get_logger

logger = get_logger("kafka")

_REBALANCE_TIMEOUT_MS = 60_000


class KafkaMembership(aiokafka.ConsumerRebalanceListener):  # type: ignore[misc]
    """A consumer that keeps every partition paused.

    It polls for ever, whatever the handlers do, so a long call never costs it its partitions.
    """

    def __init__(
        self, connection: KafkaOptions, profile: BrokerProfile, group: str, listener: GroupListener
    ) -> None:
        options = connection.consumer()
        session = options.get("session_timeout_ms", profile.session_timeout_ms)
        rebalance = options.get("rebalance_timeout_ms", _REBALANCE_TIMEOUT_MS)
        settings = {"heartbeat_interval_ms": min(profile.heartbeat_interval_ms, session // 3)}
        settings |= options | {
            "group_id": group,
            "enable_auto_commit": False,
            "auto_offset_reset": "latest",
            "session_timeout_ms": session,
            "rebalance_timeout_ms": rebalance,
            # A request to join is answered only when the slowest member has rejoined.
            "request_timeout_ms": max(session, rebalance) + 5000,
            "consumer_timeout_ms": 10_000,
            # Range gives one member the same partition numbers of every topic of equal size.
            "partition_assignment_strategy": [RangePartitionAssignor],
        }
        self._consumer = aiokafka.AIOKafkaConsumer(**settings)
        self._connection = connection
        self._group = group
        self._left = False
        self._listener = listener
        self._joined: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._polling: asyncio.Task[None] | None = None

    async def join(self, topics: Sequence[str]) -> None:
        try:
            await self._consumer.start()
            self._consumer.subscribe(topics, listener=self)
            self._polling = asyncio.create_task(self._poll())
            await self._joined
        except BaseException:
            await self.leave()
            raise

    async def leave(self) -> None:
        self._left = True
        if self._polling:
            self._polling.cancel()
        await close_quickly(self._consumer.stop())

    async def committed(self, partition: TopicPartition) -> int | None:
        asked = aiokafka.TopicPartition(*partition)
        with translated(self._connection, partition.topic):
            async with asyncio.timeout(self._connection.patience):
                offset: int | None = await self._consumer.committed(asked)
        return offset

    async def commit(self, offsets: Mapping[TopicPartition, int]) -> bool:
        if self._left:
            return False
        try:
            async with asyncio.timeout(min(5, self._connection.patience)):
                await self._consumer.commit(
                    {aiokafka.TopicPartition(*p): offset for p, offset in offsets.items()}
                )
        except (errors.KafkaError, TimeoutError) as error:
            logger.debug("Group %r took no commit: %r", self._group, error)
            return False
        return True

    async def on_partitions_revoked(self, revoked: Collection[aiokafka.TopicPartition]) -> None:
        await self._listener.before_rebalance()

    async def on_partitions_assigned(self, assigned: Collection[aiokafka.TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        try:
            await self._listener.assigned(self, sorted(TopicPartition(*p) for p in assigned))
        except Exception as error:
            self._failed(error)
        if not self._joined.done():
            self._joined.set_result(None)

    async def _poll(self) -> None:
        while True:
            try:
                await self._consumer.getmany(timeout_ms=5000)
            except errors.KafkaError as error:
                self._failed(error)
                await asyncio.sleep(0.5)

    def _failed(self, error: Exception) -> None:
        if self._joined.done():
            logger.warning("Consumer group %r: %r", self._group, error)
        else:
            self._joined.set_exception(error)
