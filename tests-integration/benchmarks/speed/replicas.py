"""How the rate grows with replicas, when each is held back by its slots."""

import asyncio
import time

from benchmarks.figures import show
from benchmarks.load import repeat

SLOW = "rounds=0 delay=1"
SLOTS = 16


async def runs_per_second(mesh, seconds):
    finished = 0

    async def run():
        nonlocal finished
        await mesh.run(SLOW)
        finished += 1

    load = asyncio.create_task(repeat(run, 10**6, 16 * SLOTS))
    await asyncio.sleep(5)
    began, before = time.monotonic(), finished
    await asyncio.sleep(seconds)
    load.cancel()
    return (finished - before) / (time.monotonic() - began)


async def measure(rig):
    rates = {}
    for replicas in 1, rig.size(4, 2):
        async with rig.mesh(rig.kafka) as mesh:
            for _ in range(replicas):
                await mesh.start("agent", url=rig.url, max_workers=SLOTS)
            rates[replicas] = f"{await runs_per_second(mesh, rig.size(15, 3)):.1f}"
    show("`replicas`", {f"Runs/s with a 1 s model and `max_workers={SLOTS}`": rates})
