"""Contenders take turns in each round, so that a machine whose speed drifts favours none."""

import asyncio
import json
import statistics
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple

from benchmarks.figures import percentiles, show, spread
from benchmarks.load import cpu_seconds, keep_busy
from harness.names import free_port

IN_FLIGHT = 64


class Contender(NamedTuple):
    keep_busy: Callable
    workers: list[int]
    """The processes that run the agent and the tool."""


class Round(NamedTuple):
    alone: list[float]
    rate: float
    cpu_ms: float

    @property
    def median_ms(self):
        return 1000 * statistics.median(self.alone)


@asynccontextmanager
async def calfkit(broker, rig):
    async with rig.mesh(broker) as mesh:
        workers = [await mesh.start("agent", url=rig.url), await mesh.start("tool")]
        yield Contender(partial(keep_busy, mesh.run), [worker.pid for worker in workers])


@asynccontextmanager
async def in_process(name, rig, *arguments):
    port = free_port()
    program = rig.spawn("rivals.in_process", name, port, rig.url, *arguments)
    await program.wait_for("Taking load.", timeout=120)

    async def ask_for(*load):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(json.dumps(load).encode() + b"\n")
        took = await reader.read()
        writer.close()
        assert took, program.output
        return json.loads(took)

    yield Contender(ask_for, [program.pid])
    program.kill()


async def weigh(contender, seconds):
    alone = await contender.keep_busy(1, seconds)
    began, cpu = time.monotonic(), cpu_seconds(*contender.workers)
    count = len(await contender.keep_busy(IN_FLIGHT, seconds))
    took, used = time.monotonic() - began, cpu_seconds(*contender.workers) - cpu
    await asyncio.sleep(0.5)  # What it writes after its last answer must not slow the next.
    return Round(alone, count / took, 1000 * used / count)


async def alternate(rig, starters, rounds):
    """Give each contender's rounds, less a first one that warms it up."""
    await rig.warm_kafka()
    async with AsyncExitStack() as stack:
        contenders = {n: await stack.enter_async_context(s(rig)) for n, s in starters.items()}
        found = {name: [] for name in contenders}
        for number in range(1 + rig.size(rounds, 1)):
            for name in list(contenders)[:: -1 if number % 2 else 1]:
                found[name].append(await weigh(contenders[name], rig.size(2, 1)))
    return {name: each[1:] for name, each in found.items()}


def middle(rounds, figure):
    return statistics.median(getattr(each, figure) for each in rounds)


def show_rounds(title, found, ours):
    """Print each contender's figures, and how ours compared with it in the same rounds."""
    show(
        title,
        {
            name: percentiles([took for each in rounds for took in each.alone])
            | {
                "Runs/s": f"{middle(rounds, 'rate'):.0f}",
                "Worker CPU per run": f"{middle(rounds, 'cpu_ms'):.1f} ms",
            }
            for name, rounds in found.items()
        },
    )
    columns = {"Median": "median_ms", "Runs/s": "rate", "Worker CPU": "cpu_ms"}
    ratios = {
        name: {
            column: spread(
                getattr(our, figure) / getattr(their, figure)
                for our, their in zip(found[ours], rounds, strict=True)
            )
            for column, figure in columns.items()
        }
        for name, rounds in found.items()
        if name != ours
    }
    show(f"{ours}, as a multiple of", ratios)
