"""Membership of a consumer group."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import aiokafka
from aiokafka import errors
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from calfkit_client.broker.kafka.closing import close_quickly
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.lost_leader import unseat_lost_leader
from calfkit_client.broker.kafka.noise import hushed
from calfkit_client.broker.kafka.options import KafkaOptions
from calfkit_client.broker.kafka.profile import BrokerProfile
from calfkit_client.broker.transport import GroupListener, TopicPartition
from calfkit_core.logs import get_logger

logger = get_logger("kafka")

_REBALANCE_TIMEOUT_MS = 60_000
_REJOIN_PAUSE = 2.0


class KafkaMembership(aiokafka.ConsumerRebalanceListener):  # type: ignore[misc]
    """A consumer that keeps every partition paused.

    It polls for ever, whatever the handlers do, so a long call never costs it its partitions.
    After an error it joins afresh, since aiokafka may have stopped its heartbeats for good.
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
        self._settings = settings
        self._consumer = aiokafka.AIOKafkaConsumer(**settings)
        self._connection = connection
        self._group = group
        self._is_assigned = False
        """Whether the present consumer has joined, and has not left."""
        self._is_failing = False
        self._listener = listener
        self._joined: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._loses_leaders = profile.loses_leaders
        self._joining_since: float | None = None
        self._committing = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []

    async def join(self, topics: Sequence[str]) -> None:
        try:
            self._tasks.append(asyncio.create_task(self._poll(topics)))
            if self._loses_leaders:
                self._tasks.append(asyncio.create_task(self._free_when_stuck(topics)))
            await self._joined
        except BaseException:
            await self.leave()
            raise

    async def leave(self) -> None:
        self._is_assigned = False
        for task in self._tasks:
            task.cancel()
        await close_quickly(self._consumer.stop())

    async def committed(self, partition: TopicPartition) -> int | None:
        asked = aiokafka.TopicPartition(*partition)
        with translated(self._connection, partition.topic):
            if not self._is_assigned:
                raise errors.GroupCoordinatorNotAvailableError(self._group)
            async with asyncio.timeout(self._connection.patience):
                offset: int | None = await self._consumer.committed(asked)
        return offset

    async def commit(self, offsets: Mapping[TopicPartition, int]) -> bool:
        try:
            async with asyncio.timeout(min(5, self._connection.patience)), self._committing:
                # One that is sent behind a request to join is refused as out of date. aiokafka
                # then joins as a stranger, and the whole group waits out the abandoned session.
                if self._joining_since or not self._is_assigned:
                    return False
                with hushed():
                    await self._consumer.commit(
                        {aiokafka.TopicPartition(*p): offset for p, offset in offsets.items()}
                    )
        except (errors.KafkaError, TimeoutError) as error:
            logger.debug("Group %r took no commit: %r", self._group, error)
            return False
        return True

    async def on_partitions_revoked(self, revoked: Collection[aiokafka.TopicPartition]) -> None:
        await self._listener.before_rebalance()
        async with self._committing:
            self._joining_since = time.monotonic()

    async def on_partitions_assigned(self, assigned: Collection[aiokafka.TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        self._is_assigned, self._is_failing, self._joining_since = True, False, None
        try:
            await self._listener.assigned(self, sorted(TopicPartition(*p) for p in assigned))
        except Exception as error:
            self._failed(error)
        if not self._joined.done():
            self._joined.set_result(None)

    async def _poll(self, topics: Sequence[str]) -> None:
        while True:
            try:
                # In this order it waits to hear of a new topic, instead of assigning none of it.
                self._consumer.subscribe(topics, listener=self)
                await self._consumer.start()
                while True:
                    await self._consumer.getmany(timeout_ms=5000)
            except Exception as error:
                self._failed(error)
            self._is_assigned = False
            await close_quickly(self._consumer.stop())
            await asyncio.sleep(_REJOIN_PAUSE)
            self._consumer = aiokafka.AIOKafkaConsumer(**self._settings)

    async def _free_when_stuck(self, topics: Sequence[str]) -> None:
        session = self._settings["session_timeout_ms"]
        usual = 2 + 2 * session / 1000
        while True:
            await asyncio.sleep(0.5)
            if self._joining_since and time.monotonic() - self._joining_since > usual:
                with suppress(errors.KafkaError, OSError):
                    await unseat_lost_leader(self._connection, self._group, topics, session)
                await asyncio.sleep(2 * usual)

    def _failed(self, error: Exception) -> None:
        if not self._joined.done():
            self._joined.set_exception(error)
        elif not self._is_failing:
            logger.warning("Consumer group %r: %r", self._group, error)
        self._is_failing = True
