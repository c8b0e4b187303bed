"""Faults for the chaos run. Each strikes while a batch of runs is under way."""

import asyncio
import signal
import time
from contextlib import ExitStack, suppress
from itertools import cycle

from calfkit.exceptions import MeshUnavailableError
from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from harness.brokers.other_systems import add_partitions, admin_of, configure
from harness.nodes.shop import PATIENCE, named
from harness.waiting import eventually

TURNS = ["quote", "quote"], ["charge"], ["quote"]
ROLES = {"agent": ("agent",), "tools": ("quote", "charge")}
TABLES = "calf.cancellations", "calf.agents", "calf.approvals", "calf.capabilities"
# The cleaner then works on the journals throughout, instead of after a quarter of an hour.
EAGER_COMPACTION = {"segment.ms": "3000", "min.compaction.lag.ms": "1000"}
OUTAGE = 25.0
"""Longer than a request's timeout, and than a session's."""


class Storm:
    """Keeps two replicas of the agent and two of the tools on a cluster, and harms them.

    The two replicas of a kind reach the brokers by different routes, and the caller by the first.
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
        self._routes = {}
        self._dead_brokers = []
        self._tables = cycle(TABLES)

    async def begin(self):
        await self.replenish()
        for topic in await self._cluster.layout():
            if topic.startswith("calf.journal.") and topic.endswith(self.shop.suffix):
                await configure(self._cluster, topic, EAGER_COMPACTION)

    async def replenish(self):
        for kind, replicas in self.replicas.items():
            assert all(replica.returncode is None for replica in replicas), "A worker has died."
            taken = [self._routes[replica.pid] for replica in replicas]
            for route in [route for route in self._cluster.routes if route not in taken]:
                replicas.append(self.shop.spawn(*ROLES[kind], address=route.address))
                self._routes[replicas[-1].pid] = route
        for replica in self.replicas["agent"] + self.replicas["tools"]:
            await replica.wait_for("ready\n", timeout=PATIENCE)

    async def batch(self, faults, kind, size):
        """Return the seconds from the faults until the last run of their batch had ended."""
        while self._dead_brokers:
            await self._dead_brokers.pop().start()
            await eventually(self._cluster.is_in_sync, PATIENCE)
        await self.replenish()
        self._runs = await self._start_half(self._named("run", size))
        self._struck_at = None
        batch = asyncio.create_task(self._serve(self._runs))
        try:
            await asyncio.gather(*(getattr(self, fault)(kind, batch) for fault in faults))
            return await batch - self._struck_at
        finally:
            batch.cancel()

    async def until_all_serve(self):
        """Start runs until each replica has taken a step of one, and each partition a call."""
        since = time.time()
        pids = {replica.pid for replicas in self.replicas.values() for replica in replicas}

        async def all_have_served():
            await self._serve(await self._start_half(self._named("check", 12)))
            served = {call.pid for call in self.shop.calls() if call.at > since}
            return pids <= served and await self._every_partition_has_calls()

        await eventually(all_have_served, PATIENCE)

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
        await self._until_taken_over(victim, kind, batch)
        victim.signal(signal.SIGCONT)

    async def silence(self, kind, batch):
        """Every open connection, of every worker and of the caller, is forgotten."""
        await self._strike(kind)
        for route in self._cluster.routes:
            assert route.forget()

    async def cut_replicas(self, kind, batch):
        """One replica of each kind runs on alone. What it sent arrives after it is replaced."""
        route = self._cluster.routes[1]
        victim = await self._strike(kind, route)
        with route.cut():
            await self._until_taken_over(victim, kind, batch)

    async def cut_everyone(self, kind, batch):
        await self._strike(kind)
        with ExitStack() as cuts:
            for route in self._cluster.routes:
                cuts.enter_context(route.cut())
            await asyncio.sleep(OUTAGE)

    async def add_partitions(self, kind, batch):
        """Only the inputs grow. The workers have to bring their other topics along."""
        await self._strike(kind)
        for topic, partitions in (await self._cluster.layout()).items():
            if topic in self._inputs(kind):
                await add_partitions(self._cluster, [topic], len(partitions) + 1)

    async def wipe_table(self, kind, batch):
        await self._strike(kind)
        async with admin_of(self._cluster) as admin:
            [(_, error_code)] = (await admin.delete_topics([next(self._tables)])).topic_error_codes
        assert error_code == 0

    async def join_and_leave(self, kind, batch):
        self.shop.hold("agent", self._runs[::2])  # So that runs are open when it joins.
        extra = self.shop.spawn(*ROLES[kind])
        await extra.wait_for("loaded\n", timeout=PATIENCE)
        self._struck_at = time.time()
        self.shop.release()
        await extra.wait_for("ready\n", timeout=PATIENCE)
        assert await extra.stop(PATIENCE) == 0

    async def kill_leader(self, kind, batch):
        """It stays down until the next batch."""
        broker = await self._cluster.leader_of(self._inputs(kind)[0])
        await self._strike(kind)
        broker.kill()
        self._dead_brokers.append(broker)

    async def freeze_leader(self, kind, batch):
        broker = await self._cluster.leader_of(self._inputs(kind)[0])
        await self._strike(kind)
        broker.pause()
        await asyncio.wait([batch])
        broker.resume()
        await eventually(self._cluster.is_in_sync, PATIENCE)

    async def restore_after_compaction(self, size):
        """Kill every replica of the agent once the cleaner has passed over its open frames.

        Returns the share of the journal that compaction had removed, and the seconds to recover.
        """
        await self.replenish()
        shop, runs = self.shop, self._named("open", size)
        shop.hold("charge", runs)
        runs = await self._start_half(runs)
        await self._start_rest(runs)
        await shop.until_called("charge", runs)
        transport, topic = connection_of(shop.client).transport, f"calf.journal.{shop.agent}"
        size = (await transport.describe([topic]))[topic].partitions
        journal = [TopicPartition(topic, number) for number in range(size)]
        ends = [(await transport.offsets(partition)).stop for partition in journal]

        async def share_removed():
            # A segment is closed, and so can be cleaned, only when a later record comes.
            await self._serve(await self._start_half(self._named("filler", 3 * size)))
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

    def _named(self, prefix, size):
        return named(f"{prefix}{len(self.shop.handles)}-", size)

    async def _start_half(self, runs):
        """Start every other run with no chosen id, as only those reach an added partition.

        Such a start is not safe to retry, so one that fails is left out of the runs returned.
        """
        for run in runs[1::2]:
            with suppress(MeshUnavailableError):
                await self.shop.order([run], *TURNS, choose_id=False)
        return [run for run in runs if run in runs[::2] or run in self.shop.handles]

    async def _start_rest(self, runs):
        for run in runs:
            if run not in self.shop.handles:
                await eventually(lambda run=run: self._order(run), PATIENCE)

    async def _every_partition_has_calls(self):
        transport = connection_of(self.shop.client).transport
        inputs = self._inputs("agent") + self._inputs("tools")
        with suppress(MeshUnavailableError):
            found = await transport.describe(inputs)
            partitions = [TopicPartition(t, n) for t in inputs for n in range(found[t].partitions)]
            return all([await transport.offsets(partition) for partition in partitions])

    async def _serve(self, runs):
        await self._start_rest(runs)
        self.interrupted |= await self.shop.finish(runs, timeout=2 * PATIENCE)
        return time.time()

    async def _order(self, run):
        with suppress(MeshUnavailableError):  # The same correlation id makes a retry safe.
            await self.shop.order([run], *TURNS)
            return True

    async def _strike(self, kind, route=None):
        """Return a replica that is in the middle of a call, once the first charges have begun."""

        def busy():
            began, ended = (self.shop.calls(runs=self._runs, event=e) for e in ("began", "ended"))
            if sum(call.role == "charge" for call in began) < len(self._runs) // 8:
                return None
            over = {(call.run, call.place) for call in ended}
            pids = {call.pid for call in began if (call.run, call.place) not in over}
            on_route = [r for r in self.replicas[kind] if route in (None, self._routes[r.pid])]
            return [replica for replica in on_route if replica.pid in pids]

        victim = self._random.choice(await eventually(busy, PATIENCE))
        self._struck_at = time.time()
        return victim

    async def _until_taken_over(self, victim, kind, batch):
        # A run's quotes and its charge may belong to different replicas.
        its_work = {(c.role, c.run) for c in self.shop.calls(runs=self._runs, pid=victim.pid)}
        heirs = [replica.pid for replica in self.replicas[kind] if replica is not victim]

        def taken_over():
            since = [c for c in self.shop.calls(runs=self._runs) if c.at > self._struck_at]
            return any(c.pid in heirs and (c.role, c.run) in its_work for c in since)

        await eventually(lambda: batch.done() or taken_over(), PATIENCE)

    def _inputs(self, kind):
        if kind == "agent":
            return [f"agent.{self.shop.agent}.private.input"]
        return [f"tool.{role}_{self.shop.suffix}.input" for role in ROLES[kind]]
