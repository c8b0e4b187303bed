"""Faults for the chaos run. Each strikes while a batch of runs is under way."""

import asyncio
import signal
import time
from contextlib import suppress

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

from calfkit.exceptions import MeshUnavailableError
from calfkit_client.broker.transport import TopicPartition, read_range
from calfkit_client.client import connection_of
from harness.shop import PATIENCE, named
from harness.waiting import eventually

TURNS = ["quote", "quote"], ["charge"], ["quote"]
ROLES = {"agent": ("agent",), "tools": ("quote", "charge")}


class Storm:
    """Keeps two replicas of the agent and two of the tools on a cluster, and harms them.

    A fault is a method. It is given a kind of worker, and a task that ends with the batch.
    """

    def __init__(self, shop, cluster, random):
        self.shop = shop
        self.replicas = {kind: [] for kind in ROLES}
        self.interrupted = set()
        self._cluster = cluster
        self._random = random
        self._runs = []
        self._struck_at = None

    async def replenish(self):
        for kind, replicas in self.replicas.items():
            assert all(replica.returncode is None for replica in replicas), "A worker has died."
            replicas += [self.shop.spawn(*ROLES[kind]) for _ in range(2 - len(replicas))]
        for replica in self.replicas["agent"] + self.replicas["tools"]:
            await replica.wait_for("ready\n", timeout=PATIENCE)

    async def batch(self, fault, kind, size):
        """Return the seconds from the fault until the last run of its batch had ended."""
        await self.replenish()
        self._runs = named(f"run{len(self.shop.handles)}-", size)
        self._struck_at = None
        batch = asyncio.create_task(self._serve(self._runs))
        try:
            await getattr(self, fault)(kind, batch)
            return await batch - self._struck_at
        finally:
            batch.cancel()

    async def nothing(self, kind, batch):
        await self._strike(kind)

    async def sigkill(self, kind, batch):
        victim = await self._strike(kind)
        self.replicas[kind].remove(victim)
        victim.kill()

    async def sigterm(self, kind, batch):
        victim = await self._strike(kind)
        self.replicas[kind].remove(victim)
        assert await victim.stop(PATIENCE) == 0

    async def sigstop(self, kind, batch):
        """It wakes just as another replica, after the session has run out, takes up its work."""
        victim = await self._strike(kind)
        victim.signal(signal.SIGSTOP)
        # A run's quotes and its charge may belong to different replicas.
        its_work = {(c.role, c.run) for c in self.shop.calls(runs=self._runs, pid=victim.pid)}
        heirs = [replica.pid for replica in self.replicas[kind] if replica is not victim]

        def taken_over():
            since = [c for c in self.shop.calls(runs=self._runs) if c.at > self._struck_at]
            return any(c.pid in heirs and (c.role, c.run) in its_work for c in since)

        await eventually(lambda: batch.done() or taken_over(), PATIENCE)
        victim.signal(signal.SIGCONT)

    async def join_and_leave(self, kind, batch):
        self.shop.hold("agent", self._runs[::2])  # So that runs are open when it joins.
        extra = self.shop.spawn(*ROLES[kind])
        await extra.wait_for("loaded\n", timeout=PATIENCE)
        self._struck_at = time.time()
        self.shop.release()
        await extra.wait_for("ready\n", timeout=PATIENCE)
        assert await extra.stop(PATIENCE) == 0

    async def kill_broker(self, kind, batch):
        await self._strike(kind)
        await self._without_a_broker(batch)

    async def kill_broker_and_worker(self, kind, batch):
        await self.sigkill(kind, batch)
        await self._without_a_broker(batch)

    async def freeze_broker(self, kind, batch):
        await self._strike(kind)
        broker = self._random.choice(self._cluster.brokers)
        broker.pause()
        await asyncio.wait([batch])
        broker.resume()
        await eventually(self._is_in_sync, PATIENCE)

    async def restore_after_compaction(self, size):
        """Kill every replica of the agent once the cleaner has passed over its open frames.

        Returns the share of the journal that compaction had removed, and the seconds to recover.
        """
        await self.replenish()
        shop, runs = self.shop, named(f"open{len(self.shop.handles)}-", size)
        shop.hold("charge", runs)
        await shop.order(runs, *TURNS)
        await shop.until_called("charge", runs)
        journal = [TopicPartition(f"calf.journal.{shop.agent}", n) for n in range(4)]
        transport = connection_of(shop.client).transport
        ends = [(await transport.offsets(partition)).stop for partition in journal]

        async def share_removed():
            # A segment is closed, and so can be cleaned, only when a later record comes.
            await self._serve(named(f"filler{len(shop.handles)}-", 8))
            kept = 0
            for partition, end in zip(journal, ends, strict=True):
                records, span = [], await transport.offsets(partition)
                await read_range(transport, partition, span, records.append)
                offsets = [record.offset for record in records]
                if sum(offset >= end for offset in offsets) == span.stop - end:
                    return None  # Nothing is missing after the entries of the open frames.
                kept += sum(offset < end for offset in offsets)
            return 1 - kept / sum(ends)

        removed = await eventually(share_removed, PATIENCE)
        struck_at = time.time()
        while self.replicas["agent"]:
            self.replicas["agent"].pop().kill()
        shop.release()
        await shop.process("agent")
        assert not await shop.finish(runs)
        assert not [run for _, run, _ in shop.repeats() if run in runs]
        return removed, time.time() - struck_at

    async def _serve(self, runs):
        for run in runs:
            await eventually(lambda run=run: self._order(run), PATIENCE)
        self.interrupted |= await self.shop.finish(runs, timeout=2 * PATIENCE)
        return time.time()

    async def _order(self, run):
        with suppress(MeshUnavailableError):  # The same correlation id makes a retry safe.
            await self.shop.order([run], *TURNS)
            return True

    async def _strike(self, kind):
        """Return a replica that is in the middle of a call, once the first charges have begun."""

        def busy():
            began, ended = (self.shop.calls(runs=self._runs, event=e) for e in ("began", "ended"))
            if sum(call.role == "charge" for call in began) < len(self._runs) // 8:
                return None
            over = {(call.run, call.place) for call in ended}
            pids = {call.pid for call in began if (call.run, call.place) not in over}
            return [replica for replica in self.replicas[kind] if replica.pid in pids]

        victim = self._random.choice(await eventually(busy, PATIENCE))
        self._struck_at = time.time()
        return victim

    async def _without_a_broker(self, batch):
        broker = self._random.choice(self._cluster.brokers)
        broker.kill()
        await asyncio.wait([batch])
        await broker.start()
        await eventually(self._is_in_sync, PATIENCE)

    async def _is_in_sync(self):
        admin = AIOKafkaAdminClient(bootstrap_servers=self._cluster.address)
        try:
            await asyncio.sleep(0.5)
            await admin.start()
            topics = await admin.describe_topics()
        except KafkaError:
            return False
        finally:
            await admin.close()
        return all(len(part["isr"]) == 3 for topic in topics for part in topic["partitions"])
