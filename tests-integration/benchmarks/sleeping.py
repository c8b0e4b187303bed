"""What runs that sleep in a tool cost an idle worker, which hosts that tool and their agent."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from functools import partial

from benchmarks.restore import seconds_to_start
from benchmarks.rig import cpu_seconds, megabytes
from calfkit import FanoutConfig, FaultTypes
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.ids import derive_id
from calfkit_worker.store.fenced_log import FencedLog
from calfkit_worker.waits.lost_calls import CHECK_INTERVAL
from harness import eventually
from harness.control import fault_of

SLEEPING = 100_000
WATCHED_FOR = 65
"""Seconds, in which every periodic check is made."""
FIRST = "the-first-sleeper"


async def idle(worker):
    await asyncio.sleep(2 * CHECK_INTERVAL)  # The first check after a restore reads every frame.
    began, used = time.monotonic(), cpu_seconds(worker.pid)
    await asyncio.sleep(WATCHED_FOR)
    cores = (cpu_seconds(worker.pid) - used) / (time.monotonic() - began)
    return {
        "percent_of_a_core": 100 * cores,
        "megabytes": megabytes(worker.pid),
        "restore_s": seconds_to_start(worker),
    }


async def multiply(mesh):
    """Copy the first run's entries under new ids, which is far quicker than starting each run."""
    transport, journals = connection_of(mesh.client).transport, {}
    for kind in ("agent", "tool"):
        partition = TopicPartition(NodeTopics.of(kind, mesh.name).journal, 0)
        log = FencedLog(transport, partition, FanoutConfig(), BrokerRetry())
        with closing(sqlite3.connect(":memory:")) as scratch:
            journals[log] = [v for _, v in await log.claim("bench", scratch) if b'"entry"' in v]
    frames = {json.loads(value)["frame_id"] for values in journals.values() for value in values}
    assert len(frames) == 2
    for number in range(1, SLEEPING):
        ids = {FIRST: f"run-{number}"} | {frame: derive_id(frame, number) for frame in frames}
        for log, values in journals.items():
            for value in values:
                for old, new in ids.items():
                    value = value.replace(old.encode(), new.encode())
                log.add(value)
            if number % 1000 == 0 or number == SLEEPING - 1:
                await log.append()


async def measure(rig):
    async with rig.mesh(rig.kafka) as mesh:

        async def has_told_its_caller():
            journal = await mesh.records(NodeTopics.of("agent", mesh.name).journal)
            return any(b'"asleep"' in (record.value or b"") for record in journal)

        start = partial(mesh.start, "sleepers", provisioning={"num_partitions": 1})
        worker = await start()
        await mesh.agent.send("rounds=1", correlation_id=FIRST)
        await eventually(has_told_its_caller, 60)
        found = {1: await idle(worker)}
        await worker.stop()
        await multiply(mesh)
        found[SLEEPING] = await idle(await start())

        last = await mesh.client.attach(f"run-{SLEEPING - 1}")
        await last.cancel()
        assert (await fault_of(last)).error_type == FaultTypes.RUN_CANCELLED
    return found
