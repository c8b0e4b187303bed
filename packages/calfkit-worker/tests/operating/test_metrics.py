import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from calfkit import FaultTypes


@pytest.fixture(scope="module")
def found(pytestconfig):
    program = Path(__file__).with_name("measured_mesh.py")
    env = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath / "tests-integration")}
    return json.loads(subprocess.check_output([sys.executable, program], env=env))


def readings(points, metric):
    return {tuple(labels.values()): value for name, labels, value in points if name == metric}


def above_zero(points, metric):
    return dict(+Counter(readings(points, metric)))


def test_lag_is_what_is_unfinished_and_falls_to_zero(found):
    assert above_zero(found["held up"], "calfkit.lag") == {
        ("refund", "tool.refund.input"): 3,
        ("triage", "tickets"): 3,
    }
    assert set(readings(found["done"], "calfkit.lag").values()) == {0}


def test_waiting_frames_are_counted_by_what_they_wait_for(found):
    waiting = above_zero(found["held up"], "calfkit.frames.waiting")
    assert waiting == {("desk", "callee"): 3, ("careful", "person"): 1}
    assert readings(found["done"], "calfkit.frames.waiting")["desk", "callee"] == 0


def test_stopped_worker_leaves_no_readings_behind(found):
    assert readings(found["stopped"], "calfkit.lag") == {}
    assert readings(found["stopped"], "calfkit.frames.waiting") == {}


def test_each_restored_partition_is_counted_and_timed(found):
    nodes = [("desk",), ("careful",), ("triage",), ("refund",)]
    assert readings(found["done"], "calfkit.restores") == dict.fromkeys(nodes, 4)
    assert readings(found["done"], "calfkit.restore.duration").keys() == set(nodes)


def test_dead_letters_are_counted_by_node_and_cause(found):
    letters = readings(found["done"], "calfkit.dead_letters")
    assert letters == {("triage", FaultTypes.DELIVERY_UNDECODABLE): 1}


def test_run_is_the_child_of_the_span_that_wrote_its_record(found):
    steps = [span for span in found["spans"] if span["name"] == "invoke_agent triage"]
    trace_id = "0x" + "a" * 32
    joined = [step for step in steps if step["context"]["trace_id"] == trace_id]
    assert [step["parent_id"] for step in joined] == ["0x" + "b" * 16] * 2
    names = {span["name"] for span in found["spans"] if span["context"]["trace_id"] == trace_id}
    assert "execute_tool refund" in names
    assert len(steps) == 4, "A record with a broken traceparent still runs."
