"""What it costs to list, find and trace runs in a large index."""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from functools import partial

from benchmarks.figures import show_columns
from benchmarks.load import repeat
from calfkit import Client
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from calfkit_core.formats.topics import RUN_INDEX
from harness.ck import CK
from harness.names import unique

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
    return time.monotonic() - began, cpu, megabytes


def cell(*tries):
    return "{:.1f} s, {:.1f} s of CPU, {:.0f} MB".format(
        *map(statistics.median, zip(*tries, strict=True))
    )


async def later_calls(client, sample, call):
    """Each call has a new row to read first."""
    transport, took = connection_of(client).transport, []
    await call()
    for number in range(21):
        for topic, rows in sample.items():
            await transport.send(
                topic, *copy_of(rows[0], 10**7 + number, time.time() - 1000, 10**9)
            )
        began = time.monotonic()
        await call()
        took.append(time.monotonic() - began)
    return f"{1000 * statistics.median(took):.0f} ms"


async def of_size(rig, sample, size):
    namespace, output = unique("index"), rig.folder / "output.json"
    where = "--host", rig.kafka.address, "--namespace", namespace
    async with Client.connect(rig.kafka.address, namespace=namespace) as client:
        await fill(client, sample, size)
        tries = [cold(output, "runs", "list", "--status", "failed", *where) for _ in range(3)]
        assert len(json.loads(output.read_text())) == FAILED
        later, oldest = partial(later_calls, client, sample), f"{1:036}"
        return {
            "A cold `ck runs list --status failed`": cell(*tries),
            "A cold `ck runs list`": cell(cold(output, "runs", "list", *where)),
            "A cold `ck trace` of the oldest run": cell(cold(output, "trace", oldest, *where)),
            "A client's later list of failed runs": await later(
                partial(client.runs.list, status="failed")
            ),
            "A client's later `list()`": await later(client.runs.list),
            "A client's later `get()`": await later(partial(client.runs.get, oldest)),
        }


async def measure(rig):
    async with rig.mesh(rig.kafka) as mesh:
        sample = await sample_rows(mesh)
    sizes = rig.size((10_000, 100_000), (1000,))
    show_columns("`run_index`", {f"{n:,} runs": await of_size(rig, sample, n) for n in sizes})
