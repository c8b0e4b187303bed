"""Tansu's fetch runs on a timer, lists the whole log, and may skip a write in progress."""

import asyncio

import pytest
from aiokafka.protocol.fetch import FetchRequest

from calfkit_client.broker.transport import KTableReaderTuning, TopicPartition
from harness import eventually, unique
from harness.brokers.transports import new_topic, values

pytestmark = pytest.mark.xdist_group("tansu")


@pytest.fixture
async def transport(opened, tansu_broker):
    return await opened.connect(tansu_broker.address)


async def test_racing_writers_lose_no_record_to_a_live_reader(opened, transport, tansu_broker):
    log = TopicPartition(await new_topic(transport), 0)
    _, seen = opened.read(transport, log)

    async def write():
        writer = await opened.connect(tansu_broker.address)
        return [(await writer.append(log, [(b"key", b"x" * 2000)]))[0] for _ in range(250)]

    written = await asyncio.gather(*(write() for _ in range(8)))
    assert sorted(offset for offsets in written for offset in offsets) == list(range(2000))
    await eventually(lambda: seen and seen[-1].offset == 1999)
    assert [record.offset for record in seen] == list(range(2000))


@pytest.mark.slow
async def test_delivery_goes_on_after_30_000_batches(opened, transport):
    topic = await new_topic(transport, 2)
    long, short = TopicPartition(topic, 0), TopicPartition(topic, 1)
    for _ in range(30_000):
        await transport.append(long, [(b"key", b"old")])
    assert await transport.offsets(long) == range(30_000)

    reader, seen = opened.read(transport, short)
    reader.follow(long, 30_000)
    await transport.send(topic, b"key", b"new", partition=long.partition)

    async def arrived_beside_a_busy_neighbour():
        await transport.append(short, [(b"key", b"chatter")])
        return b"new" in values(seen)

    await eventually(arrived_beside_a_busy_neighbour)

    rows = {}
    watch = await transport.watch(topic, rows.__setitem__, KTableReaderTuning(), 60)
    opened.push_async_callback(watch.close)
    await transport.send(topic, b"last", b"row", partition=long.partition)
    await watch.sync()
    assert rows["last"] == b"row"


async def test_idle_reader_fetches_rarely_and_quickens_again(opened, transport, monkeypatch):
    waits, build = [], FetchRequest.build

    def recording_build(request, version):
        waits.append((built := build(request, version)).max_wait_time)
        return built

    monkeypatch.setattr(FetchRequest, "build", recording_build)
    log = TopicPartition(await new_topic(transport), 0)
    _, seen = opened.read(transport, log)
    await eventually(lambda: waits and waits[-1] >= 400)
    await transport.append(log, [(b"key", b"wake")])
    await eventually(lambda: seen and waits[-1] < 100)


async def test_group_whose_members_left_together_can_be_joined_again(opened, transport):
    group, topic = unique("group"), await new_topic(transport, 2)
    leader = await opened.join(transport, group, [topic])
    follower = await opened.join(transport, group, [topic])
    await eventually(lambda: len(leader.partitions) == 1)
    await follower.membership.leave()
    await leader.membership.leave()
    async with asyncio.timeout(60):
        assert len((await opened.join(transport, group, [topic])).partitions) == 2
