"""What holds for every backend, be it a model or a coding agent."""

import asyncio
from contextlib import aclosing

import pytest

from calfkit import backends
from calfkit.backends import BackendTransportError
from calfkit.events import ErrorEvent, TextChunk, TextRequest, ToolCall, TurnEnd, Usage
from calfkit_core.permissions import AllowAll
from harness.nodes.acp_agent import acp_command
from harness.provider import API_KEY, BAD_KEY, Call, Gate, Provider, Reply

COUNTED = ["respond", {"usage": {"inputTokens": 7, "outputTokens": 3, "totalTokens": 10}}]
LOOKUP = {"toolCallId": "c1", "title": "Look up", "name": "lookup", "rawInput": {"id": 7}}
# What happens in a turn, as a model's script and as a coding agent's.
TURNS = {
    "greets": (Reply(["Hé", "llo ", "🌍"], usage=(7, 3)), ["Hé", "llo ", "🌍", COUNTED]),
    "uncounted": (Reply("Hi.", usage=None), ["Hi."]),
    "calls": (Call("lookup", {"id": 7}, "c1"), [["update", "tool_call", LOOKUP]]),
    "cut off": (Reply("It", cut_off=True), ["It", ["respond", {"stopReason": "max_tokens"}]]),
    "refused": (BAD_KEY, [["refuse", -32000, "Incorrect API key provided: {env[THE_KEY]}."]]),
    "breaks": (Reply("It was", drop=True), ["It", ["exit", 3]]),
    "stalls": (Reply("It was", pause=Gate()), ["It", ["hang"]]),
}
MODELS = {
    "openai": lambda p: backends.OpenAIBackend("m", base_url=f"{p.url}/v1", api_key=API_KEY),
    "ollama": lambda p: backends.OllamaBackend("m", base_url=p.url, api_key=API_KEY),
    "anthropic": lambda p: backends.AnthropicBackend("m", base_url=p.url, api_key=API_KEY),
    "model": lambda p: backends.ModelBackend(p.client("responses")),
}
HELLO = TextRequest("Hello")


@pytest.fixture(params=[*MODELS, "acp"])
def backend_that(request, tmp_path):
    def make(*names):
        if request.param == "acp":
            command = acp_command(*(TURNS[name][1] for name in names))
            env = {"THE_KEY": API_KEY}
            return backends.AcpBackend(command, permission=AllowAll(), cwd=tmp_path, env=env)
        provider.script = [TURNS[name][0] for name in names]
        return MODELS[request.param](provider)

    with Provider() as provider:
        yield make


async def turn_of(backend):
    events = [event async for event in backend.invoke(HELLO)]
    assert [event for event in events if isinstance(event, TurnEnd)] == events[-1:]
    assert "".join(e.text for e in events if isinstance(e, TextChunk)) == events[-1].text
    return events


async def test_text_streams_and_the_turn_ends_with_all_of_it(backend_that):
    async with backend_that("greets") as backend:
        *chunks, end = await turn_of(backend)
    assert chunks == [TextChunk("Hé"), TextChunk("llo "), TextChunk("🌍")]
    assert (end.stop_reason, end.usage) == ("end_turn", Usage(7, 3, 10))
    assert (end.message.role, end.message.content) == ("assistant", "Héllo 🌍")


async def test_unreported_usage_is_none_and_a_cut_off_is_named(backend_that):
    async with backend_that("uncounted", "cut off") as backend:
        assert (await turn_of(backend))[-1].usage is None
        assert (await turn_of(backend))[-1].stop_reason == "max_tokens"


async def test_tool_call_has_its_id_name_and_arguments(backend_that):
    async with backend_that("calls") as backend:
        [call] = [event for event in await turn_of(backend) if isinstance(event, ToolCall)]
    assert (call.id, call.name, call.args) == ("c1", "lookup", {"id": 7})


async def test_refusal_is_an_event_without_the_key_and_the_next_turn_works(backend_that):
    async with backend_that("refused", "greets") as backend:
        error, end = await turn_of(backend)
        assert isinstance(error, ErrorEvent)
        assert "Incorrect API key" in error.message
        assert API_KEY not in f"{error!r} {backend!r}"
        assert end.stop_reason == "error"
        assert (await turn_of(backend))[-1].text == "Héllo 🌍"


async def test_broken_transport_raises_after_the_text_that_came(backend_that):
    async with backend_that("breaks") as backend:
        events = backend.invoke(HELLO)
        assert await anext(events) == TextChunk("It")
        with pytest.raises(BackendTransportError):
            await anext(events)


async def test_turn_can_be_cancelled(backend_that):
    begun = asyncio.Event()

    async def read():
        async for _ in backend.invoke(HELLO):
            begun.set()

    async with backend_that("stalls") as backend:
        reading = asyncio.create_task(read())
        await begun.wait()
        reading.cancel()
        with pytest.raises(asyncio.CancelledError):
            await reading


async def test_turn_can_be_left_half_read(backend_that):
    async with backend_that("stalls") as backend, aclosing(backend.invoke(HELLO)) as events:
        assert await anext(events) == TextChunk("It")


async def test_reader_may_stop_at_the_turn_end(backend_that):
    async with backend_that("greets", "uncounted") as backend:
        async with aclosing(backend.invoke(HELLO)) as events:
            async for event in events:
                if isinstance(event, TurnEnd):
                    break
        assert (await turn_of(backend))[-1].text == "Hi."


async def test_start_and_close_may_be_repeated(backend_that):
    backend = backend_that("uncounted", "uncounted")
    await backend.close()
    for _ in range(2):
        await backend.start()
        await backend.start()
        assert (await turn_of(backend))[-1].text == "Hi."
        await backend.close()
        await backend.close()


async def test_bare_string_is_not_a_request(backend_that):
    with pytest.raises(TypeError, match="TextRequest"):
        await anext(backend_that().invoke("Hello"))
