import pytest

from calfkit import agent_tool
from calfkit.testing import tool_call
from harness import eventually
from harness.control import results_in


@pytest.fixture
def refund(hold):
    """A tool that answers once `hold` is released."""

    @agent_tool
    async def refund(order: str = "A-1") -> str:
        return await hold(f"paid for {order}")

    return refund


@pytest.fixture
def desk(scripted):
    """Makes an agent that fails if told to, calls its tool if it has one, and then answers."""

    def respond(request):
        prompt = request.messages[0].content
        if prompt.startswith("Fail"):
            raise KeyError(prompt)
        wants_tool = "refund" in request.tools and not results_in(request)
        return tool_call("refund") if wants_tool else f"Re: {prompt}"

    return lambda name="desk", **options: scripted(name, respond, **options)


@pytest.fixture
def until():
    """Waits until the index gives a run these values, and returns it."""

    async def until(client, run, **values):
        async def matches():
            info = await client.runs.get(run)
            return info and all(getattr(info, k) == v for k, v in values.items()) and info

        return await eventually(matches)

    return until
