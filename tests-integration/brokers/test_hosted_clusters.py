"""Clusters that take only some of a topic's settings, as the serverless ones do."""

from functools import partial

import pytest
from aiokafka import errors

from calfkit import Client, ProvisioningConfig, Worker
from calfkit.exceptions import TopicConfigError
from calfkit.provisioning import provision_topics
from calfkit_client.client import connection_of
from harness import unique
from harness.authoring import agent
from harness.brokers.other_systems import refuse_settings

pytestmark = pytest.mark.xdist_group("kafka")

TUNING = {
    "segment.ms",
    "segment.bytes",
    "min.cleanable.dirty.ratio",
    "min.compaction.lag.ms",
    "delete.retention.ms",
}
INVALID, POLICY = errors.InvalidConfigurationError, errors.PolicyViolationError


@pytest.fixture
def refuse(monkeypatch):
    return partial(refuse_settings, monkeypatch)


@pytest.mark.parametrize(
    ("refused", "error", "wording", "left_out"),
    [
        ({"segment.ms"}, INVALID, "Unsupported: {}", {"segment.ms"}),
        (TUNING, POLICY, "Config {} cannot be set", TUNING),
        ({"segment.bytes"}, POLICY, "Not allowed.", TUNING),
        (TUNING, INVALID, "Only cleanup.policy and max.message.bytes may be set, not {}", TUNING),
    ],
)
async def test_worker_starts_without_the_refused_settings_and_says_which(
    kafka_broker, refuse, caplog, refused, error, wording, left_out
):
    refuse(refused, error, wording)
    desk, _ = agent("Hello.", name=unique("desk"))
    async with Client.connect(kafka_broker.address) as client, Worker(client, [desk]):
        assert (await client.agent(desk.name).execute("Hi.", timeout=60)).output == "Hello."
        configs = await connection_of(client).transport.configs(f"calf.journal.{desk.name}")

    assert configs["cleanup.policy"] == "compact"
    assert int(configs["max.message.bytes"]) < 6 * 2**20
    assert (configs["min.compaction.lag.ms"] == "0") == ("min.compaction.lag.ms" in left_out)
    warnings = [line for line in caplog.messages if "refused settings" in line]
    assert len(warnings) in (1, 2)  # The worker's, and the caller's if it made a table.
    assert {name for name in TUNING if name in warnings[0]} == left_out


@pytest.mark.parametrize("setting", ["cleanup.policy", "segment.ms"])
async def test_the_policy_and_a_users_own_settings_are_never_left_out(
    kafka_broker, refuse, setting
):
    refuse({setting}, POLICY, "Config {} cannot be set")
    config = ProvisioningConfig(topic_configs={"segment.ms": "60000"})
    with pytest.raises(TopicConfigError, match=f"{setting} cannot be set"):
        await provision_topics(kafka_broker.address, [unique("calf.journal.desk")], config)
