"""The servers and workers that a benchmark starts."""

import json
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property
from pathlib import Path

from benchmarks.load import cpu_seconds, keep_busy
from calfkit import Client
from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from harness.brokers.tansu import TansuBroker
from harness.kafka import KafkaBroker
from harness.names import free_port, unique
from harness.processes import Processes


class Rig(AsyncExitStack):
    """Each broker starts when it is first used. Everything ends on leaving."""

    def __init__(self, folder, *, is_small, plot):
        super().__init__()
        self.plot = plot
        self._is_small = is_small
        self._is_warm = False
        self.folder = folder
        self.processes = self.enter_context(Processes(folder))

    async def __aenter__(self):
        self.url, _ = await self.start_endpoint()
        return self

    def size(self, full, small):
        return small if self._is_small else full

    async def warm_kafka(self):
        """The JVM compiles the broker's code only once it has run for a while."""
        if not (self._is_warm or self._is_small):
            async with self.mesh(self.kafka) as mesh:
                await mesh.start("both")
                await keep_busy(mesh.run, 4, 120)
        self._is_warm = True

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
    async def mesh(self, broker, *, apart=False):
        """With `apart`, it leaves nothing in the tables that later parts read."""
        where = {"address": broker.address, "namespace": unique("bench") if apart else None}
        async with Client.connect(broker.address, namespace=where["namespace"]) as client:
            mesh = Mesh(self, where, client)
            try:
                yield mesh
            finally:
                for worker in mesh.workers:
                    worker.kill()


class Mesh:
    """A client of an agent and a tool that have new names."""

    def __init__(self, rig, where, client):
        self.name = unique("bench")
        self.where = where
        self.client = client
        self.agent = client.agent(self.name)
        self.workers = []
        self._rig = rig

    async def start(self, role, **options):
        settings = {"role": role, "name": self.name, **self.where, **options}
        self.workers.append(worker := self._rig.spawn("worker", json.dumps(settings)))
        await worker.wait_for("Serving.", timeout=600)
        return worker

    async def restart(self, role, **options):
        """Start a worker, and weigh it when it has answered a new run."""
        began = time.monotonic()
        worker = await self.start(role, **options)
        await self.run("rounds=0")
        return worker, {
            "From its launch to a new run's answer": f"{time.monotonic() - began:.1f} s",
            "Its CPU until then": f"{cpu_seconds(worker.pid):.1f} s",
        }

    async def run(self, prompt="rounds=1"):
        result = await self.agent.execute(prompt, timeout=600)
        assert result.output == "Done."

    async def records(self, topic):
        transport, found = connection_of(self.client).transport, []
        for number in range((await transport.describe([topic]))[topic].partitions):
            partition = TopicPartition(topic, number)
            await read_range(transport, partition, await transport.offsets(partition), found.append)
        return found
