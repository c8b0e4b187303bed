"""Each way to ask for a typed answer, as the providers' SDKs send it."""

import json

import pytest
from pydantic import BaseModel
from pydantic_ai import NativeOutput, PromptedOutput, ToolOutput

from calfkit import Agent
from calfkit.testing import MemoryMesh
from harness.provider import APIS, Provider, call


class Approved(BaseModel):
    reason: str


class Refused(BaseModel):
    reason: str


AS_TEXT = json.dumps({"result": {"kind": "Refused", "data": {"reason": "Late."}}})


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("shape", "turn", "asked_in"),
    [
        ([ToolOutput(Approved), Refused], call("final_result_Refused", reason="Late."), {"tools"}),
        (NativeOutput([Approved, Refused]), AS_TEXT, {"response_format", "text", "output_config"}),
        (
            PromptedOutput([Approved, Refused]),
            AS_TEXT,
            {"messages", "input", "instructions", "system"},
        ),
    ],
    ids=["tool", "native", "prompted"],
)
async def test_schema_goes_where_the_mode_says(api, shape, turn, asked_in):
    with Provider([turn]) as provider:
        clerk = Agent("clerk", model_client=provider.client(api), final_output_type=shape)
        async with MemoryMesh(clerk) as client:
            result = await client.agent("clerk", output_type=Approved | Refused).execute("Well?")
    assert result.output == Refused(reason="Late.")
    [request] = provider.requests
    [field] = [name for name, value in request.body.items() if "Refused" in json.dumps(value)]
    assert field in asked_in
