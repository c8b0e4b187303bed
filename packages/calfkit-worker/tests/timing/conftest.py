import pytest

from calfkit import Agent, Sleep, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from harness.control import results_in


@pytest.fixture
def napper():
    """Makes the agent `desk`, which answers with what its tool gave, and that tool."""

    def napper(seconds=24 * 3600, result="rested", *, calls=1, agent=None, **options):
        @agent_tool(**options)
        async def nap() -> Sleep:
            nap.runs += 1
            return Sleep(seconds, result)

        nap.runs = 0
        turn = [tool_call("nap") for _ in range(calls)]
        model = ScriptedModel(lambda request: " ".join(results_in(request)) or turn)
        desk = Agent("desk", model_client=model, tools=[nap], **agent or {})
        desk.asked = model.requests
        return desk, nap

    return napper
