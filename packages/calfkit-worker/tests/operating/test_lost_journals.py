"""A call that is not safe to repeat runs at most once, though its tool's journal is deleted."""

import asyncio

import pytest

from calfkit import FaultTypes, Worker, agent_tool
from calfkit_worker.runtime import host
from calfkit_worker.services.outbox import Outbox
from harness.control import Hold, fault_of, output_of
from harness.virtual_time import in_virtual_time

JOURNAL = "calf.journal.tool.pay"
ALL = JOURNAL, "tool.pay.input", "tool.pay.private.return"


@pytest.fixture(autouse=True)
def abrupt_stops(monkeypatch):
    monkeypatch.setattr(host, "DRAIN_SECONDS", 0)


@pytest.fixture
def pay(hold):
    @agent_tool(repeat_safe=False)
    async def pay() -> str:
        return await hold("paid")

    return pay


async def check_is_in_doubt(handle):
    report = await fault_of(handle)
    assert report.error_type == FaultTypes.DELIVERY_INTERRUPTED
    assert "journal was deleted" in report.message


@pytest.mark.parametrize("topics", [[JOURNAL], ALL], ids=["journal", "all"])
@in_virtual_time
async def test_call_in_flight_is_not_run_again(broker, connect, agent, pay, hold, topics):
    async with connect() as client, Worker(connect(), [agent(tools=[pay]), pay]):
        handle = await client.agent("desk").start("Pay")
        await hold.reached()
        await asyncio.sleep(3)
        for topic in topics:
            broker.delete(topic)
        await check_is_in_doubt(handle)
        await asyncio.sleep(10)
        assert hold.entered == 1
        hold.release()
        assert await output_of(await client.agent("desk").start("Pay")) == "Re: Pay"


@pytest.mark.parametrize("restarts", [1, 2])
@in_virtual_time
async def test_call_that_a_stop_cut_off_is_not_run_again(
    broker, connect, agent, pay, hold, restarts, monkeypatch
):
    async with connect() as client, Worker(connect(), [agent(tools=[pay])]):
        async with Worker(connect(), [pay]):
            handle = await client.agent("desk").start("Pay")
            await hold.reached()
        broker.delete(JOURNAL)
        if restarts == 2:
            with monkeypatch.context() as patch:
                patch.setattr(host.NodeHost, "_on_records", lambda *_: None)
                async with Worker(connect(), [pay]):
                    await asyncio.sleep(3)
        async with Worker(connect(), [pay]):
            await check_is_in_doubt(handle)
            await check_is_not_resumed(client, handle)
    assert hold.entered == 1


async def check_is_not_resumed(client, handle):
    report = await fault_of(await client.runs.resume(handle.correlation_id))
    assert report.error_type == FaultTypes.DELIVERY_INTERRUPTED


@in_virtual_time
async def test_call_that_its_caller_sends_again_is_not_run_again(
    broker, connect, agent, pay, hold, monkeypatch
):
    frozen, call = Hold(), Outbox.call

    async def send_and_freeze(*arguments):
        await frozen(await call(*arguments))

    hold.release()
    async with connect() as client, Worker(connect(), [pay]):
        with monkeypatch.context() as patch:
            patch.setattr(Outbox, "call", send_and_freeze)
            async with Worker(connect(), [agent(tools=[pay])]):
                handle = await client.agent("desk").start("Pay")
                await asyncio.sleep(5)
        broker.delete(JOURNAL)
        await asyncio.sleep(60)
        async with Worker(connect(), [agent(tools=[pay])]):
            assert await output_of(handle) == "Re: Pay"
            await asyncio.sleep(5)
    assert sum(broker.logs[p].end for p in broker.partitions("tool.pay.input")) == 2
    assert hold.entered == 1


@in_virtual_time
async def test_resume_does_not_run_a_call_whose_mark_was_deleted(broker, connect, agent, pay, hold):
    async with connect() as client, Worker(connect(), [agent(tools=[pay])]):
        async with Worker(connect(), [pay]):
            handle = await client.agent("desk").start("Pay")
            await hold.reached()
        async with Worker(connect(), [pay]):
            await fault_of(handle)
            await asyncio.sleep(3)
            broker.delete(JOURNAL)
            await asyncio.sleep(30)
            await check_is_not_resumed(client, handle)
    assert hold.entered == 1


@in_virtual_time
async def test_call_that_is_safe_to_repeat_runs_again(broker, connect, agent, refund, hold):
    async with connect() as client, Worker(connect(), [agent(tools=[refund]), refund]):
        handle = await client.agent("desk").start("Refund")
        await hold.reached()
        broker.delete("calf.journal.tool.refund")
        await asyncio.sleep(20)
        hold.release()
        assert await output_of(handle) == "Re: Refund"
