"""Half an emoji, and arguments nested too deep, as each provider's SDK hands them over."""

import json

import pytest

from calfkit import Agent, agent_tool
from calfkit.testing import MemoryMesh
from harness.provider import APIS, Call, Provider, Reply


@pytest.mark.parametrize("progress", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_bad_calls_are_refused_and_the_text_is_repaired(api, progress):
    kept = []

    @agent_tool
    async def keep(value: object = None) -> None:
        kept.append(value)

    values = "\ud83d", json.loads("[" * 200 + "]" * 200), "good"
    calls = [Call("keep", {"value": value}) for value in values]
    with Provider([Reply("Wait \ud83d", calls), Reply(["Done ", "\ud83d"])]) as provider:
        desk = Agent("desk", model_client=provider.client(api), tools=[keep])
        async with MemoryMesh(desk, keep) as client:
            result = await client.agent("desk").execute("Go.", progress=progress)
    assert (result.output, kept, provider.rejected) == ("Done \ufffd", ["good"], [])
