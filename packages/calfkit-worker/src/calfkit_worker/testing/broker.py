"""A broker in memory: logs and consumer groups, with no I/O."""

import asyncio
import time
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from calfkit_client.broker.transport import (
    GroupListener,
    Headers,
    PlainRecord,
    TopicPartition,
    TopicSpec,
)
from calfkit_core.exceptions import MissingTopicsError
from calfkit_worker.testing.clock import MovableClock

_RECORDS_PER_READ = 500


@dataclass
class Log:
    records: list[PlainRecord] = field(default_factory=list)
    start: int = 0
    end: int = 0
    on_append: list[Callable[[], None]] = field(default_factory=list)

    def read(self, offset: int) -> list[PlainRecord]:
        start = bisect_left(self.records, offset, key=lambda record: record.offset)
        return self.records[start : start + _RECORDS_PER_READ]


class MemoryBroker:
    def __init__(self, now: Callable[[], float] = time.time) -> None:
        self.clock = MovableClock(now)
        self.now: Callable[[], float] = self.clock.now
        self.specs: dict[str, TopicSpec] = {}
        self.logs: dict[TopicPartition, Log] = {}
        self.groups: dict[str, Group] = {}
        self.ids: dict[str, str] = {}
        self.on_topic_change: list[Callable[[], None]] = []
        self._numbers = count(1)

    def create(self, spec: TopicSpec) -> bool:
        if spec.name in self.specs:
            return False
        self.specs[spec.name] = spec
        self.ids[spec.name] = f"topic-{next(self._numbers)}"
        self.add_partitions(spec.name, spec.partitions)
        return True

    def add_partitions(self, topic: str, total: int) -> None:
        self.specs[topic] = replace(self.specs[topic], partitions=total)
        for partition in self.partitions(topic):
            self.logs.setdefault(partition, Log())
        self._announce(topic)

    def delete(self, topic: str) -> None:
        for partition in self.partitions(topic):
            del self.logs[partition]
            for group in self.groups.values():
                group.offsets.pop(partition, None)
        del self.specs[topic], self.ids[topic]
        self._announce(topic)

    def remake(self, topic: str) -> None:
        spec = self.specs[topic]
        self.delete(topic)
        self.create(spec)

    def wipe(self) -> None:
        """Come back empty, as a broker that has lost its disk does."""
        for topic in list(self.specs):
            self.delete(topic)

    def expire(self, partition: TopicPartition, before: int | None = None) -> None:
        """Remove the records before an offset, or all of them, as retention does."""
        log = self.log(partition)
        log.start = log.end if before is None else before
        log.records[:] = [record for record in log.records if record.offset >= log.start]

    def forget_offsets(self, group: str) -> None:
        self.group(group).offsets.clear()

    def _announce(self, topic: str) -> None:
        for wake in self.on_topic_change:
            wake()
        for group in self.groups.values():
            if any(topic in member.topics for member in group.members):
                group.rebalance_soon()

    def partitions(self, topic: str) -> list[TopicPartition]:
        if topic not in self.specs:
            raise MissingTopicsError([topic])
        return [TopicPartition(topic, number) for number in range(self.specs[topic].partitions)]

    def log(self, partition: TopicPartition) -> Log:
        if partition not in self.logs:
            raise MissingTopicsError([partition.topic])
        return self.logs[partition]

    def append(
        self,
        partition: TopicPartition,
        key: bytes | None,
        value: bytes | None,
        headers: Headers = (),
    ) -> int:
        log, timestamp = self.log(partition), int(self.now() * 1000)
        log.records.append(PlainRecord(*partition, log.end, timestamp, key, value, headers))
        return self.append_marker(partition)

    def append_marker(self, partition: TopicPartition) -> int:
        """Use up an offset, as the end of a transaction or an aborted record does."""
        log = self.log(partition)
        log.end += 1
        self.clock.stir()
        for wake in log.on_append:
            wake()
        return log.end - 1

    def group(self, name: str) -> "Group":
        return self.groups.setdefault(name, Group(self))


class Group:
    """Deals out partitions once every member has let go. Equal numbers go to the same member."""

    def __init__(self, broker: MemoryBroker) -> None:
        self.offsets: dict[TopicPartition, int] = {}
        self.members: list[Member] = []
        self.broker = broker
        self._lock = asyncio.Lock()
        self._rebalances: set[asyncio.Task[None]] = set()

    async def rebalance(self) -> None:
        async with self._lock:
            members = list(self.members)
            await asyncio.gather(*(member.revoke() for member in members))
            members = [member for member in members if member in self.members]
            for member in members:
                member.owned = [
                    p for topic in member.topics for p in self._share(member, topic, members)
                ]
            await asyncio.gather(*(member.assign() for member in members))

    def remove(self, member: "Member") -> None:
        if member in self.members:
            self.members.remove(member)
            member.owned = []
            if self.members:
                self.rebalance_soon()

    def rebalance_soon(self) -> None:
        task = asyncio.create_task(self.rebalance())
        self._rebalances.add(task)
        task.add_done_callback(self._rebalances.discard)

    def _share(self, member: "Member", topic: str, members: list["Member"]) -> list[TopicPartition]:
        readers = [other for other in members if topic in other.topics]
        partitions = self.broker.partitions(topic) if topic in self.broker.specs else []
        return partitions[readers.index(member) :: len(readers)]


class Member:
    def __init__(self, group: Group, topics: Sequence[str], listener: GroupListener) -> None:
        self.group = group
        self.topics = topics
        self.listener = listener
        self.owned: list[TopicPartition] = []

    async def join(self) -> None:
        self.group.members.append(self)
        try:
            await self.group.rebalance()
        except BaseException:
            self.group.remove(self)
            raise

    async def revoke(self) -> None:
        await self.listener.before_rebalance()

    async def assign(self) -> None:
        await self.listener.assigned(self, self.owned)

    async def committed(self, partition: TopicPartition) -> int | None:
        return self.group.offsets.get(partition)

    async def commit(self, offsets: Mapping[TopicPartition, int]) -> bool:
        logs = self.group.broker.logs
        if taken := all(partition in self.owned and partition in logs for partition in offsets):
            self.group.offsets |= offsets
        return taken

    async def leave(self) -> None:
        self.group.remove(self)
