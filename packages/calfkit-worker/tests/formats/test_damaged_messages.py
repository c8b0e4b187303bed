"""Seeded damage to the golden messages, as a faulty producer might do it."""

import logging
import random

import pytest
from pydantic import ValidationError

from calfkit import Agent, Client, NodeDef, ProvisioningConfig, Worker, agent_tool, consumer
from calfkit.testing import ScriptedModel, tool_call
from calfkit_core.formats import wire
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport
from harness import eventually
from harness.samples.damage import damaged


@pytest.mark.parametrize("seed", range(4))
def test_any_damaged_message_is_read_whole_or_refused_with_a_reason(seed, values):
    rng, messages, read, refused = random.Random(seed), values("message"), 0, 0
    for _ in range(1500):
        data = damaged(rng.choice(messages), rng)
        try:
            message = wire.decode(data)
        except ValueError as error:
            refused += 1
            assert not isinstance(error, ValidationError) and 0 < len(str(error)) <= 1000, data
            if stand_in := wire.unreadable_reply(data, str(error)):
                assert wire.decode(stand_in.encode()) == stand_in, data
        else:
            read += 1
            once = wire.decode(message.encode()).encode()
            assert wire.decode(once).encode() == once, data
    assert min(read, refused) > 100


@agent_tool
async def stock(item: str) -> str:
    return "3 left"


@consumer(subscribe_topics="news")
async def watcher(ctx):
    pass


class Echo(NodeDef):
    async def run(self, ctx):
        return ctx.payload


def shop():
    def respond(request):
        return "Done." if request.messages[-1].role == "tool" else tool_call("stock", item="kettle")

    model = ScriptedModel(respond)
    desk = Agent("desk", model_client=model, tools=[stock], subscribe_topics="news")
    return [desk, stock, watcher, Echo(node_id="echo", subscribe_topics="news")]


async def test_no_damaged_message_holds_up_a_partition_or_its_restore(values, caplog):
    def errors():
        return [record for record in caplog.records if record.levelno >= logging.ERROR]

    def is_caught_up():
        committed = {p: at for group in broker.groups.values() for p, at in group.offsets.items()}
        return errors() or all(committed.get((t, 0)) == broker.logs[t, 0].end for t in topics)

    rng, broker = random.Random(0), MemoryBroker()
    topics = ["news", "agent.desk.private.input", "agent.desk.private.return"]
    topics += ["tool.stock.input", "agent.echo.private.input"]
    messages = [message for message in values("message") if message["kind"] != "event"]
    provisioning = ProvisioningConfig(enabled=True, num_partitions=1)
    async with Client(MemoryTransport(broker), provisioning=provisioning) as client:
        async with Worker(client, shop(), max_workers=10):
            for number in range(600):
                ids = {"frame_id": f"frame-{number}", "call_id": f"call-{number}"}
                data = damaged(rng.choice(messages) | ids, rng)
                broker.append((rng.choice(topics), 0), b"order-7", data)
            await eventually(is_caught_up)
        assert not errors(), caplog.text
        async with Worker(client, shop()):
            assert (await client.agent("desk").execute("Any left?", timeout=30)).output == "Done."
