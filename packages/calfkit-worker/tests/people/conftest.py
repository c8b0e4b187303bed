import pytest

from calfkit import Agent, agent_tool
from calfkit.testing import ScriptedModel
from harness.control import results_in


@pytest.fixture
def refund(paid):
    @agent_tool
    async def refund(order: str, euros: int, notify: bool = True) -> str:
        paid.append(euros)
        return "Paid."

    return refund


@pytest.fixture
def agent():
    """Makes an agent that makes these calls, and answers with what it was told of them."""

    def make(calls, name="desk", **options):
        model = ScriptedModel(lambda request: " | ".join(results_in(request)) or calls)
        made = Agent(name, model_client=model, **options)
        made.asked = model.requests
        return made

    return make
