import pytest

from calfkit import StatelessAgent, agent_tool
from calfkit.testing import ScriptedModel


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
