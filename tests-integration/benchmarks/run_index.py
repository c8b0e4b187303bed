"""What it costs to list, find and trace runs in a large index."""

import asyncio
import json
import statistics
import subprocess
import sys
import time

from benchmarks.rig import repeat
from calfkit import Client
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from calfkit_core.formats.topics import RUN_INDEX
from harness.ck import CK
from harness.names import unique

SIZES = (10_000, 100_000)
FAILED = 50
"""Too few to fill a page, so that a list of them has to read every run's end."""
ROWS_AT_ONCE = 10
APART = 1e-4


async def sample_rows(mesh):
    """Give the rows of one real run."""
    await mesh.start("agent")
    await mesh.start("tool")
    await mesh.run()
    run = (await mesh.agent.execute("rounds=1")).correlation_id
    found = {topic: await mesh.records(topic) for topic in RUN_INDEX}
    for worker in mesh.workers:
        await worker.stop()
    return {t: [json.loads(r.value) for r in found[t] if r.key == run.encode()] for t in found}


def copy_of(row, number, began, size):
    run = f"{number:036}"
    row = row | {"correlation_id": run, "start": row["start"] | {"at": began + number * APART}}
    if "end" in row and number % (size // FAILED) == 0:
        row["end"] = {"status": "failed", "error_type": "calf.exception", "error_message": "Down."}
    return run.encode(), json.dumps(row, separators=(",", ":")).encode()


async def fill(client, sample, size):
    connection = connection_of(client)
    await connection.transport.start()
    await connection.topics.require(RUN_INDEX)
    began = time.time() - size * APART

    async def write(topic, firsts):
        numbers = range(first := next(firsts), first + ROWS_AT_ONCE)
        rows = [copy_of(row, n, began, size) for n in numbers for row in sample[topic]]
        await connection.transport.append(TopicPartition(topic, 0), rows)

    async def write_all(topic):
        firsts = iter(range(0, size, ROWS_AT_ONCE))
        await repeat(lambda: write(topic, firsts), size // ROWS_AT_ONCE, 1)

    await asyncio.gather(*map(write_all, RUN_INDEX))


def cold(output, *arguments):
    """Run `ck`. A process's peak memory starts from its parent's, so a small one starts it."""
    weigh = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[2:], stdout=open(sys.argv[1], 'w'), check=True)\n"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)"
    )
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-S", "-c", weigh, output, CK, *arguments, "--json"],
        stdout=subprocess.PIPE,
        check=True,
    )
    cpu, megabytes = map(float, done.stdout.split())
    return {"seconds": time.monotonic() - began, "cpu_s": cpu, "megabytes": megabytes}


async def later_calls(client, sample, call):
    """Each call has a new row to read first."""
    transport, took = connection_of(client).transport, []
    await call()
    cpu = time.process_time()
    for number in range(21):
        for topic, rows in sample.items():
            await transport.send(
                topic, *copy_of(rows[0], 10**7 + number, time.time() - 1000, 10**9)
            )
        began = time.monotonic()
        await call()
        took.append(time.monotonic() - began)
    return {"ms": 1000 * statistics.median(took), "cpu_ms": 1000 * (time.process_time() - cpu) / 21}


async def of_size(rig, sample, size):
    namespace, output = unique("index"), rig.folder / "output.json"
    where = "--host", rig.kafka.address, "--namespace", namespace
    async with Client.connect(rig.kafka.address, namespace=namespace) as client:
        await fill(client, sample, size)
        tries = [cold(output, "runs", "list", "--status", "failed", *where) for _ in range(3)]
        assert len(json.loads(output.read_text())) == FAILED
        found = {"cold_failed": {k: statistics.median(t[k] for t in tries) for k in tries[0]}}
        found["later_failed"] = await later_calls(
            client, sample, lambda: client.runs.list(status="failed")
        )
        if size == SIZES[-1]:
            found["cold_newest"] = cold(output, "runs", "list", *where)
            found["cold_trace_of_oldest"] = cold(output, "trace", f"{1:036}", *where)
            found["later_newest"] = await later_calls(client, sample, client.runs.list)
            found["later_get"] = await later_calls(
                client, sample, lambda: client.runs.get(f"{1:036}")
            )
    return found


async def measure(rig):
    async with rig.mesh(rig.kafka) as mesh:
        sample = await sample_rows(mesh)
    found = {size: await of_size(rig, sample, size) for size in SIZES}
    small, large = (found[size]["cold_failed"] for size in SIZES)
    return found | {"growth": {name: large[name] / small[name] for name in small}}
