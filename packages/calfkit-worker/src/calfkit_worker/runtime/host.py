"""One node in one worker: its place in the consumer group, and the partitions that brings."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from calfkit_client.broker.transport import Jump, Membership, Record, TopicPartition
from calfkit_core import limits
from calfkit_core.exceptions import CalfkitError, MissingTopicsError
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.polling import poll
from calfkit_worker import telemetry
from calfkit_worker.health import Harm, Problem, Problems
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.owned_partition import OwnedPartition
from calfkit_worker.runtime.partition_failures import PartitionFailures
from calfkit_worker.services.topic_keeper import TopicKeeper
from calfkit_worker.store.fenced_log import FencedError
from calfkit_worker.tasks import Tasks, every

DRAIN_SECONDS = 25.0
"""How long a stop or a rebalance waits for the steps that are running."""

_COMMIT_INTERVAL = 1.0
_RECLAIM_PAUSE = 1.0


class NodeHost:
    """The group says which partitions to claim. Only the journal says who may write."""

    def __init__(self, hosted: HostedNode, keeper: TopicKeeper, problems: Problems) -> None:
        self.hosted = hosted
        self.group = hosted.group
        self._topics = hosted.node.topics
        self._transport = hosted.services.transport
        self._keeper = keeper
        self._failures = PartitionFailures(hosted, problems)
        self._reader = self._transport.reader(self._on_records, on_jump=self._on_jump)
        self._membership: Membership | None = None
        self._owners: dict[int, asyncio.Task[None]] = {}
        self._partitions: dict[int, OwnedPartition] = {}
        self._ever_served: set[int] = set()
        self._committed: dict[TopicPartition, int] = {}
        self._started: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._stopping = False
        self._tasks = Tasks(problems.on_death(f"Serving {hosted.node.name!r}"))
        keeper.listeners.append(self._on_topic_lost)
        problems.sources.append(self._problems)

    @property
    def is_hopeless(self) -> bool:
        return self._failures.is_hopeless

    def load(self) -> int:
        """While slots are free, what waits for its key must not keep other keys from being read."""
        load = sum(partition.load for partition in self._partitions.values())
        held_back = sum(partition.held_back for partition in self._partitions.values())
        reads_ahead = self.hosted.pool.has_free_slot and held_back < limits.MAX_RECORDS_AHEAD
        return load - held_back if reads_ahead else load

    def serving(self) -> list[OwnedPartition]:
        return [partition for partition in self._partitions.values() if partition.is_serving]

    def positions(self) -> dict[TopicPartition, int]:
        """Where the finished prefix of each partition ends."""
        return {
            partition.topics[source]: offset
            for partition in self._partitions.values()
            for source, offset in partition.journal.committable.items()
        }

    async def start(self) -> None:
        """Join the group, and return when every partition that it gave is restored."""
        await self.join()
        await self._started
        self._tasks.start(every(_COMMIT_INTERVAL, self._commit))
        self._tasks.start(self._failures.watch(self._unserved))

    async def join(self) -> None:
        self._failures.keep_only([])
        await self._transport.join(self.group, [self._topics.input, self._topics.returns], self)

    async def step_aside(self) -> None:
        await self.before_rebalance()
        await self._leave()
        await self._keep_only([])

    async def drain(self) -> None:
        """Start no more steps, and wait for those that are running."""
        self._stopping = True
        self.hosted.pool.pause()
        await self.hosted.pool.until_idle(DRAIN_SECONDS)

    async def close(self) -> None:
        self._stopping = True
        await self._tasks.cancel()
        await self._give_up(list(self._owners))
        with suppress(CalfkitError, TimeoutError):  # The next owner goes by the journal.
            async with asyncio.timeout(1):
                await self._commit()
        await asyncio.gather(self._reader.close(), self._leave())

    async def before_rebalance(self) -> None:
        self.hosted.pool.pause()
        if not self._stopping:
            await self.hosted.pool.until_idle(DRAIN_SECONDS)
        # A flush that fails or is late only makes the next owner repeat what was in flight.
        flushes = [partition.journal.flush() for partition in self.serving()]
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await asyncio.gather(*flushes, return_exceptions=True)

    async def assigned(self, membership: Membership, partitions: list[TopicPartition]) -> None:
        self._membership = membership
        if self._stopping:
            return
        numbers = sorted({p.partition for p in partitions if p.topic == self._topics.input})
        await self._keep_only(numbers)
        self._failures.keep_only(numbers)
        for number in numbers:
            if partition := self._partitions.get(number):
                partition.journal.flush_soon()  # Finds out if another member had it meanwhile.
            if number not in self._owners and not self._stopping:
                self._owners[number] = asyncio.create_task(self._own(number, membership))
        if not self._stopping:
            self.hosted.pool.resume()
        self._check_started()

    async def _leave(self) -> None:
        if membership := self._membership:
            await membership.leave()
            self._membership = None

    async def _keep_only(self, numbers: list[int]) -> None:
        await self._give_up([number for number in self._owners if number not in numbers])
        self._partitions = {n: p for n, p in self._partitions.items() if n in numbers}
        self._committed.clear()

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
        while True:
            try:
                await self._serve(number, membership)
            except FencedError as fenced:
                self._failures.fenced(number, fenced)
            except Exception as error:
                if not self._started.done():
                    self._started.set_exception(error)
                    return
                self._failures.failed(number, error)
            if self._owners[number].cancelling():
                return  # The error took the place of the cancel.
            await asyncio.sleep(_RECLAIM_PAUSE)
            await poll(partial(self._is_still_ours, number, membership), every=_RECLAIM_PAUSE)

    async def _serve(self, number: int, membership: Membership) -> None:
        def on_serving() -> None:
            self._ever_served.add(number)
            # Asking whether it was still ours may have set its offset back.
            self._committed.pop(TopicPartition(self._topics.input, number), None)
            labels = {"calfkit.node": self.hosted.node.name}
            telemetry.restores.add(1, labels)
            telemetry.restore_duration.record(time.perf_counter() - began, labels)
            self._check_started()

        began = time.perf_counter()
        await self.hosted.services.retry(self._keeper.check)
        if lacking := self._keeper.lacking(self._topics, number):
            raise MissingTopicsError(lacking, f"Partition {number} is needed.")
        partition = self._partitions[number] = OwnedPartition(self.hosted, number, self._reader)
        claimed = {topic: self._keeper.identity(topic) for topic in self._topics.names}
        on_failure = partial(self._on_failure, partition, claimed)
        was_served = number in self._ever_served
        await partition.serve(membership.committed, was_served, on_serving, on_failure)

    async def _on_failure(self, partition: OwnedPartition, claimed: dict[str, object]) -> None:
        """End the runs of a journal that was deleted. If their input went too, callers resend."""
        services, topics = self.hosted.services, self._topics
        await services.retry(self._keeper.check)
        lost = {topic for topic, log in claimed.items() if self._keeper.identity(topic) != log}
        if topics.journal in lost and topics.input not in lost:
            message = f"The topic {topics.journal!r} was deleted while this run was open."
            report = ErrorReport(error_type=FaultTypes.DELIVERY_FAILED, message=message)
            for call in partition.unanswered_calls():
                self._tasks.start(services.outbox.fail(topics.name, topics.input, call, report))
                self._tasks.start(services.indexer.overrule(self.hosted.node, 0, call, report))

    async def _is_still_ours(self, number: int, membership: Membership) -> bool:
        """The group takes a commit only from a partition's owner."""
        topic = TopicPartition(self._topics.input, number)
        try:
            return await membership.commit({topic: await membership.committed(topic) or 0})
        except Exception:
            return False  # Meanwhile the partition shows among the problems, as not served.

    def _unserved(self) -> list[int]:
        served = {number for number, partition in self._partitions.items() if partition.is_serving}
        return sorted(self._owners.keys() - served)

    def _problems(self) -> Iterator[Problem]:
        if self._stopping:
            return
        if outage := self.hosted.node.outage(self.hosted.opened):
            yield Harm.NOT_READY, outage
        if numbers := ", ".join(map(str, self._unserved())):
            name = self.hosted.node.name
            yield Harm.NOT_READY, f"{name!r} has yet to restore partition {numbers}."

    def _check_started(self) -> None:
        if not self._started.done() and not self._unserved():
            self._started.set_result(None)

    def _on_records(self, topic: TopicPartition, records: Sequence[Record]) -> None:
        partition = self._partitions.get(topic.partition)
        if partition and partition.is_serving:
            partition.receive(topic.topic, records)

    def _on_jump(self, topic: TopicPartition, jump: Jump) -> None:
        partition = self._partitions.get(topic.partition)
        if partition and partition.is_serving:
            partition.jump(topic.topic, jump)

    def _on_topic_lost(self, topic: str) -> None:
        if topic == self._topics.journal:
            # Their claims went with it, and their offsets may be those of topics that went too.
            lost, self._partitions = self._partitions, {}
            for partition in lost.values():
                partition.abandon(FencedError())

    async def _commit(self) -> None:
        """Tell the group, for those who watch lag. A restore goes by the journal, if any."""
        if self._partitions and not self._committed:
            await self._keeper.check()  # A broker that came back empty must get no old offsets.
        moved = {p: at for p, at in self.positions().items() if self._committed.get(p) != at}
        if moved and self._membership and await self._membership.commit(moved):
            self._committed |= moved
