"""What a model sees of the values that tools return."""

import enum
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest
from pydantic import BaseModel
from pydantic_ai.messages import (
    BinaryContent,
    ImageUrl,
    ModelResponse,
    TextPart,
    ToolReturnPart,
    is_multi_modal_content,
)
from pydantic_ai.models.function import FunctionModel
from pydantic_core import from_json

from calfkit import FaultTypes, NodeFaultError, StatelessAgent, agent_tool
from calfkit.models import FilePart
from calfkit.testing import tool_call

PNG = b"\x89PNG\r\n\x1a\n\xff\xfe"
URL = "http://127.0.0.1/cat.png"


class Receipt(BaseModel):
    due: date


@dataclass
class Point:
    x: int


class Mood(enum.Enum):
    CALM = "calm"


@pytest.fixture
def returning(scripted, run):
    """Runs an agent whose tool returns `value`, and gives the agent and its result."""

    async def returning(value):
        tool = agent_tool(lambda: value, name="fetch")
        agent = scripted("helper", [tool_call("fetch"), "Done."], tools=[tool])
        return agent, await run(agent, tool)

    return returning


@pytest.fixture
def files_shown(run):
    """Lists the files that the agent `name` would send to its model for a history."""

    async def files_shown(name, history):
        contents = []

        def look(messages, info):
            contents.extend(getattr(p, "content", None) for m in messages for p in m.parts)
            return ModelResponse([TextPart("Seen.")])

        await run(StatelessAgent(name, model_client=FunctionModel(look)), message_history=history)
        pieces = [piece for c in contents for piece in (c if isinstance(c, list) else [c])]
        return [piece for piece in pieces if is_multi_modal_content(piece)]

    return files_shown


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("naïve \x00 🐄", "naïve \x00 🐄"),
        (None, "(no output)"),
        ("", "(no output)"),
        (" \n", "(no output)"),
        (0, "0"),
        (False, "false"),
        ([], "[]"),
        ({}, "{}"),
        (["only"], '["only"]'),
        (2**70, str(2**70)),
        (float("nan"), "NaN"),
        ({1: {"a"}, "b": (1.5,)}, '{"1":["a"],"b":[1.5]}'),
        (Receipt(due=date(2030, 1, 2)), '{"due":"2030-01-02"}'),
        ([Point(1), Mood.CALM, Decimal("0.10")], '[{"x":1},"calm","0.10"]'),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (b"text", "text"),
        (
            FilePart("application/zip", data=b"12345"),
            "[A file of type application/zip, of 5 bytes]",
        ),
        (FilePart("image/png", uri=URL), f"[A file of type image/png, at {URL}]"),
    ],
    ids=lambda thing: ascii(thing)[:24],
)
async def test_a_value_is_shown_faithfully(returning, results, value, shown):
    agent, _ = await returning(value)
    assert results(agent) == [shown]


def nested(depth):
    return [nested(depth - 1)] if depth else []


def cyclic():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value",
    [object(), PNG, "\ud800", cyclic(), nested(100), {"f": len}],
    ids=["object", "binary", "surrogate", "cyclic", "deep", "function"],
)
async def test_a_value_that_json_cannot_hold_is_a_fault_of_the_tool(returning, value):
    with pytest.raises(NodeFaultError, match=r"JSON|nested") as raised:
        await returning(value)
    report = raised.value.report
    assert (report.error_type, report.origin_node_id) == (FaultTypes.EXCEPTION, "fetch")


async def test_the_history_keeps_a_result_as_data(returning):
    _, result = await returning({"rows": [1, 2]})
    [part] = result.message_history[2].parts
    assert (type(part), part.content) == (ToolReturnPart, {"rows": [1, 2]})


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: {"in": [x]}])
@pytest.mark.parametrize(
    "lookalike",
    [
        {"kind": "image-url", "url": URL, "media_type": "image/png", "force_download": True},
        {"kind": "binary", "data": "aGk=", "media_type": "image/png", "row": 7},
        {"kind": "uploaded-file", "file_id": "f", "provider_name": "openai", "media_type": "a/b"},
    ],
    ids=lambda lookalike: lookalike["kind"],
)
async def test_data_shaped_like_a_file_stays_data(returning, results, files_shown, lookalike, wrap):
    agent, result = await returning(wrap(lookalike))
    assert from_json(results(agent)[0]) == wrap(lookalike)
    assert result.message_history[2].parts[0].structured_content() == wrap(lookalike)
    assert await files_shown("helper", result.message_history) == []
    assert await files_shown("peer", result.message_history) == []


async def test_a_url_object_from_a_tool_is_only_ever_shown(returning, results, files_shown):
    agent, result = await returning(ImageUrl(URL, force_download=True))
    assert from_json(results(agent)[0])["url"] == URL
    assert await files_shown("helper", result.message_history) == []


@pytest.mark.parametrize(
    "value",
    [
        FilePart("image/png", data=PNG),
        BinaryContent(PNG, media_type="image/png"),
        ["A chart.", BinaryContent(PNG, media_type="image/png")],
    ],
    ids=["file-part", "binary-content", "with-text"],
)
async def test_an_image_is_shown_to_the_agent_and_to_its_peers(returning, files_shown, value):
    _, result = await returning(value)
    for viewer in "helper", "peer":
        assert [file.data for file in await files_shown(viewer, result.message_history)] == [PNG]
