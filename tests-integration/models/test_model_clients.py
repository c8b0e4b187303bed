"""The three model clients, through their real SDKs, against the scripted provider."""

import asyncio
import subprocess
import sys

import pytest
from pydantic_ai import Agent, ModelRequest, ToolDefinition, exceptions
from pydantic_ai.direct import model_request, model_request_stream
from pydantic_ai.models import ModelRequestParameters

from calfkit.providers import AnthropicModelClient, OpenAIModelClient, OpenAIResponsesModelClient
from calfkit_turns.members import without_sdk_retries
from harness.provider import (
    API_KEY,
    APIS,
    BAD_KEY,
    HANG,
    TOO_LONG,
    Call,
    Failure,
    Gate,
    Reply,
    by_turn,
    call,
)

every_api = pytest.mark.parametrize("api", APIS)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
CLIENTS = [OpenAIModelClient, OpenAIResponsesModelClient, AnthropicModelClient]


async def ask(client, stream=False, **options):
    messages = [ModelRequest.user_text_prompt("Hello")]
    async with client:
        if not stream:
            return await model_request(client, messages, **options)
        async with model_request_stream(client, messages) as response:
            async for _ in response:
                pass
            return response.get()


@every_api
@streamed_or_not
async def test_reply_arrives_with_its_text_reasoning_calls_and_usage(provider, api, stream):
    calls = [Call("add", {"a": 1}, "call_0"), Call("now", "", "call_1")]
    provider.script = [Reply("One moment, please.", calls, reasoning="Hm.", usage=(7, 3))]
    response = await ask(provider.client(api), stream)
    assert (response.text, response.thinking) == ("One moment, please.", "Hm.")
    assert [(c.tool_call_id, c.tool_name, c.args_as_dict()) for c in response.tool_calls] == [
        ("call_0", "add", {"a": 1}),
        ("call_1", "now", {}),
    ]
    assert (response.usage.input_tokens, response.usage.output_tokens) == (7, 3)
    assert provider.requests[0].key == API_KEY


@every_api
@streamed_or_not
async def test_cut_off_reply_says_so(provider, api, stream):
    provider.script = [Reply("It was a", cut_off=True, usage=None)]
    response = await ask(provider.client(api), stream)
    assert (response.text, response.finish_reason) == ("It was a", "length")


@every_api
async def test_client_drives_a_pydantic_ai_agent(provider, api):
    def add(a: int, b: int) -> int:
        return a + b

    provider.script = by_turn([Reply(calls=[call("add", a=1, b=2)], reasoning="Hm."), "It is 3."])
    result = await Agent(provider.client(api), tools=[add], instructions="Be brief.").run("1+2?")
    assert result.output == "It is 3."
    last = provider.requests[-1]
    assert (last.prompt, last.results, list(last.tools)) == ("1+2?", ["3"], ["add"])
    assert "Be brief." in last.system


@every_api
@pytest.mark.parametrize(
    ("turn", "error", "attempts"),
    [
        (Failure(429), exceptions.ModelRateLimitError, 3),
        (Failure(500), exceptions.ModelServerError, 3),
        (BAD_KEY, exceptions.ModelAuthenticationError, 1),
        (TOO_LONG, exceptions.ModelContextWindowExceededError, 1),
    ],
)
async def test_http_error_is_typed_and_retried_only_if_it_may_pass(
    provider, api, turn, error, attempts
):
    provider.script = lambda request: turn
    with pytest.raises(error):
        await ask(provider.client(api))
    assert len(provider.requests) == attempts


@every_api
async def test_timeout_ends_a_call_that_hangs(provider, api):
    provider.script = [HANG]
    with pytest.raises(exceptions.ModelTimeoutError):
        await ask(provider.client(api, timeout=0.1, max_retries=0))


@pytest.mark.parametrize(
    ("api", "settings", "sent"),
    [
        ("chat", {"max_tokens": 9, "seed": 4}, {"max_completion_tokens": 9, "seed": 4}),
        ("chat", {"stop_sequences": "END", "top_p": None}, {"stop": ["END"]}),
        ("chat", {"extra_body": {"top_a": 1}, "temperature": 0}, {"top_a": 1, "temperature": 0}),
        ("responses", {"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}),
        ("responses", {"reasoning_summary": "auto"}, {"reasoning": {"summary": "auto"}}),
        ("responses", {"openai_store": False}, {"store": False}),
        (
            "anthropic",
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
        ),
        ("anthropic", {"metadata": {"user_id": "u"}}, {"metadata": {"user_id": "u"}}),
    ],
)
async def test_settings_reach_the_provider(provider, api, settings, sent):
    provider.script = ["Hi."]
    await ask(provider.client(api, extra_headers={"X-Team": "billing"}, **settings))
    [request] = provider.requests
    for name, value in sent.items():
        found = request.body[name]
        assert found == (found | value if isinstance(value, dict) else value)
    assert request.headers["x-team"] == "billing"


@pytest.mark.parametrize("kind", CLIENTS)
@pytest.mark.parametrize(
    ("typed", "meant"),
    [("temprature", "temperature"), ("MAX_TOKENS", "max_tokens"), ("apikey", "api_key")],
)
def test_misspelt_setting_suggests_the_right_one(kind, typed, meant):
    with pytest.raises(TypeError, match=f"no setting '{typed}'. Did you mean '{meant}'"):
        kind("a-model", **{typed: 1})


def test_setting_of_another_api_is_refused():
    with pytest.raises(TypeError, match="OpenAIModelClient has no setting 'reasoning_summary'"):
        OpenAIModelClient("gpt-5", api_key="k", reasoning_summary="auto")


def test_background_mode_is_refused():
    with pytest.raises(ValueError, match="background=True is not supported"):
        OpenAIResponsesModelClient("gpt-5", api_key="k", background=True)


@pytest.mark.parametrize("kind", CLIENTS)
def test_missing_key_names_its_variable(kind, monkeypatch):
    for prefix in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{prefix}_API_KEY", " ")
        monkeypatch.setenv(f"{prefix}_BASE_URL", "")
    with pytest.raises(ValueError, match=r"needs an API key. Set \w+_API_KEY"):
        kind("a-model")


@pytest.mark.parametrize("kind", CLIENTS)
async def test_variables_are_read_as_people_save_them(provider, kind, monkeypatch):
    for prefix in ("OPENAI", "ANTHROPIC"):
        monkeypatch.setenv(f"{prefix}_API_KEY", f" {API_KEY}\r\n")
        monkeypatch.setenv(f"{prefix}_BASE_URL", f" {provider.url}/v1/\r\n")
    provider.script = ["Hi."]
    assert (await ask(kind(" a-model "))).text == "Hi."
    assert (provider.requests[0].key, provider.requests[0].model) == (API_KEY, "a-model")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"base_url": "localhost:8000"}, "with http:// or https:// first"),
        ({"api_key": "secret\nmore"}, "api_key holds a line break"),
    ],
)
def test_unusable_endpoint_is_refused_without_showing_the_key(arguments, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        OpenAIModelClient("a-model", **arguments)
    assert "secret" not in str(caught.value)


@every_api
def test_repr_holds_no_key(provider, api):
    client = provider.client(api, extra_headers={"X-Key": API_KEY})
    assert client.model_name in repr(client)
    assert API_KEY not in f"{client!r} {client}"


@pytest.mark.parametrize("api", ["chat", "anthropic"])
@pytest.mark.slow
async def test_one_client_keeps_500_calls_in_flight(provider, api):
    gate = Gate()
    provider.script = lambda request: Reply("Hi.", gate=gate)
    # On a busy machine, 500 connections at once outlast the usual 5 s to connect.
    client = provider.client(api, max_retries=0, timeout=150)
    calls = asyncio.gather(*(ask(client) for _ in range(500)))
    await gate.reached(500, timeout=150)
    gate.open()
    assert {response.text for response in await calls} == {"Hi."}


def test_each_sdk_loads_on_first_use():
    program = """
import sys
from calfkit.backends import CodexBackend, OllamaBackend
from calfkit.providers import AnthropicModelClient, OpenAIModelClient
loaded = lambda: sorted({"openai", "anthropic", "acp"} & set(sys.modules))
assert loaded() == [], loaded()
OpenAIModelClient("a-model", api_key="k")
OllamaBackend("a-model")
assert loaded() == ["openai"], loaded()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@every_api
@pytest.mark.parametrize(
    ("on_client", "on_agent", "attempts"),
    [({}, {}, 1), ({"max_retries": 1}, {}, 2), ({}, {"max_retries": 3}, 4)],
)
async def test_sdk_retries_give_way_to_durable_ones_unless_the_user_chose_them(
    provider, api, on_client, on_agent, attempts
):
    provider.script = lambda request: Failure(503)
    model = provider.client(api, **on_client)
    with pytest.raises(exceptions.ModelHTTPError):
        await ask(model, model_settings=without_sdk_retries(model, on_agent))
    assert len(provider.requests) == attempts


@every_api
async def test_tool_that_changes_under_its_name_is_sent_as_it_now_is(provider, api):
    client, fields = provider.client(api), {"euros": {"type": "integer"}}
    tool = ToolDefinition(
        name="refund", parameters_json_schema={"type": "object", "properties": fields}
    )
    parameters = ModelRequestParameters(function_tools=[tool])
    provider.script = [Reply("Hi.")] * 3
    for added in {}, {}, {"reason": {"type": "string"}}:
        fields |= added
        await ask(client, model_request_parameters=parameters)
    sent = [list(each.tools["refund"]["schema"]["properties"]) for each in provider.requests]
    assert sent == [["euros"], ["euros"], ["euros", "reason"]]
