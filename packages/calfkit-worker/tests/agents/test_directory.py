"""Who is online, as clients and agents see it."""

from datetime import UTC, datetime

import pytest

from calfkit import (
    ClientTimeoutError,
    ControlPlaneConfig,
    KTableReaderTuning,
    NodeDef,
    Tools,
    Worker,
    agent_tool,
)
from calfkit.testing import MemoryMesh
from calfkit_client.client import connection_of
from harness import eventually


def skip_ahead(client, seconds):
    """Move the mesh's clock on, with no heartbeat in between."""
    broker = connection_of(client).transport.broker
    now = broker.now
    broker.now = lambda: now() + seconds


def test_the_configuration_has_defaults_for_everything():
    config = ControlPlaneConfig()
    assert (config.heartbeat_interval, config.catchup_timeout) == (30.0, 30.0)
    assert (config.stale_after, config.bootstrap_servers) == (None, None)
    assert config.reader_tuning == KTableReaderTuning(poll_timeout_ms=None, fetch_max_wait_ms=None)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"heartbeat_interval": 0}, "heartbeat_interval"),
        ({"heartbeat_interval": None}, "heartbeat_interval"),
        ({"catchup_timeout": "30"}, "catchup_timeout"),
        ({"stale_after": float("nan")}, "stale_after"),
        ({"stale_after": 30}, "longer than heartbeat_interval"),
        ({"reader_tuning": {"poll_timeout_ms": 10}}, "KTableReaderTuning"),
    ],
)
def test_a_configuration_that_cannot_work_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        ControlPlaneConfig(**options)


async def test_an_empty_directory_is_empty():
    async with MemoryMesh() as client:
        assert await client.mesh.get_agents() == await client.mesh.get_tools() == {}


async def test_agents_and_tools_are_listed_from_start_until_stop(scripted, add):
    began = datetime.now(UTC)
    custom = NodeDef(node_id="custom", subscribe_topics=[])
    nodes = [scripted("billing", [], description="x" * 512), scripted("add", []), add, custom]
    async with MemoryMesh() as client:
        async with Worker(client, nodes):
            agents, tools = await client.mesh.get_agents(), await client.mesh.get_tools()
        assert await client.mesh.get_agents() == await client.mesh.get_tools() == {}
    assert {name: (a.name, a.description) for name, a in agents.items()} == {
        "add": ("add", None),
        "billing": ("billing", "x" * 512),
    }
    [tool] = tools.values()
    assert (tool.name, tool.description) == ("add", "Add two numbers.")
    assert tool.parameters_schema["required"] == ["a", "b"]
    assert began <= tool.last_seen <= datetime.now(UTC)


async def test_one_replica_leaving_does_not_hide_another(add):
    async with MemoryMesh() as client:
        # Even an id that a deployment gives to all of its replicas.
        first, second = (Worker(client, [add], id="maths") for _ in range(2))
        await first.start()
        async with second:
            await first.stop()
            assert list(await client.mesh.get_tools()) == ["add"]
        assert await client.mesh.get_tools() == {}


async def test_the_newest_replica_describes_a_node_until_it_leaves():
    def version(text):
        def lookup():
            pass

        lookup.__doc__ = text
        return agent_tool(lookup)

    async with MemoryMesh(version("Old.")) as client:
        async with Worker(client, [version("New.")]):
            assert (await client.mesh.get_tools())["lookup"].description == "New."
        assert (await client.mesh.get_tools())["lookup"].description == "Old."


@pytest.mark.parametrize(("stale_after", "lasts"), [(None, 3000), (1500, 1500)])
async def test_a_silent_replica_is_hidden_once_it_is_stale(scripted, add, stale_after, lasts):
    agent = scripted("helper", lambda request: str(list(request.tools)), tools=[Tools("add")])
    config = ControlPlaneConfig(heartbeat_interval=1000, stale_after=stale_after)
    async with MemoryMesh(agent) as client, Worker(client, [add], control_plane=config):
        for seconds, listed in (lasts - 200, ["add"]), (201, []):
            skip_ahead(client, seconds)
            assert list(await client.mesh.get_tools()) == listed
            assert (await client.agent("helper").execute("Go.")).output == str(listed)


async def test_a_worker_applies_its_own_stale_after_to_what_its_agents_see(scripted, add):
    agent = scripted("helper", lambda request: str(list(request.tools)), tools=[Tools("add")])
    config = ControlPlaneConfig(heartbeat_interval=5, stale_after=10)
    async with MemoryMesh(add) as client, Worker(client, [agent], control_plane=config):
        skip_ahead(client, 11)
        assert list(await client.mesh.get_tools()) == ["add"]
        assert (await client.agent("helper").execute("Go.")).output == "[]"


async def test_a_heartbeat_brings_a_stale_node_back(add):
    config = ControlPlaneConfig(heartbeat_interval=0.02, stale_after=100)
    async with MemoryMesh() as client, Worker(client, [add], control_plane=config):
        first = (await client.mesh.get_tools())["add"].last_seen
        skip_ahead(client, 1000)
        latest = (await eventually(client.mesh.get_tools))["add"].last_seen
    assert (latest - first).total_seconds() >= 1000


async def test_a_row_that_cannot_be_read_hides_nothing_else(add, caplog):
    async with MemoryMesh(add) as client:
        await connection_of(client).transport.send(
            "calf.capabilities", b"junk", b"\xff{", partition=0
        )
        assert list(await client.mesh.get_tools()) == ["add"]
    assert "Ignoring row 'junk'" in caplog.text


@pytest.mark.parametrize(
    ("name", "advice"),
    [("biling", "Did you mean 'billing'"), ("BILLING", "'billing'"), ("zoo", "Start its worker")],
)
async def test_a_timeout_says_that_nobody_has_that_name(scripted, name, advice):
    async with MemoryMesh(scripted("billing", [])) as client:
        with pytest.raises(ClientTimeoutError, match=f"No agent named '{name}'.*{advice}"):
            await client.agent(name).execute("Go.", timeout=0.01)
