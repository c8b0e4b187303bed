"""One client in several event loops and processes."""

import asyncio
import os

import pytest

from calfkit import (
    Client,
    ClientClosedError,
    FaultTypes,
    ProvisioningConfig,
    StatelessAgent,
    Worker,
)
from calfkit.testing import ScriptedModel
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport
from harness.control import fault_of, neighbour, output_of


@pytest.fixture
def broker():
    return MemoryBroker()


@pytest.fixture
def client(broker):
    return Client(MemoryTransport(broker), provisioning=ProvisioningConfig(enabled=True))


def desk():
    return StatelessAgent("desk", model_client=ScriptedModel(lambda request: "Done."))


async def served(client, work):
    async with Worker(client, [desk()]):
        return await work


def test_handles_of_one_loop_work_in_the_next(broker, client):
    kept, cancelled = (asyncio.run(client.agent("desk").start("Go")) for _ in range(2))
    asyncio.run(cancelled.cancel())
    assert asyncio.run(served(client, output_of(kept))) == "Done."
    assert asyncio.run(served(client, fault_of(cancelled))).error_type == FaultTypes.RUN_CANCELLED
    asyncio.run(client.aclose())
    assert client.inbox_topic not in broker.specs
    assert asyncio.run(output_of(kept)) == "Done."
    with pytest.raises(ClientClosedError):
        asyncio.run(client.agent("desk").start("Go"))


def test_deadline_holds_in_the_next_loop(client, monkeypatch):
    monkeypatch.setattr("calfkit_client.inbox.feed._DEADLINE_GRACE", 0)
    handle = asyncio.run(client.agent("desk").start("Go", deadline=0.01))
    assert asyncio.run(fault_of(handle)).error_type == FaultTypes.DEADLINE_EXCEEDED


def test_result_that_came_while_the_loop_stood_still_beats_the_deadline(client, monkeypatch):
    async def answer_elsewhere():
        async with neighbour(client, inbox_topic=client.inbox_topic) as other:
            await served(other, output_of(await other.attach(handle.correlation_id)))

    with asyncio.Runner() as runner:
        handle = runner.run(client.agent("desk").start("Go", deadline=600))
        asyncio.run(answer_elsewhere())
        loop = runner.get_loop()
        monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + 3600)
        monkeypatch.setattr(MemoryTransport, "travel", lambda self: asyncio.sleep(0.01))
        assert runner.run(output_of(handle)) == "Done."


def test_loop_that_ends_leaves_no_reader(broker, client):
    for _ in range(3):
        asyncio.run(client.attach("run"))
        asyncio.run(client.cancel("run"))
        asyncio.run(client.approvals.list())
        assert broker.on_topic_change == []


async def test_client_that_only_configures_a_worker_needs_no_closing(client):
    before = asyncio.all_tasks()
    await served(client, asyncio.sleep(0))
    assert asyncio.all_tasks() == before


@pytest.mark.parametrize("inbox", [None, "web"])
def test_forked_process_shares_only_a_named_inbox(broker, monkeypatch, inbox):
    client = Client(MemoryTransport(broker), inbox_topic=inbox)
    asyncio.run(client.attach("run"))
    parents = client.inbox_topic
    child = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child)
    asyncio.run(client.attach("run"))
    asyncio.run(client.aclose())
    assert (client.inbox_topic == parents) == bool(inbox)
    assert parents in broker.specs
