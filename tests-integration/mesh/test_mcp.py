"""MCP toolboxes with the providers' SDKs and real brokers. The rest is in the package's tests."""

from pathlib import Path

import pytest

from calfkit import Client, NodeFaultError, StatelessAgent, Worker
from calfkit.mcp import MCPToolboxNode
from calfkit.provisioning import ProvisioningConfig
from calfkit.testing import MemoryMesh
from harness import eventually, unique
from harness.provider import APIS, Failure, Provider, call
from harness.toolboxes import PIXEL, Caller, Server, raw_server

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "mcp_toolbox.py"
IMAGE = {"type": "image", "mimeType": "image/png", "data": PIXEL}
DATA_URL = f"data:image/png;base64,{PIXEL}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("http-2", tmp_path_factory.mktemp("mcp")) as server:
        yield server


def images_in(value):
    match value:
        case {"image_url": {"url": url}} | {"image_url": url}:
            return [url]
        case {"type": "image", "source": {"media_type": media_type, "data": data}}:
            return [f"data:{media_type};base64,{data}"]
        case dict():
            return images_in(list(value.values()))
        case list():
            return [image for item in value for image in images_in(item)]
    return []


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("is_error", [False, True])
async def test_image_reaches_the_provider_as_an_image(server, api, is_error):
    await server.start()
    server.set(tools=[{"name": "files/read.all" * 9, "inputSchema": {"type": "object"}}])
    toolbox = MCPToolboxNode("box", server.parameters())
    content = [{"type": "text", "text": "The chart:"}, {"type": "text", "text": ""}, IMAGE]
    calls = [call("box__give", content=content, isError=is_error), call("box__give", content=[])]
    with Provider([calls, "A dot."]) as provider:
        agent = StatelessAgent("viewer", model_client=provider.client(api), tools=[toolbox])
        async with MemoryMesh(toolbox, agent) as client:
            result = await client.agent("viewer").execute("Look.", timeout=60)
    last = provider.requests[-1]
    assert result.output == "A dot."
    assert not provider.rejected
    assert images_in(last.body) == [DATA_URL]
    assert "The chart:" in last.results[0]
    assert PIXEL not in last.text


ODD_SCHEMAS = [
    {"anyOf": [{"properties": {"a": {"type": "string"}}}, {"$ref": "#"}]},
    {"properties": {"a": {"type": "text", "required": True}, "b": True, "c": False}},
    {"properties": {"a": {"$ref": "#/$defs/Missing"}, "b": {"$ref": "#"}, "": {}, "x" * 65: {}}},
    {"properties": {"a": {"$ref": "#/properties/a"}, "b": {"$ref": "#/properties/c"}, "c": {}}},
    {"properties": {"a": {"$ref": "#/definitions/A"}}, "definitions": {"A": {"type": "array"}}},
    {"properties": {"$top": {"type": "integer"}, "page[size]": {"type": "integer"}}},
]


@pytest.mark.parametrize("api", APIS)
async def test_provider_takes_every_odd_schema(tmp_path, api):
    tools = [{"name": f"odd{n}", "inputSchema": schema} for n, schema in enumerate(ODD_SCHEMAS)]
    toolbox = MCPToolboxNode("box", raw_server(tmp_path, *tools))
    with Provider([call("box__odd5", top=1, page_size=2), "Done."]) as provider:
        agent = StatelessAgent("reader", model_client=provider.client(api), tools=[toolbox])
        async with MemoryMesh(toolbox, agent) as client:
            await client.agent("reader").execute("Look.", timeout=60)
    assert len(provider.requests[-1].tools) == len(ODD_SCHEMAS)
    assert provider.requests[-1].results == ['{"$top": 1, "page[size]": 2}']


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("count", [128, 140])
async def test_refusal_of_too_many_tools_points_to_include(tmp_path, api, count):
    toolbox = MCPToolboxNode(
        "box", raw_server(tmp_path, *({"name": f"t{n}"} for n in range(count)))
    )
    with Provider([Failure(400, "Bad request.")]) as provider:
        agent = StatelessAgent("reader", model_client=provider.client(api), tools=[toolbox])
        async with MemoryMesh(toolbox, agent) as client:
            with pytest.raises(NodeFaultError, match="Bad request") as raised:
                await client.agent("reader").execute("Look.", timeout=60)
    assert ("include=" in raised.value.report.message) == (count > 128)


async def test_toolbox_deployed_later_is_used_and_outlives_its_server(broker, tmp_path):
    name = unique("box")
    box = Caller(name, name=unique("caller"))
    provisioning = ProvisioningConfig(enabled=True)
    with Server("stdio-2", tmp_path) as server:
        async with (
            Client.connect(broker.address, provisioning=provisioning) as box.client,
            Worker(box.client, [box.agent]),
        ):
            assert await box.offered() == {}
            async with Worker(box.client, [MCPToolboxNode(name, server.parameters())]):
                [shown] = (await box.returned("give", content=[IMAGE])).content
                assert shown.base64 == PIXEL
                server.kill()
                await eventually(lambda: len(server.pids) == 2)
                await eventually(box.is_listed)
                assert await box.call("echo", text="back") == "back"
            assert await box.is_unlisted()


async def test_example_runs(processes):
    example = await processes.start(EXAMPLE, ready=None)
    assert await example.wait(120) == 0
    assert example.output.splitlines() == [
        "The server has: count, write_off",
        "The model may use: warehouse__count",
        "We have 12 kettles.",
    ]
