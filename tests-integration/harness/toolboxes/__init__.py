"""MCP servers on the official SDK, and an agent that calls whichever of their tools it is told."""

import fcntl
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from calfkit import StatelessAgent, Toolboxes
from calfkit.mcp import MCPToolboxNode, StdioServerParameters, StreamableHttpParameters
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from harness.isolation import AMBIENT, CACHE
from harness.processes import Processes

KINDS = ["stdio-2", "http-2", "stdio-1", "http-1"]
OLD_SDK = "mcp==1.30.0"
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="  # noqa: E501
_SCRIPT = Path(__file__).with_name("server.py")


def python_with_old_sdk():
    folder = CACHE / OLD_SDK.replace("==", "-")
    python, done = folder / "bin" / "python", folder / "done"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "mcp.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and python.exists()):
            shutil.rmtree(folder, ignore_errors=True)
            for command in (
                ["venv", "--python", sys.executable, folder],
                ["pip", "install", "--compile-bytecode", "--python", python, OLD_SDK],
            ):
                uv = [AMBIENT.get("UV", "uv"), "--quiet", *command]
                subprocess.run(uv, cwd=Path(__file__).parent, env=AMBIENT, check=True)
            done.touch()
    return python


class Server:
    """One of `KINDS`. Over HTTP it runs from `start()`; over stdio, a toolbox runs it."""

    def __init__(self, kind, folder):
        self.is_http = kind.startswith("http")
        self.folder = folder
        python = python_with_old_sdk() if kind.endswith("1") else sys.executable
        self._command = [python, "-P", _SCRIPT, folder]
        self._processes = Processes(folder)
        # Bound but not listening, so that nothing else takes the port while the server is down.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._port.bind(("127.0.0.1", 0))
        self.port = self._port.getsockname()[1]
        self.reset()

    def reset(self):
        self.set()
        (self.folder / "events").write_text("")

    def set(self, **settings):
        """Replace its settings: `tools`, `listing`, `released`, `status` and `exit`."""
        (self.folder / "draft").write_text(json.dumps(settings))
        (self.folder / "draft").replace(self.folder / "settings")

    @property
    def events(self):
        return (self.folder / "events").read_text().splitlines()

    @property
    def pids(self):
        return [int(event.split()[1]) for event in self.events if event.startswith("started")]

    def parameters(self, **options):
        if self.is_http:
            url = f"http://127.0.0.1:{self.port}/mcp"
            return StreamableHttpParameters(**{"url": url, **options})
        return StdioServerParameters(command=self._command[0], args=self._command[1:], **options)

    async def start(self):
        started = self._processes.started
        if self.is_http and not (started and started[-1].returncode is None):
            await self._processes.spawn(*self._command, self.port).wait_for("ready\n")

    async def restart(self):
        """After a crash or `kill()`. Over stdio that is the toolbox's job."""
        if self.is_http:
            await self._processes.started[-1].wait()
            await self.start()

    def kill(self):
        os.kill(self.pids[-1], signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._processes.__exit__()
        self._port.close()


def raw_server(folder, *tools, **pages):
    """Parameters for a server that lists exactly these tools, or these pages by their cursors."""
    (folder / "pages").write_text(json.dumps(pages or {"start": {"tools": tools}}))
    script = _SCRIPT.with_name("raw_server.py")
    return StdioServerParameters(command=sys.executable, args=["-IS", script, folder / "pages"])


class Caller:
    """Its `agent` makes the one call in its prompt, and answers with what its model was shown."""

    def __init__(self, toolbox="box", tools=None, name="caller", **options):
        self.client = None
        self.model = ScriptedModel(self._turn)
        tools = tools or [Toolboxes(toolbox)]
        self.agent = StatelessAgent(name, model_client=self.model, tools=tools, **options)
        self._toolbox = toolbox

    def _turn(self, request):
        last = request.messages[-1]
        if last.role == "tool":
            return last.content
        name, args = json.loads(last.content)
        return tool_call(name, **args) if name else "Nothing to do."

    async def start(self, tool, /, **args):
        name = tool and f"{self._toolbox}__{tool}"
        return await self.client.agent(self.agent.name).start(json.dumps([name, args]))

    async def call(self, tool, /, **args):
        return (await (await self.start(tool, **args)).result(timeout=60)).output

    async def returned(self, tool, /, **args):
        """The call's `ToolReturnPart`, from the history."""
        result = await (await self.start(tool, **args)).result(timeout=60)
        return result.message_history[-2].parts[0]

    async def offered(self):
        """The tools that the model has on a new turn."""
        await self.call(None)
        return self.model.requests[-1].tools

    async def is_listed(self):
        return self._toolbox in await self.client.mesh.get_tools()

    async def is_unlisted(self):
        return not await self.is_listed()


@asynccontextmanager
async def hosting(parameters, *others, name="box", **options):
    """Serve a toolbox and a `Caller` of it in memory. `options` are the caller's."""
    caller = Caller(name, **options)
    async with MemoryMesh(MCPToolboxNode(name, parameters), caller.agent, *others) as caller.client:
        yield caller
