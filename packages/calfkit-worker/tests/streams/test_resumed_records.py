"""A failed record is resumed while a later one holds its key, and waits for a person."""

import asyncio
from contextlib import asynccontextmanager

from calfkit import Allow, FaultTypes, Interactive, Worker
from calfkit.testing import tool_call
from calfkit_worker.testing.broker import MemoryBroker
from harness import eventually
from harness.control import fault_of, output_of, pending
from harness.nodes.streams import Shop, labeller
from harness.virtual_time import Link, in_virtual_time, virtual_now


@asynccontextmanager
async def resumed_behind_an_approval(refund):
    script = [KeyError("x"), tool_call("refund"), "ok", "ok"]
    desk = labeller(script, tools=[refund], permission=Interactive())
    async with Link(MemoryBroker(virtual_now)).client() as client, Worker(client, [desk, refund]):
        shop = Shop(client)
        shop.order("a0", "a1")
        await pending(client)
        [run] = await eventually(lambda: client.runs.list(status="failed"))
        handle = await client.runs.resume(run.correlation_id)
        await asyncio.sleep(1)
        yield client, shop, handle


async def approve(client):
    await client.approvals.resolve((await pending(client))[0].id, Allow())


@in_virtual_time
async def test_cancel_ends_the_wait_of_a_resumed_record(refund):
    async with resumed_behind_an_approval(refund) as (client, shop, handle):
        await handle.cancel()
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
        shop.order("a2")
        await asyncio.sleep(1)
        assert not shop.records()
        await approve(client)
        await shop.published(2)
    assert shop.labels() == {"a": ["a1", "a2"]}


@in_virtual_time
async def test_resumed_record_may_wait_past_the_time_that_it_was_kept_for(
    refund, small_buffers, monkeypatch
):
    monkeypatch.setattr("calfkit_worker.steps.step.FAILED_FRAME_MEMORY", 30)
    async with resumed_behind_an_approval(refund) as (client, shop, handle):
        await asyncio.sleep(200)
        await approve(client)
        assert await output_of(handle) == "ok"
    assert shop.labels() == {"a": ["a1", "a0"]}
