"""Both releases serve the same nodes, for callers of both, while partitions move between them."""

import asyncio
from itertools import pairwise

import pytest

pytestmark = pytest.mark.timeout(900)

RELEASES = ("old", "new")
RUNS_PER_CALLER = 10
# Each refund parks the run until the test allows it, so the workers change between refunds.
PLAN = {
    "desk": [["quote", "quote"], ["refund"], ["consult"], ["charge"], ["refund"], ["handoff"]],
    "expert": [["quote"], ["refund"]],
    "closer": [["refund"], ["quote"]],
}
REFUNDS = ["desk.1.0", "expert.1.0", "desk.4.0", "closer.0.0"]


async def test_rolling_upgrade_and_rollback_repeat_nothing(mesh):
    runs, callers, triggered = [], [], []

    async def next_wave():
        """Start runs from both releases. Move each earlier run on to its next refund."""
        wave = len(triggered)
        for release in RELEASES if wave < 2 else ():
            ids = [mesh.plan(f"{release}-{wave}-{n}", **PLAN) for n in range(RUNS_PER_CALLER)]
            jobs = [("execute", run) for run in ids]
            callers.append(asyncio.create_task(mesh.call(release, *jobs, named_inbox=False)))
            runs.extend((run, wave) for run in ids)
        triggered.append(mesh.plan(f"triggered-{wave}", triage=[["quote"]]))
        await mesh.trigger(triggered[-1])
        jobs = [
            (verb, run, REFUNDS[number])
            for run, began in runs
            for verb, number in (("allow", wave - began - 1), ("pending", wave - began))
            if number in range(len(REFUNDS))
        ]
        halves = zip(RELEASES, (jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]), strict=True)
        await asyncio.gather(*(mesh.call(release, *half) for release, half in halves))
        await mesh.published(triggered[-1])

    old = await mesh.worker("old")
    await next_wave()
    new = await mesh.worker("new")
    await next_wave()
    assert await old.stop() == 0
    await next_wave()
    await mesh.worker("old")
    await next_wave()
    assert await new.stop() == 0
    await next_wave()
    await mesh.worker("new")
    await next_wave()

    ids = [run for run, _ in runs]
    answers = [answer for batch in await asyncio.gather(*callers) for answer in batch]
    assert answers == [mesh.right_answer(run) for run in ids]
    for run in triggered:
        assert await mesh.published(run) == [mesh.right_answer(run)]
    everything = ids + triggered
    assert {r: mesh.counts(r) for r in everything} == {r: mesh.planned(r) for r in everything}
    mesh.check_calls()

    def releases(run, *places):
        return [mesh.work(run, place)[0]["release"] for place in places]

    desk_turns = [f"desk.{turn}" for turn in range(len(PLAN["desk"]))]
    moves = {move for run in ids for move in pairwise(releases(run, *desk_turns))}
    assert {("old", "new"), ("new", "old")} <= moves
    # The second wave met both workers, each of which had some of the desk's partitions.
    assert {releases(run, "desk.0")[0] for run, wave in runs if wave == 1} == set(RELEASES)
