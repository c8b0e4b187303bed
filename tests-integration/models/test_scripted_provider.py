"""Other tests lean on the scripted provider to refuse what real ones do, so it is checked too."""

import pytest
from pydantic_ai import (
    ModelRequest,
    ModelResponse,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
)
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import ModelHTTPError

from harness.provider import APIS, Provider

HELLO = ModelRequest.user_text_prompt("Hello")


def exchange(call_id, name="add"):
    made = ModelResponse([ToolCallPart(name, {}, call_id)])
    return [made, ModelRequest([ToolReturnPart(name, "3", call_id)])]


def reasoning(provider_name):
    thought = ThinkingPart("Hm.", id="rs_1", signature="forged", provider_name=provider_name)
    return [ModelResponse([thought, TextPart("Hi.")], provider_name=provider_name), HELLO]


REFUSALS = [
    *((api, [exchange("a")[0], HELLO], "no result") for api in APIS),
    *((api, exchange("a")[1:], "follows no call") for api in APIS),
    *((api, exchange("a") * 2, "must be unique") for api in APIS),
    ("chat", exchange("a", "add up"), "invalid name"),
    ("chat", exchange("a" * 41), "invalid call id"),
    ("anthropic", [ModelResponse([TextPart(" ")]), HELLO], "non-empty"),
    ("anthropic", reasoning("anthropic"), "invalid signature"),
    ("responses", reasoning("openai"), "unverifiable reasoning"),
]


@pytest.mark.parametrize(("api", "messages", "complaint"), REFUSALS)
async def test_invalid_conversation_is_refused(api, messages, complaint):
    with Provider() as provider, pytest.raises(ModelHTTPError, match=complaint):
        await model_request(provider.client(api), [HELLO, *messages])
    assert (len(provider.rejected), provider.requests) == (1, [])


async def test_call_id_that_anthropic_refuses_is_refused(provider):
    # pydantic-ai repairs such an id, so this one goes past it.
    use = {"type": "tool_use", "id": "a:0", "name": "add", "input": {}}
    raw = {"messages": [{"role": "assistant", "content": [use]}]}
    with pytest.raises(ModelHTTPError, match="invalid call id"):
        await model_request(provider.client("anthropic", extra_body=raw), [HELLO])


async def test_script_that_runs_out_fails_the_test():
    provider = Provider([])
    with pytest.raises(ModelHTTPError):
        await model_request(provider.client(), [HELLO])
    with pytest.raises(AssertionError, match="no turn left"):
        provider.close()
