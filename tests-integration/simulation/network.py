"""What lies between a process and the broker: it delays, drops and repeats."""

import asyncio
from contextvars import Context

from calfkit_client.broker.transport import TopicPartition, partition_of
from calfkit_core.exceptions import MeshUnavailableError
from calfkit_core.formats import topics
from calfkit_core.formats.run_rows import EXCERPT_HEADER
from calfkit_worker.testing.broker import Member
from calfkit_worker.testing.transport import MemoryTransport
from simulation.loop import Process

SESSION = 6.0
_TABLE_COMPACTION_LAG = 60.0


class Host(Process):
    """A process, as the broker knows it."""

    def __init__(self, world, name):
        super().__init__(name)
        self.world = world
        self.born = world.now()
        self.cut_off = False
        self.members = []


class UnreliableTransport(MemoryTransport):
    def __init__(self, host):
        super().__init__(host.world.broker)
        self._world = host.world
        self._host = host

    async def travel(self):
        await asyncio.sleep(self._world.latency())
        if self._is_unreachable():
            await asyncio.sleep(0.5)
            raise MeshUnavailableError("The simulated broker is out of reach.")

    async def send(self, topic, key, value, *, partition=None, headers=()):
        count = len(self.broker.partitions(topic))
        number = partition_of(key, count) if partition is None else partition
        target = TopicPartition(topic, number)
        if EXCERPT_HEADER in dict(headers):  # It looks like a reply, and answers nothing.
            return (await self._write(target, [(key, value, headers)]))[0]
        self._world.ledger.on_send(self._host, target, value)
        [offset] = await self._write(target, [(key, value, headers)])
        self._world.ledger.journals.on_acknowledged(self._host, target, value)
        return offset

    async def append(self, partition, records):
        self._world.ledger.journals.on_append(self._host, partition, records)
        return await self._write(partition, records)

    async def _write(self, partition, records):
        """A write that has left lands whether or not its process lives to hear of it."""
        world, loop = self._world, asyncio.get_running_loop()
        if self._is_unreachable() or world.mishap("dropped write"):
            await asyncio.sleep(0.5)
            raise MeshUnavailableError("The simulated write was lost.")

        def land(some):
            return [world.land(self._host, partition, *record) for record in some]

        def land_after(delay, some):
            offsets = []
            loop.call_later(delay, lambda: offsets.extend(land(some)), context=Context())
            return offsets

        delay, some = world.latency(), records[: world.random.randint(1, len(records))]
        if world.mishap("lost acknowledgement"):
            land_after(delay, some)
            await asyncio.sleep(delay + world.latency())
            raise MeshUnavailableError("The simulated acknowledgement was lost.")
        if world.mishap("duplicate"):
            land_after(delay, some)
            delay += world.latency()
        if world.mishap("late retry"):
            world.expect_write_in(late := delay + world.random.uniform(0, 15))
            land_after(late, some)
        offsets = land_after(delay, records)
        await asyncio.sleep(delay + world.latency())
        return offsets

    async def join(self, group, topics, listener):
        member = RemoteMember(self.broker.group(group), topics, listener, self._host, self)
        self._host.members.append(member)
        await asyncio.shield(member.enter())
        return member

    def _is_unreachable(self):
        return self._host.cut_off or self._world.broker_is_down


class RemoteMember(Member):
    """Its listener runs in its own process, which the group waits for until the session ends."""

    def __init__(self, group, topics, listener, host, transport):
        super().__init__(group, topics, listener)
        self._host = host
        self._transport = transport
        self._expelled = asyncio.get_running_loop().create_future()

    def enter(self):
        return asyncio.create_task(self.join(), context=Context())

    def expel(self):
        if not self._expelled.done():
            self._expelled.set_result(None)
        Context().run(self.group.remove, self)

    async def rejoin(self):
        if self._expelled.done():
            await self.listener.before_rebalance()
            if self in self._host.members and self._expelled.done():
                self._expelled = asyncio.get_running_loop().create_future()
                self.enter()

    async def revoke(self):
        await self._remotely(super().revoke)

    async def assign(self):
        owned = self.owned
        await self._remotely(lambda: self.listener.assigned(self, owned))

    async def committed(self, partition):
        await self._transport.travel()
        return await super().committed(partition)

    async def commit(self, offsets):
        try:
            await self._transport.travel()
        except MeshUnavailableError:
            return False
        return await super().commit(offsets)

    async def leave(self):
        self._host.members.remove(self)
        self.expel()

    async def _remotely(self, listen):
        expelled = self._expelled

        async def hear():
            while not expelled.done():
                try:
                    await self._transport.travel()
                except MeshUnavailableError:
                    continue
                if not expelled.done():
                    await listen()
                return

        await asyncio.wait([self._host.spawn(hear()), expelled], return_when="FIRST_COMPLETED")


def compact(broker, random):
    """Clean a prefix of each compacted log. Journals get none of the lag that Kafka gives them."""
    removed = 0
    for (topic, _), log in broker.logs.items():
        if not topics.is_compacted(topic):
            continue
        # Kafka never cleans the open segment, which here holds at least the last record.
        cleanable = log.records[: random.choice([-1, -1, -random.randint(1, 20)])]
        if topic in topics.TABLES:
            old = (broker.now() - _TABLE_COMPACTION_LAG) * 1000
            cleanable = [record for record in cleanable if record.timestamp < old]
        latest = {record.key: record for record in cleanable}
        tombstones = random.random() < 0.5
        kept = [r for r in cleanable if latest[r.key] is r and (tombstones or r.value is not None)]
        log.records[: len(cleanable)] = kept
        removed += len(cleanable) - len(kept)
    return removed
