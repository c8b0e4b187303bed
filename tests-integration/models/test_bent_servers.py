"""Servers that speak nearly the protocol."""

import pytest

from calfkit import StatelessAgent
from calfkit.backends import ModelBackend, OllamaBackend
from calfkit.events import Message, TextChunk, ToolCall, Usage
from calfkit.testing import MemoryMesh
from harness.provider import Failure, Raw, Reply

HEAD = {"id": "1", "created": 1, "model": "local"}
agents_only = pytest.mark.parametrize("host", ["whole", "streamed"], indirect=True)
streams_only = pytest.mark.parametrize("host", ["streamed", "backend"], indirect=True)


def chunk(finish=None, usage=None, **delta):
    choice = {"index": 0, "delta": delta or None, "finish_reason": finish}
    counts = usage and {"prompt_tokens": 10, "completion_tokens": usage, "total_tokens": 10 + usage}
    return {**HEAD, "object": "chat.completion.chunk", "choices": [choice], "usage": counts}


def piece(arguments, call_id=None, name=None, index=0):
    return {
        "index": index,
        "id": call_id,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


async def events_of(backend):
    async with backend:
        return [event async for event in backend.chat([Message("user", "Go.")])]


@pytest.mark.parametrize(
    "pieces",
    [
        [piece('{"euros": 1}', "a", "refund"), piece('{"euros": 2}', "b", "refund")],
        [
            piece('{"eur', "a", "refund"),
            piece('os": 1}'),
            piece("", "b", "refund"),
            piece('{"euros": 2}'),
        ],
        [
            piece('{"eur', "a", "refund"),
            piece('{"euros": 2}', "b", "refund"),
            piece('os": 1}', "a"),
        ],
        [piece('{"euros": 1}', "a", "refund", None), piece('{"euros": 2}', "b", "refund", None)],
        [
            piece('{"eur', "a", "refund"),
            piece('os": 1}', "x"),
            piece('{"euros": 2}', "b", "refund", 1),
        ],
    ],
    ids=["one index", "in pieces", "interleaved", "no index", "an id for each piece"],
)
@pytest.mark.parametrize("kind", ["openai", "ollama"])
async def test_streamed_calls_are_told_apart(provider, pieces, kind):
    provider.script = [Raw(events=[*(chunk(tool_calls=[p]) for p in pieces), chunk("tool_calls")])]
    ollama = OllamaBackend("local", base_url=provider.url)
    events = await events_of(ollama if kind == "ollama" else ModelBackend(provider.client()))
    calls = [(event.name, event.args) for event in events if isinstance(event, ToolCall)]
    assert calls == [("refund", {"euros": 1}), ("refund", {"euros": 2})]


@agents_only
async def test_call_whose_arguments_are_an_object_runs(host, provider):
    calls = [piece({"euros": 9}, "a", "refund")]
    message = {"role": "assistant", "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    body = {**HEAD, "object": "chat.completion", "choices": [choice]}
    provider.script = [Raw(body, [chunk(tool_calls=calls), chunk("tool_calls")]), "Done."]
    assert ((await host.run(provider.client())).output, host.refunds) == ("Done.", [9])


async def test_reasoning_with_no_opening_tag_is_not_in_the_output(host, provider):
    provider.script = ["The floor is 40.\n</think>\n\nIt costs 90."]
    assert (await host.run(provider.client())).output == "It costs 90."


@pytest.mark.parametrize("host", ["whole"], indirect=True)
async def test_answer_that_speaks_of_the_closing_tag_is_left_whole(host, provider):
    model = provider.client()
    for text in "End it with </think> and go on.", "Use `</think>`.", "```\n</think>\n```":
        provider.script = [text]
        assert (await host.run(model)).output == text


@streams_only
async def test_running_usage_counts_once(host, provider):
    chunks = [chunk(usage=1, content="It"), chunk(usage=2, content=" is."), chunk("stop", usage=3)]
    provider.script = [Raw(events=chunks)]
    result = await host.run(provider.client())
    assert (result.output, result.usage) == ("It is.", Usage(10, 3, 13))


@streams_only
async def test_stream_with_running_usage_that_closes_half_way_is_no_answer(host, provider):
    provider.script = [Raw(events=[chunk(usage=1, content="Refund")])]
    assert (await host.fault(provider.client(max_retries=0))).retryable


@streams_only
async def test_stream_that_ends_in_its_usage_needs_no_finish_reason(host, provider):
    provider.script = [Raw(events=[chunk(content="Hi."), {**chunk(usage=1), "choices": []}])]
    assert (await host.run(provider.client())).output == "Hi."


async def test_commentary_is_not_in_the_output(host, provider):
    provider.script = [Reply("It costs 90.", commentary="Let me check.")]
    assert (await host.run(provider.client("responses"))).output == "It costs 90."


async def test_commentary_is_not_streamed_as_the_answer(provider):
    provider.script = lambda request: Reply("It costs 90.", commentary="Let me check.")
    model = provider.client("responses")
    async with MemoryMesh(StatelessAgent("desk", model_client=model)) as client:
        handle = await client.agent("desk").start("Go.", progress=True)
        assert "".join([text async for text in handle.text()]) == "It costs 90."
    events = await events_of(ModelBackend(model))
    assert "".join(e.text for e in events if isinstance(e, TextChunk)) == "It costs 90."


async def test_token_limit_reaches_a_server_that_reads_only_its_old_name(host, provider):
    provider.script = ["Hi."]
    await host.run(provider.client(max_tokens=64, extra_body={"top_a": 1}))
    body = provider.requests[0].body
    assert (body["max_tokens"], body["max_completion_tokens"], body["top_a"]) == (64, 64, 1)


async def test_server_that_refuses_the_old_name_is_sent_it_once(host, provider):
    refusal = Failure(400, "'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
    provider.script = lambda request: refusal if "max_tokens" in request.body else "Hi."
    model = provider.client(max_tokens=64)
    assert [(await host.run(model)).output for _ in range(2)] == ["Hi.", "Hi."]
    assert [request.body["max_completion_tokens"] for request in provider.requests] == [64] * 3
