"""What pydantic-ai does for its own agents, and leaves to those who call a model directly."""

import asyncio

import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from calfkit import NodeFaultError, StatelessAgent, agent_tool
from calfkit.backends import ModelBackend
from calfkit.testing import MemoryMesh
from harness.provider import API_KEY, APIS, Call, Provider, Reply


@pytest.fixture
def provider():
    with Provider(lambda request: "Hi.") as provider:
        yield provider


async def answer(agent, *others, **options):
    async with MemoryMesh(agent, *others) as client:
        handle = await client.agent(agent.name).start("Hello", **options)
        return (await handle.result(timeout=60)).output


def test_agent_serves_one_event_loop_after_another(provider):
    agent = StatelessAgent("greeter", model_client=provider.client(), retry=None)
    assert [asyncio.run(answer(agent)) for _ in range(2)] == ["Hi.", "Hi."]


async def test_agent_outlasts_a_backend_that_shared_its_model(provider):
    model = provider.client()
    async with MemoryMesh(StatelessAgent("greeter", model_client=model)) as client:
        async with ModelBackend(model):
            pass
        assert (await client.agent("greeter").execute("Hello", timeout=60)).output == "Hi."


@pytest.mark.parametrize("api", APIS)
async def test_stream_that_stops_short_is_a_fault_and_not_an_answer(provider, api):
    provider.script = [Reply("Refund nothing.", stop_short=True)]
    with pytest.raises(NodeFaultError, match="ended early") as caught:
        await answer(
            StatelessAgent("clerk", model_client=provider.client(api), retry=None), progress=True
        )
    assert caught.value.report.retryable


async def test_system_prompt_can_be_sent_with_nothing_before_it(provider):
    model = provider.client("anthropic", framing_announcement="never")
    await answer(StatelessAgent("greeter", model_client=model, system_prompt="Be brief."))
    assert provider.requests[0].system == "Be brief."


async def test_quirks_in_a_models_profile_are_applied(provider):
    @agent_tool
    def now() -> str:
        """Tell the time."""
        return "Noon"

    provider.script = [Call("now", id="call_from_another_model"), "It is noon."]
    endpoint = OpenAIProvider(f"{provider.url}/v1", API_KEY)
    model = OpenAIChatModel("mistral", provider=endpoint, profile={"tool_call_id_length": 9})
    await answer(StatelessAgent("clock", model_client=model, tools=[now]), now)
    assert len(provider.requests[-1].body["messages"][-1]["tool_call_id"]) == 9
