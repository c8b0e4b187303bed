import threading

import pytest

from calfkit import (
    Allow,
    FaultTypes,
    Handoff,
    Interactive,
    Messaging,
    NodeFaultError,
    RunFailed,
    Worker,
    agent_tool,
)
from calfkit.exceptions import ApprovalNotPendingError
from calfkit.testing import MemoryMesh, tool_call
from harness import eventually
from harness.control import (
    all_of,
    consult,
    fault_of,
    hand_off,
    neighbour,
    next_of,
    output_of,
    pending,
    records_in,
    table_keys,
    tables_empty,
)


async def cancel(handle):
    await handle.cancel()
    assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED


@pytest.mark.parametrize("progress", [False, True])
async def test_model_request_is_cancelled(agent, hold, progress):
    async with MemoryMesh(agent([hold.then("Late.")])) as client:
        handle = await client.agent("desk").start("Go", progress=progress)
        await hold.reached()
        await cancel(handle)
        assert hold.cancelled == 1
        assert isinstance((await all_of(handle.stream()))[-1], RunFailed)
        with pytest.raises(NodeFaultError, match="cancelled"):
            await all_of(handle.text())
        await tables_empty(client)


async def test_every_frame_on_every_worker_stops(agent, slow, hold):
    front = agent([[consult("a"), consult("b")]], "front", peers=[Messaging("a", "b")])
    a = agent([tool_call("slow")], "a", tools=[slow])
    b = agent([hand_off("c")], "b", peers=[Handoff("c")])
    c = agent([hold.then("Late.")], "c")
    async with (
        MemoryMesh(front) as client,
        Worker(client, [a, b]),
        Worker(client, [c, slow]),
        neighbour(client) as operator,
    ):
        handle = await client.agent("front").start("Go")
        await hold.reached(2)
        await operator.cancel(handle.correlation_id)
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
        await tables_empty(client)
        assert hold.cancelled == 2
    assert [len(each.requests) for each in (front, a, b, c)] == [1, 1, 1, 1]


async def test_calls_queued_behind_a_running_one_never_start(agent, slow, hold):
    desk = agent([[tool_call("slow") for _ in range(3)]], tools=[slow])
    async with MemoryMesh(desk, slow) as client:
        handle = await client.agent("desk").start("Go")
        await hold.reached()
        await cancel(handle)
        await tables_empty(client)
    assert (hold.entered, hold.cancelled) == (1, 1)


async def test_run_that_waits_for_a_slot_ends_at_once_and_spares_the_others(agent, hold):
    desk = agent([hold.then("First.")])
    async with MemoryMesh(desk, max_workers=1) as client:
        first = await client.agent("desk").start("One")
        await hold.reached()
        await cancel(await client.agent("desk").start("Two"))
        hold.release()
        assert await output_of(first) == "First."
    assert len(desk.requests) == 1


async def test_caller_hears_at_once_and_a_tool_that_was_down_obeys_later(agent, refund, paid):
    desk = agent([tool_call("refund", amount=5)], tools=[refund])
    async with MemoryMesh() as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Go")
            await eventually(lambda: records_in(client, "tool.refund.input"))
            await cancel(handle)
        assert await table_keys(client) == {handle.correlation_id}
        async with Worker(client, [desk, refund]):
            await tables_empty(client)
    assert paid == []


async def test_agent_that_was_down_never_starts_the_run(agent):
    desk = agent(["Late."])
    async with MemoryMesh() as client:
        handle = await client.agent("desk").start("Go")
        await handle.cancel()
        async with Worker(client, [desk]):
            assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
            await tables_empty(client)
    assert desk.requests == []


@pytest.mark.parametrize("worker_is_up", [True, False])
async def test_approvals_are_withdrawn(agent, refund, paid, worker_is_up):
    front = agent([consult("desk")], "front", peers=[Messaging("desk")])
    calls = [tool_call("refund", amount=n) for n in (1, 2)]
    desk = agent([calls], tools=[refund], permission=Interactive())
    async with MemoryMesh(refund) as client, Worker(client, [front, desk]) as worker:
        handle = await client.agent("front").start("Go")
        approval, _ = await pending(client, 2)
        if not worker_is_up:
            await worker.stop()
        await handle.cancel()
        assert await client.approvals.list() == []
        with pytest.raises(ApprovalNotPendingError):
            await client.approvals.resolve(approval.id, Allow())
        async with Worker(client, [front, desk]):
            assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
            await tables_empty(client)
    assert paid == []


async def test_cancel_overtakes_an_allow_that_no_worker_has_acted_on(agent, refund, paid):
    desk = agent([tool_call("refund", amount=5)], tools=[refund], permission=Interactive())
    async with MemoryMesh(refund) as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Go")
            [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Allow())
        await handle.cancel()
        async with Worker(client, [desk]):
            assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
            await tables_empty(client)
    assert paid == []


@pytest.mark.parametrize("step", ["model", "tool"])
async def test_no_seam_recovers(agent, slow, hold, step):
    seen = []

    async def recover(*arguments):
        seen.append(arguments)
        return "Recovered."

    seams = dict.fromkeys(["on_node_error", "on_callee_error", "on_tool_error"], recover)
    turn = hold.then("Late.") if step == "model" else tool_call("slow")
    front = agent([consult("desk")], "front", peers=[Messaging("desk")], **seams)
    desk = agent([turn], tools=[slow], after_node=recover, **seams)
    slow.on_node_error(recover)
    async with MemoryMesh(front, desk, slow) as client:
        handle = await client.agent("front").start("Go")
        await hold.reached()
        await cancel(handle)
        await tables_empty(client)
    assert seen == []


@pytest.mark.parametrize("then", ["answers", "raises"])
async def test_code_that_swallows_the_cancel_cannot_save_the_run(agent, hold, then):
    async def stubborn(ctx):
        try:
            await hold()
        except BaseException:
            if then == "raises":
                raise RuntimeError("Interrupted.") from None
        return "Answered anyway."

    desk = agent([], before_node=stubborn, on_node_error=lambda ctx, fault: "Recovered.")
    async with MemoryMesh(desk) as client:
        handle = await client.agent("desk").start("Go")
        await hold.reached()
        await cancel(handle)
        await tables_empty(client)


async def test_running_sync_tool_finishes_but_its_result_is_dropped(agent):
    started, release, finished = threading.Event(), threading.Event(), threading.Event()

    @agent_tool
    def blocking() -> str:
        started.set()
        release.wait(60)
        finished.set()
        return "done"

    desk = agent([tool_call("blocking"), "Late."], tools=[blocking])
    async with MemoryMesh(desk, blocking) as client:
        handle = await client.agent("desk").start("Go")
        await eventually(started.is_set)
        await cancel(handle)
        await tables_empty(client)
        assert not finished.is_set()
        release.set()
        await eventually(finished.is_set)
    assert len(desk.requests) == 1


async def test_cancel_after_a_handoff_stops_the_new_agent(agent, hold):
    front = agent([hand_off("desk")], "front", peers=[Handoff("desk")])
    async with MemoryMesh(front, agent([hold.then("Late.")])) as client:
        handle = await client.agent("front").start("Go")
        assert (await next_of(handle.stream())).kind == "handoff"
        await hold.reached()
        await cancel(handle)
        await tables_empty(client)
    assert hold.cancelled == 1


async def test_cancelling_a_finished_run_changes_nothing_and_leaves_no_row(agent):
    async with MemoryMesh(agent(["Done."])) as client:
        handle = await client.agent("desk").start("Go")
        await output_of(handle)
        await client.cancel(handle.correlation_id)
        await client.cancel(handle.correlation_id)
        await tables_empty(client)
        assert await output_of(await client.attach(handle.correlation_id)) == "Done."


async def test_cancel_reaches_the_next_agent_of_a_pipeline_after_the_first_has_answered(
    agent, refund, paid
):
    front = agent(["Refund it."], "front", publish_topic="triaged")
    desk = agent([tool_call("refund", amount=5)], tools=[refund], subscribe_topics="triaged")
    async with MemoryMesh(front, desk) as client:
        result = await client.agent("front").execute("Go")
        await eventually(lambda: records_in(client, "tool.refund.input"))
        await client.cancel(result.correlation_id)
        await eventually(lambda: records_in(client, "agent.desk.private.return"))
        async with Worker(client, [refund]):
            await eventually(lambda: records_in(client, "tool.refund.output"))
        assert await table_keys(client) == {result.correlation_id}
    assert paid == []


async def test_one_branch_of_a_pipeline_does_not_drop_the_cancel_of_another(agent, refund, paid):
    front = agent(["Refund it."], "front", publish_topic="triaged")
    notes = agent(["Noted."], "notes", subscribe_topics="triaged")
    desk = agent([tool_call("refund", amount=5)], tools=[refund], subscribe_topics="triaged")
    async with MemoryMesh(desk) as client:
        async with Worker(client, [front, notes]):
            result = await client.agent("front").execute("Go")
            await eventually(lambda: notes.requests)
            await eventually(lambda: records_in(client, "tool.refund.input"))
        await client.cancel(result.correlation_id)
        await client.cancel("later")
        async with Worker(client, [front, notes]):
            await fault_of(await client.agent("notes").start("Go", correlation_id="later"))
            await tables_empty(client, but={result.correlation_id})
        async with Worker(client, [refund]):
            await eventually(lambda: records_in(client, "tool.refund.output"))
    assert paid == []


async def test_another_runs_cancel_is_an_ordinary_fault_of_the_tool_that_started_it(agent, hold):
    @agent_tool
    async def delegate() -> str:
        return (await client.agent("other").execute("Go", correlation_id="inner")).output

    desk = agent([tool_call("delegate"), "Over."], tools=[delegate], on_tool_error=lambda *_: "no")
    async with MemoryMesh(desk, delegate, agent([hold.then("Late.")], "other")) as client:
        handle = await client.agent("desk").start("Go")
        await hold.reached()
        await client.cancel("inner")
        assert await output_of(handle) == "Over."


async def test_cancel_of_no_run_is_forgotten_after_a_week(agent, skip, monkeypatch):
    monkeypatch.setattr("calfkit_worker.services.control.SWEEP_INTERVAL", 0.01)
    async with MemoryMesh() as client:
        await client.cancel("old")
        skip(client, 2 * 24 * 3600)
        await client.cancel("recent")
        skip(client, 6 * 24 * 3600)
        async with Worker(client, [agent([])]):
            await tables_empty(client, but={"recent"})
        assert await table_keys(client) == {"recent"}
