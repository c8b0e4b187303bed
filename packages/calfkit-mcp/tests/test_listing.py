"""One odd tool costs neither a server's other tools nor a model's request."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from calfkit_mcp.schemas import flattened, repaired
from harness.toolboxes import hosting, raw_server


def tool(name, schema=None, **fields):
    return {"name": name, "inputSchema": schema or {"type": "object"}, **fields}


def taking(**properties):
    return {"type": "object", "properties": properties}


def nested(depth):
    return taking(inner=nested(depth - 1)) if depth else {}


async def offered(parameters):
    async with hosting(parameters) as box:
        return {name.removeprefix("box__"): s.schema for name, s in (await box.offered()).items()}


UNUSABLE = [
    None,
    "search",
    {"inputSchema": {"type": "object"}},
    tool(7),
    tool("list", {"type": "array"}),
    tool("words", "an object"),
    tool("deep", nested(40)),
    tool("long", description="x" * 200_000),
]


async def test_tool_that_cannot_be_used_is_left_out_with_one_warning(tmp_path, caplog):
    async with hosting(raw_server(tmp_path, tool("first"), *UNUSABLE, tool("last"))) as box:
        assert list(await box.offered()) == ["box__first", "box__last"]
    assert caplog.text.count("'box' leaves out") == len(UNUSABLE)
    assert "'list', which takes arguments that are not an object" in caplog.text


async def test_flaw_in_what_no_model_reads_costs_nothing(tmp_path):
    flawed = [
        {"name": "bare"},
        tool("output", outputSchema={"type": "array"}),
        tool("hints", annotations={"readOnlyHint": "perhaps"}),
        tool("icons", icons="none", description=["a"], execution=1, _meta=[]),
    ]
    schemas = await offered(raw_server(tmp_path, *flawed))
    assert schemas == dict.fromkeys(["bare", "output", "hints", "icons"], taking())


STRING = {"type": "string"}
REPAIRED = {
    "alternatives": (
        {"anyOf": [taking(a=STRING), {"allOf": [taking(b=STRING)]}]},
        taking(a=STRING, b=STRING),
    ),
    "reference": (
        {"$ref": "#/$defs/A", "$defs": {"A": taking(a=STRING)}},
        taking(a=STRING) | {"$defs": {"A": taking(a=STRING)}},
    ),
    "negation": (taking(a=STRING) | {"not": {"required": ["b"]}}, taking(a=STRING)),
    "required": (
        taking(a={"type": "text", "required": True}, b={"type": "String", "required": False}),
        taking(a=STRING, b=STRING) | {"required": ["a"]},
    ),
    "types": (
        taking(a="string", b={"type": "money"}, c={"type": "int", "nullable": True}, d=None),
        taking(a=STRING, b={}, c={"type": ["integer", "null"], "nullable": True}, d={}),
    ),
    "lists": (
        taking(a={"type": "array"}, b={"type": "array", "items": [STRING]}),
        taking(
            a={"type": "array", "items": {}},
            b={"type": "array", "items": {}, "prefixItems": [STRING]},
        ),
    ),
    "draft-4": (
        taking(a={"minimum": 0, "exclusiveMinimum": True})
        | {"$schema": "http://json-schema.org/draft-04/schema#"},
        taking(a={"exclusiveMinimum": 0}),
    ),
    "unreadable": (
        taking(a={"$ref": "#/nowhere"}, b={"pattern": "(", "maxLength": "9", "enum": "x"}),
        taking(a={}, b={}),
    ),
    "renamed": (
        taking(**{"$a": STRING, "b": {"$ref": "#/properties/%24a"}}),
        taking(a=STRING | {"description": "Stands for '$a'."}, b={"$ref": "#/properties/a"})
        | {"required": []},
    ),
    "keywords-as-names": (taking(type=STRING, required=STRING, items={"default": {"type": 1}}),)
    * 2,
}


async def test_schema_is_repaired_and_its_tool_can_be_called(tmp_path):
    tools = [tool(name, written) for name, (written, _) in REPAIRED.items()]
    async with hosting(raw_server(tmp_path, *tools)) as box:
        schemas = {name: spec.schema for name, spec in (await box.offered()).items()}
        assert json.loads(await box.call("required", a="x")) == {"a": "x"}
        assert "'a' is a required property" in await box.call("required", b="x")
    assert schemas == {f"box__{name}": expected for name, (_, expected) in REPAIRED.items()}


WORDS = st.sampled_from(
    [
        *("type", "properties", "required", "items", "anyOf", "allOf", "not", "enum", "pattern"),
        *("minimum", "exclusiveMinimum", "nullable", "additionalItems", "additionalProperties"),
        *("$ref", "$defs", "#", "#/$defs/type", "#/properties", "object", "array", "text"),
    ]
)
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 1) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(WORDS, JUNK, max_size=5))
def test_any_schema_comes_out_valid(written):
    schema, _ = flattened(repaired({**written, "type": "object"}))
    Draft202012Validator.check_schema(schema)
    assert schema["type"] == "object"
    assert not schema.keys() & {"anyOf", "allOf", "not", "enum", "$ref"}


FIRST = {"tools": [tool("a")], "nextCursor": ""}


@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({"": {"tools": [tool("b")], "nextCursor": "2"}, "2": {"tools": [tool("c")]}}, "abc"),
        ({"": {"tools": [tool("b")], "nextCursor": ""}}, "ab"),
        ({"": {"tools": [], "nextCursor": "2"}, "2": {"tools": [tool("c")]}}, "ac"),
        ({"": FIRST}, "a"),
        ({}, "a"),
    ],
    ids=["leads on", "comes twice", "leads past an empty page", "starts again", "is refused"],
)
async def test_empty_cursor_is_followed(tmp_path, caplog, pages, names):
    assert list(await offered(raw_server(tmp_path, start=FIRST, **pages))) == list(names)
    assert "leaves out" not in caplog.text


@pytest.mark.parametrize("server", ["http-2", "http-1"], indirect=True)
async def test_tool_that_is_only_for_an_app_is_not_offered(server):
    audiences = {"app": ["app"], "nobody": [], "both": ["app", "model"]}
    server.set(tools=[tool(n, _meta={"ui": {"visibility": to}}) for n, to in audiences.items()])
    async with hosting(server.parameters()) as box:
        names = await box.offered()
        assert [name for name in audiences if f"box__{name}" in names] == ["both"]
        assert "no such tool" in await box.call("app")
    assert "called app" not in server.events
