from contextlib import asynccontextmanager

import pytest

from calfkit import Agent, Client, ProvisioningConfig, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from calfkit_worker.contract.node import node_of
from calfkit_worker.runtime import host
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport


@pytest.fixture
def broker():
    return MemoryBroker()


@pytest.fixture
async def client(broker):
    provisioning = ProvisioningConfig(enabled=True, num_partitions=1)
    async with Client(MemoryTransport(broker), provisioning=provisioning) as client:
        yield client


@pytest.fixture
def live(broker):
    """Gives what compaction would leave of a topic."""

    def live(topic):
        latest = {record.key: record.value for record in broker.logs[topic, 0].records}
        return {key: value for key, value in latest.items() if value is not None}

    return live


@pytest.fixture
def keys():
    """The idempotency keys that `pay` was run with."""
    return []


@pytest.fixture
def desk(keys):
    """Makes an agent that pays `rounds` times and then answers, and its tool."""

    def desk(rounds=1, receipt="paid", **options):
        @agent_tool(repeat_safe=False)
        async def pay(ctx) -> str:
            keys.append(ctx.idempotency_key)
            return receipt

        def respond(request):
            model.requests.clear()
            paid = sum(message.role == "tool" for message in request.messages)
            return tool_call("pay") if paid < rounds else "Done."

        model = ScriptedModel(respond)
        return [Agent("desk", model_client=model, tools=[pay], **options), pay]

    return desk


@pytest.fixture
def doomed(broker, client, monkeypatch):
    """Serves nodes until the block ends, and leaves their journals as a SIGKILL would."""

    @asynccontextmanager
    async def doomed(nodes, **options):
        journals = {node_of(node).topics.journal for node in nodes}
        with monkeypatch.context() as patch:
            patch.setattr(host, "DRAIN_SECONDS", 0)
            async with Worker(client, nodes, **options):
                yield
                ends = {p: log.end for p, log in broker.logs.items() if p.topic in journals}
        for partition, end in ends.items():
            log = broker.logs[partition]
            log.records[:], log.end = [r for r in log.records if r.offset < end], end

    return doomed
