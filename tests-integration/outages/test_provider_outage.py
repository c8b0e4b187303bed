"""A minute of 429s, with default settings and a SIGKILL in the middle."""

import asyncio
import time
from collections import Counter

import pytest

from calfkit import Client
from calfkit_client.broker.transport import TopicSpec
from calfkit_client.client import connection_of
from harness import eventually
from harness.control import produce
from harness.kafka import KafkaBroker
from harness.provider import Failure, Provider, call

RUNS, SECONDS, MAX_WORKERS = 1000, 60, 16

WORKER = f"""
import asyncio, sys
from calfkit import Agent, Client, OpenAIModelClient, Worker, agent_tool
from calfkit.testing import ScriptedModel

@agent_tool
async def refund(order: str) -> str:
    with open("refunds", "a") as ledger:
        print(order, file=ledger)
    return "Paid."

async def main(address):
    triage = Agent(
        "triage",
        model_client=OpenAIModelClient("gpt-4.1"),
        tools=[refund],
        subscribe_topics="orders",
        prompt_from=lambda record: record.text(),
    )
    desk = Agent("desk", model_client=ScriptedModel(lambda request: "Hello."))
    async with Client.connect(address) as client:
        worker = Worker(client, [triage, desk, refund], {MAX_WORKERS})
        worker.after_startup(lambda ctx: print("ready"))
        await worker.run()

asyncio.run(main(sys.argv[1]))
"""


@pytest.mark.timeout(900)
async def test_a_thousand_triggered_runs_ride_out_a_minute_of_429s(tmp_path, processes):
    served, refused = [], []

    def respond(request):
        if len(served) >= 200 and time.monotonic() < (refused or [time.monotonic()])[0] + SECONDS:
            refused.append(time.monotonic())
            return Failure(429, headers={})
        served.append(request)
        return "Done." if request.results else call("refund", order=request.prompt)

    async def have_all_completed():
        return len(await client.runs.list("triage", "completed", limit=None)) == RUNS

    async def greet_for(seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            assert (await client.agent("desk").execute("Hi.", timeout=20)).output == "Hello."
            await asyncio.sleep(1)

    with KafkaBroker(tmp_path / "kafka") as broker, Provider(respond) as provider:
        async with Client.connect(broker.address) as client:
            transport = connection_of(client).transport
            await transport.start()
            await transport.create([TopicSpec("orders", 4, 1, {})], 30_000)
            worker = await processes.start(WORKER, broker.address, env=provider.env)
            await asyncio.gather(
                *(produce(client, "orders", b"%d" % n, b"%d" % n) for n in range(RUNS))
            )
            await eventually(lambda: refused, 120)
            await greet_for(SECONDS / 2)
            worker.kill()
            await processes.start(WORKER, broker.address, env=provider.env, timeout=120)
            await greet_for(max(refused[0] + SECONDS - time.monotonic(), 1))
            await eventually(have_all_completed, 600)
    refunds = Counter((processes.folder / "refunds").read_text().split())
    print(f"{len(refused)} requests were refused, and {len(served)} served.")
    assert refunds == Counter(map(str, range(RUNS)))
    assert len(served) == 2 * RUNS
    assert len(refused) <= 2 * MAX_WORKERS + 30
