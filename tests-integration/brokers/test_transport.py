"""The Kafka transport keeps the contract in `calfkit_client.broker.transport`, on every broker."""

import asyncio
import logging

import pytest
from aiokafka.errors import MessageSizeTooLargeError

from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import TopicInfo, TopicPartition, TopicSpec, partition_of
from calfkit_core.exceptions import MissingTopicsError, TopicConfigError
from calfkit_core.values import Versioned
from harness import eventually, unique
from harness.brokers.transports import MAX_MESSAGE_BYTES, new_topic, values


class Price(Versioned):
    cents: int


@pytest.fixture
async def log(transport):
    return TopicPartition(await new_topic(transport), 0)


@pytest.fixture
def table(opened, transport):
    def make(topic):
        made = Table(transport, topic, Price)
        opened.push_async_callback(made.close)
        return made

    return make


def numbered(numbers):
    return [(b"key", b"%d" % number) for number in numbers]


async def read(transport, partition, offsets=None):
    records = []
    offsets = await transport.offsets(partition) if offsets is None else offsets
    await read_range(transport, partition, offsets, records.append, patience=15)
    return records


async def test_topic_is_created_described_and_deleted(transport):
    spec = TopicSpec(unique("topic"), 3, 1, {"cleanup.policy": "compact"})
    assert (await transport.create([spec], 30_000)).created == [spec.name]
    assert await transport.describe([spec.name]) == {spec.name: TopicInfo(3, 1)}
    assert (await transport.configs(spec.name))["cleanup.policy"] == "compact"
    assert (await transport.create([spec], 30_000)).existing == [spec.name]

    await transport.delete(spec.name)

    async def gone():
        return not await transport.describe([spec.name])

    await eventually(gone)


async def test_topic_that_the_broker_refuses_is_named(transport, broker):
    if broker.name == "tansu":
        pytest.skip("Tansu takes any number of replicas.")
    with pytest.raises(TopicConfigError, match="too_wide"):
        await transport.create([TopicSpec(unique("too_wide"), 1, 99, {})], 30_000)


async def test_missing_topic_is_named_and_not_created(transport):
    missing = TopicPartition(unique("missing"), 0)
    failures = await asyncio.gather(
        transport.send(missing.topic, b"key", b"value"),
        transport.append(missing, numbered([1])),
        transport.offsets(missing),
        return_exceptions=True,
    )
    assert [type(failure) for failure in failures] == [MissingTopicsError] * 3
    assert all(failure.topics == [missing.topic] for failure in failures)
    assert await transport.describe([missing.topic]) == {}


async def test_writing_to_a_topic_that_another_client_deleted_does_not_bring_it_back(
    opened, broker, transport, log
):
    await transport.send(log.topic, b"key", b"first")
    await (await opened.connect(broker.address)).delete(log.topic)

    async def refused():
        try:
            await transport.send(log.topic, b"key", b"late")
        except MissingTopicsError:
            return True

    if broker.name == "tansu":
        await refused()  # It may acknowledge a record for a topic that it no longer has.
    else:
        await eventually(refused)
    assert await transport.describe([log.topic]) == {}


async def test_record_goes_to_the_partition_of_its_key_with_its_headers(transport):
    topic = await new_topic(transport, 4)
    await transport.send(topic, b"task-7", b"value", headers=[("trace", b"abc")])
    [record] = await read(transport, TopicPartition(topic, partition_of(b"task-7", 4)))
    assert (record.key, record.value) == (b"task-7", b"value")
    assert list(record.headers) == [("trace", b"abc")]
    assert record.timestamp == pytest.approx(transport.now() * 1000, abs=120_000)


async def test_append_returns_the_offset_of_each_record(transport, log):
    assert await transport.offsets(log) == range(0)
    assert await transport.append(log, numbered(range(3))) == [0, 1, 2]
    await transport.send(log.topic, b"key", b"3")
    assert await transport.append(log, numbered([4, 5, 6])) == [4, 5, 6]
    assert await transport.append(log, []) == []
    assert await transport.offsets(log) == range(7)


async def test_concurrent_appends_and_sends_learn_their_own_offsets(transport, log):
    groups = [numbered(range(n, n + 3)) for n in range(0, 1500, 3)]
    sends = [transport.send(log.topic, b"key", b"other") for _ in range(20)]
    placed = await asyncio.gather(*(transport.append(log, group) for group in groups), *sends)
    stored = {record.offset: record.value for record in await read(transport, log)}
    assert len(stored) == 1520
    for group, offsets in zip(groups, placed, strict=False):
        assert [stored[offset] for offset in offsets] == [value for _, value in group]


async def test_append_larger_than_a_batch_keeps_its_order(transport, log):
    records = [(b"key", bytes([n]) * 100_000) for n in range(12)]
    assert await transport.append(log, records) == list(range(12))
    assert values(await read(transport, log)) == [value for _, value in records]


async def test_tombstone_differs_from_an_empty_value(transport, log):
    await transport.append(log, [(b"a", None), (b"b", b"")])
    await transport.send(log.topic, b"c", None)
    assert values(await read(transport, log)) == [None, b"", None]


async def test_records_just_under_the_size_limit_are_delivered(transport):
    configs = {"max.message.bytes": str(2 * MAX_MESSAGE_BYTES)}
    log = TopicPartition(await new_topic(transport, configs=configs), 0)
    large = b"x" * (MAX_MESSAGE_BYTES - 100)
    await transport.send(log.topic, b"key", large)
    await transport.append(log, [(b"key", large), (b"key", b"small")])
    assert [len(value) for value in values(await read(transport, log))] == [len(large)] * 2 + [5]


async def test_record_over_the_size_limit_is_refused_and_nothing_after_it_lands(transport, log):
    huge = b"x" * (MAX_MESSAGE_BYTES + 1)
    with pytest.raises(MessageSizeTooLargeError, match="max_message_bytes"):
        await transport.send(log.topic, b"key", huge)
    with pytest.raises(MessageSizeTooLargeError, match="max_message_bytes"):
        await transport.append(log, [(b"key", huge), (b"key", b"after")])
    assert await transport.offsets(log) == range(0)


@pytest.mark.parametrize("wanted", [range(0), range(2, 4), range(3, 8), range(9, 10)], ids=str)
async def test_read_range_may_start_and_end_inside_a_batch(transport, log, wanted):
    await transport.append(log, numbered(range(5)))
    await transport.append(log, numbered(range(5, 10)))
    assert [int(value) for value in values(await read(transport, log, wanted))] == list(wanted)


async def test_read_range_gives_up_on_records_that_never_come(transport, log):
    with pytest.raises(TimeoutError):
        await read_range(transport, log, range(1), print, patience=0.2)


async def test_reader_pauses_resumes_drops_and_rewinds_one_partition(opened, transport):
    topic = await new_topic(transport, 2)
    held, free = TopicPartition(topic, 0), TopicPartition(topic, 1)
    reader, seen = opened.read(transport, held, free)

    async def write_to_both(value):
        # Two round trips on the free partition give the held one time to arrive if it could.
        await transport.append(held, [(b"key", value)])
        for _ in range(2):
            mark = unique("mark").encode()
            await transport.append(free, [(b"key", mark)])
            await eventually(lambda mark=mark: mark in values(seen))

    def from_held():
        return [record.value for record in seen if record.partition == held.partition]

    await write_to_both(b"a")
    await eventually(lambda: from_held() == [b"a"])
    reader.pause(held)
    await write_to_both(b"b")
    assert from_held() == [b"a"]
    reader.resume(held)
    await eventually(lambda: from_held() == [b"a", b"b"])
    reader.drop(held)
    await write_to_both(b"c")
    assert from_held() == [b"a", b"b"]
    reader.follow(held, 1)
    await eventually(lambda: from_held() == [b"a", b"b", b"b", b"c"])
    assert [record.offset for record in seen if record.partition == 1] == list(range(6))


async def test_reader_that_dropped_everything_can_follow_again(opened, transport, log, caplog):
    reader, seen = opened.read(transport, log)
    await transport.append(log, numbered([0]))
    await eventually(lambda: seen)
    reader.drop(log)
    await transport.append(log, numbered([1]))
    assert len(await read(transport, log)) == 2
    reader.follow(log, 1)
    await eventually(lambda: values(seen) == [b"0", b"1"])
    assert not caplog.records


async def test_members_share_topics_by_partition_number_and_hand_over_commits(
    opened, transport, caplog
):
    group, topics = unique("group"), [await new_topic(transport, 4) for _ in range(3)]
    everything = sorted(TopicPartition(topic, n) for topic in topics for n in range(4))
    first = await opened.join(transport, group, topics)
    assert first.partitions == everything
    assert await first.membership.committed(everything[0]) is None
    assert await first.membership.commit(dict.fromkeys(everything, 7))

    second = await opened.join(transport, group, topics)
    await eventually(lambda: len(first.partitions) == len(second.partitions) == 6)
    assert sorted(first.partitions + second.partitions) == everything
    for member in (first, second):
        assert len({partition for _, partition in member.partitions}) == 2

    moved = second.partitions[0]
    assert await second.membership.committed(moved) == 7
    assert not await first.membership.commit({moved: 1})
    assert await second.membership.commit({moved: 9})
    await second.membership.leave()
    await eventually(lambda: first.partitions == everything)
    assert await first.membership.committed(moved) == 9
    assert not await second.membership.commit({moved: 2})
    assert [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING] == []


async def test_owner_can_commit_before_its_partitions_move(opened, transport):
    group, topics = unique("group"), [await new_topic(transport, 2)]
    first = await opened.join(transport, group, topics)

    async def commit_last_work():
        await first.membership.commit(dict.fromkeys(first.partitions, 5))

    first.before_rebalance = commit_last_work
    second = await opened.join(transport, group, topics)
    [moved] = await eventually(lambda: len(second.partitions) == 1 and second.partitions)
    assert await second.membership.committed(moved) == 5


@pytest.mark.xdist_group("kafka")
async def test_commits_during_a_rebalance_do_not_cost_a_member_its_place(opened, kafka_broker):
    transport = await opened.connect(kafka_broker.address, session_timeout_ms=100_000)
    group, topic = unique("group"), await new_topic(transport, 3)
    members = [await opened.join(transport, group, [topic])]
    first = members[0].membership

    async def keep_committing():
        while True:
            await first.commit({TopicPartition(topic, 0): 0})
            await asyncio.sleep(0)

    opened.callback(asyncio.create_task(keep_committing()).cancel)
    async with asyncio.timeout(50):  # A member that lost its place would hold the group for 60 s.
        members += [await opened.join(transport, group, [topic]) for _ in range(2)]
        await eventually(lambda: [len(member.partitions) for member in members] == [1, 1, 1], 50)


async def test_error_of_the_first_assignment_is_raised_by_join(transport, log):
    class Refusing:
        async def before_rebalance(self):
            pass

        async def assigned(self, membership, partitions):
            raise LookupError("no journal")

    with pytest.raises(LookupError, match="no journal"):
        await transport.join(unique("group"), [log.topic], Refusing())


async def test_table_has_every_row_written_before_a_sync(table, log):
    writer, prices = table(log.topic), table(log.topic)
    await writer.put("tea", Price(cents=1))
    await prices.sync()
    assert prices.rows == {"tea": Price(cents=1)}
    for cents in range(2, 5):
        await asyncio.gather(*(writer.put(f"item{n}", Price(cents=cents)) for n in range(10)))
        await prices.sync()
        assert [prices.rows[f"item{n}"].cents for n in range(10)] == [cents] * 10
    await writer.put("tea", None)
    await prices.sync()
    assert "tea" not in prices.rows


async def test_table_is_empty_until_its_topic_exists_and_then_follows_it(transport, table):
    prices, heard = table(unique("prices")), []
    prices.listeners.append(lambda key, row: heard.append((key, row)))
    await prices.sync()
    assert prices.rows == {}
    await new_topic(transport, name=prices.topic)
    await prices.sync()
    await transport.send(prices.topic, b"junk", b"not json")
    await prices.put("tea", Price(cents=1))
    await prices.put("tea", None)
    await eventually(lambda: heard == [("tea", Price(cents=1)), ("tea", None)])


async def test_table_syncs_past_a_record_that_is_no_row(transport, table, log):
    prices = table(log.topic)
    await prices.sync()
    await transport.send(log.topic, b"\xff", b"a key that is not text")
    await prices.put("tea", Price(cents=1))
    await prices.sync()
    assert prices.rows == {"tea": Price(cents=1)}


async def test_a_keys_records_keep_their_order_on_a_topic_that_is_new_to_the_writer(opened, broker):
    writer, other = await opened.connect(broker.address), await opened.connect(broker.address)
    for _ in range(5):
        log = TopicPartition(await new_topic(other), 0)
        _, seen = opened.read(other, log)
        sent = [b"%d" % number for number in range(300)]
        async with asyncio.TaskGroup() as sends:
            for value in sent:
                sends.create_task(writer.send(log.topic, b"run", value, partition=0))
                await asyncio.sleep(0)
        await eventually(lambda seen=seen: len(seen) == 300)
        assert [record.value for record in seen] == sent
