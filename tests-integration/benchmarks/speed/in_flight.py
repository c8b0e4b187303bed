"""Slots and replicas, with a model that takes a second."""

import asyncio
import time

from pydantic_ai import direct
from pydantic_ai.messages import ModelRequest

from benchmarks.load import repeat
from benchmarks.programs.work import openai_model

SLOW = "rounds=0 delay=1"
SLOTS = 16


async def most_in_flight(rig, delay):
    url, endpoint = await rig.start_endpoint()
    async with rig.mesh(rig.kafka) as mesh:
        await mesh.start("agent", url=url, max_workers=500)
        await repeat(lambda: mesh.run(f"rounds=0 delay={delay}"), 2000, 1000)
    return int(endpoint.output.split()[-1])


async def most_in_flight_without_calfkit(rig):
    url, endpoint = await rig.start_endpoint()
    model, prompt = openai_model(url), ModelRequest.user_text_prompt(SLOW)
    await repeat(lambda: direct.model_request(model, [prompt]), 2000, 500)
    return int(endpoint.output.split()[-1])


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
    most = {f"{delay}_s": await most_in_flight(rig, delay) for delay in (1, 3)}
    most["1_s_without_calfkit"] = await most_in_flight_without_calfkit(rig)
    return {"runs_per_s_by_replicas": rates, "most_in_flight": most}
