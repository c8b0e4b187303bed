"""Every worker of one release goes down with runs under way, and the other release ends them."""

import asyncio
from collections import Counter

import pytest

from calfkit import FaultTypes

pytestmark = pytest.mark.timeout(900)

QUOTES = [["quote"], ["quote"]]
REFUND = [["quote"], ["refund"]]
CONSULT = [["quote"], ["consult"], ["quote"]]
HANDOFF = [["quote"], ["handoff"]]

# By name: where the run is as its workers go down, and its plan.
IN_FLIGHT = {
    "in-first-turn": ("desk.0", {"desk": QUOTES}),
    "in-later-turn": ("desk.1", {"desk": QUOTES}),
    "in-tool": ("desk.1.0", {"desk": QUOTES}),
    "in-one-of-three-calls": ("desk.0.1", {"desk": [["quote"] * 3]}),
    "in-consult": ("expert.1.0", {"desk": CONSULT, "expert": QUOTES}),
    "after-handoff": ("closer.1.0", {"desk": HANDOFF, "closer": QUOTES}),
    "in-time": ("desk.1.0", {"desk": QUOTES}),
    "too-late": ("desk.1.0", {"desk": QUOTES}),
    "not-repeat-safe": ("desk.1.0", {"desk": [["quote"], ["charge"]]}),
    "cancelled-in-tool": ("desk.1.0", {"desk": QUOTES}),
    "answered-while-down": ("desk.1.0", {"desk": QUOTES}),
    "awaited": ("desk.1.0", {"desk": QUOTES}),
    "started-again": ("desk.1.0", {"desk": QUOTES}),
    "triggered": ("triage.1.0", {"triage": QUOTES}),
}
PARKED = {
    "allowed": ("desk.1.0", {"desk": REFUND}),
    "allowed-while-down": ("desk.1.0", {"desk": REFUND}),
    "allowed-in-consult": ("expert.1.0", {"desk": CONSULT, "expert": REFUND}),
    "allowed-after-handoff": ("closer.1.0", {"desk": HANDOFF, "closer": REFUND}),
    "denied": ("desk.1.0", {"desk": REFUND}),
    "cancelled-parked": ("desk.1.0", {"desk": REFUND}),
}
OTHERS = {
    "finished": (None, {"desk": QUOTES}),
    "sent-while-down": (None, {"desk": QUOTES}),
    "triggered-while-down": (None, {"triage": QUOTES}),
}
RUNS = IN_FLIGHT | PARKED | OTHERS
PLACES = {name: place for name, (place, _) in RUNS.items()}
DEADLINES = {"in-time": 3600, "too-late": 60}
FAULTS = {
    "too-late": FaultTypes.DEADLINE_EXCEEDED,
    "not-repeat-safe": FaultTypes.DELIVERY_INTERRUPTED,
    "cancelled-in-tool": FaultTypes.RUN_CANCELLED,
    "cancelled-parked": FaultTypes.RUN_CANCELLED,
}


class Takeover:
    def __init__(self, mesh, before, after):
        self.mesh, self.before, self.after = mesh, before, after
        self.ids = {name: mesh.plan(name, **plan) for name, (_, plan) in RUNS.items()}

    def on_approval(self, verb, name):
        return verb, self.ids[name], PLACES[name]

    async def leave_runs_open(self):
        mesh, ids = self.mesh, self.ids
        self.workers = await asyncio.gather(
            mesh.worker(self.before, "agents"), mesh.worker(self.before, "tools")
        )
        for name in IN_FLIGHT:
            mesh.hold(ids[name], PLACES[name])
        [self.first_answer] = await mesh.call(self.before, ("execute", ids["finished"]))
        self.awaited = asyncio.create_task(
            mesh.call(self.before, ("execute", ids["awaited"]), named_inbox=False)
        )
        await mesh.trigger(ids["triggered"])
        sent = [name for name in IN_FLIGHT | PARKED if name not in ("awaited", "triggered")]
        await mesh.call(self.before, *(("send", ids[n], DEADLINES.get(n)) for n in sent))
        for name in IN_FLIGHT:
            await mesh.reached(ids[name], PLACES[name])
        shown = await mesh.call(self.before, *(self.on_approval("pending", n) for n in PARKED))
        self.approvals = dict(zip(PARKED, shown, strict=True))

    async def go_down(self, how):
        mesh, ids, (agents, tools) = self.mesh, self.ids, self.workers

        async def end(worker):
            if how == "killed":
                worker.kill()
            else:
                assert await worker.stop(timeout=120) == 0

        await end(agents)
        mesh.release(ids["answered-while-down"])
        await mesh.trigger(ids["triggered-while-down"])
        await mesh.call(
            self.before,
            ("send", ids["sent-while-down"]),
            self.on_approval("allow", "allowed-while-down"),
        )
        await end(tools)
        await mesh.call(self.before, *(("cancel", ids[n]) for n in RUNS if "cancelled" in n))

    async def finish(self):
        """Return how each run ended."""
        mesh, ids = self.mesh, self.ids
        for name in IN_FLIGHT.keys() - {"too-late"}:
            mesh.release(ids[name])
        await mesh.worker(self.after)
        allowed = ["allowed", "allowed-in-consult", "allowed-after-handoff"]
        *shown, _ = await mesh.call(
            self.after,
            *(self.on_approval("allow", name) for name in allowed),
            self.on_approval("deny", "denied"),
        )
        assert shown == [self.approvals[name] for name in allowed]
        again = ("finished", "started-again")
        called = [name for name in RUNS if name != "awaited" and "triggered" not in name]
        jobs = [("execute" if name in again else "attach", ids[name]) for name in called]
        ends = dict(zip(called, await mesh.call(self.after, *jobs), strict=True))
        [ends["awaited"]] = await self.awaited
        for name in ("triggered", "triggered-while-down"):
            [ends[name]] = set(await mesh.published(ids[name]))
        return ends

    def expected_counts(self, name):
        """Only what was in flight is done twice, and a run that faults goes no further."""
        counts = self.mesh.planned(self.ids[name])
        if name in FAULTS:
            del counts["desk.2"]
        elif name in IN_FLIGHT and name != "answered-while-down":
            counts += Counter([PLACES[name]])
        if name in ("denied", "cancelled-parked"):
            del counts["desk.1.0"]
        return counts


@pytest.mark.parametrize(
    ("before", "how", "after"),
    [("old", "stopped", "new"), ("old", "killed", "new"), ("new", "killed", "old")],
)
async def test_runs_left_by_one_release_are_ended_by_the_other(mesh, before, how, after):
    takeover = Takeover(mesh, before, after)
    ids = takeover.ids
    await takeover.leave_runs_open()
    await takeover.go_down(how)
    ends = await takeover.finish()

    assert ends == {name: FAULTS.get(name) or mesh.right_answer(ids[name]) for name in RUNS}
    assert ends["finished"] == takeover.first_answer
    counts = {name: mesh.counts(ids[name]) for name in RUNS}
    # This call is made again only if the next worker is up before its deadline.
    assert counts["too-late"]["desk.1.0"] in (1, 2)
    counts["too-late"]["desk.1.0"] = 1
    assert counts == {name: takeover.expected_counts(name) for name in RUNS}
    for name in IN_FLIGHT.keys() - FAULTS.keys() - {"answered-while-down"}:
        assert [line["release"] for line in mesh.work(ids[name], PLACES[name])] == [before, after]
    mesh.check_calls()
    [paid] = mesh.work(ids["allowed"], PLACES["allowed"])
    assert paid["ticket"] == takeover.approvals["allowed"]["args"]["ticket"]
    [still_waiting] = await mesh.call(after, ("waiting",))
    assert not set(still_waiting) & set(ids.values())
