"""One seed: some workers, some runs, a while of faults, and then the reckoning."""

import asyncio
import gc
import logging
import random
import traceback
from contextlib import contextmanager
from contextvars import Context
from dataclasses import dataclass
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

from calfkit import Client, MeshUnavailableError, ProvisioningConfig, Worker
from calfkit_core import ids
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.scheduling.quarantine import Quarantine
from calfkit_worker.store import backlog, fenced_log
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.waits import ticker
from simulation import audit, people, ticks
from simulation.ledger import Ledger
from simulation.loop import VirtualLoop, current_process
from simulation.network import SESSION, Host, UnreliableTransport, compact
from simulation.nodes import all_nodes

_MISHAPS = ("dropped write", "lost acknowledgement", "duplicate", "late retry")
_FAULTS = ("crash", "crash", "stall", "stall", "cut off", "stop", "join", "outage")


@dataclass
class Report:
    seed: int
    problems: list[str]
    seen: dict[str, int]
    trace: list[str]
    flags: str

    def __str__(self):
        rerun = (
            f"uv run --directory tests-integration python -m simulation {self.seed} {self.flags}"
        )
        return "\n  ".join([f"Seed {self.seed} failed.", *self.problems[:5], f"Rerun: {rerun}"])


def simulate(seed, kind=None):
    world = (kind or World)(seed)
    with _repeatable(world, seed), _logged(world):
        try:
            world.loop.run(world.play())
        except Exception:
            world.problems.append(traceback.format_exc())
    trace = [f"{at:9.4f} {' '.join(map(str, words))}" for at, words in world.events]
    return Report(seed, world.problems, dict(+world.ledger.seen), trace, world.flags)


class World:
    flags = "--trace"

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.loop = VirtualLoop(lambda context: self.on_error(**context))
        self.broker = MemoryBroker(self.now)
        self.broker_is_down = False
        self.ledger = Ledger(self.now, self.trace)
        self.events, self.problems = [], []
        self.workers = {}
        self.last_write_due = 0.0
        # Each seed has weather of its own: a few faults often finds more than all of them rarely.
        self._rates = {name: chance.choice([0, 0, 0.02, 0.1]) for name in _MISHAPS}
        self._refusals = chance.choice([0, 0, 0.2, 0.5])
        self._slow = chance.choice([0, 0.01, 0.1])
        self._faults = chance.sample(_FAULTS, chance.randint(1, 5))
        self._provisioning = ProvisioningConfig(True, num_partitions=chance.choice([1, 1, 2]))
        self._serial = count()
        self._ambushes = []
        self.has_tickets = chance.random() < 0.25
        self.nodes = [node for node in all_nodes() if self.has_tickets or node.name != "triage"]
        self.has_schedule = chance.random() < 0.2
        self.nodes += [ticks.SCHEDULE] * self.has_schedule

    def now(self):
        return ticks.START + self.loop.time()

    def trace(self, *words):
        self.events.append((self.loop.time(), words))

    def note(self, what, *details):
        self.ledger.seen[what] += 1
        self.trace(what.upper(), *details)

    def on_error(self, message, exception=None, **_):
        if not isinstance(exception, MeshUnavailableError | TimeoutError):
            self.ledger.check(False, "no unexpected error", f"{message} {exception!r}")

    def latency(self):
        longest = 1.5 if self.random.random() < self._slow else 0.01
        self.ledger.seen["delay"] += longest > 1
        return self.random.uniform(0.001, longest)

    def effort(self, deadline=None):
        """Say how long some user code takes, and aim faults and timers at it."""
        if self._ambushes and self._can_strike(host := current_process.get()):
            self._light_fuse(host, self._ambushes.pop(0), 20)
        seconds = self.random.uniform(0, self.random.choice([0.01, 0.3, 3]))
        if deadline and self.random.random() < 0.15:
            seconds = self.around(deadline - self.now())
        return seconds

    def race_with_cancel(self, run, seconds):
        """If the run is to be cancelled, perhaps do so as this reply is on its way."""
        if self.random.random() < 0.6:
            self._later(self.around(seconds), self.ledger.runs[run].reply_is_due.set)

    def around(self, seconds):
        """So close to it that the network decides which comes first."""
        return max(0, seconds + self.random.uniform(-0.02, 0))

    def mishap(self, name):
        if happens := self.random.random() < self._rates[name]:
            self.note(name)
        return happens

    def provider_status(self, run):
        """Choose whether the model's provider refuses a request, for now or for good."""
        if self.random.random() >= self._refusals:
            return None
        status = self.random.choice([429, 429, 500, 500, 400])
        self.ledger.runs[run].was_refused |= status == 400
        self.note(f"status {status}", run)
        return status

    def expect_write_in(self, seconds):
        self.last_write_due = max(self.last_write_due, self.loop.time() + seconds)

    def fate_of(self, turn, kind):
        """Choose how a call goes, and whether it asks a person first."""
        if kind == "consult":
            return None, None
        run = self.ledger.runs[self.ledger.turns[turn].run]
        is_stopped = bool(run.deadline or run.will_cancel) and not run.is_resumed
        fates = {None: 20, "raise": 1, "poison": 0.4, "hang": 4 * (is_stopped or kind == "quote")}
        fates["sleep"] = fates["defer"] = 4
        fates["flake"] = 5 * (kind == "lookup")
        asks = {None: 6, "patiently": 1, "briefly": 1, "in vain": is_stopped}
        return [self.random.choices([*odds], [*odds.values()])[0] for odds in (fates, asks)]

    def land(self, host, partition, key, value, headers=()):
        offset = self.broker.append(partition, key, value, headers)
        self.trace(host.name, "wrote", *partition, offset, key, value and len(value))
        self.ledger.on_landed(host, partition, offset, key, value, headers)
        return offset

    def client(self, host, **options):
        return Client(UnreliableTransport(host), provisioning=self._provisioning, **options)

    async def play(self):
        for _ in range(self.random.randint(1, 2)):
            self.start_worker()
        callers = self.people = self.callers()
        cleaner = asyncio.create_task(self._keep_compacting())
        if self.random.random() < 0.5:
            self._ambushes.append(self.random.choice(["crash", "stall"]))
        for _ in range(self.random.randint(1, 4)):
            await self._strike(self.random.choice(self._faults))
        await asyncio.sleep(self.random.uniform(0, 10))
        self._rates, self._slow, self._refusals = dict.fromkeys(_MISHAPS, 0), 0, 0
        self.trace("CALM")
        await self.reckon(callers)
        cleaner.cancel()
        self.problems = list(self.ledger.problems)

    def callers(self):
        return people.Callers(self)

    async def reckon(self, callers):
        await audit.reckon(self, callers)

    def start_worker(self):
        host = Host(self, f"w{next(self._serial)}")
        client = self.client(host)
        options = {"id": host.name, "extra_subscribe_kwargs": {"auto_offset_reset": "earliest"}}
        worker = Worker(client, self.nodes, self.random.choice([1, 4, 4]), **options)

        async def serve():
            try:
                await worker.start()
            except (MeshUnavailableError, TimeoutError):
                self.crash(host, "failed start")

        self.workers[host] = worker
        self.trace("START", host.name)
        host.spawn(serve())

    def crash(self, host, what="crash"):
        if not host.dead:
            self.note(what, host.name)
            host.dead = True
            self._later(SESSION, self._expel, host)
            self._replace(host)

    def _replace(self, host):
        if self.workers.pop(host, None) and len(self.workers) < 2:
            self._later(self.random.uniform(0, 8), self.start_worker)

    async def _strike(self, fault):
        await asyncio.sleep(self.random.uniform(0, self.random.choice([1, 5, 10])))
        hosts = [host for host in self.workers if self._can_strike(host)]
        if fault == "outage":
            self.note("outage")
            self.broker_is_down = True
            await asyncio.sleep(self.random.uniform(0.1, 12))
            self.broker_is_down = False
        elif fault == "join" or not hosts:
            self.note("join")
            self.start_worker()
        elif self.random.random() < 0.5:
            self._ambushes.append(fault)
        else:
            self._light_fuse(self.random.choice(hosts), fault, self.random.choice([30, 300]))

    def _can_strike(self, host):
        return host in self.workers and not (host.paused or host.cut_off or host.fuse)

    def _light_fuse(self, host, fault, longest):
        strike = {"crash": self.crash, "stop": self._stop}.get(fault)
        # A count of its callbacks, not a time, so that this falls between any two awaits.
        host.fuse = self.random.randint(1, longest)
        host.on_fuse = lambda: strike(host) if strike else self._silence(host, fault)

    def _stop(self, host):
        async def stop(worker):
            await worker.stop()
            host.dead = True
            self._later(SESSION, self._expel, host)

        self.note("stop", host.name)
        if worker := self.workers.get(host):
            host.spawn(stop(worker))
            self._replace(host)

    def _silence(self, host, how):
        """Pause a process or cut it off, often for longer than its session."""

        async def come_back():
            await asyncio.sleep(self.random.uniform(0, 3))
            for member in list(host.members):
                host.spawn(member.rejoin())

        def end():
            self.trace("BACK", host.name)
            host.cut_off = False
            self.loop.wake(host)
            host.spawn(come_back())
            if seconds > SESSION and self.random.random() < 0.5:
                self._ambushes.append("crash")  # So that someone replays what it wrote late.

        seconds = self.random.uniform(0.5, 4 * SESSION)
        self.note(how, host.name, seconds)
        host.paused, host.cut_off = how == "stall", how == "cut off"
        if seconds > SESSION:
            self.ledger.seen["stale owner"] += 1
            self._later(SESSION, self._expel, host)
            if len(self.workers) < 2:
                self._later(self.random.uniform(0, SESSION), self.start_worker)
        self._later(seconds, end)

    def _expel(self, host):
        for member in host.members:
            member.expel()

    def _later(self, seconds, function, *args):
        self.loop.call_later(seconds, function, *args, context=Context())

    async def _keep_compacting(self):
        longest = self.random.choice([1, 10, 100])
        while True:
            await asyncio.sleep(self.random.uniform(0, longest))
            if removed := compact(self.broker, self.random):
                self.note("compaction", removed)


@contextmanager
def _repeatable(world, seed):
    """Take ids from the seed, and keep the collector from running finalizers at odd moments."""
    clock = SimpleNamespace(time_ns=lambda: int(world.now() * 1e9))
    chunk_bytes = world.random.choice([400, 512 * 1024, 512 * 1024])
    replay_pause = [0.01, 0.5, 2][seed % 3]
    shared = Quarantine._shared

    def in_a_crowd(quarantine):
        world.note("crowd")
        return shared(quarantine)

    gc.disable()
    try:
        with (
            patch.object(ids, "time", clock),
            patch.object(Quarantine, "_shared", in_a_crowd),
            patch.object(ticker, "next_tick", ticks.next_tick_until_the_last),
            patch.object(ids, "os", SimpleNamespace(urandom=world.random.randbytes)),
            patch.object(fenced_log, "PIECE_BYTES", chunk_bytes),
            patch.multiple(backlog, _BEFORE_SERVING=0, _AT_ONCE=1, _PAUSE=replay_pause),
            patch.object(HostedNode, "buffer_size", world.random.choice([2, 256, 256])),
        ):
            yield
    finally:
        gc.enable()


@contextmanager
def _logged(world):
    def on_record(record):
        if record.levelno >= logging.ERROR:
            world.on_error(record.getMessage(), record.exc_info and record.exc_info[1])
            world.trace("LOGGED", record.getMessage())

    handler, logger = logging.Handler(), logging.getLogger("calfkit")
    handler.emit = on_record
    with patch.object(logger, "handlers", [handler]), patch.object(logger, "propagate", False):
        yield
