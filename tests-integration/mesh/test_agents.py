"""Agents, tools and the directory on real brokers."""

import asyncio
import json
import random
from contextlib import AsyncExitStack

import pytest
from aiokafka import AIOKafkaConsumer

from calfkit import (
    Client,
    ClientTimeoutError,
    ControlPlaneConfig,
    Handoff,
    KTableReaderTuning,
    Messaging,
    StatelessAgent,
    Tools,
    Worker,
    agent_tool,
)
from calfkit.exceptions import MeshUnavailableError, MissingTopicsError
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import TopicPartition
from harness import eventually, unique
from harness.brokers.tansu import TansuBroker
from harness.names import free_port
from harness.provider import APIS, Provider, Reply, call

pytestmark = pytest.mark.slow_on_tansu


@pytest.fixture
def inbox():
    return unique("inbox")


@pytest.fixture
async def client(broker, inbox):
    async with Client.connect(broker.address, inbox_topic=inbox) as client:
        yield client


def constant(value):
    return agent_tool(lambda: value, name=unique("tool"))


def results(model):
    return [message.content for message in model.requests[-1].messages if message.role == "tool"]


async def records_by_topic(broker, opened, *names):
    """Read every topic that has one of these words in its name."""
    async with AIOKafkaConsumer(bootstrap_servers=broker.address) as lister:
        topics = [topic for topic in await lister.topics() if any(n in topic for n in names)]
    transport = await opened.connect(broker.address)
    found = {topic: [] for topic in topics}

    async def read(partition):
        offsets = await transport.offsets(partition)
        await read_range(transport, partition, offsets, found[partition.topic].append)

    described = (await transport.describe(topics)).items()
    await asyncio.gather(
        *(read(TopicPartition(t, n)) for t, info in described for n in range(info.partitions))
    )
    return found


def size_of(record):
    headers = sum(len(name) + len(value) for name, value in record.headers)
    return len(record.key or b"") + len(record.value or b"") + headers


async def test_three_providers_share_one_run_by_consult_and_handoff(client):
    add = agent_tool(lambda a, b: a + b, name=unique("add"))
    first, second, third = names = [unique(api) for api in APIS]
    script = [
        Reply("Adding.", [call(add.name, a=1, b=1)], reasoning="Hm."),
        call("message_agent", name=second, message="What is 2 + 2?"),
        call(add.name, a=2, b=2),
        "It is 4.",
        call("handoff_to_agent", name=third, message="Add them up."),
        call(add.name, a=2, b=4),
        "It is 6.",
    ]
    with Provider(script) as provider:
        async with AsyncExitStack() as stack:
            agents = [
                StatelessAgent(
                    name,
                    model_client=await stack.enter_async_context(provider.client(api)),
                    tools=[add],
                    peers=[Messaging(second), Handoff(third)] if name == first else [],
                )
                for name, api in zip(names, APIS, strict=True)
            ]
            await stack.enter_async_context(Worker(client, [*agents, add]))
            result = await client.agent(first).execute("Go.")
    assert (result.output, result.emitter_node_id) == ("It is 6.", third)
    assert result.usage.total_tokens == 7 * 15
    last = {request.api: request for request in provider.requests}
    assert [last[api].results for api in APIS] == [["2", "It is 4."], ["4"], ["6"]]
    assert f"[message_agent returned to {first}] It is 4." in last["anthropic"].text


async def test_forty_tool_rounds_cost_little_and_show_the_tool_no_conversation(
    broker, client, inbox, opened
):
    pages = [random.Random(number).randbytes(1000).hex() for number in range(40)]  # 2 kB each.
    read = agent_tool(lambda number: pages[number], name=unique("read"))
    turns = [call(read.name, number=number) for number in range(40)]
    with Provider([Reply("Private thought.", turns[:1]), *turns[1:], "Done."]) as provider:
        async with provider.client("responses") as model:  # Its messages are the longest.
            agent = StatelessAgent(unique("reader"), model_client=model, tools=[read])
            async with Worker(client, [agent, read]):
                await client.agent(agent.name).execute("Private prompt.")
    assert provider.requests[-1].results == pages

    topics = await records_by_topic(broker, opened, agent.name, read.name, inbox)
    sizes = {topic: sum(map(size_of, records)) for topic, records in topics.items()}
    print(f"\n{sum(sizes.values())} bytes on {broker.name}: {sizes}")
    assert len(sizes) == 8
    assert sum(sizes.values()) < 650_000
    calls, taps = (topics[f"tool.{read.name}.{end}"] for end in ("input", "output"))
    assert [json.loads(r.value)["body"]["args"]["number"] for r in calls] == list(range(40))
    assert len(taps) == 40
    for topic in (topic for topic in topics if read.name in topic):
        written = b"".join(record.value or b"" for record in topics[topic]).decode()
        assert "Private" not in written
        assert written.count(pages[0]) == topic.endswith(".output")


async def test_two_results_of_3_mib_in_one_turn_do_not_stop_the_run(client):
    big = agent_tool(lambda letter: letter * 3 * 2**20, name=unique("big"))
    model = ScriptedModel([[tool_call(big.name, letter=letter) for letter in "ab"], "Read both."])
    agent = StatelessAgent(unique("reader"), model_client=model, tools=[big])
    async with Worker(client, [agent, big]):
        result = await client.agent(agent.name).execute("Go.")
    assert (result.output, len(result.message_history)) == ("Read both.", 4)
    assert [(text[0], len(text)) for text in results(model)] == [("a", 3 << 20), ("b", 3 << 20)]


async def test_calls_made_before_a_tool_ever_started_are_served_in_order(client):
    served = []
    note = agent_tool(lambda number: served.append(number), name=unique("note"))
    model = ScriptedModel([[tool_call(note.name, number=n) for n in range(30)], "Done."])
    agent = StatelessAgent(unique("early"), model_client=model, tools=[note])
    async with Worker(client, [agent]):
        handle = await client.agent(agent.name).start("Go.")
        assert (await anext(handle.stream())).kind == "tool_call"
        async with Worker(client, [note], max_workers=8):
            assert (await handle.result()).output == "Done."
    assert served == list(range(30))


async def test_what_is_deployed_during_a_run_is_used_on_its_next_turn(client):
    tool, peer = constant("From the tool."), unique("peer")
    late = Worker(
        client, [tool, StatelessAgent(peer, model_client=ScriptedModel("From the peer."))]
    )

    async def deploy(request):
        await late.start()
        return ""

    async def retire(request):
        await late.stop()
        return ""

    calls = [tool_call(tool.name), tool_call("message_agent", name=peer, message="Hi.")]
    model = ScriptedModel([deploy, calls, retire, "Done."])
    discovering = {"tools": [Tools(discover=True)], "peers": [Messaging(discover=True)]}
    async with Worker(
        client, [StatelessAgent(name := unique("a"), model_client=model, **discovering)]
    ):
        try:
            await client.agent(name).execute("Go.")
        finally:
            await late.stop()
    assert results(model) == ["From the tool.", "From the peer."]
    seen = [
        (tool.name in r.tools, peer in r.tools["message_agent"].description) for r in model.requests
    ]
    assert seen == [(False, False), (True, True), (True, True), (False, False)]


async def test_a_node_is_listed_from_its_first_start_until_its_last_replica_stops(client):
    agent = StatelessAgent(unique("billing"), model_client=ScriptedModel("Hi."), description="Pay.")
    tuning = KTableReaderTuning(poll_timeout_ms=20, fetch_max_wait_ms=20)
    tuned = ControlPlaneConfig(reader_tuning=tuning)
    assert agent.name not in await client.mesh.get_agents()
    async with Worker(client, [agent]) as first:
        assert (await client.mesh.get_agents())[agent.name].description == "Pay."
        with pytest.raises((MissingTopicsError, ClientTimeoutError), match=f"mean '{agent.name}'"):
            await client.agent(agent.name.replace("ll", "l")).execute("Go.", timeout=0.1)
        async with Worker(client, [agent], control_plane=tuned):
            await first.stop()
            assert agent.name in await client.mesh.get_agents()
            assert (await client.agent(agent.name).execute("Go.")).output == "Hi."
    assert agent.name not in await client.mesh.get_agents()


async def test_heartbeats_keep_a_node_listed_until_its_process_is_killed(broker, client, processes):
    name = unique("mortal")
    process = await processes.start(f"""
import asyncio
from calfkit import Client, ControlPlaneConfig, Worker, agent_tool

async def main():
    tool = agent_tool(lambda: 1, name={name!r})
    config = ControlPlaneConfig(heartbeat_interval=0.2, stale_after=1.5)
    async with Worker(Client.connect({broker.address!r}), [tool], control_plane=config):
        print("ready", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
""")
    beats = set()

    async def is_listed():
        if info := (await client.mesh.get_tools()).get(name):
            beats.add(info.last_seen)
        return info is not None

    async def has_beaten_thrice():
        return await is_listed() and len(beats) >= 3

    async def is_hidden():
        return not await is_listed()

    await eventually(has_beaten_thrice)
    process.kill()
    await eventually(is_hidden)


async def test_the_directory_can_live_on_another_cluster(client, tmp_path):
    tool = constant("Found.")
    model = ScriptedModel([tool_call(tool.name), "Done."])
    agent = StatelessAgent(unique("finder"), model_client=model, tools=[Tools(tool.name)])
    with TansuBroker(tmp_path) as elsewhere:
        tuning = KTableReaderTuning(poll_timeout_ms=20, fetch_max_wait_ms=20)
        config = ControlPlaneConfig(bootstrap_servers=elsewhere.address, reader_tuning=tuning)
        async with Client.connect(elsewhere.address) as reader:
            assert await reader.mesh.get_agents() == {}
            async with Worker(client, [agent, tool], control_plane=config):
                await client.agent(agent.name).execute("Go.")
                assert list(await reader.mesh.get_agents()) == [agent.name]
                assert list(await reader.mesh.get_tools()) == [tool.name]
                assert agent.name not in await client.mesh.get_agents()
    assert results(model) == ["Found."]


async def test_a_directory_that_cannot_be_reached_is_an_error_and_not_empty(client):
    nowhere = f"127.0.0.1:{free_port()}"
    async with Client.connect(nowhere) as lost:
        with pytest.raises(MeshUnavailableError, match=nowhere):
            await lost.mesh.get_agents()
    config = ControlPlaneConfig(bootstrap_servers=nowhere)
    with pytest.raises(MeshUnavailableError, match=nowhere):
        await Worker(client, [constant(1)], control_plane=config).start()
