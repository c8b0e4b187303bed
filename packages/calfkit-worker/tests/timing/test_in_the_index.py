from datetime import UTC, datetime

from calfkit import FaultTypes, Schedule
from calfkit.testing import MemoryMesh
from harness.control import fault_of, output_of

HOUR = 3600
START = datetime(2031, 3, 1, 0, 30, tzinfo=UTC)


async def test_a_resumed_run_still_waits_out_its_delay(scripted):
    desk = scripted("desk", ["Hello."])
    async with (mesh := MemoryMesh(desk)) as client:
        await client.agent("desk").send("Hi.", delay=3 * HOUR, deadline=HOUR, correlation_id="run")
        await mesh.advance(HOUR)
        handle = await client.runs.resume("run")
        await mesh.advance(HOUR)
        assert not desk.asked
        await mesh.advance(HOUR)
        assert await output_of(handle) == "Hello."


async def test_a_resume_does_not_repeat_a_tool_that_acted_and_then_slept(napper):
    desk, nap = napper(repeat_safe=False)
    async with (mesh := MemoryMesh(desk, nap)) as client:
        await client.agent("desk").send("Go.", deadline=HOUR, correlation_id="run")
        await mesh.advance(HOUR)
        report = await fault_of(await client.runs.resume("run"))
    assert (report.error_type, nap.runs) == (FaultTypes.DELIVERY_INTERRUPTED, 1)


async def test_a_schedules_runs_are_listed_under_its_name_and_can_be_resumed(scripted):
    desk = scripted("desk", [ValueError("Bug."), "Second.", "First."])
    digest = Schedule("digest", agent="desk", prompt="Sum up.", every=HOUR)
    async with (mesh := MemoryMesh(desk, digest, now=START)) as client:
        await mesh.advance(2 * HOUR)
        second, first = await client.runs.list(agent="digest")
        assert (first.status, second.status) == ("failed", "completed")
        assert await output_of(await client.runs.resume(first.correlation_id)) == "First."
