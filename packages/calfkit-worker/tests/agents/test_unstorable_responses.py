"""Responses that JSON cannot hold, or that could not be read back."""

import json

import pytest
from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from calfkit import Agent, BackendAgent, agent_tool
from calfkit.events import TextChunk, ToolCall, ToolResult, TurnEnd
from calfkit.models import History
from calfkit.testing import MemoryMesh
from harness.control import all_of, streaming

HALF = "\ud83d"


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return {"value": value}


def responding(*turns, **options):
    # With no usage, the model would estimate it, for which it writes the arguments as JSON.
    script = (ModelResponse(parts, usage=RequestUsage(input_tokens=1)) for parts in turns)
    model = FunctionModel(lambda messages, info: next(script))
    return Agent("desk", model_client=model, **options)


@pytest.mark.parametrize(
    "args",
    [
        *map(nested, (70, 200, 900)),
        json.dumps(nested(200)),
        '{"value":' + "[" * 100_000,
        {"value": HALF},
        {HALF: 1},
        f'{{"value": "{HALF}"}}',
        json.dumps({"value": HALF}),
    ],
    ids=range(9),
)
async def test_call_with_such_arguments_is_refused_and_the_run_goes_on(run, args):
    kept = []

    @agent_tool
    async def keep(value: object = None) -> None:
        kept.append(value)

    calls = [ToolCallPart("keep", args), ToolCallPart("keep", {"value": "good"})]
    result = await run(responding(calls, [TextPart("Done.")], tools=[keep]), keep)
    assert (result.output, kept) == ("Done.", ["good"])
    assert [e.outcome for e in result.events if e.kind == "tool_result"] == ["denied", "success"]
    assert len(list(History.from_json(result.message_history.to_json()))) == 4


async def test_half_an_emoji_in_text_becomes_a_replacement_mark(run):
    first = [ThinkingPart(HALF), TextPart(HALF), ToolCallPart(HALF, {}, HALF)]
    result = await run(responding(first, [TextPart(f"Hi {HALF}")]))
    assert result.output == "Hi \ufffd"
    assert len(list(result.message_history)) == 4


@pytest.mark.parametrize(
    ("chunks", "whole"),
    [
        ([f"Hi {HALF}", "\ude00!"], "Hi 😀!"),
        ([f"Hi {HALF}", "!"], "Hi \ufffd!"),
        (["Hi ", HALF], "Hi \ufffd"),
    ],
)
async def test_halves_are_joined_across_a_streams_chunks(run, chunks, whole):
    result = await run(streaming(*chunks), progress=True)
    said = [e.event for e in result.events if e.kind == "progress"]
    assert "".join(e.text for e in said if isinstance(e, TextChunk)) == result.output == whole


async def test_backend_may_give_them_too():
    class Clumsy:
        async def start(self): ...

        async def close(self): ...

        async def invoke(self, request):
            yield TextChunk(f"Hi {HALF}")
            yield ToolCall("1", "edit", nested(300))
            yield ToolResult("1", content=nested(300))
            yield ToolCall("2", "read", {"path": HALF})
            yield ToolResult("2", content=HALF)
            yield TurnEnd(f"Hi {HALF}")

    async with MemoryMesh(BackendAgent("desk", backend=Clumsy())) as client:
        handle = await client.agent("desk").start("Go.", progress=True)
        assert "".join(await all_of(handle.text())) == "Hi \ufffd"
        steps = [e.name for e in await all_of(handle.stream()) if e.kind.startswith("tool_")]
        assert steps == ["edit", "edit", "read", "read"]
