"""Real faults, on real processes and three brokers. `--long` gives the published figures."""

import random
from collections import Counter, defaultdict
from statistics import median

import pytest

from chaos.storm import TURNS, Storm
from harness.nodes.shop import Shop

# Faults that are joined by a + strike together.
SHORT = [
    ("sigterm", "agent"),
    ("sigkill+wipe_table+add_partitions", "tools"),
    ("cut_replicas+add_partitions", "agent"),
    ("kill_leader+silence", "agent"),
]
LONG = [
    (fault, kind)
    for fault, times in {
        "sigkill": 3,
        "sigstop": 2,
        "sigterm": 2,
        "join_and_leave": 1,
        "silence": 2,
        "cut_replicas": 2,
        "cut_everyone": 1,
        "kill_leader": 1,
        "kill_leader+sigkill": 1,
        "freeze_leader": 1,
        "add_partitions": 2,
        "wipe_table": 2,
    }.items()
    for kind in times * ["agent", "tools"]
]
GRACEFUL = ("nothing", "sigterm", "join_and_leave", "add_partitions")


@pytest.fixture
async def shop(cluster, processes):
    """With no setting for the broker but its address."""
    first, second = cluster.routes
    async with first, second, Shop(first.address, processes, seconds=0.2, max_workers=16) as shop:
        yield shop


@pytest.mark.timeout(3600)
async def test_no_run_is_lost_or_wrong(cluster, shop, pytestconfig, say):
    long, chance = pytestconfig.getoption("--long"), random.Random(pytestconfig.option.chaos_seed)
    plan = [("nothing", "agent"), *chance.sample(LONG, len(LONG))] if long else SHORT
    recoveries, repeats = defaultdict(list), Counter()
    storm = Storm(shop, cluster, chance)
    await storm.begin()
    for fault, kind in plan:
        before = sum(shop.repeats().values()), len(storm.interrupted)
        seconds = await storm.batch(fault.split("+"), kind, 50 if long else 24)
        repeated = sum(shop.repeats().values()) - before[0]
        interrupted = len(storm.interrupted) - before[1]
        say(f"{fault} {kind}: {seconds:.1f} s, {repeated} repeats, {interrupted} interrupted")
        recoveries[fault].append(seconds)
        repeats[fault] += repeated
        assert fault not in GRACEFUL or repeated == interrupted == 0
        if long or (fault, kind) == plan[-1]:
            await storm.until_all_serve()
    removed, seconds = await storm.restore_after_compaction(12)
    say(f"restore of a journal that was {removed:.0%} compacted: {seconds:.1f} s")

    # Once more, since a process that woke late could have spoilt a run after its end.
    assert await shop.finish() == storm.interrupted
    assert await shop.dead_letters() == []

    for fault, times in recoveries.items():
        row = len(times), f"{median(times):.1f} s", f"{max(times):.1f} s", repeats[fault]
        say(" | ".join(map(str, (fault, *row))))
    needed = len(shop.handles) * (len(TURNS) + 1 + sum(map(len, TURNS)))
    by_role = Counter(role for role, _, _ in Counter(shop.repeats()).elements())
    say(f"{len(shop.handles)} runs of {needed} calls, all right")
    say(f"repeats: {dict(by_role)}; charges interrupted: {len(storm.interrupted)}\n")
