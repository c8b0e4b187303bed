import json

import pytest
from pydantic_ai import ToolReturn

from calfkit import FaultTypes, Messaging, NodeDef, Retry, Sleep, Worker, agent_tool
from calfkit.models import Call
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from calfkit_core import limits
from calfkit_core.formats.topics import NodeTopics
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.waits import lost_calls
from calfkit_worker.waits.waits import Waits
from harness import eventually
from harness.control import consult, fault_of, output_of, produce, records_in, tables_empty

HOUR = 3600
DAY = 24 * HOUR


async def test_the_result_comes_that_much_later_and_no_slot_is_held(napper):
    desk, nap = napper()
    async with (mesh := MemoryMesh(desk, nap, max_workers=1)) as client:
        handles = [await client.agent("desk").start("Go.") for _ in range(3)]
        await mesh.advance(DAY - 600)
        assert (nap.runs, len(desk.asked)) == (3, 3)
        await mesh.advance(600)
        assert [await output_of(handle) for handle in handles] == ["rested"] * 3
    assert nap.runs == 3


@pytest.mark.parametrize(
    ("result", "shown"), [({"a": 1}, '{"a":1}'), (ToolReturn("kept", metadata="hidden"), "kept")]
)
async def test_a_result_is_what_a_tool_could_return_at_once(napper, run, result, shown):
    assert (await run(*napper(0, result))).output == shown


async def test_the_sleeps_of_one_turn_overlap(napper):
    async with (mesh := MemoryMesh(*napper(calls=2))) as client:
        handle = await client.agent("desk").start("Go.")
        await mesh.advance(DAY)
        assert await output_of(handle) == "rested rested"


async def test_a_sleep_is_not_begun_again_by_each_new_worker(napper):
    desk, nap = napper(repeat_safe=False)
    async with (mesh := MemoryMesh()) as client:
        async with Worker(client, [desk, nap]):
            handle = await client.agent("desk").start("Go.")
            await mesh.advance(8 * HOUR)
        for _ in range(2):
            async with Worker(client, [desk, nap]):
                await mesh.advance(8 * HOUR)
        assert await output_of(handle) == "rested"
    assert nap.runs == 1


async def test_a_cancel_ends_a_sleep(napper):
    desk, nap = napper()
    async with (mesh := MemoryMesh(desk, nap)) as client:
        handle = await client.agent("desk").start("Go.")
        await mesh.advance(HOUR)
        await handle.cancel()
        assert (await fault_of(handle)).error_type == FaultTypes.RUN_CANCELLED
        await tables_empty(client)
        await mesh.advance(DAY)
    assert len(desk.asked) == 1


@pytest.mark.parametrize(("tool", "start"), [({"timeout": HOUR}, {}), ({}, {"deadline": HOUR})])
async def test_a_timeout_or_a_deadline_ends_a_sleep(napper, tool, start):
    async with (mesh := MemoryMesh(*napper(**tool))) as client:
        handle = await client.agent("desk").start("Go.", **start)
        await mesh.advance(HOUR)
        assert (await fault_of(handle)).error_type == FaultTypes.DEADLINE_EXCEEDED


async def test_the_timeout_holds_for_a_caller_that_does_not_know_of_it(napper):
    class Caller(NodeDef):
        async def run(self, ctx):
            return "woke" if ctx.callee_result else Call("tool.nap.input", ctx.state, body={})

    async with (
        mesh := MemoryMesh(Caller(node_id="caller", subscribe_topics=[]), napper(timeout=HOUR)[1])
    ) as client:
        handle = await client.agent("caller").start("Go.")
        await mesh.advance(HOUR)
        assert "past its timeout" in (await fault_of(handle)).message


async def test_seams_see_the_result_once_and_may_give_a_sleep(napper):
    desk, nap = napper()
    nap.after_node(lambda ctx, output: f"{output}!")
    nap.before_node(lambda ctx: Sleep(HOUR, "dozed"))
    async with (mesh := MemoryMesh(desk, nap)) as client:
        handle = await client.agent("desk").start("Go.")
        await mesh.advance(HOUR)
        assert await output_of(handle) == "dozed!"


async def test_a_tool_may_sleep_after_a_retry(scripted, results):
    outcomes = iter([None, Sleep(HOUR, "rested")])

    @agent_tool(retry=Retry())
    async def nap() -> Sleep:
        return next(outcomes) or 1 / 0

    desk = scripted("desk", [tool_call("nap"), "Done."], tools=[nap])
    async with (mesh := MemoryMesh(desk, nap)) as client:
        await client.agent("desk").send("Go.")
        await mesh.advance(2 * HOUR)
    assert results(desk) == ["rested"]


async def test_a_result_that_cannot_be_sent_fails_before_the_sleep(napper):
    async with MemoryMesh(*napper(result=object())) as client:
        assert "JSON" in (await fault_of(await client.agent("desk").start("Go."))).message


async def test_only_a_tool_sleeps(scripted):
    desk = scripted("desk", [], before_node=lambda ctx: Sleep(1, "Later."))
    async with MemoryMesh(desk) as client:
        assert "Only a tool" in (await fault_of(await client.agent("desk").start("Go."))).message


async def test_runs_whose_callees_sleep_leave_room_for_others(napper, scripted, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_FRAMES", 1)
    script = [consult("desk")] * 3 + ["Done."] * 3
    front = scripted("front", script, peers=[Messaging("desk")])
    async with (mesh := MemoryMesh(front, *napper())) as client:
        handles = []
        for _ in range(3):
            handles.append(await client.agent("front").start("Go."))
            await mesh.advance(1)
        await mesh.advance(DAY)
        assert [await output_of(handle) for handle in handles] == ["Done."] * 3


async def test_sleeping_runs_do_not_hold_back_a_subscribed_topic(napper, monkeypatch):
    monkeypatch.setattr(HostedNode, "buffer_size", 2)
    desk, nap = napper(agent={"subscribe_topics": "orders", "prompt_from": lambda record: "Go."})
    async with MemoryMesh(desk, nap) as client:
        for count in range(1, 6):
            await produce(client, "orders", b"{}", key=b"%d" % count)
            await eventually(lambda count=count: nap.runs == count)


async def test_periodic_checks_do_not_visit_the_frames_that_sleep(napper, monkeypatch):
    """Counts the instructions that SQLite carries out in a round of checks."""
    monkeypatch.setattr(lost_calls, "CHECK_INTERVAL", 1000)
    opened, open_ = [], Waits.open
    monkeypatch.setattr(Waits, "open", lambda self: opened.append(self) or open_(self))

    async def instructions():
        done = []
        for waits in opened:
            await waits.lost_calls.check()
            waits._waker.journal._scratch.set_progress_handler(lambda: done.append(1), 1)
            await waits.lost_calls.check()
            await waits._sweep()
            waits._waker.journal._scratch.set_progress_handler(None, 1)
        return len(done)

    async with (mesh := MemoryMesh(*napper())) as client:
        counts = []
        for numbers in range(20), range(20, 50):
            for number in numbers:
                await client.agent("desk").send("Go.", correlation_id=f"run-{number}")
            await mesh.advance(HOUR)
            counts.append(await instructions())
    assert 0 < counts[1] < counts[0] + 30


async def test_only_the_tools_own_entry_is_kept_from_older_workers(napper):
    async with (mesh := MemoryMesh(*napper())) as client:
        await client.agent("desk").send("Go.")
        await mesh.advance(1)
        newer = [
            topic
            for topic in await connection_of(client).transport.topics()
            for record in await records_in(client, topic)
            if b'"v":2' in (record.value or b"")
        ]
        [notice] = await records_in(client, "agent.desk.private.return")
    assert newer == [NodeTopics.of("tool", "nap").journal]
    assert json.loads(notice.value)["asleep"]


@pytest.mark.parametrize("seconds", [-1, float("nan"), 1.8e9, "60", None])
def test_a_sleep_takes_a_number_of_seconds(seconds):
    with pytest.raises(ValueError, match="number of seconds"):
        Sleep(seconds, "rested")


def test_a_sleep_does_not_end_in_another():
    with pytest.raises(TypeError, match="another Sleep"):
        Sleep(1, Sleep(1))
