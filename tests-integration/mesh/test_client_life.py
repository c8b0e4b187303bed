"""A client whose event loop, topics or process do not last."""

import pytest

from calfkit import Client, StatelessAgent, Worker
from calfkit.provisioning import provision_topics, topics_for_nodes
from calfkit.testing import ScriptedModel
from calfkit_client.broker.transport import TopicPartition
from calfkit_client.client import connection_of
from harness import eventually, unique
from harness.brokers.other_systems import remove_records
from harness.control import Hold, output_of

MANY_LOOPS = """
import asyncio, gc, sys
from concurrent.futures import ThreadPoolExecutor
from calfkit import Client, ClientClosedError

client = Client.connect(sys.argv[1])
echo = client.agent(sys.argv[2])

def ask(prompt):
    return asyncio.run(echo.execute(prompt, timeout=60)).output

assert sys.argv[2] in asyncio.run(client.mesh.get_agents())
assert ask("one") == "one"
handle = asyncio.run(echo.start("two"))
assert asyncio.run(handle.result(timeout=60)).output == "two"
with ThreadPoolExecutor(2) as threads:
    assert list(threads.map(ask, ["three", "four"])) == ["three", "four"]
assert asyncio.run(client.approvals.list()) == []
asyncio.run(client.aclose())
try:
    ask("five")
except ClientClosedError:
    gc.collect()
    print(client.inbox_topic)
"""

IDLE = """
import asyncio, sys
from calfkit import Client

async def main():
    async with Client.connect(sys.argv[1], namespace=sys.argv[2]) as client, client.events():
        print(client.inbox_topic, "ready", flush=True)
        await asyncio.Event().wait()

asyncio.run(main())
"""


def echo(name, hold=None):
    def script(request):
        said = request.messages[-1].content
        return hold(said) if said == "Wait." else said

    return StatelessAgent(name, model_client=ScriptedModel(script))


async def is_gone(transport, topic):
    return not await transport.describe([topic])


async def test_one_client_serves_one_event_loop_after_another(broker, processes, opened):
    name, admin = unique("echo"), await opened.connect(broker.address)
    async with Client.connect(broker.address) as client, Worker(client, [echo(name)]):
        program = await processes.start(MANY_LOOPS, broker.address, name, ready=None)
        assert await program.wait() == 0
    [inbox] = program.output.splitlines()
    assert inbox.startswith("calf.inbox.")
    await eventually(lambda: is_gone(admin, inbox))


async def test_inbox_of_a_killed_client_is_removed(broker, processes, opened, monkeypatch):
    monkeypatch.setattr("calfkit_client.inbox.leases.RENEW_EVERY", 0)
    space, admin = unique("shop"), await opened.connect(broker.address)
    program = await processes.start(IDLE, broker.address, space)
    inbox = program.output.split()[0]
    program.kill()
    await program.wait()
    async with Client.connect(broker.address, namespace=space) as client:
        assert await connection_of(client).leases.remove_abandoned() == []
        assert not await is_gone(admin, inbox)
        assert len(await connection_of(client).leases.remove_abandoned(0)) == 1
    await eventually(lambda: is_gone(admin, inbox))


@pytest.mark.xdist_group("kafka")
async def test_runs_outlive_the_loss_of_their_start_and_their_inbox(
    kafka_broker, opened, monkeypatch
):
    monkeypatch.setattr("calfkit_client.connection.RENEW_EVERY", 0.2)
    hold, name, admin = Hold(), unique("echo"), await opened.connect(kafka_broker.address)
    agent, topic = echo(name, hold), f"agent.{name}.private.input"
    await provision_topics(kafka_broker.address, topics_for_nodes([agent]))

    async def is_made_anew(before):
        found = (await admin.describe([client.inbox_topic])).get(client.inbox_topic)
        return found and found.id != before.id

    async with Client.connect(kafka_broker.address) as client:
        handle = await client.agent(name).start("Wait.")
        for number in range(4):
            partition = TopicPartition(topic, number)
            await remove_records(kafka_broker, partition, (await admin.offsets(partition)).stop)
        async with Worker(client, [agent]):
            await hold.reached()
            [before] = (await admin.describe([client.inbox_topic])).values()
            await admin.delete(client.inbox_topic)
            await eventually(lambda: is_made_anew(before))
            hold.release()
            assert await output_of(handle) == "Wait."
            assert await output_of(await client.attach(handle.correlation_id)) == "Wait."
    assert hold.entered == 1
