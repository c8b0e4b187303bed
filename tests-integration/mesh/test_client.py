import asyncio
import socket

import pytest
from aiokafka.errors import MessageSizeTooLargeError

from calfkit import Client, StatelessAgent, Worker
from calfkit.exceptions import MeshUnavailableError, MissingTopicsError
from calfkit.testing import ScriptedModel
from calfkit_client.client import connection_of
from harness import eventually, unique

HEALTHY = """
import asyncio, logging, sys, warnings
from calfkit import Client, StatelessAgent, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call

address, name = sys.argv[1:]
warnings.simplefilter("default")
logging.basicConfig(level=logging.INFO, format="LOG %(levelname)s %(name)s %(message)s")

@agent_tool(name=name)
def add(a: int, b: int) -> int:
    return a + b

def script(request):
    return tool_call(name, a=1, b=2) if len(request.messages) == 1 else "It is 3."

async def main():
    agent = StatelessAgent(name, model_client=ScriptedModel(script), tools=[add])
    async with Client.connect(address) as client, Worker(client, [agent, add]):
        await client.agent(name).execute("?")
        print("begin")
        for _ in range(20):
            await client.agent(name).execute("?")
        print("end")

asyncio.run(main())
"""


def echo(name):
    model = ScriptedModel(lambda request: request.messages[-1].content)
    return StatelessAgent(name, model_client=model)


async def test_healthy_runs_print_no_warning_and_no_line_per_record(broker, processes):
    program = await processes.start(HEALTHY, broker.address, unique("quiet"), ready=None)
    assert await program.wait() == 0
    assert "begin\nend\n" in program.output
    others = [line for line in program.output.splitlines() if not line.startswith("LOG INFO")]
    assert others == ["begin", "end"]


async def test_unreachable_broker_is_named_on_first_use():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        async with Client.connect(address) as client:
            with pytest.raises(MeshUnavailableError, match=rf"{address}.*ck dev"):
                await client.agent("billing").execute("?")
            with pytest.raises(MeshUnavailableError, match=address):
                await Worker(client, [echo("billing")]).start()


@pytest.mark.xdist_group("kafka")
async def test_missing_topic_is_named_with_how_to_create_it(kafka_broker):
    topic = unique("absent")
    async with Client.connect(kafka_broker.address) as client:
        with pytest.raises(MissingTopicsError, match=rf"{topic}.*[Pp]rovision"):
            await client.agent(topic=topic).execute("?")


async def test_large_prompt_passes_and_an_oversized_one_names_the_setting(broker):
    name, large = unique("echo"), "x" * 1_500_000
    client = Client.connect(broker.address, max_message_bytes=5 * 2**20)
    async with client, Worker(client, [echo(name)]):
        with pytest.raises(MessageSizeTooLargeError, match="max_message_bytes"):
            await client.agent(name).execute("x" * 6_000_000)
        assert (await client.agent(name).execute(large)).output == large


@pytest.mark.parametrize("named", [False, True])
async def test_only_an_ephemeral_inbox_is_deleted_on_close(broker, opened, named):
    name, admin = unique("echo"), await opened.connect(broker.address)
    client = Client.connect(broker.address, inbox_topic=unique("inbox") if named else None)
    inbox = connection_of(client).inbox.topic
    async with client, Worker(client, [echo(name)]):
        await client.agent(name).execute("?")
        assert await admin.describe([inbox])

    async def settled():
        return bool(await admin.describe([inbox])) == named

    await eventually(settled)


async def test_clients_on_one_inbox_see_each_others_runs(broker):
    name, inbox = unique("echo"), unique("inbox")
    async with (
        Client.connect(broker.address, inbox_topic=inbox) as sender,
        Client.connect(broker.address, inbox_topic=inbox) as watcher,
        Worker(sender, [echo(name)]),
        watcher.events() as events,
    ):
        sent = await sender.agent(name).send("Hello")
        seen = await asyncio.wait_for(anext(events), 60)
    assert (seen.correlation_id, seen.output) == (sent.correlation_id, "Hello")
