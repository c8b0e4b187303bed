"""Readers, tables, groups and writers, when a topic is deleted, made anew or given partitions."""

import pytest
from aiokafka import AIOKafkaConsumer

from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import GroupInfo, TopicPartition, TopicSpec
from calfkit_core.values import Versioned
from harness import eventually, unique
from harness.brokers.other_systems import add_partitions, admin_of, remove_records
from harness.brokers.transports import new_topic

on_kafka = pytest.mark.xdist_group("kafka")


class Price(Versioned):
    cents: int


@pytest.fixture
async def operator(opened, broker):
    return await opened.connect(broker.address)


@pytest.fixture
async def kafka(opened, kafka_broker):
    return await opened.connect(kafka_broker.address)


async def write(transport, log, *values):
    await transport.append(log, [(b"key", value) for value in values])


async def remake(transport, topic, partitions=1):
    """A reader's own request may bring it back first, on a broker that creates topics."""
    [old] = (await transport.describe([topic])).values()
    await transport.delete(topic)

    async def is_new():
        await transport.create([TopicSpec(topic, partitions, None, {})], 30_000)
        found = (await transport.describe([topic])).get(topic)
        return found and found.id != old.id

    await eventually(is_new)


async def test_reader_that_was_down_reads_a_remade_topic_from_its_start(opened, transport):
    log = TopicPartition(await new_topic(transport), 0)
    await write(transport, log, b"a", b"b")
    old_id = (await transport.describe([log.topic]))[log.topic].id
    _, unchanged = opened.follow(transport, log, 1, old_id)
    await eventually(lambda: unchanged == [b"b"])

    await remake(transport, log.topic)
    await write(transport, log, b"x", b"y", b"z")
    _, news = opened.follow(transport, log, 2, old_id)
    await eventually(lambda: news == [("remade", 2, 0), b"x", b"y", b"z"])


@pytest.mark.parametrize("fresh", [[b"x"], [b"x", b"y"], [b"x", b"y", b"z"]], ids=len)
async def test_live_reader_misses_nothing_of_a_remade_topic(opened, transport, operator, fresh):
    log = TopicPartition(await new_topic(operator), 0)
    await write(operator, log, b"a", b"b")
    _, news = opened.follow(transport, log)
    await eventually(lambda: len(news) == 2)

    await remake(operator, log.topic)
    await write(operator, log, *fresh)

    def since_the_jump():
        jumps = [n for n, item in enumerate(news) if item[0] == "remade"]
        return news[jumps[-1] + 1 :] if jumps else None

    await eventually(lambda: since_the_jump() == fresh)


@on_kafka
async def test_reader_waits_for_a_deleted_topic_and_reads_the_others_meanwhile(opened, kafka):
    gone, kept = (TopicPartition(topic, 0) for topic in [await new_topic(kafka) for _ in "ab"])
    reader, news = opened.follow(kafka, gone)
    reader.follow(kept, 0)
    await write(kafka, gone, b"old")
    await eventually(lambda: news)

    await kafka.delete(gone.topic)
    await eventually(lambda: news == [b"old", ("deleted", 1, 1)])
    await write(kafka, kept, b"other")
    await eventually(lambda: news[2:] == [b"other"])
    await new_topic(kafka, name=gone.topic)
    await write(kafka, gone, b"new")
    await eventually(lambda: news[3:] == [("remade", 1, 0), b"new"])


@on_kafka
async def test_reader_tells_of_offsets_that_retention_removed(opened, kafka, kafka_broker):
    log = TopicPartition(await new_topic(kafka), 0)
    await write(kafka, log, b"a", b"b", b"c")
    await remove_records(kafka_broker, log, before=2)
    _, news = opened.follow(kafka, log, 1)
    await eventually(lambda: news == [("expired", 1, 2), b"c"])
    _, beyond_the_end = opened.follow(kafka, log, 9)
    await eventually(lambda: beyond_the_end == [("remade", 9, 0), ("expired", 0, 2), b"c"])


async def test_table_forgets_the_rows_of_a_remade_topic_and_reads_the_new(
    opened, transport, operator
):
    prices, lost = Table(transport, await new_topic(operator), Price), []
    opened.push_async_callback(prices.close)
    prices.wipe_listeners.append(lost.append)
    for name in ("tea", "milk"):
        await prices.put(name, Price(cents=1))
    await prices.sync()

    await remake(operator, prices.topic)
    await eventually(lambda: lost)
    assert lost[0] == dict.fromkeys(["tea", "milk"], Price(cents=1))
    await prices.put("rice", Price(cents=2))
    await prices.sync()
    assert prices.rows == {"rice": Price(cents=2)}


@on_kafka
async def test_table_whose_topic_is_gone_is_empty_until_it_returns(opened, kafka):
    prices = Table(kafka, await new_topic(kafka), Price)
    opened.push_async_callback(prices.close)
    await prices.put("tea", Price(cents=1))
    await prices.sync()
    await kafka.delete(prices.topic)

    async def is_empty():
        await prices.sync()
        return not prices.rows

    await eventually(is_empty)
    await new_topic(kafka, name=prices.topic)
    await prices.put("rice", Price(cents=2))
    await prices.sync()
    assert list(prices.rows) == ["rice"]


@on_kafka
async def test_member_hears_of_topics_that_grow_vanish_and_return(opened, kafka, kafka_broker):
    one, two = sorted([await new_topic(kafka) for _ in "ab"])
    member = await opened.join(kafka, unique("group"), [one, two])

    await add_partitions(kafka_broker, [one], 2)
    await eventually(lambda: member.partitions == [(one, 0), (one, 1), (two, 0)])
    await kafka.delete(one)
    await eventually(lambda: member.partitions == [(two, 0)])
    assert await member.membership.commit({TopicPartition(two, 0): 0})
    rebalances = member.rebalances
    await kafka.delete(two)
    await eventually(lambda: member.rebalances > rebalances and not member.partitions)
    await new_topic(kafka, name=one)
    await eventually(lambda: member.partitions == [(one, 0)])


@on_kafka
async def test_writer_follows_a_topic_that_came_back_smaller(opened, kafka, kafka_broker):
    operator = await opened.connect(kafka_broker.address)
    topic = await new_topic(operator, 8)
    keys = [b"%d" % number for number in range(8)]
    await kafka.send(topic, b"key", b"old")
    await remake(operator, topic, 1)
    for key in keys:
        await kafka.send(topic, key, key)
    _, news = opened.follow(operator, TopicPartition(topic, 0))
    await eventually(lambda: set(keys) <= set(news))


async def test_amending_sets_the_policy_and_keeps_other_settings(transport, broker):
    topic = await new_topic(transport, configs={"retention.ms": "3600000"})
    size = 1 if broker.name == "tansu" else 3
    await transport.amend(TopicSpec(topic, size, None, {"cleanup.policy": "compact"}))
    assert (await transport.describe([topic]))[topic].partitions == size

    async def settings():
        configs = await transport.configs(topic)
        return configs.get("cleanup.policy") == "compact" and configs

    assert (await eventually(settings))["retention.ms"] == "3600000"


async def test_topics_and_groups_are_listed(opened, transport):
    group, topic = unique("group"), await new_topic(transport, 2)
    first, second = TopicPartition(topic, 0), TopicPartition(topic, 1)
    assert topic in await transport.topics()
    assert await transport.group(group, [first]) == GroupInfo(0, {})
    member = await opened.join(transport, group, [topic])
    assert await member.membership.commit({first: 3})
    assert await transport.group(group, [first, second]) == GroupInfo(1, {first: 3})
    assert await transport.group(group, []) == GroupInfo(1, {})
    assert group in await transport.groups()
    assert transport.troubles() == []


@pytest.mark.xdist_group("kafka")
@pytest.mark.parametrize(("metadata", "counts"), [(None, False), ("", True), ("by hand", True)])
async def test_offset_that_lands_after_its_topic_was_made_anew_skips_nothing(
    opened, kafka_broker, metadata, counts
):
    transport, group = await opened.connect(kafka_broker.address), unique("group")
    log = TopicPartition(await new_topic(transport), 0)
    first = await opened.join(transport, group, [log.topic])
    assert await first.membership.commit({log: 7})
    assert await first.membership.committed(log) == 7
    await first.membership.leave()
    async with admin_of(kafka_broker) as admin:
        [(place, commit)] = (await admin.list_consumer_group_offsets(group)).items()
    topic_id = (await transport.describe([log.topic]))[log.topic].id
    assert commit.metadata == f"calf.topic_id={topic_id}"

    await transport.delete(log.topic)

    async def is_made_anew():
        return (await transport.create([TopicSpec(log.topic, 1, None, {})], 30_000)).created

    await eventually(is_made_anew)
    options = {"bootstrap_servers": kafka_broker.address, "enable_auto_commit": False}
    async with AIOKafkaConsumer(group_id=group, **options) as late:
        late.assign([place])
        await late.commit({place: commit if metadata is None else (7, metadata)})
    second = await opened.join(transport, group, [log.topic])
    assert await second.membership.committed(log) == (7 if counts else None)
