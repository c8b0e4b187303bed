"""A node's own topics are made anew, or lose records to retention."""

import pytest

from calfkit import FaultTypes, Worker
from calfkit_worker.services.outbox import Outbox
from calfkit_worker.waits import lost_calls
from harness import eventually
from harness.control import Hold, fault_of, output_of

CALLS, REPLIES = ("tool.pay.input", 0), ("agent.desk.private.return", 0)
LOSSES = {
    "retention": lambda broker, partition: broker.expire(partition),
    "made anew": lambda broker, partition: broker.remake(partition[0]),
    "deleted": lambda broker, partition: broker.delete(partition[0]),
}


@pytest.fixture(autouse=True)
def quick_checks(monkeypatch):
    monkeypatch.setattr(lost_calls, "CHECK_INTERVAL", 0.02)


@pytest.mark.parametrize("later", [3, 15])
async def test_runs_end_on_an_input_that_was_made_anew_while_its_agent_was_down(
    broker, client, desk, keys, later
):
    async with Worker(client, desk()):
        for _ in range(10):
            await client.agent("desk").execute("Pay.", timeout=30)
    broker.remake("agent.desk.private.input")
    handles = [await client.agent("desk").start("Pay.") for _ in range(later)]
    async with Worker(client, desk()):
        assert [await output_of(handle) for handle in handles] == ["Done."] * later
    assert len(keys) == 10 + later


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("caller_is_up", [True, False])
async def test_a_call_that_the_broker_lost_is_sent_again(
    broker, client, desk, keys, lose, caller_is_up
):
    agent, pay = desk()
    async with Worker(client, [agent]):
        handle = await client.agent("desk").start("Pay.")
        await eventually(lambda: broker.logs[CALLS].records)
        if caller_is_up:
            lose(broker, CALLS)
            async with Worker(client, [pay]):
                await output_of(handle)
    if not caller_is_up:
        lose(broker, CALLS)
    async with Worker(client, [agent, pay]):
        assert await output_of(handle) == "Done."
    assert len(keys) == 1


async def test_a_lost_call_is_sent_again_though_later_ones_remain(broker, client, desk, keys):
    agent, pay = desk()
    async with Worker(client, [agent]):
        handles = [await client.agent("desk").start("Pay.") for _ in range(3)]
        await eventually(lambda: broker.logs[CALLS].end == 3)
        broker.expire(CALLS, before=1)
        async with Worker(client, [pay]):
            assert [await output_of(handle) for handle in handles] == ["Done."] * 3
    assert len(keys) == 3


async def test_a_call_that_is_still_there_is_not_sent_again(broker, client, desk, monkeypatch):
    checks, check = [], lost_calls.LostCalls.check
    monkeypatch.setattr(lost_calls.LostCalls, "check", lambda self: checks.append(1) or check(self))
    async with Worker(client, desk()[:1]):
        await client.agent("desk").start("Pay.")
        await eventually(lambda: broker.logs[CALLS].records)
        checks.clear()
        await eventually(lambda: len(checks) > 5)
    assert broker.logs[CALLS].end == 1


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
async def test_a_run_whose_reply_was_lost_faults_and_pays_no_more(broker, client, desk, keys, lose):
    agent, pay = desk()
    async with Worker(client, [agent]):
        handle = await client.agent("desk").start("Pay.")
        await eventually(lambda: broker.logs[CALLS].records)
    async with Worker(client, [pay]):
        await eventually(lambda: broker.logs[REPLIES].records)
    lose(broker, REPLIES)
    async with Worker(client, [agent, pay]):
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_DUPLICATE
    assert len(keys) == 1


async def test_a_call_sent_again_after_its_topic_grew_is_known_for_a_repeat(
    broker, client, desk, keys, doomed, monkeypatch
):
    agent, pay = desk()
    hold, call = Hold(), Outbox.call

    async def send_and_freeze(*arguments):
        await hold(await call(*arguments))

    async with Worker(client, [pay]):
        with monkeypatch.context() as patch:
            patch.setattr(Outbox, "call", send_and_freeze)
            async with doomed([agent]):
                handles = [await client.agent("desk").start("Pay.") for _ in range(8)]
                await eventually(lambda: len(keys) == 8)
    for topic in [topic for topic in broker.specs if ".pay" in topic]:
        broker.add_partitions(topic, 4)
    async with Worker(client, [agent, pay]):
        assert [await output_of(handle) for handle in handles] == ["Done."] * 8
        await client.agent("desk").execute("Pay.", timeout=30)
    assert len(keys) == 9
    assert broker.logs[CALLS].end >= 16


async def test_a_call_reaches_a_topic_that_was_made_anew_with_fewer_partitions(
    broker, client, desk
):
    agent, pay = desk()
    async with Worker(client, [agent]):
        broker.add_partitions(CALLS[0], 8)
        await client.agent("desk").start("Pay.")
        await eventually(lambda: any(broker.logs[CALLS[0], n].end for n in range(8)))
        broker.delete(CALLS[0])
        async with Worker(client, [pay]):
            for _ in range(5):
                await client.agent("desk").execute("Pay.", timeout=30)
