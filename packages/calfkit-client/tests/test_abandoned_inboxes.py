import pytest

from calfkit import StatelessAgent
from calfkit.testing import MemoryMesh, ScriptedModel
from calfkit_client.client import connection_of
from harness.control import neighbour, records_in


@pytest.fixture
async def mesh(monkeypatch):
    monkeypatch.setattr("calfkit_client.connection.RENEW_EVERY", 0.01)
    monkeypatch.setattr("calfkit_client.inbox.leases.RENEW_EVERY", 0.1)
    agent = StatelessAgent("desk", model_client=ScriptedModel(lambda request: "Done."))
    async with MemoryMesh(agent, namespace="shop") as client:
        yield client


async def used(mesh, **options):
    client = neighbour(mesh, **options)
    await client.agent("desk").execute("Go", timeout=30)
    return client


async def killed(mesh, **options):
    client = await used(mesh, **options)
    await connection_of(client).close()  # It goes silent, and tidies nothing.
    return client


async def test_only_the_inbox_of_a_client_that_has_been_silent_is_removed(mesh):
    broker, leases = connection_of(mesh).broker.broker, connection_of(mesh).leases
    dead, named = await killed(mesh), await killed(mesh, inbox_topic="web")
    async with await used(mesh) as idle:
        assert await leases.remove_abandoned() == []
        broker.now = lambda now=broker.now: now() + 601
        removed = await leases.remove_abandoned()
        assert list(map(connection_of(mesh).namespace.topic, removed)) == [dead.inbox_topic]
        kept = [client.inbox_topic in broker.specs for client in (dead, named, idle)]
        assert kept == [False, True, True]
        assert await leases.remove_abandoned(0) == []


async def test_client_that_closes_leaves_no_lease(mesh):
    await (await used(mesh)).aclose()
    latest = {record.key: record.value for record in await records_in(mesh, "calf.inboxes")}
    assert list(latest.values()) == [None]
