"""How many calls to a slow model a worker keeps in flight.

The runs are sent before it starts, and nobody reads their answers, so it shares the cores only with
the broker and the endpoint.
"""

import asyncio
import re
import time
from bisect import bisect_right

from pydantic_ai import direct
from pydantic_ai.messages import ModelRequest

from benchmarks.figures import show
from benchmarks.load import cpu_seconds, repeat
from benchmarks.programs.work import openai_model

SLOTS = 500
CALLS = 2500


def times_asked(process):
    return [float(at) for at in re.findall(r"Asked at (\S+)\n", process.output)]


def figures(asked, cpu, seconds):
    most = max(number - bisect_right(asked, at - seconds) for number, at in enumerate(asked, 1))
    mean = seconds * (len(asked) - SLOTS) / (asked[-1] - asked[SLOTS - 1])
    per_call = f"{1000 * cpu / len(asked):.1f} ms"
    return {"Most in flight": most, "On average": f"{mean:.0f}", "CPU per call": per_call}


async def worker(rig, count, seconds, url=None, endpoint=None):
    async with rig.mesh(rig.kafka) as mesh:
        await (await mesh.start("agent")).stop()  # It makes the topics.
        await repeat(lambda: mesh.agent.send(f"rounds=0 delay={seconds}"), count, 64)
        process = await mesh.start("agent", url=url, max_workers=SLOTS)
        before = cpu_seconds(process.pid)
        async with asyncio.timeout(300):
            while len(asked := times_asked(endpoint or process)) < count:  # noqa: ASYNC110
                await asyncio.sleep(1)
        await asyncio.sleep(seconds + 0.5)
        return figures(asked, cpu_seconds(process.pid) - before, seconds)


async def bare_requests(count, url, endpoint):
    model, prompt = openai_model(url), ModelRequest.user_text_prompt("rounds=0 delay=1")
    before = time.process_time()
    await repeat(lambda: direct.model_request(model, [prompt]), count, SLOTS)
    return figures(times_asked(endpoint), time.process_time() - before, 1)


async def measure(rig):
    await rig.warm_kafka()
    count, start = rig.size(CALLS, 600), rig.start_endpoint
    rows = {
        "A worker, with a model that only sleeps for 1 s": await worker(rig, count, 1),
        "A worker, with OpenAI's SDK and a 1 s model": await worker(rig, count, 1, *await start()),
        "That SDK alone, with no Calfkit": await bare_requests(count, *await start()),
        "A worker, with that SDK and a 3 s model": await worker(rig, count, 3, *await start()),
    }
    show("`in_flight`", rows)
