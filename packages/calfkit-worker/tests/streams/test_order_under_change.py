"""Key order while partitions are added, replicas die, and a wait outlasts retention."""

import asyncio
import json
import random
from contextlib import AsyncExitStack

import pytest

from calfkit import Worker
from calfkit_client.broker.transport import TopicPartition, TopicSpec, partition_of
from calfkit_client.control.deadletters import replay
from calfkit_core import limits
from calfkit_worker.testing.broker import MemoryBroker
from harness.nodes.streams import Shop, ids, labeller, prompt_in, refunds
from harness.virtual_time import Link, in_virtual_time, virtual_now, within

INPUT = "agent.desk.private.input"
KEYS = "abcdefghijkl"


@pytest.fixture
def broker():
    return MemoryBroker(virtual_now)


@pytest.fixture
def shop(broker):
    return Shop(Link(broker).client())


def held_at_first(hold):
    return labeller(lambda request: hold("ok") if prompt_in(request)[1:] == "0" else "ok")


async def count_of(shop, count):
    await within(600, lambda: len(shop.records()) >= count)


@pytest.mark.parametrize("restarts", [False, True])
@in_virtual_time
async def test_key_stays_with_its_earlier_records_when_the_agent_gains_partitions(
    broker, shop, hold, restarts, caplog
):
    worker = Worker(Link(broker).client(), [held_at_first(hold)], 32)
    await worker.start()
    shop.order(*(f"{key}0" for key in KEYS))
    await hold.reached(len(KEYS))
    broker.add_partitions(INPUT, len(broker.partitions(INPUT)) + 3)
    await asyncio.sleep(30)
    if restarts:
        await worker.stop()
        await (worker := Worker(Link(broker).client(), [held_at_first(hold)], 32)).start()
    shop.order(*(f"{key}1" for key in KEYS))
    await asyncio.sleep(30)
    assert shop.labels() == {}
    hold.release()
    await count_of(shop, 2 * len(KEYS))
    await worker.stop()
    assert shop.labels() == {key: ids(key, 2) for key in KEYS}
    assert not restarts or "To keep their order" in caplog.text


@in_virtual_time
async def test_keys_spread_again_once_their_row_is_removed(broker, shop):
    async def serve(orders):
        async with Worker(Link(broker).client(), [labeller()]):
            before = len(shop.records())
            shop.order(*orders)
            await count_of(shop, before + len(orders))

    await serve(["a0"])
    broker.add_partitions(INPUT, 16)
    broker.append(TopicPartition("calf.bookmarks", 0), b"desk", None)
    await serve(KEYS.upper())
    placed = {r.key: r.partition for r in shop.records(INPUT) if r.key.isupper()}
    assert placed == {key: partition_of(key, 16) for key in map(str.encode, KEYS.upper())}


@in_virtual_time
async def test_replay_goes_where_its_key_is_after_the_agent_gains_partitions(broker, shop):
    async with Worker(Link(broker).client(), [labeller(lambda request: {}["x"])]):
        shop.order(*KEYS)
        letters = await shop.dead_letters(len(KEYS))
        broker.add_partitions(INPUT, len(broker.partitions(INPUT)) + 3)
        for letter in letters:
            await replay(Link(broker), letter)
    assert len({(record.key, record.partition) for record in shop.records(INPUT)}) == len(KEYS)


@pytest.mark.parametrize("is_transactional", [False, True])
@in_virtual_time
async def test_added_partition_of_the_topic_waits_for_the_backlog_of_the_older(
    broker, shop, is_transactional
):
    broker.create(TopicSpec("orders", 1, 1, {}))
    async with Worker(Link(broker).client(), [labeller()]):
        pass
    shop.order(*(f"{key}{n}" for n in range(12) for key in KEYS))
    if is_transactional:
        broker.append_marker(TopicPartition("orders", 0))
    broker.add_partitions("orders", 4)
    shop.order(*(f"{key}12" for key in KEYS))
    async with Worker(Link(broker).client(), [labeller()]):
        await count_of(shop, 13 * len(KEYS))
    assert shop.labels() == {key: ids(key, 13) for key in KEYS}


@in_virtual_time
async def test_record_that_waits_long_outlives_the_agents_input(broker, shop, refund):
    desk = labeller(refunds("a0"), tools=[refund])
    async with Worker(Link(broker).client(), [desk]):
        shop.order(*ids("a", 3))
        await asyncio.sleep(150)
    for partition in broker.partitions(INPUT):
        broker.expire(partition)
    async with Worker(Link(broker).client(), [desk, refund]):
        await count_of(shop, 3)
    assert shop.labels() == {"a": ids("a", 3)}


@in_virtual_time
async def test_records_that_fill_a_node_do_not_keep_out_the_one_they_wait_for(
    broker, shop, hold, small_buffers, monkeypatch
):
    async with Worker(Link(broker).client(), [held_at_first(hold)]):
        shop.order(*ids("a", 8))
        await asyncio.sleep(150)
    monkeypatch.setattr(limits, "MAX_OPEN_FRAMES", 5)
    hold.release()
    async with Worker(Link(broker).client(), [held_at_first(hold)]):
        await count_of(shop, 8)
    assert shop.labels() == {"a": ids("a", 8)}


class Replica(Link):
    """Dies as under SIGKILL: it writes nothing more, and its groups drop it."""

    def __init__(self, broker):
        super().__init__(broker)
        self.memberships = []

    async def join(self, *args):
        self.memberships.append(membership := await super().join(*args))
        return membership

    def kill(self):
        self.cut()
        for membership in self.memberships:
            membership.group.remove(membership)
            membership.group.rebalance_soon()


@in_virtual_time
async def test_three_replicas_and_two_deaths_publish_every_record_in_key_order(
    broker, shop, either_wait
):
    dice = random.Random(3)

    async def slowly(request):
        await asyncio.sleep(dice.random())
        return "ok"

    replicas = [Replica(broker) for _ in range(3)]
    async with AsyncExitStack() as stack:
        for replica in replicas:
            await stack.enter_async_context(Worker(replica.client(), [labeller(slowly)], 3))
        shop.order(*(f"{key}{n}" for n in range(10) for key in KEYS))
        for replica, after in zip(replicas, (30, 70), strict=False):
            await count_of(shop, after)
            replica.kill()
        await within(600, lambda: len({record.value for record in shop.records()}) == 120)
    first_seen = {key: list(dict.fromkeys(found)) for key, found in shop.labels().items()}
    assert first_seen == {key: ids(key, 10) for key in KEYS}
    by_id = {dict(r.headers)["calfkit-id"]: json.loads(r.value)["id"] for r in shop.records()}
    assert len(by_id) == 120
