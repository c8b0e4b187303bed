"""Membership of a consumer group."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import aiokafka
from aiokafka import errors
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from calfkit_client.broker.kafka.admin import KafkaAdmin
from calfkit_client.broker.kafka.closing import close_quickly
from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.commits import commit_of
from calfkit_client.broker.kafka.errors import translated
from calfkit_client.broker.kafka.noise import hushed
from calfkit_client.broker.kafka.profile import BrokerProfile
from calfkit_client.broker.kafka.tansu.lost_leader import unseat_lost_leader
from calfkit_client.broker.transport import GroupListener, TopicPartition
from calfkit_core.logs import get_logger
from calfkit_core.polling import poll

logger = get_logger("kafka")

_REBALANCE_TIMEOUT_MS = 60_000
_REJOIN_PAUSE = 1.0
_CHECK_INTERVAL = 1.0


class _Member(aiokafka.ConsumerRebalanceListener):  # type: ignore[misc]
    """One consumer, which keeps every partition paused. Once it is over, nobody hears of it."""

    def __init__(
        self,
        settings: dict[str, Any],
        topic_ids: dict[str, str | None],
        listener: GroupListener,
        on_assigned: Callable[[list[TopicPartition]], Awaitable[None]],
    ) -> None:
        self.consumer = aiokafka.AIOKafkaConsumer(**settings)
        self.topic_ids = topic_ids
        self.has_joined = False
        self.is_leaving = False
        self.is_over = False
        self.joining_since: float | None = time.monotonic()
        self.committing = asyncio.Lock()
        self._listener = listener
        self._on_assigned = on_assigned

    async def poll(self, topics: Sequence[str]) -> None:
        """It polls whatever the handlers do, so a long call never costs it its partitions."""
        # In this order it waits to hear of a new topic, instead of assigning none of it.
        self.consumer.subscribe(topics, listener=self)
        await self.consumer.start()
        while True:
            await self.consumer.getmany(timeout_ms=5000)

    async def stop(self) -> None:
        self.is_over = True
        await close_quickly(self.consumer.stop())

    async def on_partitions_revoked(self, revoked: Collection[aiokafka.TopicPartition]) -> None:
        if not self.is_over:
            await self._listener.before_rebalance()
        async with self.committing:
            self.joining_since = time.monotonic()

    async def on_partitions_assigned(self, assigned: Collection[aiokafka.TopicPartition]) -> None:
        self.consumer.pause(*assigned)
        self.has_joined, self.joining_since = True, None
        if not (self.is_leaving or self.is_over):
            await self._on_assigned(sorted(TopicPartition(*p) for p in assigned))


class KafkaMembership:
    """Joins afresh when its topics change, when its coordinator is silent, and after an error.

    aiokafka takes minutes to notice the first two, and may stop its heartbeats for good.
    """

    def __init__(
        self,
        cluster: Cluster,
        admin: KafkaAdmin,
        profile: BrokerProfile,
        group: str,
        topics: Sequence[str],
        listener: GroupListener,
    ) -> None:
        self._cluster = cluster
        self._admin = admin
        self._options = cluster.link.options
        self._settings = _settings(self._options.consumer(), profile, group)
        self._loses_leaders = profile.loses_leaders
        self._group = group
        self._topics = topics
        self._listener = listener
        self._member: _Member | None = None
        self._joined: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks: list[asyncio.Task[None]] = []

    async def join(self) -> None:
        self._cluster.watched[self] = lambda: self._topics
        try:
            self._tasks.append(asyncio.create_task(self._stay()))
            if self._loses_leaders:
                self._tasks.append(asyncio.create_task(self._free_when_stuck()))
            await self._joined
        except BaseException:
            await self.leave()
            raise

    async def leave(self) -> None:
        self._cluster.watched.pop(self, None)
        self._cluster.troubles.clear(self)
        for task in self._tasks:
            task.cancel()
        await self._stop_member()

    async def committed(self, partition: TopicPartition) -> int | None:
        asked = aiokafka.TopicPartition(*partition)
        with translated(self._options, partition.topic):
            if not (self._member and self._member.has_joined):
                raise errors.GroupCoordinatorNotAvailableError(self._group)
            async with self._cluster.link.deadline():
                offset: int | None = await self._member.consumer.committed(asked)
        if offset is None:
            return None
        # Only the admin client shows which log an offset is of.
        return (await self._admin.group(self._group, [partition])).offsets.get(partition)

    async def commit(self, offsets: Mapping[TopicPartition, int]) -> bool:
        if (member := self._member) is None:
            return False
        topics = sorted({partition.topic for partition in offsets})
        commits = {
            aiokafka.TopicPartition(*p): commit_of(offset, member.topic_ids.get(p.topic))
            for p, offset in offsets.items()
        }
        try:
            async with asyncio.timeout(min(5, self._options.patience)), member.committing:
                # One that is sent behind a request to join is refused as out of date. aiokafka
                # then joins as a stranger, and the whole group waits out the abandoned session.
                if member.joining_since or member.is_over:
                    return False
                with hushed():
                    await member.consumer.commit(commits)
        except errors.TopicAuthorizationFailedError:
            self._note((self, *topics), f"This user may not read {topics}. Grant it Read.")
            return False
        except (errors.KafkaError, TimeoutError) as error:
            logger.debug("Group %r took no commit: %r", self._group, error)
            return False
        self._cluster.troubles.clear((self, *topics))
        return True

    async def _stay(self) -> None:
        while True:
            try:
                await self._cluster.describe(self._topics, expected=not self._joined.done())
                if not self._joined.done():
                    for topic in self._cluster.forbidden.intersection(self._topics):
                        raise errors.TopicAuthorizationFailedError(topic)
                await self._serve(self._shapes())
            except Exception as error:
                self._failed(error)
                await self._stop_member()
                await asyncio.sleep(_REJOIN_PAUSE)
            await self._stop_member()

    def _shapes(self) -> dict[str, tuple[str | None, int]]:
        layouts = self._cluster.layouts
        usable = [t for t in self._topics if t in layouts and t not in self._cluster.forbidden]
        return {topic: (layouts[topic].info.id, layouts[topic].info.partitions) for topic in usable}

    async def _serve(self, shapes: dict[str, tuple[str | None, int]]) -> None:
        """Be a member until the topics change."""
        if not shapes:
            await self._listener.before_rebalance()
            await self._assigned([])
            await poll(self._shapes, every=_CHECK_INTERVAL)
            return
        settings = self._cluster.link.with_servers(self._settings)
        topic_ids = {topic: topic_id for topic, (topic_id, _) in shapes.items()}
        member = self._member = _Member(settings, topic_ids, self._listener, self._assigned)
        work = member.poll(list(shapes)), self._watch(member, shapes)
        tasks = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*done)
        finally:
            for task in tasks:
                task.cancel()

    async def _watch(self, member: _Member, shapes: dict[str, tuple[str | None, int]]) -> None:
        link, any_partition = self._cluster.link, aiokafka.TopicPartition(min(shapes), 0)
        while shapes == self._shapes():
            if member.joining_since:
                async with link.deadline(2 * self._settings["request_timeout_ms"] / 1000):
                    await poll(
                        lambda: not member.joining_since or shapes != self._shapes(), every=0.1
                    )
            else:
                try:
                    # This shares the heartbeats' connection, whose own timeout fits a rebalance.
                    async with link.deadline():
                        await member.consumer.committed(any_partition)
                except TimeoutError:
                    if not member.joining_since:
                        raise TimeoutError("its coordinator does not answer") from None
            await asyncio.sleep(_CHECK_INTERVAL)
        member.is_leaving = True
        await self._listener.before_rebalance()

    async def _assigned(self, partitions: list[TopicPartition]) -> None:
        self._cluster.troubles.clear(self)
        try:
            await self._listener.assigned(self, partitions)
        except Exception as error:
            self._failed(error)
        if not self._joined.done():
            self._joined.set_result(None)

    async def _stop_member(self) -> None:
        member, self._member = self._member, None
        if member:
            await member.stop()

    async def _free_when_stuck(self) -> None:
        session = self._settings["session_timeout_ms"]
        usual = 2 + 2 * session / 1000
        while True:
            await asyncio.sleep(0.5)
            since = self._member and self._member.joining_since
            if since and time.monotonic() - since > usual:
                with suppress(errors.KafkaError, OSError):
                    await unseat_lost_leader(self._options, self._group, self._topics, session)
                await asyncio.sleep(2 * usual)

    def _failed(self, error: Exception) -> None:
        if self._joined.done():
            self._note(self, f"Consumer group {self._group!r}: {error!r}")
        else:
            self._joined.set_exception(error)

    def _note(self, key: Any, text: str) -> None:
        if self._cluster.troubles.note(key, text):
            logger.warning("%s", text)


def _settings(options: dict[str, Any], profile: BrokerProfile, group: str) -> dict[str, Any]:
    session = options.get("session_timeout_ms", profile.session_timeout_ms)
    rebalance = options.get("rebalance_timeout_ms", _REBALANCE_TIMEOUT_MS)
    return {
        "heartbeat_interval_ms": min(profile.heartbeat_interval_ms, session // 3),
        **options,
        "group_id": group,
        "enable_auto_commit": False,
        "auto_offset_reset": "latest",
        "session_timeout_ms": session,
        "rebalance_timeout_ms": rebalance,
        # A request to join is answered only when the slowest member has rejoined.
        "request_timeout_ms": max(session, rebalance) + 5000,
        "consumer_timeout_ms": 10_000,
        # The leader may have dealt out partitions by the word of a broker that was behind.
        "metadata_max_age_ms": 15_000,
        # Range gives one member the same partition numbers of every topic of equal size.
        "partition_assignment_strategy": [RangePartitionAssignor],
    }
