"""What a model is shown of a server's tools, and of their results."""

import re

import pytest

from calfkit import Toolbox, Toolboxes
from calfkit.mcp import MCPToolboxNode
from calfkit.testing import MemoryMesh
from harness.toolboxes import PIXEL, Caller, hosting


def text(words):
    return {"type": "text", "text": words}


def image(media_type="image/png", data=PIXEL):
    return {"type": "image", "mimeType": media_type, "data": data}


def resource(**fields):
    return {"type": "resource", "resource": {"uri": "file:///a", **fields}}


def tool(name, schema=None, **fields):
    return {"name": name, "inputSchema": {"type": "object", **(schema or {})}, **fields}


LINK = {"type": "resource_link", "uri": "file:///r.csv", "name": "Report", "description": "Sales"}
RESULTS = {
    "nothing": ([], None, ""),
    "several texts": ([text("a"), text(" "), text("b")], None, ["a", "b"]),
    "data and its text": ([text('{\n "a": 1, "b": 2}')], {"a": 1, "b": 2}, {"a": 1, "b": 2}),
    "data and a summary": ([text("One hit")], {"ids": [7]}, ["One hit", {"ids": [7]}]),
    "wrapped text": ([text("Oslo")], {"result": "Oslo"}, "Oslo"),
    "wrapped number": ([text("3")], {"result": 3}, "3"),
    "wrapped list": ([text("a"), text("b")], {"result": ["a", "b"]}, ["a", "b"]),
    "wrapped empty list": ([], {"result": []}, []),
    "wrapped None": ([], {"result": None}, ""),
    "wrapped image": ([image()], {"content": [image()]}, ["<image/png>"]),
    "image and data": ([image()], {"width": 1}, ["<image/png>", '{"width":1}']),
    "image as people label it": ([image(" Image/JPG; q=1", "/9j/4A==")], None, ["<image/jpeg>"]),
    "image of another type": ([image("image/jpeg")], None, ["<image/png>"]),
    "no image at all": ([image(data="PHN2Zy8+")], None, "[A file of type image/png, of 6 bytes]"),
    "image in lines": ([image(data=f"{PIXEL[:76]}\r\n{PIXEL[76:]}")], None, ["<image/png>"]),
    "broken image": (
        [image(data="?")],
        None,
        "[A file of type image/png, which is not valid base64]",
    ),
    "audio": (
        [{"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}],
        None,
        ["<audio/wav>"],
    ),
    "link": (
        [LINK | {"mimeType": "text/csv"}],
        None,
        "Report: Sales\n[A file of type text/csv, at file:///r.csv]",
    ),
    "embedded text": ([resource(text="Hello")], None, "Hello"),
    "embedded image": ([resource(blob=PIXEL, mimeType="image/png")], None, ["<image/png>"]),
}


def plain(content):
    if isinstance(content, list):
        return list(map(plain, content))
    return f"<{content.media_type}>" if hasattr(content, "media_type") else content


async def test_model_is_shown_each_kind_of_content_once(server):
    shown = {}
    async with hosting(server.parameters()) as box:
        for name, (content, data, _) in RESULTS.items():
            returned = await box.returned("give", content=content, structuredContent=data)
            shown[name] = plain(returned.content)
    assert shown == {name: expected for name, (_, _, expected) in RESULTS.items()}


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"content": []}, "The tool failed, and gave no reason."),
        ({"content": [], "structuredContent": {"code": 7}}, '{"code":7}'),
        ({"content": [text("No button."), image()]}, ["No button.", "<image/png>"]),
    ],
)
async def test_error_result_keeps_its_content(server, result, expected):
    async with hosting(server.parameters()) as box:
        returned = await box.returned("give", isError=True, **result)
    assert (returned.outcome, plain(returned.content)) == ("failed", expected)


ODD_NAMES = ["a.b", "a/b", "a b", "a_b", "søk", "検索", "翻訳", "x" * 99 + "1", "x" * 99 + "2"]


@pytest.mark.parametrize("toolbox", ["box", "b" * 64], ids=["short", "longest"])
async def test_any_name_is_made_to_fit_and_still_reaches_its_tool(server, toolbox):
    server.set(tools=[tool(name, description=name) for name in ODD_NAMES])
    box = Caller(tools=[Toolboxes(Toolbox(toolbox, include=ODD_NAMES))])
    async with MemoryMesh(MCPToolboxNode(toolbox, server.parameters()), box.agent) as box.client:
        offered = await box.offered()
        assert [spec.description for spec in offered.values()] == ODD_NAMES
        for name, spec in offered.items():
            assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name)
            result = await box.client.agent("caller").execute(f'["{name}", {{}}]', timeout=30)
            assert result.output == spec.description


@pytest.mark.parametrize("others", [[], ["files/read", "files_read"]])
async def test_changed_name_does_not_depend_on_the_other_tools(server, others):
    server.set(tools=[*map(tool, others), tool("files.read", description="This one.")])
    async with hosting(server.parameters()) as box:
        assert (await box.offered())["box__files_read_f585410f"].description == "This one."


async def test_tool_that_cannot_be_offered_is_left_out_with_a_warning(shared_servers, caplog):
    server = shared_servers["http-1"]
    await server.start()
    server.set(tools=[tool("echo"), tool("research", execution={"taskSupport": "required"})])
    async with hosting(server.parameters()) as box:
        offered = await box.offered()
    assert offered["box__echo"].description == "Say it back."
    assert "box__research" not in offered
    assert "'echo', whose name is taken" in caplog.text
    assert "'research', which runs only as an MCP task" in caplog.text


async def test_schemas_are_plain_objects_that_keep_every_argument(server):
    get = {"properties": {"action": {"const": "get"}, "id": {"type": "integer"}}}
    find = {"properties": {"action": {"const": "find"}}, "required": ["action"]}
    either = {"oneOf": [{"$ref": "#/$defs/Get"}, find], "$defs": {"Get": get}}
    server.set(tools=[tool("order", either, description="Orders.")])
    async with hosting(server.parameters()) as box:
        offered = await box.offered()
        assert await box.call("order", action="find") == "order"
        assert "not valid" in await box.call("order", action="get", id="seven")
    assert offered["box__wait"].schema == {"type": "object", "properties": {}}
    order = offered["box__order"]
    assert "oneOf" not in order.schema
    assert order.schema["properties"] == {
        "action": {"anyOf": [{"const": "get"}, {"const": "find"}]},
        "id": {"type": "integer"},
    }
    assert order.description.startswith('Orders.\n\nIts arguments must fit {"oneOf":')


@pytest.mark.parametrize(("include", "expected"), [(["echo"], ["box__echo"]), ((), [])])
async def test_include_picks_tools_by_their_bare_names(server, include, expected):
    async with hosting(server.parameters(), tools=[Toolboxes(Toolbox("box", include))]) as box:
        assert list(await box.offered()) == expected
        assert "no such tool" in await box.call("crash")
