import json

import pytest

from calfkit import FaultTypes, Handoff, Worker
from calfkit.testing import MemoryMesh
from calfkit_client.client import connection_of
from calfkit_core import limits
from harness import eventually
from harness.control import fault_of, hand_off, output_of, records_in, tables_empty

HOUR = 3600
DAY = 24 * HOUR
INPUT = "agent.desk.private.input"


async def test_runs_begin_when_their_delays_are_over_and_hold_no_slot(scripted):
    desk = scripted("desk", lambda request: request.messages[-1].content)
    async with (mesh := MemoryMesh(desk, max_workers=1)) as client:
        gateway = client.agent("desk")
        late = await gateway.start("late", delay=DAY)
        await gateway.send("soon", delay=HOUR)
        assert (await gateway.execute("now", delay=0)).output == "now"
        await mesh.advance(DAY - 600)
        assert [r.messages[-1].content for r in desk.asked] == ["now", "soon"]
        await mesh.advance(600)
        assert await output_of(late) == "late"


async def test_execute_waits_out_a_delay_by_the_real_clock(scripted):
    async with (mesh := MemoryMesh(scripted("desk", ["Hello."]))) as client:
        began = mesh.now
        assert (await client.agent("desk").execute("Hi.", delay=0.05)).output == "Hello."
        assert (mesh.now - began).total_seconds() >= 0.05


async def test_a_delay_that_ran_out_in_an_outage_begins_once(scripted):
    desk = scripted("desk", ["Hello."])
    async with (mesh := MemoryMesh()) as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Hi.", delay=DAY, correlation_id="once")
            await mesh.advance(HOUR)
        await mesh.advance(2 * DAY)
        async with Worker(client, [desk]):
            await client.agent("desk").send("Hi.", delay=DAY, correlation_id="once")
            assert await output_of(handle) == "Hello."
            await mesh.advance(2 * DAY)
    assert len(desk.asked) == 1


async def test_a_cancel_or_a_deadline_ends_a_delay(scripted):
    desk = scripted("desk", [])
    async with (mesh := MemoryMesh(desk)) as client:
        cancelled = await client.agent("desk").start("Hi.", delay=DAY)
        hurried = await client.agent("desk").start("Hi.", delay=DAY, deadline=HOUR)
        await mesh.advance(HOUR)
        await cancelled.cancel()
        assert (await fault_of(hurried)).error_type == FaultTypes.DEADLINE_EXCEEDED
        assert (await fault_of(cancelled)).error_type == FaultTypes.RUN_CANCELLED
        await mesh.advance(DAY)
        await tables_empty(client)
    assert not desk.asked


async def test_a_delayed_turn_joins_its_conversation_only_when_it_is_due(napper):
    desk, nap = napper(2 * HOUR)
    async with (mesh := MemoryMesh(desk, nap)) as client:
        chat = client.agent("desk").conversation("ada")
        late = await chat.start("Later.", delay=HOUR)
        await chat.send("Now.")
        await mesh.advance(1.5 * HOUR)
        assert len(desk.asked) == 1
        await mesh.advance(HOUR)
        await output_of(late)
    asked = [message.content for message in desk.asked[-1].messages if message.role == "user"]
    assert asked == ["Now.", "Later."]


async def test_a_handoff_does_not_wait_again(scripted):
    desk = scripted("desk", [hand_off("back")], peers=[Handoff("back")])
    async with (mesh := MemoryMesh(desk, scripted("back", ["Hello."]))) as client:
        handle = await client.agent("desk").start("Hi.", delay=HOUR)
        await mesh.advance(HOUR)
        assert await output_of(handle) == "Hello."


async def test_a_delay_may_outlast_the_retention_of_its_start(scripted):
    async with (mesh := MemoryMesh(scripted("desk", ["Hello."]))) as client:
        handle = await client.agent("desk").start("Hi.", delay=30 * DAY)
        await mesh.advance(8 * DAY)
        connection = connection_of(client)
        for partition in (broker := connection.broker.broker).partitions(INPUT):
            broker.expire(partition)
        await connection.dispatcher.check()
        await mesh.advance(22 * DAY)
        assert await output_of(handle) == "Hello."


async def test_delayed_runs_leave_room_for_others(scripted, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_FRAMES", 2)
    async with (mesh := MemoryMesh(scripted("desk", lambda request: "Hello."))) as client:
        handles = [await client.agent("desk").start("Hi.", delay=HOUR) for _ in range(5)]
        await mesh.advance(HOUR)
        assert [await output_of(handle) for handle in handles] == ["Hello."] * 5


@pytest.mark.parametrize(("delay", "version"), [(None, 1), (0, 1), (HOUR, 2)])
async def test_only_a_start_with_a_delay_is_kept_from_older_workers(scripted, delay, version):
    async with MemoryMesh(scripted("desk", ["Hello."])) as client:
        await client.agent("desk").send("Hi.", delay=delay)
        [record] = await eventually(lambda: records_in(client, INPUT))
    assert json.loads(record.value)["v"] == version


@pytest.mark.parametrize("delay", [-1, float("nan"), float("inf"), 1.8e9, "60", "", True, False])
async def test_a_bad_delay_is_refused(scripted, delay):
    async with MemoryMesh(scripted("desk", [])) as client:
        with pytest.raises(ValueError, match="delay must be a number of seconds"):
            await client.agent("desk").send("Hi.", delay=delay)
