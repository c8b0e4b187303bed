"""The MCP project's own demonstration server, built on the TypeScript SDK.

Only those of its tools that stay on this machine are called.
"""

import json
import socket

import pytest

from calfkit import NodeFaultError
from calfkit.mcp import StdioServerParameters, StreamableHttpParameters
from harness import eventually
from harness.toolboxes import hosting

PACKAGE = "@modelcontextprotocol/server-everything@2026.8.31"
# It has no setting for the address, and would listen on every interface.
ON_LOOPBACK = """
const { Server } = require("node:net"), { listen } = Server.prototype;
Server.prototype.listen = function (port, ready) {
  return listen.call(this, Number(port), "127.0.0.1", ready);
};
"""

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def command(install):
    return [install.node() / "node", install.npm(PACKAGE) / "mcp-server-everything"]


@pytest.fixture
def http(command, processes, offline, tmp_path):
    """The parameters of a server over HTTP, and a function that starts it."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (preload := tmp_path / "loopback.cjs").write_text(ON_LOOPBACK)

    async def start():
        words = [command[0], "--require", preload, command[1], "streamableHttp"]
        process = processes.spawn(*words, env=offline | {"PORT": str(port)})
        await process.wait_for("listening on port")
        return process

    return StreamableHttpParameters(f"http://127.0.0.1:{port}/mcp"), start


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_each_kind_of_result_reaches_the_model(transport, command, http, offline):
    parameters, start = http
    if transport == "http":
        await start()
    else:
        parameters = StdioServerParameters(command[0], [command[1], "stdio"], env=offline)
    async with hosting(parameters) as box:
        assert await box.call("echo", message="hello") == "Echo: hello"
        assert "5" in await box.call("get-sum", a=2, b=3)
        assert "not valid" in await box.call("get-sum", a="two", b=3)

        _, image, _ = (await box.returned("get-tiny-image")).content
        assert (image.media_type, image.data[:4]) == ("image/png", b"\x89PNG")

        weather = json.loads(await box.call("get-structured-content", location="Chicago"))
        assert weather.keys() == {"temperature", "conditions", "humidity"}

        assert (await box.call("get-resource-links", count=2)).count("at demo://") == 2
        assert "plaintext" in await box.call("get-resource-reference", resourceType="Text")
        assert (await box.returned("get-resource-reference", resourceId=-1)).outcome == "failed"
        assert "completed" in await box.call("trigger-long-running-operation", duration=1, steps=2)


async def test_restart_in_a_call_faults_it_and_the_next_one_works(http):
    parameters, start = http
    process = await start()
    async with hosting(parameters) as box:
        await box.call("echo", message="before")
        requests = process.output.count("POST")
        slow = await box.start("trigger-long-running-operation", duration=600, steps=600)
        await process.wait_for("POST", count=requests + 1)
        process.kill()
        with pytest.raises(NodeFaultError, match=r"calf\.delivery\.(interrupted|failed)"):
            await slow.result(timeout=25)
        await eventually(box.is_unlisted)
        await start()
        await eventually(box.is_listed)
        assert await box.call("echo", message="after") == "Echo: after"
