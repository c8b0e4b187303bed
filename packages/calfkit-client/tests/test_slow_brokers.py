"""Writes keep their order, and end, when a broker stalls or their tasks are disturbed."""

import asyncio
import sys

import pytest
from aiokafka.record.default_records import DefaultRecordBatchBuilder

from calfkit_client.broker.transport import TopicPartition
from harness import eventually
from harness.brokers.scripted import TOPIC, scripted_broker


async def write(transport, *values):
    for value in values:
        await transport.send(TOPIC, b"key", value, partition=0)


async def test_no_write_is_left_with_a_broker_that_throttles():
    async with scripted_broker(request_timeout_ms=1000) as (broker, transport):
        broker.deaf_until = heard = asyncio.Event()
        broker.throttle_ms = 1500
        await write(transport, b"large")
        asyncio.get_running_loop().call_later(1.4, heard.set)
        await write(transport, b"value", None)
        await heard.wait()
        await asyncio.sleep(0.1)
        assert broker.log == [b"large", b"value", None]


async def test_the_rest_of_a_write_that_timed_out_is_not_sent():
    async with scripted_broker(20_000_000, request_timeout_ms=2000) as (broker, transport):
        broker.deaf_until = heard = asyncio.Event()
        await write(transport, b"first", bytes(12_000_000), None)  # More than sockets buffer.
        heard.set()
        await asyncio.sleep(0.5)
        assert [value and len(value) for value in broker.log] == [5, 12_000_000, None]


async def test_an_answer_may_take_longer_than_the_timeout_while_it_keeps_coming():
    batch = DefaultRecordBatchBuilder(2, 0, False, -1, -1, 0, 2**30)
    batch.append(0, 1, b"key", bytes(400_000), [])
    async with scripted_broker(request_timeout_ms=1000) as (broker, transport):
        broker.batches_to_fetch, broker.drip, seen = bytes(batch.build()), 0.035, []
        reader = transport.reader(lambda _, records: seen.extend(records))
        reader.follow(TopicPartition(TOPIC, 0), 0)
        await eventually(lambda: seen)
        await reader.close()
    assert len(seen[0].value) == 400_000


@pytest.mark.parametrize("linger_ms", [0, 1])
async def test_a_write_lands_after_every_task_was_cancelled(linger_ms):
    others = asyncio.all_tasks()
    async with scripted_broker(linger_ms=linger_ms) as (broker, transport):
        await write(transport, b"first")
        broker.hold = answered = asyncio.Event()
        writing = asyncio.create_task(write(transport, b"second"))
        await eventually(lambda: len(broker.log) == 2)
        for task in asyncio.all_tasks() - broker.tasks - others:
            task.cancel()
        await asyncio.wait([writing])
        answered.set()
        await asyncio.wait_for(write(transport, b"last"), 20)
        assert broker.log[-1] == b"last"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="It has no eager tasks.")
async def test_writes_land_with_eager_tasks():
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    async with scripted_broker() as (broker, transport):
        await write(transport, b"a", b"b", b"c")
        assert broker.log == [b"a", b"b", b"c"]
