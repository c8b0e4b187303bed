import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from pydantic_ai.exceptions import ModelHTTPError

from calfkit import FaultTypes, Interactive, Retry, Tools, agent_tool
from calfkit.testing import MemoryMesh, tool_call
from harness.control import Hold, fault_of, output_of

HOUR = 3600
HOURLY = Retry(first_delay=HOUR, max_delay=HOUR, give_up_after=24 * HOUR)
DOWN = ModelHTTPError(500, "scripted")


async def test_the_clock_starts_where_it_is_told_to_and_moves_by_what_it_is_given():
    start = datetime(2031, 5, 6, tzinfo=UTC)
    async with (mesh := MemoryMesh(now=start)):
        await mesh.advance(24 * HOUR)
    assert timedelta(days=1) <= mesh.now - start < timedelta(days=1, minutes=5)


async def test_one_move_passes_through_every_wait_on_its_way(scripted):
    desk = scripted("desk", [DOWN, DOWN, DOWN, "Hello."], retry=HOURLY)
    async with (mesh := MemoryMesh(desk)) as client:
        handle = await client.agent("desk").start("Hi.")
        await mesh.advance(HOUR / 4)
        assert len(desk.asked) == 1
        await mesh.advance(3 * HOUR)
        assert len(desk.asked) == 4
        assert await output_of(handle) == "Hello."


async def test_nodes_are_still_online_after_a_move(scripted, add):
    desk = scripted("desk", [DOWN, "Hello."], tools=[Tools("add")], retry=HOURLY)
    async with (mesh := MemoryMesh(desk, add)) as client:
        await client.agent("desk").send("Hi.")
        await mesh.advance(HOUR)
    assert [list(request.tools) for request in desk.asked] == [["add"], ["add"]]


async def test_time_stands_for_a_step_that_is_running(scripted):
    @agent_tool(timeout=HOUR)
    def slow() -> str:
        time.sleep(0.05)
        return "done"

    desk = scripted("desk", [tool_call("slow"), "Done."], tools=[slow])
    async with (mesh := MemoryMesh(desk, slow)) as client:
        handle = await client.agent("desk").start("Hi.")
        await mesh.advance(2 * HOUR, patience=60)
        assert await output_of(handle) == "Done."


async def test_a_step_that_never_ends_meets_its_deadline(scripted):
    async def hang(request):
        await asyncio.Event().wait()

    async with (mesh := MemoryMesh(scripted("desk", hang))) as client:
        handle = await client.agent("desk").start("Hi.", deadline=HOUR)
        await mesh.advance(HOUR, patience=0.01)
        assert (await fault_of(handle)).error_type == FaultTypes.DEADLINE_EXCEEDED


async def test_a_step_that_ignores_its_deadline_does_not_stop_the_clock(scripted):
    hold = Hold()

    async def stubborn(request):
        with suppress(asyncio.CancelledError):
            await hold()
        return await hold("Late.")

    async with (mesh := MemoryMesh(scripted("desk", stubborn))) as client:
        await client.agent("desk").send("Hi.", deadline=HOUR)
        await hold.reached()
        await mesh.advance(2 * HOUR, patience=0.01)
        assert (hold.entered, hold.cancelled) == (2, 1)
        hold.release()


async def test_an_approval_expires(scripted, add, results):
    script = [tool_call("add", a=1, b=2), "Denied."]
    desk = scripted("desk", script, tools=[add], permission=Interactive(timeout=HOUR))
    async with (mesh := MemoryMesh(desk, add)) as client:
        await client.agent("desk").send("Hi.")
        await mesh.advance(HOUR)
    assert "in time" in results(desk)[0]


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf"), "60", None, True])
async def test_time_moves_only_forward_and_by_a_number(seconds):
    with pytest.raises(ValueError, match="number of seconds"):
        await MemoryMesh().advance(seconds)


def test_a_start_needs_a_time_zone():
    with pytest.raises(ValueError, match="time zone"):
        MemoryMesh(now=datetime(2031, 5, 6))
