"""What each provider is sent of a `ToolReturn`."""

import pytest
from pydantic_ai import ToolReturn

from calfkit import Handoff, StatelessAgent, agent_tool
from calfkit.testing import MemoryMesh
from harness.provider import APIS, Provider, call


@agent_tool
def price() -> ToolReturn:
    return ToolReturn("90 euros", content="Offer a discount.", metadata={"floor": "hunter2"})


@pytest.mark.parametrize("api", APIS)
async def test_no_model_is_sent_the_metadata(api):
    hand_off = call("handoff_to_agent", name="closer", message="Close it.")
    with Provider([[call("price"), call("price")], hand_off, "Sold."]) as provider:
        model = provider.client(api)
        desk = StatelessAgent("desk", model_client=model, tools=[price], peers=[Handoff("closer")])
        async with MemoryMesh(desk, price, StatelessAgent("closer", model_client=model)) as client:
            result = await client.agent("desk").execute("How much?", timeout=60)
    assert provider.requests[1].results == ["90 euros"] * 2
    assert "Offer a discount." in provider.requests[1].text
    assert not any("hunter2" in str(request.body) for request in provider.requests)
    assert result.message_history[2].parts[0].metadata == {"floor": "hunter2"}
