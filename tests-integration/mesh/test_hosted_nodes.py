"""What nodes and workers do that only a real broker can show."""

import asyncio
import json

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from faststream.kafka import KafkaBroker

from calfkit import (
    Client,
    FanoutConfig,
    FaultTypes,
    KTableReaderTuning,
    NodeFaultError,
    ProvisioningConfig,
    Worker,
)
from calfkit.provisioning import provision_topics
from harness import eventually, unique
from harness.authoring import caller, node, raises, watcher

SMALL = ProvisioningConfig(enabled=True, num_partitions=1)


@pytest.fixture
async def client(broker):
    async with Client.connect(broker.address, provisioning=SMALL, max_message_bytes=50_000) as made:
        yield made


@pytest.fixture
async def topic(broker):
    [made] = (await provision_topics(broker.address, unique("topic"), SMALL)).created
    return made


@pytest.fixture
async def admin(broker):
    made = AIOKafkaAdminClient(bootstrap_servers=broker.address)
    await made.start()
    yield made
    await made.close()


async def first_records(broker, topic, count):
    async with AIOKafkaConsumer(bootstrap_servers=broker.address, fetch_max_wait_ms=100) as reader:
        reader.assign([partition := TopicPartition(topic, 0)])
        reader.seek(partition, 0)
        return [(await asyncio.wait_for(reader.getone(), 30)).value for _ in range(count)]


async def test_serving_hooks_publish_and_subscribe_on_a_live_broker(broker, client, topic):
    worker, brokers, heard = Worker(client), [], []

    @worker.after_startup
    async def hello(ctx):
        brokers.append(ctx.broker)
        await ctx.broker.publish({"status": "up"}, topic)
        subscriber = ctx.broker.subscriber(topic, auto_offset_reset="earliest")

        @subscriber
        async def hear(body: dict):
            heard.append(body)

        await subscriber.start()

    worker.on_shutdown(lambda ctx: ctx.broker.publish({"status": "down"}, topic))
    async with worker:
        await eventually(lambda: heard)

    statuses = [json.loads(value)["status"] for value in await first_records(broker, topic, 2)]
    assert (statuses, heard[0]) == (["up", "down"], {"status": "up"})
    assert isinstance(brokers[0], KafkaBroker)
    assert not brokers[0].running


async def test_faults_group_and_shrink_on_their_way_to_the_client_and_a_tap(client, topic):
    first, big, plain = unique("first"), unique("big"), unique("plain")
    tap, seen = watcher(topic, unique("tap"))
    nodes = [
        caller(big, plain, name=first, publish_topic=topic),
        node(big, raises(NodeFaultError("too.big", details={"rows": "x" * 100_000}))),
        node(plain, raises(KeyError("x"))),
    ]
    tuned = FanoutConfig(reader_tuning=KTableReaderTuning(poll_timeout_ms=50, fetch_max_wait_ms=50))
    async with Worker(client, [*nodes, tap], fanout=tuned):
        with pytest.raises(NodeFaultError) as raised:
            await client.agent(first).execute("go", timeout=60)
        await eventually(lambda: seen)

    report = raised.value.report
    assert report.error_type == FaultTypes.FAULT_GROUP
    assert report.find("too.big").details == {FaultTypes.ELIDED: True}
    assert report.find(FaultTypes.EXCEPTION).exception.type == "KeyError"
    assert seen[0].fault == report


async def test_a_new_consumer_starts_at_the_end_unless_told_to_start_earlier(client, topic):
    late, seen_late = watcher(topic, unique("late"))
    early, seen_early = watcher(topic, unique("early"))
    options = {
        "extra_subscribe_kwargs": {"auto_offset_reset": " Earliest"},
        "extra_publish_kwargs": {"compression_type": "gzip"},
    }
    await client.agent(topic=topic).send("go", correlation_id="before")
    async with Worker(client, [late]), Worker(client, [early], **options):
        await client.agent(topic=topic).send("go", correlation_id="after")
        await eventually(lambda: seen_late and len(seen_early) == 2)

    assert [ctx.correlation_id for ctx in seen_late] == ["after"]
    assert {ctx.correlation_id for ctx in seen_early} == {"before", "after"}


async def test_nodes_under_one_group_id_each_get_their_messages_and_commit_there(
    admin, client, topic
):
    group = unique("group")
    (one, seen_by_one), (two, seen_by_two) = (watcher(topic, unique("tap")) for _ in range(2))
    inputs = [TopicPartition(f"consumer.{tap.name}.private.input", 0) for tap in (one, two)]

    async def both_have_committed():
        offsets = await admin.list_consumer_group_offsets(group, partitions=inputs)
        return [committed.offset for committed in offsets.values()] == [1, 1]

    async with Worker(client, [one, two], group_id=group):
        await client.agent(topic=topic).send("go")
        await eventually(lambda: seen_by_one and seen_by_two)
        await eventually(both_have_committed)
