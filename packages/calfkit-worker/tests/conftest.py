import gc

import pytest

from calfkit import StatelessAgent, agent_tool
from calfkit.testing import MemoryMesh, ScriptedModel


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
