"""MCP's own conformance suite. `expected-failures.yaml` says what does not apply, and why."""

import asyncio
import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from starlette.requests import Request

from calfkit import Agent, Interactive, agent_tool
from calfkit.models import FilePart, TextPart
from calfkit.server import Caller, create_app
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from harness.isolation import AMBIENT, CACHE
from harness.programs import require
from harness.served import listening

SUITE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"
EXPECTED = yaml.safe_load(Path(__file__).with_name("expected-failures.yaml").read_text())
IMAGE = FilePart("image/png", data=b"\x89PNG\r\n\x1a\n")
DOCUMENT = FilePart("text/plain", data=b"A note.")


@pytest.fixture(scope="session")
def suite():
    """The command that runs it. It is not in package.json, since CI has no use for it."""
    node = shutil.which("node")
    if (
        not node
        or int(subprocess.check_output([node, "-p", "parseInt(process.versions.node)"])) < 22
    ):
        node = CACHE / "node/bin/node"
        if not node.exists():
            mamba = require("micromamba", "MCP's conformance", "Install it, or Node.js 22.")
            create = [
                mamba,
                "create",
                "-qy",
                "-p",
                CACHE / "node",
                "-c",
                "conda-forge",
                "nodejs>=22",
            ]
            subprocess.run(create, env=AMBIENT, check=True)
    folder = CACHE / SUITE.rpartition("/")[2]
    if not (program := folder / "node_modules/.bin/conformance").exists():
        npm = require("npm", "MCP's conformance", "Install Node.js.")
        install = [
            npm,
            "install",
            "--ignore-scripts",
            "--loglevel=error",
            "--prefix",
            folder,
            SUITE,
        ]
        subprocess.run(install, env=AMBIENT, check=True)
    return node, program


@agent_tool
def act() -> str:
    """Do something."""
    return "Done."


def answering(name, output):
    agent = Agent(name, model_client=ScriptedModel(lambda request: "Done."))
    agent.after_node(lambda ctx, said: output)
    return agent


def acting(name, *, times=1, permission=None):
    def turn(request):
        done = sum(message.role == "tool" for message in request.messages)
        return tool_call("act") if done < times else "Done."

    return Agent(name, model_client=ScriptedModel(turn), tools=[act], permission=permission)


def agents():
    """One for each tool of the suite's that an agent can be."""
    return [
        answering("test_simple_text", "This is a simple text response for testing."),
        answering("test_image_content", IMAGE),
        answering("test_audio_content", FilePart("audio/wav", data=b"RIFF")),
        answering("test_embedded_resource", DOCUMENT),
        answering("test_multiple_content_types", [TextPart("Here."), IMAGE, DOCUMENT]),
        Agent("test_error_handling", model_client=ScriptedModel(lambda _: ValueError("No."))),
        acting("test_tool_with_progress"),
        acting("test_reconnection"),
        acting("test_logging_tool"),
        *(acting(name, permission=Interactive()) for name in ASKING),
        acting("test_input_required_result_multi_round", times=2, permission=Interactive()),
    ]


ASKING = [
    "test_elicitation",
    "test_streaming_elicitation",
    "test_input_required_result_elicitation",
    "test_input_required_result_request_state",
    "test_input_required_result_tampered_state",
]


def fitted(app):
    """The suite calls tools with no `prompt`, and fills in forms with no `approved`. Add them."""

    async def serve(scope, receive, send):
        if scope["type"] != "http" or scope["method"] != "POST":
            return await app(scope, receive, send)
        body = await Request(scope, receive).body()
        unread = [json.dumps(json.loads(body, object_hook=fit)).encode()]

        async def read():
            return {"type": "http.request", "body": unread.pop()} if unread else await receive()

        return await app(scope, read, send)

    def fit(fields):
        if fields.get("method") == "tools/call":
            fields["params"]["arguments"] = {"prompt": "Go."}
        if fields.get("action") == "accept":
            fields["content"] = {"approved": True}
        return fields

    return serve


async def as_operator(request):
    return Caller("suite", operator=True)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("version", ["2025-11-25", "2026-07-28"])
async def test_only_what_does_not_apply_fails(suite, version, tmp_path):
    baseline = tmp_path / "baseline.yaml"
    excused = [
        name for group in EXPECTED for name in group.get("both", []) + group.get(version, [])
    ]
    baseline.write_text(yaml.safe_dump({"server": excused}))
    async with (
        MemoryMesh(act, *agents()) as client,
        listening(fitted(create_app(client, authenticate=as_operator))) as url,
    ):
        options = "--suite", "all", "--spec-version", version, "--expected-failures", baseline
        running = await asyncio.create_subprocess_exec(
            *suite, "server", "--url", f"{url}/mcp", *options, "-o", tmp_path, cwd=tmp_path
        )
        assert await running.wait() == 0
