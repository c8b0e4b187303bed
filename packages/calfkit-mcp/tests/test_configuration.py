"""Parameters as people type them, and the secrets in them."""

import base64
import json
import logging
import sys
import traceback

import httpx2
import mcp
import pytest

import calfkit.mcp
from calfkit import NodeFaultError, StatelessAgent, Toolbox, Toolboxes, Tools
from calfkit.mcp import MCPToolboxNode, StdioServerParameters, StreamableHttpParameters
from calfkit.testing import MemoryMesh, ScriptedModel
from harness.toolboxes import Caller, hosting

URL = "http://127.0.0.1/mcp"
SECRET = "hunter2-0123456789"


def test_defaults():
    program, remote = StdioServerParameters(command="server"), StreamableHttpParameters(url=URL)
    assert (program.args, program.env, program.cwd, program.encoding) == ([], None, None, "utf-8")
    assert (remote.headers, remote.timeout, remote.auth) == (None, 30.0, None)
    assert calfkit.mcp.MCPToolbox is Toolbox


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: StdioServerParameters(" "), "give the program"),
        (lambda: StdioServerParameters("s", args=f"--key {SECRET}"), "valid list"),
        (lambda: StdioServerParameters("s", env={"A": SECRET, "TOKEN": None}), "env.TOKEN"),
        (lambda: StdioServerParameters("s", encoding="utf-9"), "not an encoding"),
        (lambda: StdioServerParameters("s", environment={"A": SECRET}), "environment"),
        (lambda: StdioServerParameters("s", timeout=0), "greater than 0"),
        (lambda: StreamableHttpParameters(f"localhost:8000/{SECRET}"), "whole URL"),
        (lambda: StreamableHttpParameters(f"http://user:{SECRET}"), "whole URL"),
        (lambda: StreamableHttpParameters(URL, headers={"Key": f"{SECRET}\nx"}), "one line"),
        (lambda: StreamableHttpParameters(URL, headers={f"Key: {SECRET}": ""}), "header's name"),
        (lambda: StreamableHttpParameters(URL, auth=SECRET), "instance of Auth"),
    ],
)
def test_bad_parameters_are_explained_without_their_secrets(make, complaint):
    with pytest.raises(ValueError, match=complaint) as caught:
        make()
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", ["", "my box", "docs.v2", "a__b", "a_", "x" * 65])
def test_toolbox_name_must_suit_a_tool_name(name):
    with pytest.raises(ValueError, match="name"):
        MCPToolboxNode(name, StreamableHttpParameters(URL))


@pytest.mark.parametrize("parameters", [URL, mcp.StdioServerParameters(command="server")])
def test_other_kinds_of_parameters_are_refused(parameters):
    with pytest.raises(TypeError, match=r"from calfkit\.mcp"):
        MCPToolboxNode("box", parameters)


@pytest.mark.parametrize("beside", [Toolboxes("box"), Toolboxes(discover=True)])
def test_node_in_tools_counts_as_a_declaration_of_its_toolbox(beside):
    toolbox, model = MCPToolboxNode("box", StreamableHttpParameters(URL)), ScriptedModel([])
    with pytest.raises(ValueError, match=r"twice|covers all"):
        StatelessAgent("agent", model_client=model, tools=[toolbox, beside])


async def test_agent_that_is_given_the_node_does_not_connect(tmp_path, caplog):
    toolbox = MCPToolboxNode("box", StdioServerParameters(tmp_path / "absent"))
    box = Caller(tools=[toolbox])
    async with MemoryMesh(box.agent) as box.client:
        assert await box.offered() == {}
    assert "goes on without 'box'" in caplog.text


async def test_discovering_tools_leaves_toolboxes_out(server):
    async with hosting(server.parameters(), tools=[Tools(discover=True)]) as box:
        assert await box.is_listed()
        assert await box.offered() == {}


def test_reprs_hold_no_secrets():
    url = f"https://user:{SECRET}@127.0.0.1:8443/{SECRET}?key={SECRET}"
    remote = StreamableHttpParameters(url, headers={"Key": SECRET}, auth=("user", SECRET))
    program = StdioServerParameters("server", [SECRET], {"KEY": SECRET})
    assert repr(remote) == "<StreamableHttpParameters 'https://127.0.0.1:8443'>"
    assert repr(program) == "<StdioServerParameters 'server'>"


@pytest.mark.parametrize("auth", [("ann", SECRET), httpx2.BasicAuth("ann", SECRET)])
async def test_headers_and_auth_are_sent_without_the_space_around_them(server, auth):
    url = f" HTTP://127.0.0.1:{server.port}/mcp?team=7\n"
    parameters = server.parameters(url=url, headers={"X-Key ": " abc\r\n"}, auth=auth)
    async with hosting(parameters) as box:
        seen = json.loads(await box.call("describe"))
    basic = base64.b64encode(f"ann:{SECRET}".encode()).decode()
    assert seen["headers"]["authorization"] == f"Basic {basic}"
    assert (seen["headers"]["x-key"], seen["query"]) == ("abc", "team=7")


@pytest.mark.parametrize("server", ["http-2", "http-1"], indirect=True)
async def test_secrets_of_a_remote_server_stay_out_of_logs_and_faults(server, caplog):
    caplog.set_level(logging.DEBUG)
    password, path, query, token = secrets = [f"{SECRET}-{place}" for place in "abcd"]
    url = f"http://ann:{password}@127.0.0.1:{server.port}/{path}?key={query}"
    parameters = server.parameters(url=url, headers={"X-Token": f"Token {token}"})
    quoted = f"Refused: {' '.join(secrets)}"
    async with hosting(parameters) as box:
        with pytest.raises(NodeFaultError, match="Refused") as fault:
            await box.call("refuse", code=1, message=quoted)
        told = await box.call("give", content=[{"type": "text", "text": quoted}], isError=True)
    server.set(status=401)
    with pytest.raises(ConnectionError) as refusal:
        async with hosting(parameters):
            pass
    assert "HTTP Request: POST" in caplog.text
    assert told.startswith("Refused")
    everything = [caplog.text, told, fault.value.report.model_dump_json(), str(refusal.value)]
    assert SECRET not in "".join(everything)


async def test_secrets_that_a_program_prints_stay_out_of_logs_and_errors(caplog, capfd):
    caplog.set_level(logging.DEBUG)
    script = "import os, sys; print(os.environ['KEY']); sys.exit('Bad key: ' + os.environ['KEY'])"
    parameters = StdioServerParameters(sys.executable, ["-c", script], {"KEY": f"{SECRET}\nsecond"})
    with pytest.raises(ConnectionError, match="Bad key") as caught:
        async with hosting(parameters):
            pass
    assert "Bad key" in caplog.text
    assert SECRET not in caplog.text + str(caught.value) + capfd.readouterr().err
