"""Latency, throughput and CPU of one run: a model turn, a tool call and a second turn."""

import os
import statistics
import subprocess
import time
from contextlib import asynccontextmanager
from functools import partial

from pydantic_ai import Agent, Tool, direct
from pydantic_ai.messages import ModelRequest, ToolReturnPart
from pydantic_ai.models import ModelRequestParameters
from temporalio.client import Client as TemporalClient

from benchmarks.programs.work import INSTRUCTIONS, fetch, openai_model
from benchmarks.rig import cpu_seconds, keep_busy, percentiles
from harness import eventually, unique
from harness.isolation import AMBIENT, CACHE
from harness.names import free_port

IN_FLIGHT = 64
ROUNDS = 3
SECONDS = 5


@asynccontextmanager
async def floor(rig):
    parameters = ModelRequestParameters(function_tools=[Tool(fetch).tool_def])
    ask = partial(direct.model_request, openai_model(rig.url), model_request_parameters=parameters)

    async def run():
        prompt = ModelRequest.user_text_prompt("rounds=1", instructions=INSTRUCTIONS)
        [call] = (first := await ask([prompt])).tool_calls
        result = ToolReturnPart("fetch", await fetch(**call.args_as_dict()), call.tool_call_id)
        assert (await ask([prompt, first, ModelRequest([result])])).text == "Done."

    yield run, [os.getpid()]


@asynccontextmanager
async def in_process(rig):
    agent = Agent(openai_model(rig.url), instructions=INSTRUCTIONS, tools=[fetch])

    async def run():
        assert (await agent.run("rounds=1")).output == "Done."

    yield run, [os.getpid()]


@asynccontextmanager
async def calfkit(broker, rig):
    async with rig.mesh(getattr(rig, broker)) as mesh:
        workers = [await mesh.start("agent", url=rig.url), await mesh.start("tool")]
        yield mesh.run, [worker.pid for worker in workers]


def temporal_program():
    program = CACHE / "temporal/bin/temporal"
    if not program.exists():
        create = ["micromamba", "create", "--yes", "--override-channels", "--channel=conda-forge"]
        prefix = f"--prefix={program.parents[1]}"
        subprocess.run([*create, "--quiet", prefix, "temporalio-cli"], env=AMBIENT, check=True)
    return program


@asynccontextmanager
async def temporal(rig):
    port = free_port()
    address = f"127.0.0.1:{port}"
    options = "--headless", "--ip=127.0.0.1", f"--port={port}"
    server = rig.processes.spawn(temporal_program(), "server", "start-dev", *options)
    await eventually(lambda: server.has_printed(str(port)), 60)
    worker = rig.spawn("temporal", address, env={"ENDPOINT": rig.url})
    await worker.wait_for("ready")
    client = await TemporalClient.connect(address)

    async def run():
        named = {"id": unique("run"), "task_queue": "bench"}
        assert await client.execute_workflow("Run", "rounds=1", **named) == "Done."

    yield run, [worker.pid]
    worker.kill()
    server.kill()


CONTENDERS = {
    "floor": floor,
    "in_process": in_process,
    "kafka": partial(calfkit, "kafka"),
    "tansu": partial(calfkit, "tansu"),
    "temporal": temporal,
}


async def weigh(run, pids):
    await keep_busy(run, IN_FLIGHT, SECONDS)
    await keep_busy(run, 1, SECONDS)
    alone, rates, costs = [], [], []
    for _ in range(ROUNDS):
        alone += await keep_busy(run, 1, SECONDS)
        began, cpu = time.monotonic(), cpu_seconds(*pids)
        count = len(await keep_busy(run, IN_FLIGHT, SECONDS))
        rates.append(count / (time.monotonic() - began))
        costs.append(1000 * (cpu_seconds(*pids) - cpu) / count)
    return percentiles(alone) | {
        "timed_runs": len(alone),
        "runs_per_s": statistics.median(rates),
        "cpu_ms": statistics.median(costs),
    }


async def measure(rig):
    found = {}
    for name, contender in CONTENDERS.items():
        async with contender(rig) as (run, pids):
            found[name] = await weigh(run, pids)
    for ours in found["kafka"], found["tansu"]:
        ours["cpu_over_floor"] = ours["cpu_ms"] / found["floor"]["cpu_ms"]
        ours["median_over_temporal"] = ours["median_ms"] / found["temporal"]["median_ms"]
        ours["rate_over_temporal"] = ours["runs_per_s"] / found["temporal"]["runs_per_s"]
    return found
