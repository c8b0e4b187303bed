"""Real faults, on real processes and three brokers. `--long` gives the published figures."""

import random
from collections import Counter, defaultdict
from statistics import median

import pytest

from harness.shop import Shop
from harness.storm import TURNS, Storm

SHORT = [
    ("sigkill", "tools"),
    ("sigstop", "agent"),
    ("sigterm", "agent"),
    ("join_and_leave", "tools"),
    ("kill_broker", "agent"),
]
LONG = [
    (fault, kind)
    for fault, times in {
        "sigkill": 4,
        "sigstop": 3,
        "sigterm": 3,
        "join_and_leave": 2,
        "kill_broker": 1,
        "kill_broker_and_worker": 1,
        "freeze_broker": 1,
    }.items()
    for kind in times * ["agent", "tools"]
]
GRACEFUL = ("nothing", "sigterm", "join_and_leave")
# The cleaner then works on the journals throughout, instead of after a quarter of an hour.
EAGER_COMPACTION = {"segment.ms": 3000, "min.compaction.lag.ms": 1000}


@pytest.mark.timeout(3600)
async def test_no_run_is_lost_or_wrong(cluster, processes, pytestconfig, say):
    long, chance = pytestconfig.getoption("--long"), random.Random(pytestconfig.option.chaos_seed)
    faults, size = (chance.sample(LONG, len(LONG)), 65) if long else (SHORT, 24)
    options = {
        "enable_idempotence": True,
        "provisioning": {"replication_factor": 3, "topic_configs": EAGER_COMPACTION},
        **({} if long else {"session_timeout_ms": 4000}),
    }
    recoveries, repeats = defaultdict(list), Counter()
    async with Shop(cluster.address, processes, seconds=0.2, max_workers=16, **options) as shop:
        storm = Storm(shop, cluster, chance)
        for fault, kind in [("nothing", "agent"), *faults]:
            before = sum(shop.repeats().values()), len(storm.interrupted)
            seconds = await storm.batch(fault, kind, size)
            repeated = sum(shop.repeats().values()) - before[0]
            interrupted = len(storm.interrupted) - before[1]
            say(f"{fault} {kind}: {seconds:.1f} s, {repeated} repeats, {interrupted} interrupted")
            recoveries[fault].append(seconds)
            repeats[fault] += repeated
            assert fault not in GRACEFUL or repeated == interrupted == 0
        removed, seconds = await storm.restore_after_compaction(12)
        say(f"restore of a journal that was {removed:.0%} compacted: {seconds:.1f} s")

        # Once more, since a process that woke late could have spoilt a run after its end.
        assert await shop.finish() == storm.interrupted
        assert await shop.dead_letters() == []
        by_role = Counter(role for role, _, _ in Counter(shop.repeats()).elements())

    for fault, times in recoveries.items():
        row = len(times), f"{median(times):.1f} s", f"{max(times):.1f} s", repeats[fault]
        say(" | ".join(map(str, (fault, *row))))
    needed = len(shop.handles) * (len(TURNS) + 1 + sum(map(len, TURNS)))
    say(f"{len(shop.handles)} runs of {needed} calls, under {len(faults) + 1} faults, all right")
    say(f"repeats: {dict(by_role)}; charges interrupted: {len(storm.interrupted)}\n")
