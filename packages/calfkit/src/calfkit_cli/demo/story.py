"""Starts a run, kills the process that is running it, and tells what happens."""

import asyncio
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, closing
from typing import IO

from calfkit_cli.dev.broker import start_broker
from calfkit_cli.output.problems import Problem, UsageProblem, checking_input
from calfkit_cli.output.steps import OUTCOME_STYLES, call_text, fault_text, result_text
from calfkit_cli.output.terminal import say
from calfkit_cli.output.text import counted
from calfkit_cli.processes import python_command, spawn_owned
from calfkit_client.client import Client
from calfkit_core.content.parts import text_of
from calfkit_core.formats.namespace import Namespace
from calfkit_core.formats.run_events import (
    AgentMessageEvent,
    RunCompleted,
    RunFailed,
    ToolCallEvent,
    ToolResultEvent,
)

_PROVIDERS = ("openai", "anthropic", "ollama")
_TOOLS = ("lookup_order", "issue_refund")
_PROMPT = "My kettle, order A-1042, arrived broken. Please refund it."


def demo(prompt: str | None, model: str | None) -> None:
    choice = _checked_model(prompt, model)
    with checking_input():
        namespace = Namespace.parse(None).name
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    say(("Calfkit demo: an agent is killed in the middle of a refund.", "bold"))
    if choice:
        say(f"The model is {choice}. The shop is made up, and the rest is real.\n")
    else:
        say("The model is scripted, so no key or network is needed. The rest is real.\n")
    try:
        with start_broker() as broker, ExitStack() as cleanup:
            inside = f", with the namespace {namespace}" if namespace else ""
            _line("broker", f"{broker.address}, in process {broker.process.pid}{inside}")
            asyncio.run(_Demo(broker.address, choice, cleanup).run(prompt or _PROMPT))
    except* Problem as group:
        raise group.exceptions[0] from None
    say(("The broker and the workers are stopped. To run your own agent: ck dev run --help", "dim"))


def _checked_model(prompt: str | None, model: str | None) -> str:
    if model is None:
        if prompt is not None:
            raise UsageProblem("The scripted model cannot read a prompt. Add --model openai:NAME.")
        return ""
    provider, _, name = (part.strip() for part in model.partition(":"))
    if provider.lower() not in _PROVIDERS or not name:
        forms = ", ".join(f"{known}:NAME" for known in _PROVIDERS)
        raise UsageProblem(f"{model!r} is not a model that the demo knows. Use one of {forms}.")
    return f"{provider.lower()}:{name}"


def _line(who: str, text: str, style: str = "") -> None:
    say((f"  {who:<8}", "dim"), (text.replace("\n", "\n" + " " * 10), style))


class _Worker:
    """One of the processes of `demo.nodes`."""

    def __init__(self, role: str, address: str, model: str, errors: IO[bytes]) -> None:
        command = python_command("calfkit_cli.demo.nodes", role, address, model)
        self.child = spawn_owned(command, stdout=subprocess.PIPE, stderr=errors)
        self._role = role
        self._errors = errors
        self._killed = False

    async def lines(self) -> AsyncIterator[str]:
        reader = asyncio.StreamReader()
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), self.child.stdout
        )
        with closing(pipe):
            async for line in reader:
                yield line.decode().strip()
        if not self._killed:
            self._errors.seek(0)
            last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise Problem(f"The {self._role} worker stopped. {last.removeprefix('ck: ')}")

    def kill(self) -> None:
        self._killed = True
        self.child.kill()
        self.child.wait()
        if self.child.stdin:
            self.child.stdin.close()


class _Demo:
    def __init__(self, address: str, model: str, cleanup: ExitStack) -> None:
        self._address = address
        self._model = model
        self._cleanup = cleanup
        self._tasks = asyncio.TaskGroup()
        self._workers: list[_Worker] = []
        self._heard: Counter[str] = Counter()
        self._news = asyncio.Condition()

    async def run(self, prompt: str) -> None:
        async with self._tasks:
            agent, tools = self._spawn("agent"), self._spawn("tools")
            _line("agent", f"support, in process {agent.child.pid}")
            _line("tools", f"{' and '.join(_TOOLS)}, in process {tools.child.pid}")
            async with Client.connect(self._address) as client:
                await self._until(lambda: self._heard["ready"] == 2)
                say()
                _line("user", prompt, "bold")
                crash = self._tasks.create_task(self._crash(agent, tools))
                async for event in (await client.agent("support").start(prompt)).stream():
                    await self._show(event)
            crash.cancel()
            for worker in self._workers:
                worker.kill()
        self._sum_up()

    def _spawn(self, role: str) -> _Worker:
        errors = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        worker = _Worker(role, self._address, self._model, errors)
        self._cleanup.callback(worker.kill)
        self._workers.append(worker)
        self._tasks.create_task(self._listen(worker))
        return worker

    async def _listen(self, worker: _Worker) -> None:
        async for line in worker.lines():
            await self._hear(line)

    async def _hear(self, news: str) -> None:
        async with self._news:
            self._heard[news] += 1
            self._news.notify_all()

    async def _until(self, condition: Callable[[], bool]) -> None:
        async with self._news:
            await self._news.wait_for(condition)

    async def _show(self, event: object) -> None:
        match event:
            case AgentMessageEvent():
                _line("agent", text_of(event.parts))
            case ToolCallEvent():
                _line("agent", f"calls {call_text(event.name, event.args)}", "cyan")
                await self._hear(f"shown {event.name}")
            case ToolResultEvent():
                _line("tools", f"{event.name}: {result_text(event)}", OUTCOME_STYLES[event.outcome])
            case RunCompleted():
                _line("agent", str(event.output), "bold")
            case RunFailed():
                raise Problem(f"The run failed. {fault_text(event.report)}")

    async def _crash(self, agent: _Worker, tools: _Worker) -> None:
        heard = self._heard
        await self._until(lambda: any(heard[f"held {t}"] and heard[f"shown {t}"] for t in _TOOLS))
        agent.kill()
        say()
        _line("crash", f"kill -9 {agent.child.pid}: the agent dies, and its memory with it", "red")
        tools.child.send_signal(signal.SIGUSR1)
        heir = self._spawn("agent")
        _line("restart", f"process {heir.child.pid} reads the run back from the broker", "yellow")
        say()

    def _sum_up(self) -> None:
        if len(self._workers) == 2:
            say("\nThe model called no tool, so there was no middle of the run to kill it in.")
            return
        runs = {tool: self._heard[f"ran {tool}"] for tool in _TOOLS}
        counts = ", ".join(f"{tool} ran {counted(n, 'time')}" for tool, n in runs.items())
        say(("\nThe run survived.", "bold green"), f" {counts.replace(' 1 time', ' once')}.")
