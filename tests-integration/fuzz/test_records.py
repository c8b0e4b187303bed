"""Damaged records and headers are read, or refused with a reason. Nothing else is raised."""

import json
import random
from collections import Counter

import pytest

from calfkit import Agent, agent_tool, consumer
from calfkit.testing import ScriptedModel
from calfkit_client.broker.transport import PlainRecord
from calfkit_client.control.deadletters import ORIGIN_HEADER, REPLAY_HEADER
from calfkit_core.formats import wire
from calfkit_worker.contract.node import node_of
from calfkit_worker.runtime import intake
from calfkit_worker.streams.records import as_shown, kept_record
from harness.samples.damage import damaged

NODES = [
    Agent("desk", model_client=ScriptedModel([]), subscribe_topics="news"),
    Agent("triage", model_client=ScriptedModel([]), subscribe_topics="news", prompt_from=repr),
    agent_tool(lambda: 1, name="stock"),
    consumer(subscribe_topics="news", name="watcher")(print),
]


@pytest.mark.parametrize("seed", range(10))
def test_a_node_makes_sense_of_any_record(golden, seed):
    chance, seen = random.Random(seed), Counter()
    messages, origins = (
        [line["value"] for line in golden("values") if line["schema"] == schema]
        for schema in ("message", "origin")
    )
    for _ in range(5000):
        value, origin = damaged(chance.choice(messages), chance), chance.choice(origins)
        headers = [
            (ORIGIN_HEADER, chance.choice([json.dumps(origin).encode(), damaged(origin, chance)])),
            (REPLAY_HEADER, chance.randbytes(4)),
        ]
        some = chance.sample(headers, chance.randint(0, 2))
        record = PlainRecord("topic", 0, 0, 0, b"key", value, some)
        node, topic = node_of(chance.choice(NODES)), chance.choice(["input", "returns"])
        delivery = intake.read(node, topic, record)
        if getattr(delivery.message, "is_unread", False):
            assert as_shown(kept_record(node, delivery.message)).value == value
        if delivery.message:
            assert wire.decode(delivery.message.encode()).kind == delivery.message.kind, value
        seen["read" if delivery.message else "refused" if delivery.problem else "skipped"] += 1
    assert min(seen["read"], seen["refused"]) > 500
