"""`calfkit.provisioning` on real brokers, checked with a plain admin client."""

import asyncio

import pytest
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from calfkit import Client, ProvisioningConfig, Worker, agent_tool
from calfkit.exceptions import TopicConfigError
from calfkit.provisioning import (
    MissingTopicsError,
    ProvisionReport,
    StartupTopicEnsurer,
    TopicProvisioner,
    provision_topics,
    topics_for_nodes,
)
from harness import unique
from harness.authoring import agent, node, watcher

ON = ProvisioningConfig(enabled=True)
SHARED = {"calf.agents", "calf.capabilities", "calf.cancellations", "calf.approvals"}


class Cluster:
    def __init__(self, admin):
        self._admin = admin

    async def partitions(self, *topics):
        """Count each topic's partitions. Asking by name could create it, so this lists all."""
        listed = {t["topic"]: len(t["partitions"]) for t in await self._admin.describe_topics()}
        return [listed.get(topic) for topic in topics]

    async def settings(self, topic):
        resource = ConfigResource(ConfigResourceType.TOPIC, topic)
        [response] = await self._admin.describe_configs([resource])
        return {entry[0]: entry[1] for entry in response.resources[0][4]}


@pytest.fixture
async def cluster(broker):
    admin = AIOKafkaAdminClient(bootstrap_servers=broker.address)
    await admin.start()
    yield Cluster(admin)
    await admin.close()


def test_provisioning_is_off_by_default():
    assert ProvisioningConfig() == ProvisioningConfig(False, 4, None, {}, 30_000)


@pytest.mark.parametrize("name", ["num_partitions", "replication_factor", "create_timeout_ms"])
def test_a_count_below_one_is_refused(name):
    with pytest.raises(ValueError, match=name):
        ProvisioningConfig(**{name: 0})


def test_the_topics_of_nodes_are_listed_once_each():
    add = agent_tool(lambda: 1, name="add")
    helper, _ = agent(name="helper", tools=[add], subscribe_topics="in", publish_topic="out")

    topics = topics_for_nodes([helper, add, watcher("out", "audit")[0]])

    assert len(topics) == len(set(topics))
    assert set(topics) == {
        *("in", "out", "tool.add.output", "calf.deadletters", "calf.bookmarks", *SHARED),
        *("calf.runs", "calf.runs.steps"),
        *("agent.helper.private.input", "agent.helper.private.return", "calf.journal.helper"),
        *("tool.add.input", "tool.add.private.return", "calf.journal.tool.add"),
        *("consumer.audit.private.input", "consumer.audit.private.return"),
        "calf.journal.consumer.audit",
    }
    assert "tool.add.input" in topics_for_nodes([helper])
    assert topics_for_nodes([]) == []


async def test_missing_topics_are_created_as_configured_and_others_left_alone(broker, cluster):
    old, new = unique("old"), unique("new")
    config = ProvisioningConfig(num_partitions=2, topic_configs={"retention.ms": "3600000"})

    assert await provision_topics(broker.address, old) == ProvisionReport(created=[old])
    report = await provision_topics(broker.address, [old, new, new], config)

    assert (report.created, report.existing, report.unauthorized) == ([new], [old], [])
    assert await cluster.partitions(old, new) == [4, 2]
    assert (await cluster.settings(new))["retention.ms"] == "3600000"
    assert (await cluster.settings(old)).get("retention.ms") != "3600000"


async def test_provisioners_that_race_all_succeed(broker, cluster):
    topics = [unique("raced") for _ in range(3)]
    reports = await asyncio.gather(*(provision_topics(broker.address, topics) for _ in range(3)))
    assert [sorted(r.created + r.existing) for r in reports] == [sorted(topics)] * 3
    assert await cluster.partitions(*topics) == [4] * 3


async def test_one_bad_name_stops_all_creation(broker, cluster):
    good = unique("good")
    with pytest.raises(ValueError, match="'no spaces' is not a valid topic name"):
        await provision_topics(broker.address, [good, "no spaces"])
    assert await cluster.partitions(good) == [None]


async def test_a_nodes_topics_keep_their_policies_and_one_size(broker, cluster):
    shop = node(unique("shop"), print)
    inputs, returns, journal = topics_for_nodes([shop])[:3]
    await provision_topics(broker.address, [inputs], ProvisioningConfig(num_partitions=2))

    config = ProvisioningConfig(topic_configs={"cleanup.policy": "compact,delete"})
    async with Client.connect(broker.address, provisioning=config) as client:
        report = await TopicProvisioner(client).provision([inputs, returns, journal])

    assert sorted(report.created) == sorted([returns, journal])
    assert await cluster.partitions(inputs, returns, journal) == [2, 2, 2]
    policies = [(await cluster.settings(topic))["cleanup.policy"] for topic in (returns, journal)]
    assert policies == ["delete", "compact"]


async def test_the_ensurer_names_what_is_missing_or_with_provisioning_creates_it(broker, cluster):
    there, one, two = unique("there"), unique("one"), unique("two")
    async with Client.connect(broker.address) as client:
        await TopicProvisioner(client).provision([there])
        checking, creating = StartupTopicEnsurer(client), StartupTopicEnsurer(client, ON)
        for ensurer in (checking, creating):
            ensurer.declare([there, one])
            ensurer.declare(two)

        with pytest.raises(MissingTopicsError, match="enabled=True") as raised:
            await checking.ensure()
        assert raised.value.topics == [one, two]
        assert await cluster.partitions(one, two) == [None, None]

        await creating.ensure()
        await checking.ensure()


async def test_a_worker_with_provisioning_creates_every_topic_listed(broker, cluster):
    name = unique("shop")
    shop = node(name, print, subscribe_topics=f"{name}.in", publish_topic=f"{name}.out")
    topics = topics_for_nodes([shop])
    config = ProvisioningConfig(enabled=True, num_partitions=1)
    async with (
        Client.connect(broker.address, provisioning=config) as client,
        Worker(client, [shop]),
    ):
        assert await cluster.partitions(*topics) == [1] * len(topics)


@pytest.mark.xdist_group("kafka")
async def test_without_provisioning_a_worker_names_the_public_topics_that_it_lacks(kafka_broker):
    name = unique("shop")
    shop = node(name, print, subscribe_topics=f"{name}.in", publish_topic=f"{name}.out")
    async with Client.connect(kafka_broker.address) as client:
        with pytest.raises(MissingTopicsError) as raised:
            await Worker(client, [shop]).start()
    assert raised.value.topics == [f"{name}.in", f"{name}.out"]


@pytest.mark.xdist_group("kafka")
@pytest.mark.parametrize(
    ("config", "reason"),
    [({"replication_factor": 3}, "eplication factor"), ({"topic_configs": {"typo": "1"}}, "typo")],
)
async def test_a_shape_that_the_broker_refuses_is_an_error_with_its_reason(
    kafka_broker, config, reason
):
    with pytest.raises(TopicConfigError, match=reason):
        await provision_topics(kafka_broker.address, [unique("t")], ProvisioningConfig(**config))
