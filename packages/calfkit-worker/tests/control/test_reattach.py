import asyncio
import gc

import pytest

from calfkit import (
    Allow,
    ClientClosedError,
    ClientTimeoutError,
    FaultTypes,
    Handoff,
    Interactive,
    MeshUnavailableError,
    Worker,
)
from calfkit.events import TextChunk
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.broker.ranges import RangeReader
from calfkit_client.client import connection_of
from harness import eventually
from harness.control import (
    all_of,
    fault_of,
    first_progress,
    hand_off,
    neighbour,
    next_of,
    output_of,
    pending,
    records_in,
    streaming,
)

SLOW = [tool_call("slow"), "Done."]
STEPS = ["tool_call", "tool_result", "run_completed"]


async def kinds_of(handle):
    return [event.kind for event in await all_of(handle.stream())]


async def test_attach_gives_the_steps_so_far_and_then_the_rest(agent, slow, hold):
    async with MemoryMesh(agent(SLOW, tools=[slow]), slow) as mesh:
        async with neighbour(mesh, inbox_topic="web") as gone:
            await gone.agent("desk").send("Go", correlation_id="order 7/ü")
        await hold.reached()
        async with neighbour(mesh, inbox_topic="web") as client:
            handle = await client.attach("order 7/ü")
            assert (await next_of(handle.stream())).kind == "tool_call"
            hold.release()
            assert await kinds_of(handle) == STEPS
            assert await output_of(handle) == "Done."


async def test_attach_after_the_end_gives_that_run_alone_with_its_type(agent):
    desk = agent(lambda request: int(request.messages[0].content), final_output_type=int)
    async with MemoryMesh(desk, inbox_topic="web") as first:
        for n in range(12):
            await first.agent("desk").execute(str(n), correlation_id=f"run-{n}")
        async with neighbour(first, inbox_topic="web") as client:
            result = await (await client.attach("run-1", output_type=int)).result()
    assert (result.output, result.correlation_id) == (1, "run-1")
    assert result.message_history.to_messages()[0].content == "1"


async def test_attach_gives_a_fault_too(agent):
    async with MemoryMesh(agent([KeyError("x")])) as client:
        handle = await client.agent("desk").start("Go")
        report = await fault_of(handle)
        assert await fault_of(await client.attach(handle.correlation_id)) == report


async def test_handles_attached_at_any_moment_all_see_the_same_events(agent, refund):
    script = [*(tool_call("refund", amount=n) for n in range(5)), "All five are paid."]
    async with MemoryMesh(agent(script, tools=[refund]), refund, inbox_topic="web") as client:
        attached = [await client.attach("run")]
        handle = await client.agent("desk").start("Go", correlation_id="run", progress=True)
        seen = []
        async for event in handle.stream():
            seen.append(event)
            attached.append(await client.attach("run"))
        for other in attached:
            assert await all_of(other.stream()) == seen


async def test_waiting_on_the_wrong_id_or_inbox_says_what_to_check(agent):
    async with MemoryMesh(agent(["Done."]), inbox_topic="web") as first, neighbour(first) as client:
        await first.agent("desk").execute("Go", correlation_id="run")
        handle = await client.attach("run")
        with pytest.raises(ClientTimeoutError, match="same inbox_topic"):
            await handle.result(timeout=0.01)
    with pytest.raises(ClientClosedError):
        await handle.result()


async def test_simultaneous_starts_of_one_id_run_once(agent, slow, hold):
    desk = agent(SLOW, tools=[slow])
    async with (
        MemoryMesh(desk, slow, inbox_topic="web") as one,
        neighbour(one, inbox_topic="web") as two,
    ):
        starts = [c.agent("desk").start("Go", correlation_id="run") for c in (one, one, two)]
        handles = await asyncio.gather(*starts)
        hold.release()
        assert [await kinds_of(handle) for handle in handles] == [STEPS] * 3
    assert (len(desk.requests), hold.entered) == (2, 1)


async def test_retry_after_the_end_a_handoff_and_a_restart_gets_the_first_result(agent):
    nodes = [agent([hand_off("desk")], "front", peers=[Handoff("desk")]), agent(["First."])]
    async with MemoryMesh(inbox_topic="web") as client:
        for _ in range(2):
            async with Worker(client, nodes):
                handle = await client.agent("front").start("Go", correlation_id="run")
                assert await output_of(handle) == "First."
    assert [len(node.requests) for node in nodes] == [1, 1]


async def test_retry_in_the_middle_of_a_turn_reads_the_text_in_order(hold):
    desk = streaming("Hello, ", hold, "world.")
    async with MemoryMesh(desk, inbox_topic="web") as one, neighbour(one, inbox_topic="web") as two:
        options = {"correlation_id": "run", "progress": True}
        first = await one.agent("desk").start("Go", **options)
        await first_progress(first, TextChunk)
        retry = await two.agent("desk").start("Go", **options)
        hold.release()
        assert await all_of(retry.text()) == ["Hello, ", "world."]


async def test_retry_does_not_impose_a_deadline_of_its_own(agent, refund, monkeypatch):
    desk = agent([tool_call("refund", amount=5), "Over."], tools=[refund], permission=Interactive())
    async with MemoryMesh(desk, refund) as client:
        await client.agent("desk").send("Go", correlation_id="run")
        [approval] = await pending(client)
        retry = await client.agent("desk").start("Go", correlation_id="run", deadline=600)
        await next_of(retry.stream())
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + 3600)
        await client.approvals.resolve(approval.id, Allow())
        assert await output_of(retry) == "Over."


async def test_retry_from_another_inbox_follows_the_first_while_that_exists(agent, slow, hold):
    async with MemoryMesh(agent(SLOW, tools=[slow]), slow) as client:
        async with neighbour(client) as first:
            await first.agent("desk").send("Go", correlation_id="run")
            retry = await client.agent("desk").start("Go", correlation_id="run")
            await next_of(retry.stream())
            hold.release()
            assert await kinds_of(retry) == STEPS
        report = await fault_of(await client.agent("desk").start("Go", correlation_id="run"))
    assert report.error_type == FaultTypes.RUN_DUPLICATE
    assert "inbox_topic" in report.message
    assert hold.entered == 1


async def test_one_id_on_two_agents_gives_each_caller_its_own_answer(agent, hold):
    async with MemoryMesh(agent(["From a."], "a"), agent([hold.then("From b.")], "b")) as client:
        async with client.events(terminal_only=True) as events:
            b, a = [await client.agent(name).start("Go", correlation_id="run") for name in "ba"]
            assert await output_of(a) == "From a."
            hold.release()
            assert await output_of(b) == "From b."
            assert [(await next_of(events)).agent for _ in "ab"] == ["a", "b"]
        for name in "ab":
            retry = await client.agent(name).start("Go", correlation_id="run")
            assert await output_of(retry) == f"From {name}."
        assert await output_of(await client.attach("run")) == "From b."


async def test_id_is_free_again_after_the_dedup_window(agent, skip):
    desk = agent(["Monday.", "Wednesday."])
    async with MemoryMesh() as client:
        for answer in ("Monday.", "Wednesday."):
            async with Worker(client, [desk]):
                for _ in range(2):
                    handle = await client.agent("desk").start("Go", correlation_id="daily")
                    assert await output_of(handle) == answer
            skip(client, 2 * 24 * 3600)


async def test_client_keeps_nothing_for_a_handle_that_was_dropped(agent):
    async with MemoryMesh(agent(["Done."]), inbox_topic="web") as client:
        await client.agent("desk").execute("Go", correlation_id="run", deadline=3600)
        await client.attach("run")
        await client.attach("never")
        assert await records_in(client, "web")
        await eventually(lambda: gc.collect() >= 0 and not connection_of(client).inbox._feeds)


async def test_inbox_that_gives_no_records_is_not_taken_for_a_slow_run(agent, monkeypatch):
    async def nothing_comes(*_):
        raise TimeoutError

    async with MemoryMesh(agent(["Done."]), inbox_topic="web") as client:
        monkeypatch.setattr(RangeReader, "read", nothing_comes)
        with pytest.raises(MeshUnavailableError, match="inbox 'web' did not come"):
            await (await client.attach("run")).result()
