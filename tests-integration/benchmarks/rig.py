"""The servers and workers that a benchmark starts, and the ways to load and weigh them."""

import asyncio
import json
import statistics
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path

import psutil

from calfkit import Client
from calfkit_client.broker.transport import TopicPartition, read_range
from calfkit_client.client import connection_of
from harness.kafka import KafkaBroker
from harness.names import free_port, unique
from harness.processes import Processes
from harness.tansu import TansuBroker


class Rig(AsyncExitStack):
    """Each broker starts when it is first used. Everything ends on leaving."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        self.processes = self.enter_context(Processes(folder))

    async def __aenter__(self):
        self.url, _ = await self.start_endpoint()
        return self

    async def start_endpoint(self):
        port = free_port()
        endpoint = self.spawn("endpoint", port)
        await endpoint.wait_for("ready")
        return f"http://127.0.0.1:{port}/v1", endpoint

    @cached_property
    def kafka(self):
        return self.enter_context(KafkaBroker(self.folder / "kafka", full_speed=True))

    @cached_property
    def tansu(self):
        return self.enter_context(TansuBroker(self.folder))

    def spawn(self, program, *arguments, env=None):
        command = sys.executable, "-m", f"benchmarks.programs.{program}", *arguments
        return self.processes.spawn(*command, env=env, cwd=Path(__file__).parents[1])

    @asynccontextmanager
    async def mesh(self, broker):
        async with Client.connect(broker.address) as client:
            mesh = Mesh(self, broker.address, client)
            try:
                yield mesh
            finally:
                for worker in mesh.workers:
                    worker.kill()


class Mesh:
    """A client of an agent and a tool that have new names."""

    def __init__(self, rig, address, client):
        self.name = unique("bench")
        self.client = client
        self.agent = client.agent(self.name)
        self.workers = []
        self._rig = rig
        self._address = address

    async def start(self, role, **options):
        settings = {"role": role, "address": self._address, "name": self.name, **options}
        self.workers.append(worker := self._rig.spawn("worker", json.dumps(settings)))
        await worker.wait_for("until ready", timeout=600)
        return worker

    async def run(self, prompt="rounds=1"):
        result = await self.agent.execute(prompt, timeout=600)
        assert result.output == "Done."

    async def records(self, topic):
        transport, found = connection_of(self.client).transport, []
        for number in range((await transport.describe([topic]))[topic].partitions):
            partition = TopicPartition(topic, number)
            await read_range(transport, partition, await transport.offsets(partition), found.append)
        return found


def cpu_seconds(*pids):
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def megabytes(pid):
    return psutil.Process(pid).memory_info().rss / 1e6


def percentiles(seconds):
    p99 = statistics.quantiles(seconds, n=100, method="inclusive")[98]
    return {"median_ms": 1000 * statistics.median(seconds), "p99_ms": 1000 * p99}


async def keep_busy(run, in_flight, seconds):
    """Keep this many runs going for this long, and return how long each took."""
    end, took = time.monotonic() + seconds, []

    async def one_after_another():
        while (began := time.monotonic()) < end:
            await run()
            took.append(time.monotonic() - began)

    await asyncio.gather(*(one_after_another() for _ in range(in_flight)))
    return took


async def repeat(run, count, in_flight):
    left = iter(range(count))

    async def one_after_another():
        for _ in left:
            await run()

    await asyncio.gather(*(one_after_another() for _ in range(in_flight)))
