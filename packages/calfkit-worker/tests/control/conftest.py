import pytest

from calfkit import StatelessAgent, agent_tool
from calfkit.testing import ScriptedModel
from calfkit_client.client import connection_of
from harness.control import Hold


@pytest.fixture
def hold():
    return Hold()


@pytest.fixture
def paid():
    """The amounts that `refund` was run with."""
    return []


@pytest.fixture
def refund(paid):
    @agent_tool
    async def refund(amount: int, note: str = "") -> str:
        paid.append(amount)
        return f"paid {amount}"

    return refund


@pytest.fixture
def slow(hold):
    @agent_tool
    async def slow() -> str:
        return await hold("done")

    return slow


@pytest.fixture
def agent():
    """Makes an agent that follows a script. Its `requests` are what its model was asked."""

    def make(script, name="desk", **options):
        model = ScriptedModel(script)
        made = StatelessAgent(name, model_client=model, **options)
        made.requests = model.requests
        return made

    return make


@pytest.fixture
def skip():
    """Moves a mesh's clock on. Timers that are set already do not notice, so stop workers first."""

    def skip(client, seconds):
        broker = connection_of(client).transport.broker
        before = broker.now
        broker.now = lambda: before() + seconds

    return skip
