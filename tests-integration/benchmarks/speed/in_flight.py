"""How many calls to a model of one second a worker keeps in flight.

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

SLOW = "rounds=0 delay=1"
SLOTS = 500
CALLS = 3000


def times_asked(process):
    return [float(at) for at in re.findall(r"Asked at (\S+)\n", process.output)]


def figures(asked, cpu):
    most = max(number - bisect_right(asked, at - 1) for number, at in enumerate(asked, 1))
    mean = (len(asked) - SLOTS) / (asked[-1] - asked[SLOTS - 1])
    per_call = f"{1000 * cpu / len(asked):.1f} ms"
    return {"Most in flight": most, "On average": f"{mean:.0f}", "CPU per call": per_call}


async def worker(rig, count, url=None, endpoint=None):
    async with rig.mesh(rig.kafka) as mesh:
        await (await mesh.start("agent")).stop()  # It makes the topics.
        await repeat(lambda: mesh.agent.send(SLOW), count, 64)
        process = await mesh.start("agent", url=url, max_workers=SLOTS)
        before = cpu_seconds(process.pid)
        async with asyncio.timeout(300):
            while len(asked := times_asked(endpoint or process)) < count:  # noqa: ASYNC110
                await asyncio.sleep(1)
        await asyncio.sleep(1.5)
        return figures(asked, cpu_seconds(process.pid) - before)


async def bare_requests(count, url, endpoint):
    model, prompt = openai_model(url), ModelRequest.user_text_prompt(SLOW)
    before = time.process_time()
    await repeat(lambda: direct.model_request(model, [prompt]), count, SLOTS)
    return figures(times_asked(endpoint), time.process_time() - before)


async def measure(rig):
    await rig.warm_kafka()
    count = rig.size(CALLS, 1500)
    rows = {
        "A worker, whose model only sleeps": await worker(rig, count),
        "A worker, through OpenAI's SDK": await worker(rig, count, *await rig.start_endpoint()),
        "That SDK with no Calfkit": await bare_requests(count, *await rig.start_endpoint()),
    }
    show("`in_flight`", rows)
