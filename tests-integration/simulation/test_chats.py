from collections import Counter

import pytest

from calfkit_worker.store.conversations import Conversations
from calfkit_worker.store.key_queues import KeyQueues
from simulation.chats import ChatWorld
from simulation.world import simulate

MUTANTS = {
    "turns overlap": (KeyQueues, "take", lambda self, frame_id: True),
    "an erase keeps the turns": (Conversations, "remove", lambda self, conversation: None),
}


def test_every_seed_keeps_turns_in_order_and_erases_for_good():
    reports = [simulate(seed, ChatWorld) for seed in range(30)]
    if failed := [str(report) for report in reports if report.problems]:
        pytest.fail("\n".join(failed), pytrace=False)
    seen = sum((Counter(report.seen) for report in reports), Counter())
    wanted = ("crash", "stale owner", "compaction", "erase", "turn failed", "turn resumed")
    assert [name for name in wanted if not seen[name]] == []


@pytest.mark.parametrize(
    ("mutant", "promise"), list(zip(MUTANTS, ["turns in order", "erased for good"], strict=True))
)
def test_the_simulation_catches(mutant, promise, monkeypatch):
    monkeypatch.setattr(*MUTANTS[mutant])
    problems = (each for seed in range(30) for each in simulate(seed, ChatWorld).problems)
    assert any(problem.startswith(promise) for problem in problems)
