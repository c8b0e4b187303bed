import gc
from contextlib import asynccontextmanager

import pytest

from calfkit import Client, ProvisioningConfig, StatelessAgent, Worker, agent_tool
from calfkit.testing import MemoryMesh, ScriptedModel
from calfkit_client.client import connection_of
from calfkit_worker.runtime import host
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport
from harness.control import Hold


@pytest.fixture
def add():
    @agent_tool
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    return add


@pytest.fixture
def scripted():
    """Makes an agent from a name and a script, with its model's `requests` as `asked`."""

    def make(name, script, **options):
        model = ScriptedModel(script)
        agent = StatelessAgent(name, model_client=model, **options)
        agent.asked = model.requests
        return agent

    return make


@pytest.fixture
def run():
    """Serves nodes, prompts the first, and gives its result, with the run's `events` on it."""

    async def run(agent, *others, prompt="Go.", output_type=str, **options):
        async with MemoryMesh(agent, *others) as client:
            gateway = client.agent(agent.name, output_type=output_type)
            handle = await gateway.start(prompt, **options)
            result = await handle.result(timeout=60)
            result.events = [event async for event in handle.stream()]
            return result

    return run


@pytest.fixture
def results():
    """Lists the tool results that a scripted agent's model saw in its last turn."""
    return lambda agent: [m.content for m in agent.asked[-1].messages if m.role == "tool"]


@pytest.fixture
def own_heap():
    """Hides from `gc.get_objects()` whatever earlier tests have left."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def hold():
    return Hold()


@pytest.fixture
def paid():
    """The amounts that `refund` was run with."""
    return []


@pytest.fixture
def ran():
    """What a test's tool was run with."""
    return []


@pytest.fixture
def broker():
    return MemoryBroker()


@pytest.fixture
def partitions():
    """How many each topic of `client` gets."""
    return 1


@pytest.fixture
async def client(broker, partitions):
    provisioning = ProvisioningConfig(enabled=True, num_partitions=partitions)
    async with Client(MemoryTransport(broker), provisioning=provisioning) as client:
        yield client


@pytest.fixture
def doomed(broker, client, monkeypatch):
    """Serves nodes until the block ends, and leaves the journals as a SIGKILL would."""

    @asynccontextmanager
    async def doomed(nodes, **options):
        with monkeypatch.context() as patch:
            patch.setattr(host, "DRAIN_SECONDS", 0)
            async with Worker(client, nodes, **options):
                yield
                ends = {p: log.end for p, log in broker.logs.items() if ".journal." in p.topic}
        for partition, end in ends.items():
            log = broker.logs[partition]
            log.records[:], log.end = [r for r in log.records if r.offset < end], end

    return doomed


@pytest.fixture
def broker_of():
    return lambda client: connection_of(client).broker.broker


@pytest.fixture
def skip(broker_of):
    """Moves a mesh's clock on. Timers that are set already do not notice, so stop workers first."""

    def skip(client, seconds):
        before = broker_of(client).now
        broker_of(client).now = lambda: before() + seconds

    return skip
