"""Conversations on Apache Kafka, with workers that are killed and a journal that is compacted."""

import asyncio
import json

import pytest

from calfkit import Client
from harness import eventually, unique
from harness.brokers.other_systems import add_partitions
from harness.control import records_in

pytestmark = pytest.mark.timeout(900)

CONVERSATIONS, TURNS = 200, 20
# The answer is every prompt that the model saw. Each third turn calls a tool first.
WORKER = """
import asyncio, json, sys
from calfkit import Agent, Client, ProvisioningConfig, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call

address, name, configs = sys.argv[1:]

async def look() -> str:
    return "found"

def respond(request):
    model.requests.clear()
    prompts = [m.content for m in request.messages if m.role == "user"]
    if len(prompts) % 3 == 0 and request.messages[-1].role == "user":
        return tool_call(tool.name)
    return " ".join(prompts)

model, tool = ScriptedModel(respond), agent_tool(look, name=name)
provisioning = ProvisioningConfig(topic_configs=json.loads(configs))
client = Client.connect(address, session_timeout_ms=6000, provisioning=provisioning)
worker = Worker(client, [Agent(name, model_client=model, tools=[tool]), tool], 32)
worker.after_startup(lambda ctx: print("ready"))
asyncio.run(worker.run())
"""


async def test_each_turn_sees_every_earlier_one_through_kills_and_rebalances(
    kafka_broker, processes
):
    name, handles = unique("desk"), {}

    def worker():
        return processes.start(WORKER, kafka_broker.address, name, "{}", timeout=120)

    async def talk(conversation):
        for turn in range(TURNS):
            chat = clients[turn % 2].agent(name).conversation(f"user-{conversation}")
            handles[conversation, turn] = await chat.start(f"{conversation}.{turn}")

    async def reach(turn):
        await handles[0, turn].result(timeout=300)

    first, second = await asyncio.gather(worker(), worker())
    async with Client.connect(kafka_broker.address) as a, Client.connect(kafka_broker.address) as b:
        clients = a, b
        sending = asyncio.gather(*map(talk, range(CONVERSATIONS)))
        await eventually(lambda: (0, 2) in handles, 120)
        await reach(2)
        first.kill()
        await add_partitions(kafka_broker, [f"agent.{name}.private.input"], 6)
        third = await worker()
        await sending
        await reach(8)
        second.kill()
        await reach(12)
        await worker()
        await reach(15)
        third.kill()

        for conversation in range(CONVERSATIONS):
            prompts = [f"{conversation}.{turn}" for turn in range(TURNS)]
            answers = [" ".join(prompts[: turn + 1]) for turn in range(TURNS)]
            results = [await handles[conversation, t].result(timeout=300) for t in range(TURNS)]
            assert [result.output for result in results] == answers
        async with Client.connect(kafka_broker.address) as newcomer:
            for conversation in range(CONVERSATIONS):
                chat = newcomer.agent(name).conversation(f"user-{conversation}")
                messages = (await chat.history(timeout=60)).to_messages()
                sent = [message.content for message in messages if message.role == "user"]
                assert sent == [f"{conversation}.{turn}" for turn in range(TURNS)]
                assert len(messages) == 2 * (TURNS + TURNS // 3)


async def test_after_compaction_no_segment_of_the_journal_has_what_was_erased(
    kafka_broker, processes
):
    name, secret, spared = unique("desk"), unique("secret"), unique("spared")
    soon = {"segment.ms": "1000", "min.compaction.lag.ms": "0", "max.compaction.lag.ms": "2000"}
    configs = json.dumps(soon | {"file.delete.delay.ms": "0"})

    def on_disk():
        files = list((kafka_broker.folder / "data").glob(f"calf.journal.{name}-*/*.log*"))
        return b"".join(file.read_bytes() for file in files if file.exists())

    async def is_gone():
        await asyncio.sleep(1)
        await chat.history(timeout=60)  # It writes, as an idle worker does after 15 minutes.
        records = await records_in(client, f"calf.journal.{name}")
        return not any(secret.encode() in (r.value or b"") for r in records)

    worker = await processes.start(WORKER, kafka_broker.address, name, configs)
    async with Client.connect(kafka_broker.address) as client:
        chat, other = (client.agent(name).conversation(who) for who in ("ada", "bob"))
        for _ in range(4):
            await asyncio.gather(chat.execute(secret), other.execute(spared))
        assert secret.encode() in on_disk()
        await chat.erase(timeout=60)
        worker.kill()
        await processes.start(WORKER, kafka_broker.address, name, configs)
        await eventually(is_gone, 120)
        await eventually(lambda: secret.encode() not in on_disk(), 120)
        assert spared.encode() in on_disk()
        assert (await chat.execute("Hello.", timeout=60)).output == "Hello."
