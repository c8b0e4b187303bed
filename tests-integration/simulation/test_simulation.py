import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from calfkit import FaultTypes
from calfkit_worker.store.fenced_log import FencedLog
from simulation import audit
from simulation.world import simulate

SEEDS = range(150)
FAULTS = [
    *("crash", "stop", "join", "stall", "cut off", "stale owner", "outage", "compaction"),
    *("delay", "dropped write", "lost acknowledgement", "duplicate", "late retry", "poison"),
]
CONSEQUENCES = ["stale write", "step repeated", "tool repeated", "outcome sent again"]
FEATURES = [
    *("consult", "handoff", "start joined", "chunked value", "dead letter"),
    *("trigger", "trigger copied twice", "waited for its key"),
    *("delayed start", "woke", "tick", "tick skipped", "tick after an outage"),
    *(
        "status 429",
        "status 500",
        "status 400",
        "resumed to success",
        "call resumed",
        "peer resumed",
    ),
    *("approved", "denied", "approval timed out", "edited", "outside answer"),
]
RACES = [
    *("decision too late", "cancel lost the race", "reply after a cancel"),
    *("reply after its timeout", "reply beat an overdue timer", "rival decision"),
    *("reply to an earlier attempt", "resume refused"),
]
OUTCOMES = [
    "success",
    FaultTypes.EXCEPTION,
    FaultTypes.FAULT_GROUP,
    FaultTypes.RUN_CANCELLED,
    FaultTypes.DEADLINE_EXCEEDED,
    FaultTypes.DELIVERY_INTERRUPTED,
    FaultTypes.DELIVERY_ABANDONED,
]


@pytest.fixture(scope="module")
def reports():
    return [simulate(seed) for seed in SEEDS]


def test_every_seed_keeps_every_promise(reports):
    if failed := [str(report) for report in reports if report.problems]:
        pytest.fail("\n".join(failed), pytrace=False)


def test_every_kind_of_fault_and_outcome_occurs(reports):
    seen = sum((Counter(report.seen) for report in reports), Counter())
    assert [name for name in FAULTS + CONSEQUENCES + FEATURES + RACES if not seen[name]] == []
    met = {name: seen[f"ended in {name}"] + seen[f"recovered from {name}"] for name in OUTCOMES}
    assert [name for name in met if not met[name]] == []


def test_a_seed_gives_the_same_trace_in_a_fresh_process(reports):
    printed = subprocess.run(
        [sys.executable, "-m", "simulation", "10-19", "--trace"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONHASHSEED": "random"},
        capture_output=True,
        text=True,
        check=True,
    ).stdout.splitlines()
    expected = [line for report in reports[10:20] for line in report.trace]
    assert len(expected) > 1000
    assert printed[: len(expected)] == expected


def test_a_broken_promise_says_how_to_see_it_again(monkeypatch):
    monkeypatch.setattr(FencedLog, "supersede", lambda self, keys: None)
    printed = str(simulate(17))
    assert printed.startswith("Seed 17 failed.\n  journals stay small")
    assert printed.endswith("python -m simulation 17 --trace")


def test_an_error_in_the_simulation_itself_names_its_seed(monkeypatch):
    monkeypatch.delattr(audit, "reckon")
    report = simulate(17)
    assert "AttributeError" in report.problems[0]
    assert str(report).startswith("Seed 17 failed.")
