"""What model backends add to the contract: conversations, tools and options."""

import pytest
from pydantic_ai.models.fallback import FallbackModel

from calfkit.backends import BackendTransportError, ModelBackend, OllamaBackend
from calfkit.events import ErrorEvent, Message, ToolCall, ToolCallSpec, ToolSpec
from calfkit_core.faults import FaultTypes
from harness.provider import (
    API_KEY,
    APIS,
    BAD_KEY,
    HANG,
    TOO_LONG,
    Call,
    Failure,
    Reply,
    call,
)

ADD = ToolSpec("add", "Add up.", {"type": "object", "properties": {"a": {"type": "integer"}}})
HELLO = [Message("user", "Hello")]


@pytest.fixture(params=APIS)
async def backend(request, provider):
    async with ModelBackend(provider.client(request.param)) as backend:
        yield backend


async def chat(backend, messages=HELLO, **extras):
    return [event async for event in backend.chat(messages, **extras)]


async def test_turn_end_message_continues_the_conversation(backend, provider):
    provider.script = [Reply("Adding.", [call("add", a=1), Call("now", "")]), "Done."]
    messages = [Message("system", "Be brief."), *HELLO]
    *_, first, second, end = await chat(backend, messages, tools=[ADD, ToolSpec("now")])
    assert (first.args, second.args, end.stop_reason) == ({"a": 1}, {}, "tool_use")
    results = [Message("tool", c.name.upper(), tool_call_id=c.id) for c in (first, second)]
    assert (await chat(backend, [*messages, end.message, *results]))[-1].text == "Done."
    assert provider.requests[0].tools["add"]["description"] == "Add up."
    assert provider.requests[1].system.endswith("Be brief.")
    assert provider.requests[1].results == ["ADD", "NOW"]


@pytest.mark.parametrize("call_id", ["call_0", "functions.add:0", "x" * 100], ids=lambda i: i[:16])
async def test_calls_from_another_backend_are_accepted_whatever_their_ids(
    backend, provider, call_id
):
    provider.script = ["Done."]
    messages = list(HELLO)
    for a in (1, 2):
        messages += [
            Message("assistant", tool_calls=(ToolCallSpec(call_id, "add", {"a": a}),)),
            Message("tool", str(2 * a), tool_call_id=call_id),
        ]
    await chat(backend, messages, tools=[ADD])
    assert provider.rejected == []
    assert provider.requests[0].results == ["2", "4"]


@pytest.mark.parametrize("reply", [Reply(), Reply(""), Reply(" ")], ids=["none", "empty", "blank"])
async def test_empty_answer_can_be_sent_back(backend, provider, reply):
    provider.script = [reply, "Sorry."]
    end = (await chat(backend))[-1]
    assert (await chat(backend, [*HELLO, end.message, *HELLO]))[-1].text == "Sorry."


async def test_call_with_broken_arguments_is_an_error_and_not_a_call(backend, provider):
    provider.script = [[Call("add", '{"a": 1, "b":'), Call("add", {"a": 2}, "good")]]
    error, good, end = await chat(backend, tools=[ADD])
    assert isinstance(error, ErrorEvent)
    assert error.detail["arguments"] == '{"a": 1, "b":'
    assert good == ToolCall("good", "add", {"a": 2})
    assert [made.id for made in end.message.tool_calls] == ["good"]


async def test_call_that_was_cut_off_is_an_error_though_it_looks_whole(backend, provider):
    provider.script = [Reply(calls=[call("add", a=1)], cut_off=True)]
    error, end = await chat(backend, tools=[ADD])
    assert "cut off" in error.message
    assert (end.stop_reason, end.message.tool_calls) == ("max_tokens", ())


async def test_refusal_is_an_error_and_none_of_its_calls_is_passed_on(backend, provider):
    provider.script = [Reply(calls=[call("add", a=1)], refusal="Not that.")]
    error, end = await chat(backend, tools=[ADD])
    assert (error.detail["error_type"], error.detail["refusal"]) == (
        FaultTypes.MODEL_REFUSED,
        "Not that.",
    )
    assert (end.stop_reason, end.message.tool_calls) == ("refusal", ())


@pytest.mark.parametrize(
    ("failure", "detail"),
    [
        (Failure(408), {"retryable": True, "status_code": 408}),
        (Failure(429), {"retryable": True, "status_code": 429}),
        (Failure(503), {"retryable": True, "status_code": 503}),
        (
            TOO_LONG,
            {
                "retryable": False,
                "status_code": 400,
                "error_type": FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED,
            },
        ),
    ],
)
async def test_error_says_whether_to_try_again(backend, provider, failure, detail):
    provider.script = lambda request: failure
    error, _ = await chat(backend)
    assert error.detail.pop("retry_after") == 0.001
    assert error.detail == detail


async def test_failure_of_every_fallback_is_an_event_without_the_key(provider):
    provider.script = lambda request: BAD_KEY
    async with ModelBackend(FallbackModel(*map(provider.client, APIS))) as backend:
        error, end = await chat(backend)
    assert (len(provider.requests), error.detail["status_code"]) == (len(APIS), 401)
    assert (API_KEY in error.message, end.stop_reason) == (False, "error")


async def test_header_given_for_one_turn_is_hidden_too(backend, provider):
    provider.script = lambda request: Failure(401, "No such pass: open-sesame-1234")
    error, _ = await chat(backend, options={"extra_headers": {"X-Pass": "open-sesame-1234"}})
    assert "No such pass" in error.message
    assert "open-sesame" not in error.message


async def test_options_are_settings_for_one_turn(backend, provider):
    provider.script = ["Hi.", "Hi."]
    await chat(backend, options={"extra_body": {"top_a": 1}})
    await chat(backend)
    assert [request.body.get("top_a") for request in provider.requests] == [1, None]
    with pytest.raises(TypeError, match="Did you mean 'temperature'"):
        await chat(backend, options={"temprature": 0})


async def test_silent_server_is_a_transport_error_that_names_it(backend, provider):
    provider.script = [HANG]
    with pytest.raises(BackendTransportError, match=provider.url):
        await chat(backend, options={"timeout": 0.1, "max_retries": 0})


async def test_stream_that_stops_short_is_a_transport_error(backend, provider):
    provider.script = [Reply("Refund nothing.", stop_short=True)]
    with pytest.raises(BackendTransportError, match="ended early"):
        await chat(backend)


async def test_later_system_message_keeps_its_place(backend, provider):
    provider.script = ["Oui."]
    await chat(backend, [*HELLO, Message("assistant", "Hi."), Message("system", "French!"), *HELLO])
    body = provider.requests[0].body
    sent = str(body.get("messages") or body["input"])
    assert sent.index("Hi.") < sent.index("French!")


async def test_bad_input_is_refused_before_any_request(backend, provider):
    with pytest.raises(ValueError, match="at least one message"):
        await chat(backend, [])
    with pytest.raises(TypeError, match="a list of messages"):
        await chat(backend, "Hello")
    with pytest.raises(ValueError, match="not a valid tool name"):
        await chat(backend, tools=[ToolSpec("add up")])
    assert provider.requests == provider.rejected == []


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/"])
async def test_ollama_takes_its_address_in_any_form_and_no_openai_key(provider, path, monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", provider.url + path)
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-ollama")
    provider.script = ["Hi."]
    async with OllamaBackend("smollm2", max_tokens=5) as backend:
        assert (await chat(backend))[-1].text == "Hi."
    assert provider.requests[0].key != "not-for-ollama"
    assert provider.requests[0].body["max_tokens"] == 5
