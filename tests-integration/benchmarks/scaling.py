"""Slots and replicas, with a model that takes a second."""

import asyncio
import time

from benchmarks.rig import repeat

SLOW = "rounds=0 delay=1"
SLOTS = 16


async def most_in_flight(rig):
    async with rig.mesh(rig.kafka) as mesh:
        await mesh.start("agent", url=rig.url, max_workers=500)
        await repeat(lambda: mesh.run(SLOW), 4000, 1000)
    return int(rig.endpoint.output.split()[-1])


async def runs_per_second(mesh, seconds=15):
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
    for replicas in 1, 4:
        async with rig.mesh(rig.kafka) as mesh:
            for _ in range(replicas):
                await mesh.start("agent", url=rig.url, max_workers=SLOTS)
            rates[replicas] = await runs_per_second(mesh)
    rates["growth"] = rates[4] / rates[1]
    return {"runs_per_s_by_replicas": rates, "most_in_flight": await most_in_flight(rig)}
