"""What each provider is sent after a turn that did not complete."""

import pytest

from calfkit import Agent, Handoff, agent_tool
from calfkit.testing import MemoryMesh
from harness import eventually
from harness.control import Hold, fault_of
from harness.provider import APIS, Failure, Provider, call

BOTH = [call("refund"), call("ship")]
HAND_OFF = call("handoff_to_agent", name="billing", message="Yours.")
SCRIPTS = {
    "a tool raises": [BOTH],
    "the model fails": [call("refund"), Failure(400)],
    "it is cancelled": [BOTH],
    "a peer's tool raises": [HAND_OFF, BOTH],
    "a peer is cancelled": [HAND_OFF, BOTH],
}


@pytest.mark.parametrize("how", SCRIPTS)
@pytest.mark.parametrize("api", APIS)
async def test_the_next_request_is_valid_and_tells_of_the_refund(api, how):
    hold, paid = Hold(), []

    @agent_tool
    async def refund() -> str:
        paid.append(80)
        return "Paid 80 euros."

    @agent_tool
    async def ship() -> str:
        if "cancelled" in how:
            await hold()
        raise OSError("The depot is down.")

    def script(request):
        return [*SCRIPTS[how], "Done."][min(len(provider.requests) - 1, len(SCRIPTS[how]))]

    with Provider(script) as provider:
        options = {"model_client": provider.client(api), "tools": [refund, ship]}
        desk = Agent("desk", peers=[Handoff("billing")], **options)
        async with MemoryMesh(desk, Agent("billing", **options), refund, ship) as client:
            chat = client.agent("desk").conversation("ada")
            handle = await chat.start("Refund it, and ship another.")
            if "cancelled" in how:
                await eventually(lambda: paid and hold.entered)
                await handle.cancel()
            await fault_of(handle)
            assert (await chat.execute("And now?", timeout=60)).output == "Done."
    assert not provider.rejected
    assert "Paid 80 euros." in str(provider.requests[-1].body)
