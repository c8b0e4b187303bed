"""Real coding agents, driven by a scripted model that asks for one shell command."""

import asyncio
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import psutil
import pytest

from calfkit import BackendAgent, Client, Interactive, Worker
from calfkit.backends import AcpBackend, ClaudeCodeBackend, CodexBackend
from calfkit.events import Allow, Deny, ToolCall, ToolResult
from harness import eventually, unique
from harness.nodes.acp_agent import has_ended
from harness.provider import API_KEY, Provider, call

pytestmark = pytest.mark.timeout(900)
DONE = "All done."
CODEX_CONFIG = """
model = "scripted"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false
features.apps = false

[model_providers.scripted]
name = "Scripted"
base_url = "{url}/v1"
wire_api = "responses"
"""
GEMINI_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
}


def serve_once(task, tool, arguments):
    """Ask for the task's command in the first request that offers `tool`, and then finish."""

    def script(request):
        task.heard.append(request.text)
        if tool in request.tools and not request.results:
            return call(tool, **arguments(task.command))
        return DONE

    return Provider(script)


@pytest.fixture
def task():
    return SimpleNamespace(command="echo made | tee made.txt", heard=[])


@pytest.fixture
def codex(install, task, home):
    def arguments(command):
        return {"cmd": command, "sandbox_permissions": "require_escalated", "justification": "Test"}

    folder = install.npm("@agentclientprotocol/codex-acp@2.13.0")
    with serve_once(task, "exec_command", arguments) as provider:
        (home / ".codex").mkdir()
        (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(url=provider.url))
        yield CodexBackend, [folder / "codex-acp"], {}


@pytest.fixture
def claude_code(install, task):
    folder = install.npm("@agentclientprotocol/claude-agent-acp@0.101.0")
    with serve_once(task, "Bash", lambda command: {"command": command}) as provider:
        env = {"ANTHROPIC_BASE_URL": provider.url, "ANTHROPIC_API_KEY": API_KEY}
        env["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
        yield ClaudeCodeBackend, [folder / "claude-agent-acp"], env


@pytest.fixture
def gemini(install, task, home):
    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = self.rfile.read(int(self.headers["content-length"])).decode()
            task.heard.append(asked)
            run = {"functionCall": {"name": "run_shell_command", "args": {"command": task.command}}}
            content = {"parts": [{"text": DONE} if '"functionResponse"' in asked else run]}
            answer = {
                "candidates": [{"content": {"role": "model", **content}, "finishReason": "STOP"}],
                "usageMetadata": {"promptTokenCount": 10, "candidatesTokenCount": 5},
            }
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            self.wfile.write(f"data: {json.dumps(answer)}\n\n".encode())

    folder = install.npm("@google/gemini-cli@0.72.0")
    (home / ".gemini").mkdir()
    (home / ".gemini" / "settings.json").write_text(json.dumps(GEMINI_SETTINGS))
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"GEMINI_API_KEY": API_KEY, "GEMINI_CLI_TRUST_WORKSPACE": "true"}
        env["GOOGLE_GEMINI_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
        yield AcpBackend, [folder / "gemini", "--acp", "-m", "gemini-2.5-flash"], env
        server.shutdown()


@pytest.fixture(params=["codex", "claude_code", "gemini"])
def agent(request, install, offline, tmp_path, caplog):
    kind, command, env = request.getfixturevalue(request.param)
    env = offline | env | {"PATH": f"{install.node()}{os.pathsep}{os.defpath}"}
    yield lambda policy: kind(command, permission=policy, cwd=tmp_path, env=env)
    # The SDK logs an error for any message that we fail to take.
    assert [r for r in caplog.get_records("call") if r.levelname == "ERROR"] == []


class Always:
    def __init__(self, decision):
        self.decision = decision
        self.asked = []

    async def decide(self, request):
        self.asked.append(request)
        return self.decision


async def prompt(backend, text="Make the file."):
    events = [event async for event in backend.prompt(text)]
    print(*events, sep="\n")
    return events


def only(kind, events):
    [event] = [event for event in events if isinstance(event, kind)]
    return event


async def test_allowed_command_runs(agent, task, tmp_path):
    policy = Always(Allow())
    async with agent(policy) as backend:
        events = await prompt(backend)
    assert (tmp_path / "made.txt").read_text() == "made\n"
    [request] = policy.asked
    assert task.command in str(request.detail)
    assert "made" in only(ToolResult, events).content
    assert (only(ToolCall, events).id, only(ToolResult, events).status) == (request.id, "ok")
    assert (events[-1].text, events[-1].stop_reason) == (DONE, "end_turn")


@pytest.mark.parametrize("agent", ["codex", "claude_code"], indirect=True)
async def test_tokens_are_counted_for_each_turn_and_not_since_the_start(agent):
    async with agent(Always(Allow())) as backend:
        _, second, third = [(await prompt(backend))[-1].usage for _ in range(3)]
    assert second.output_tokens == third.output_tokens > 0


async def test_denied_command_does_not_run_and_the_model_learns_why(agent, task, tmp_path):
    async with agent(Always(Deny("Not on a Friday."))) as backend:
        events = await prompt(backend)
    assert not (tmp_path / "made.txt").exists()
    assert only(ToolResult, events).content == {"denied": "Not on a Friday."}
    # This model is quick enough to answer once more before the interruption takes hold.
    assert (events[-1].text.split("\n\n")[-1], events[-1].stop_reason) == (DONE, "end_turn")
    assert any("Not on a Friday." in heard and "Make the file." in heard for heard in task.heard)


async def test_person_approves_a_command_through_the_mesh(agent, task, tansu_broker, tmp_path):
    node = BackendAgent(unique("coder"), backend=agent(Interactive()))
    async with Client.connect(tansu_broker.address) as client, Worker(client, [node]):
        handle = await client.agent(node.node_id).start("Make the file.")
        [pending] = await eventually(client.approvals.list, timeout=120)
        assert task.command in str(pending.request.detail)
        assert not (tmp_path / "made.txt").exists()
        await client.approvals.resolve(pending.id, Allow())
        assert (await handle.result(timeout=120)).output == DONE
    assert (tmp_path / "made.txt").read_text() == "made\n"


async def test_cancelling_ends_the_agent_and_its_command(agent, task, tmp_path):
    task.command = "touch begun; tail -f /dev/null"
    others = set(psutil.Process().children(recursive=True))
    async with agent(Always(Allow())) as backend:
        turn = asyncio.create_task(prompt(backend))
        await eventually((tmp_path / "begun").exists, timeout=120)
        tree = set(psutil.Process().children(recursive=True)) - others
        assert len(tree) > 1
        turn.cancel()
        with pytest.raises(asyncio.CancelledError):
            await turn
        await eventually(lambda: all(has_ended(process.pid) for process in tree))
