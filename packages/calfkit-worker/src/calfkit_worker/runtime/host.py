"""One node in one worker: its place in the consumer group, and the partitions that brings."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from calfkit_client.broker.transport import Membership, Record, TopicPartition
from calfkit_core.exceptions import CalfkitError, MissingTopicsError
from calfkit_core.logs import get_logger
from calfkit_worker.health import Problems
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.partition import Partition
from calfkit_worker.store.fenced_log import FencedError
from calfkit_worker.tasks import Tasks

logger = get_logger("worker")

DRAIN_SECONDS = 25.0
"""How long a stop or a rebalance waits for the steps that are running."""

_COMMIT_INTERVAL = 1.0
_RECLAIM_PAUSE = 1.0


class NodeHost:
    """The group says which partitions to claim. Only the journal says who may write."""

    def __init__(self, hosted: HostedNode, problems: Problems) -> None:
        self.hosted = hosted
        self._reader = hosted.services.transport.reader(self._on_records)
        self._membership: Membership | None = None
        self._owners: dict[int, asyncio.Task[None]] = {}
        self._partitions: dict[int, Partition] = {}
        self._committed: dict[TopicPartition, int] = {}
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stopping = False
        self._tasks = Tasks(problems.on_death(f"Committing the offsets of {hosted.node.name!r}"))

    def load(self) -> int:
        return sum(partition.load for partition in self._partitions.values())

    async def start(self) -> None:
        """Join the group, and return when every partition that it gave is restored."""
        topics = self.hosted.node.topics
        transport = self.hosted.services.transport
        self._membership = await transport.join(
            self.hosted.group, [topics.input, topics.returns], self
        )
        await self._started
        self._tasks.start(self._keep_committing())

    async def drain(self) -> None:
        """Start no more steps, and wait for those that are running."""
        self._stopping = True
        self.hosted.pool.pause()
        await self.hosted.pool.until_idle(DRAIN_SECONDS)

    async def close(self) -> None:
        self._stopping = True
        await self._tasks.cancel()
        await self._give_up(list(self._owners))
        await self._commit_soon()
        leaving = [self._membership.leave()] if self._membership else []
        await asyncio.gather(self._reader.close(), *leaving)

    async def before_rebalance(self) -> None:
        self.hosted.pool.pause()
        if not self._stopping:
            await self.hosted.pool.until_idle(DRAIN_SECONDS)
        flushes = [p.journal.flush() for p in self._partitions.values() if p.is_serving]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*flushes), 2)

    async def assigned(self, membership: Membership, partitions: list[TopicPartition]) -> None:
        self._membership = membership
        if self._stopping:
            return
        numbers = sorted(
            {p.partition for p in partitions if p.topic == self.hosted.node.topics.input}
        )
        lost = [number for number in self._owners if number not in numbers]
        await self._give_up(lost)
        self._partitions = {n: p for n, p in self._partitions.items() if n in numbers}
        self._committed.clear()
        for number in numbers:
            if partition := self._partitions.get(number):
                partition.journal.flush_soon()  # Finds out if another member had it meanwhile.
            if number not in self._owners and not self._stopping:
                self._owners[number] = asyncio.create_task(self._own(number, membership))
        if not self._stopping:
            self.hosted.pool.resume()
        self._check_started()

    async def _give_up(self, numbers: list[int]) -> None:
        owners = [self._owners[number] for number in numbers]
        for owner in owners:
            if not owner.cancelling():
                owner.cancel()
        if owners:
            await asyncio.wait(owners)
        for number in numbers:
            self._owners.pop(number, None)

    async def _own(self, number: int, membership: Membership) -> None:
        async def first_offset(topic: TopicPartition) -> int:
            return await membership.committed(topic) or 0

        while True:
            partition = self._partitions[number] = Partition(self.hosted, number, self._reader)
            try:
                await partition.serve(first_offset, self._check_started)
            except FencedError as fenced:
                self._report(fenced, number)
            except Exception as error:
                if not self._started.done():
                    self._started.set_exception(error)
                    return
                node = self.hosted.node
                logger.exception("%r will restore partition %d after an error.", node.name, number)
                if isinstance(error, MissingTopicsError):
                    with suppress(CalfkitError):
                        await self.hosted.services.topics.require(node.topics.names)
            await self._until_confirmed(partition, membership)

    def _report(self, fenced: FencedError, number: int) -> None:
        name, group = self.hosted.node.name, self.hosted.group
        if fenced.group in (None, group):
            logger.info("Partition %d of %r was claimed by another replica.", number, name)
        else:
            logger.error(
                "%r is served by the groups %r and %r, which keep taking it from each other. "
                "Give all of its replicas the same group_id.",
                *(name, group, fenced.group),
            )

    async def _until_confirmed(self, lost: Partition, membership: Membership) -> None:
        """Return once the group shows, by taking a commit, that the partition is still ours."""
        topic = lost.topics["input"]
        while True:
            await asyncio.sleep(_RECLAIM_PAUSE)
            try:
                if await membership.commit({topic: await membership.committed(topic) or 0}):
                    return
            except Exception as error:
                logger.debug("Cannot ask the group about %r: %r", topic, error)

    def _check_started(self) -> None:
        partitions = [self._partitions.get(number) for number in self._owners]
        if not self._started.done() and all(p and p.is_serving for p in partitions):
            self._started.set_result(None)

    def _on_records(self, topic: TopicPartition, records: Sequence[Record]) -> None:
        partition = self._partitions.get(topic.partition)
        if partition and partition.is_serving:
            partition.receive(topic.topic, records)

    async def _keep_committing(self) -> None:
        while True:
            await asyncio.sleep(_COMMIT_INTERVAL)
            await self._commit()

    async def _commit_soon(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._commit(), 1)

    async def _commit(self) -> None:
        """Tell the group, for those who watch lag. A restore goes by the journal."""
        moved = {
            partition.topics[source]: offset
            for partition in self._partitions.values()
            for source, offset in partition.journal.committable.items()
            if self._committed.get(partition.topics[source]) != offset
        }
        if moved and self._membership and await self._membership.commit(moved):
            self._committed |= moved
