"""Drives the nodes of `shop_worker`, and checks their answers against what they wrote down."""

import asyncio
import json
import secrets
import sys
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from harness.nodes import shop_worker
from harness.waiting import eventually

PATIENCE = 120


class Shop(AsyncExitStack):
    """`connect` is given to `Client.connect` everywhere. A call takes `seconds`, unless held."""

    def __init__(self, address, processes, *, seconds=0.0, max_workers=64, **connect):
        super().__init__()
        self.suffix = secrets.token_hex(4)
        self.agent = f"agent_{self.suffix}"
        self.handles = {}
        self._processes = processes
        self._folder = processes.folder / self.suffix
        self._folder.mkdir()
        self._ledger = self.enter_context((self._folder / "ledger").open("ab+"))
        self._notes, self._unread = defaultdict(list), b""
        self._turns = {}
        self.settings = {
            "address": address,
            "folder": str(self._folder),
            "suffix": self.suffix,
            "seconds": seconds,
            "max_workers": max_workers,
            "connect": connect,
        }
        self.client = shop_worker.connect(self.settings)
        self.push_async_callback(self.client.aclose)

    def spawn(self, *roles, **settings):
        """Start a worker process, without waiting for it."""
        command = ["-m", shop_worker.__name__, json.dumps(self.settings | settings), *roles]
        return self._processes.spawn(sys.executable, *command, cwd=Path(__file__).parents[2])

    async def process(self, *roles, **settings):
        process = self.spawn(*roles, **settings)
        await process.wait_for("ready\n", timeout=PATIENCE)
        return process

    async def worker(self, *roles, **settings):
        """Start a worker in this process."""
        worker = shop_worker.make_worker(self.settings | settings, roles)
        self.push_async_callback(worker.stop)
        self.callback(self.release)
        await worker.start()
        return worker

    async def order(self, runs, *turns, choose_id=True):
        """Start these runs. Each turn lists the tools that the model calls in it."""
        for run in runs:
            self._turns[run] = turns
            prompt = json.dumps({"run": run, "turns": turns})
            gateway = self.client.agent(self.agent)
            chosen = f"{run}-{self.suffix}" if choose_id else None
            self.handles[run] = await gateway.start(prompt, correlation_id=chosen)

    def hold(self, role, runs):
        for run in runs:
            (self._folder / f"hold.{role}.{run}").touch()

    def release(self, role="*", run="*"):
        for hold in self._folder.glob(f"hold.{role}.{run}"):
            hold.unlink()

    def poison(self, role, run):
        (self._folder / f"poison.{role}.{run}").touch()

    def calls(self, role=None, runs=None, *, event="began", pid=None):
        *lines, self._unread = (self._unread + self._ledger.read()).split(b"\n")
        for line in lines:
            call = SimpleNamespace(**json.loads(line))
            self._notes[call.run].append(call)
        return [
            call
            for run in (self._notes if runs is None else runs)
            for call in self._notes[run]
            if call.event == event and role in (None, call.role) and pid in (None, call.pid)
        ]

    async def until_called(self, role, runs, **which):
        def all_called():
            return {call.run for call in self.calls(role, runs, **which)} == set(runs)

        await eventually(all_called, PATIENCE)

    def repeats(self):
        """How often each `(role, run, place)` was begun again."""
        begun = Counter((call.role, call.run, call.place) for call in self.calls())
        return dict(begun - Counter(set(begun)))

    async def finish(self, runs=None, timeout=PATIENCE):
        """Wait for runs, and check each answer. Return those whose charge was interrupted."""
        runs = list(self.handles if runs is None else runs)
        results = await asyncio.gather(*(self.handles[r].result(timeout=timeout) for r in runs))
        calls = defaultdict(list)
        for call in self.calls(runs=runs):
            calls[call.run, call.place].append(call)
        answers = {run: json.loads(r.output) for run, r in zip(runs, results, strict=True)}
        return {run for run in runs if self._check(run, answers[run], calls)}

    def _check(self, run, answer, calls):
        turns = enumerate(self._turns[run])
        places = [(f"{turn}.{n}", role) for turn, roles in turns for n, role in enumerate(roles)]
        assert answer["run"] == run
        interrupted = False
        for (place, role), result in zip(places, answer["results"], strict=True):
            made = calls[run, place]
            assert len({(call.ticket, call.key) for call in made}) <= 1, f"{run} forked: {made}"
            assert role != "charge" or len(made) <= 1, f"{run} was charged twice: {made}"
            if role == "charge" and "not safe to repeat" in result:
                interrupted = True
            else:
                assert {call.ticket for call in made} == {result}, f"{run} is wrong: {answer}"
        return interrupted

    async def dead_letters(self):
        letters = await read_dead_letters(connection_of(self.client).transport)
        return [letter for letter in letters if letter.cause.node.endswith(self.suffix)]


def named(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]
