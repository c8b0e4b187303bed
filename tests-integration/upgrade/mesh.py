"""Starts the workers and callers of either release, and reads what their nodes wrote down."""

import json
import re
from collections import Counter
from pathlib import Path

from aiokafka import AIOKafkaProducer

from harness import eventually, unique

PATIENCE = 240
PROGRAMS = Path(__file__).with_name("programs")


class Mesh:
    """A `release` is "old" or "new". Plans and places are described in programs/desk.py."""

    def __init__(self, broker, processes, pythons):
        self._address = broker.address
        self._processes = processes
        self._pythons = pythons
        self._folder = processes.folder
        self._suffix = unique("up")
        # A killed worker keeps its partitions for this long. Tansu's is short already.
        self._options = {"session_timeout_ms": 10_000} if broker.name != "tansu" else {}
        self._plans = {}
        (self._folder / "ledger").touch()

    def plan(self, name, **turns):
        """Say what each agent does in a run, and return the run's id."""
        run = f"{name}-{self._suffix}"
        self._plans[run] = turns
        (self._folder / f"plan.{run}").write_text(json.dumps(turns))
        return run

    def hold(self, run, place):
        (self._folder / f"hold.{run}.{place}").touch()

    def release(self, run):
        for path in self._folder.glob(f"hold.{run}.*"):
            path.unlink()

    async def worker(self, release, *parts):
        process = self._spawn(release, "desk.py", *(parts or ["agents", "tools"]))
        await process.wait_for("ready\n", timeout=PATIENCE)
        return process

    async def call(self, release, *jobs, named_inbox=True):
        """Have one client do the jobs at once. Each is a function of caller.py, with arguments."""
        inbox = f"inbox_{self._suffix}" if named_inbox else None
        process = self._spawn(release, "caller.py", json.dumps(jobs), inbox=inbox)
        assert await process.wait(PATIENCE) == 0, process.output
        return json.loads(re.search("^results: (.*)", process.output, re.MULTILINE)[1])

    async def trigger(self, run):
        async with AIOKafkaProducer(bootstrap_servers=self._address) as helpdesk:
            await helpdesk.send_and_wait(f"tickets_{self._suffix}", f"#{run}.".encode())

    async def published(self, run):
        def verdicts():
            return [v for line in self._ledger() if f"#{run}." in (v := line.get("published", ""))]

        return await eventually(verdicts, PATIENCE)

    async def reached(self, run, place):
        await eventually(lambda: self.work(run, place), PATIENCE)

    def work(self, run, place=None):
        """Each model turn and tool call that began, in order."""
        lines = (line for line in self._ledger() if line.get("run") == run)
        return [line for line in lines if place in (None, line["place"])]

    def counts(self, run):
        return Counter(line["place"] for line in self.work(run))

    def planned(self, run):
        """The counts of a run that takes each turn and makes each call once."""
        places = []
        for agent, turns in self._plans[run].items():
            answers = ["handoff"] not in turns
            places += [f"{agent}.{turn}" for turn in range(len(turns) + answers)]
            places += [
                f"{agent}.{turn}.{n}"
                for turn, calls in enumerate(turns)
                for n, action in enumerate(calls)
                if action not in ("consult", "handoff")
            ]
        return Counter(places)

    def right_answer(self, run):
        tickets = {f"<{line['ticket']}>" for line in self.work(run) if "ticket" in line}
        return " ".join([f"#{run}.", *sorted(tickets)])

    def check_calls(self):
        """A call has one ticket and one idempotency key, whoever runs it, and shares neither."""
        calls = [line for line in self._ledger() if "ticket" in line]
        distinct = {(c["run"], c["place"], c["ticket"], c["key"]) for c in calls}
        assert sorted(c[:2] for c in distinct) == sorted({c[:2] for c in distinct})
        assert len({c["key"] for c in calls}) == len(distinct)
        for call in calls:
            is_triggered = "triage" in self._plans[call["run"]]
            assert call["deps"] == ({} if is_triggered else {"run": call["run"]})

    def _ledger(self):
        return map(json.loads, (self._folder / "ledger").read_text().split("\n")[:-1])

    def _spawn(self, release, program, *args, inbox=None):
        settings = {
            "release": release,
            "address": self._address,
            "folder": str(self._folder),
            "suffix": self._suffix,
            "options": self._options,
            "inbox": inbox,
        }
        command = [self._pythons[release], PROGRAMS / program, json.dumps(settings), *args]
        # Nothing may lead the old interpreter to this code, and it compiles its imports only once.
        return self._processes.spawn(
            *command, env={"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
        )
