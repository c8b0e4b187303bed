"""A damaged journal opens, or is refused with a reason. What opens can be acted on."""

import json
import random
from collections import Counter, defaultdict

import pytest

from calfkit import Agent, FanoutConfig
from calfkit.exceptions import TopicConfigError
from calfkit.testing import ScriptedModel
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import TopicPartition, TopicSpec
from calfkit_worker.contract.node import node_of
from calfkit_worker.engine.outputs import calls_of, outputs_of
from calfkit_worker.store.fenced_log import FencedLog
from calfkit_worker.store.journal import Journal
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport
from harness.samples.damage import damaged

DESK = node_of(Agent("desk", model_client=ScriptedModel([])))
JOURNAL = TopicPartition(DESK.topics.journal, 0)


def live_values(lines):
    """Join the chunks of the values that compaction would keep."""
    latest = {line["key"]: line["value"] for line in lines if line["topic"] == JOURNAL.topic}
    chunks = defaultdict(str)
    for key, value in latest.items():
        if value and not key.startswith("claim."):
            chunks[key.rsplit(".", 2)[0]] += value
    return {name: json.loads(text) for name, text in chunks.items()}


async def restore(values):
    broker = MemoryBroker()
    broker.create(TopicSpec(JOURNAL.topic, 1, 1, {}))
    broker.logs[JOURNAL].end = 1000  # Past the epochs in the keys.
    for name, value in values.items():
        broker.append(JOURNAL, f"{name}.0.1".encode(), value)
    log = FencedLog(MemoryTransport(broker), JOURNAL, FanoutConfig(), BrokerRetry())
    journal = Journal(log, DESK, broker.now)

    async def first_offset(topic):
        return 0

    try:
        await journal.restore("fuzz", first_offset)
        return [journal.frames.replay(frame_id) for frame_id in journal.frames.ids()]
    finally:
        journal.close()


@pytest.mark.parametrize("seed", range(10))
async def test_an_owner_makes_sense_of_any_journal(golden, seed):
    whole = live_values(golden(f"mid-run.v{1 + seed % 2}"))
    chance, seen = random.Random(seed), Counter()
    for _ in range(500):
        values = {name: json.dumps(value).encode() for name, value in whole.items()}
        name = chance.choice(list(whole))
        values[name] = damaged(whole[name], chance)
        try:
            frames = await restore(values)
        except TopicConfigError as error:
            assert "cannot be read" in str(error)
            seen["refused"] += 1
            continue
        for frame in frames:
            outputs = outputs_of(DESK, 0, frame, frame.unsent)
            calls = [call for _, call in calls_of(DESK, 0, frame, frame.sent, None)]
            for message in filter(None, [outputs.reply, *outputs.approvals, *calls]):
                message.encode()
            seen["failed" if frame.has_ended else "open"] += 1
    assert min(seen["refused"], seen["failed"], seen["open"]) > 10
