"""A worker that stops, dies or freezes in a step."""

import asyncio
import time

import pytest

from calfkit import Agent, FaultTypes, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from calfkit_worker.runtime import host
from calfkit_worker.scheduling import buffer, quarantine
from calfkit_worker.services.outbox import Outbox
from harness import eventually
from harness.authoring import node
from harness.control import Hold, fault_of, output_of, results_in


def using(tool, calls=1):
    def respond(request):
        return " ".join(results_in(request)) or [tool_call(tool.name) for _ in range(calls)]

    return Agent("desk", model_client=ScriptedModel(respond), tools=[tool])


def raise_in_cleanup():
    raise RuntimeError("The connection is closed.")


@pytest.mark.parametrize(
    "on_cancel",
    [raise_in_cleanup, lambda: "half done", lambda: f"{asyncio.current_task().uncancel()} done"],
    ids=["raises", "returns", "uncancels"],
)
async def test_a_step_that_a_stop_cancels_decides_nothing(client, monkeypatch, on_cancel):
    monkeypatch.setattr(host, "DRAIN_SECONDS", 0)
    hold = Hold()

    @agent_tool
    async def work() -> str:
        try:
            return await hold("all done")
        except asyncio.CancelledError:
            return on_cancel()

    async with Worker(client, [using(work)]):
        handle = await client.agent("desk").start("Go.")
        for count in range(1, 5):  # More than would be given up, were they crashes.
            async with Worker(client, [work]):
                await hold.reached(count)
        hold.release()
        async with Worker(client, [work]):
            assert await output_of(handle) == "all done"


async def test_steps_that_two_kills_from_outside_struck_run_together(client, doomed):
    hold = Hold()
    nodes = [node("desk", hold.then("done"))]
    async with doomed(nodes, max_workers=16):
        handles = [await client.agent("desk").start("Go.") for _ in range(16)]
        await hold.reached(16)
    async with doomed(nodes, max_workers=16):
        await hold.reached(32)
    async with Worker(client, nodes, max_workers=16):
        await hold.reached(48)
        hold.release()
        assert [await output_of(handle) for handle in handles] == ["done"] * 16


async def test_a_third_kill_in_a_crowd_gives_up_none_of_it(client, doomed):
    hold = Hold()
    nodes = [node("desk", hold.then("done"))]
    handles = [await client.agent("desk").start("Go.") for _ in range(6)]
    for count in (6, 12, 18):
        async with doomed(nodes, max_workers=6):
            await hold.reached(count)
    hold.release()
    async with Worker(client, nodes, max_workers=6):
        assert [await output_of(handle) for handle in handles] == ["done"] * 6


async def test_a_step_that_kills_its_worker_in_sending_is_given_up(
    client, desk, doomed, monkeypatch
):
    hold = Hold()
    monkeypatch.setattr(Outbox, "call", lambda *args: hold())
    handle = await client.agent("desk").start("Pay.")
    for count in (1, 2, 3):
        async with doomed(desk()):
            await hold.reached(count)
    async with Worker(client, desk()):
        assert (await fault_of(handle)).error_type == FaultTypes.DELIVERY_ABANDONED
    assert hold.entered == 3


async def test_calls_that_wait_in_the_journal_keep_their_order_through_a_kill(
    broker, client, doomed, monkeypatch
):
    monkeypatch.setattr(buffer, "BUFFER_BYTES", 1)
    hold, keys = Hold(), []

    @agent_tool(repeat_safe=False)
    async def pay(ctx) -> str:
        keys.append(ctx.idempotency_key)
        return await hold(str(len(keys)))

    agent = using(pay, calls=5)
    agent.on_callee_error(lambda ctx, report: report.error_type)
    async with Worker(client, [agent]):
        handle = await client.agent("desk").start("Go.")
        await eventually(lambda: broker.logs["tool.pay.input", 0].end == 5)
        async with doomed([pay], max_workers=4):
            await hold.reached()
            journal = broker.logs["calf.journal.tool.pay", 0].records
            await eventually(lambda: sum(b'"queued"' in (r.value or b"") for r in journal) == 4)
        hold.release()
        async with Worker(client, [pay]):
            assert await output_of(handle) == f"{FaultTypes.DELIVERY_INTERRUPTED} 2 3 4 5"
    assert len(set(keys)) == len(keys) == 5


async def test_a_call_cut_off_behind_an_unsent_fault_does_not_run_again(
    broker, client, doomed, monkeypatch
):
    monkeypatch.setattr(buffer, "BUFFER_BYTES", 1)
    hold, keys, may_reply, reply = Hold(), [], asyncio.Event(), Outbox.reply

    @agent_tool(repeat_safe=False)
    async def pay(ctx) -> str:
        keys.append(ctx.idempotency_key)
        return await hold("paid")

    async def reply_late(*args, **options):
        await may_reply.wait()
        return await reply(*args, **options)

    def written(text):
        return sum(
            text in (r.value or b"") for r in broker.logs["calf.journal.tool.pay", 0].records
        )

    agent = using(pay, calls=2)
    agent.on_callee_error(lambda ctx, report: report.error_type)
    async with Worker(client, [agent]):
        handle = await client.agent("desk").start("Go.")
        await eventually(lambda: broker.logs["tool.pay.input", 0].end == 2)
        async with doomed([pay], max_workers=4):
            await hold.reached()
            await eventually(lambda: written(b'"queued"'))
        monkeypatch.setattr(Outbox, "reply", reply_late)
        async with doomed([pay], max_workers=4):
            await hold.reached(2)
        hold.release()
        async with Worker(client, [pay], max_workers=4):
            await eventually(lambda: written(FaultTypes.DELIVERY_INTERRUPTED.encode()) == 2)
            may_reply.set()
            assert await output_of(handle) == " ".join([FaultTypes.DELIVERY_INTERRUPTED] * 2)
    assert len(keys) == 2


async def test_a_fault_that_is_sent_again_is_the_same_after_three_kills(
    client, doomed, monkeypatch
):
    hold, sending = Hold(), Hold()
    nodes = [node("desk", hold.then("done"))]
    handle = await client.agent("desk").start("Go.")
    for count in 1, 2, 3:
        async with doomed(nodes):
            await hold.reached(count)
    await handle.cancel()
    with monkeypatch.context() as patch:
        patch.setattr(Outbox, "reply", lambda *args, **options: sending(None))
        async with doomed(nodes):
            await sending.reached()
    async with Worker(client, nodes):
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED


async def test_a_kill_as_a_resume_is_refused_does_not_let_the_next_one_pay(
    client, doomed, monkeypatch
):
    hold, sending = Hold(), Hold()

    @agent_tool(repeat_safe=False)
    async def pay() -> str:
        return await hold("paid")

    async with Worker(client, [using(pay)]):
        handle = await client.agent("desk").start("Go.")
        async with doomed([pay]):
            await hold.reached()
        hold.release()
        async with Worker(client, [pay]):
            await fault_of(handle)
        handle = await client.runs.resume(handle.correlation_id)
        with monkeypatch.context() as patch:
            patch.setattr(Outbox, "reply", lambda *args, **options: sending(None))
            async with doomed([pay]):
                await sending.reached()
        async with Worker(client, [pay]):
            await fault_of(handle)

            async def is_listed_as_failed():
                return (await client.runs.get(handle.correlation_id)).status == "failed"

            await eventually(is_listed_as_failed)
            report = await fault_of(await client.runs.resume(handle.correlation_id))
    assert (report.error_type, hold.entered) == (FaultTypes.DELIVERY_INTERRUPTED, 1)


async def test_the_log_names_a_tool_that_blocks_the_event_loop(client, monkeypatch, caplog):
    monkeypatch.setattr(quarantine, "_BLOCKED_AFTER", 0.1)

    @agent_tool
    async def crunch() -> str:
        time.sleep(0.2)  # noqa: ASYNC251
        return "done"

    async with Worker(client, [using(crunch), crunch]):
        await client.agent("desk").execute("Go.", timeout=30)
    assert any("event loop was blocked" in m and "'crunch'" in m for m in caplog.messages)
