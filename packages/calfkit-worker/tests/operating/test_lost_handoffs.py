"""No frame waits for a handoff, and yet a run whose handoff is lost must end."""

import asyncio

import pytest

from calfkit import Allow, FaultTypes, Handoff, Interactive, Messaging, StatelessAgent, Worker
from calfkit.testing import ScriptedModel
from calfkit_core.exceptions import ForbiddenTopicError
from calfkit_core.formats.topics import RUN_INDEX
from calfkit_worker.services.handoffs import Handoffs
from calfkit_worker.testing.transport import MemoryTransport
from harness.control import consult, fault_of, hand_off, output_of, pending
from harness.virtual_time import in_virtual_time, within

INPUT = "agent.desk.private.input"


def expire(broker):
    for partition in broker.partitions(INPUT):
        broker.expire(partition)


LOSSES = {
    "retention": expire,
    "made anew": lambda broker: broker.remake(INPUT),
    "deleted": lambda broker: broker.delete(INPUT),
    "with its journal": lambda broker: [broker.delete(t) for t in (INPUT, "calf.journal.desk")],
}


@pytest.fixture
def front():
    model = ScriptedModel(lambda request: hand_off("desk"))
    return StatelessAgent("front", model_client=model, peers=[Handoff("desk")])


@pytest.fixture
def stranded(connect, agent, hold):
    """Starts a run whose handoff is decided while `desk` is up, and sent once it is down."""

    async def stranded(client, *, through_consult=False, **options):
        model = ScriptedModel([hold.then(hand_off("desk"))])
        front = StatelessAgent("front", model_client=model, peers=[Handoff("desk")])
        asker = ScriptedModel([consult("front")])
        door = StatelessAgent("door", model_client=asker, peers=[Messaging("front")])
        async with Worker(connect(), [front, door]):
            async with Worker(connect(), [agent()]):
                first = client.agent("door" if through_consult else "front")
                handle = await first.start("Help", **options)
                await hold.reached()
            hold.release()
            await asyncio.sleep(5)
        return handle, door

    return stranded


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("through_consult", [False, True])
@in_virtual_time
async def test_run_whose_handoff_is_lost_fails_for_its_caller_and_in_the_index(
    broker, connect, agent, stranded, lose, through_consult
):
    async with connect() as client:
        handle, door = await stranded(client, through_consult=through_consult)
        lose(broker)
        async with Worker(connect(), [agent(), door]):
            report = await fault_of(handle)
            await asyncio.sleep(1)
        info = await client.runs.get(handle.correlation_id)
    assert (report.error_type, report.origin_node_id) == (FaultTypes.DELIVERY_FAILED, "desk")
    assert "'front' handed this run to 'desk'" in report.message
    assert (info.status, info.error_type) == ("failed", FaultTypes.DELIVERY_FAILED)


@in_virtual_time
async def test_search_that_a_stop_cut_short_is_made_by_the_next_owner(
    broker, connect, agent, stranded, monkeypatch
):
    async with connect() as client:
        handle, _ = await stranded(client)
        expire(broker)
        with monkeypatch.context() as patch:
            patch.setattr(Handoffs, "unheard_of", lambda *_: asyncio.Event().wait())
            async with Worker(connect(), [agent()]):
                await asyncio.sleep(5)
        async with Worker(connect(), [agent()]):
            assert (await fault_of(handle)).error_type == FaultTypes.DELIVERY_FAILED


@in_virtual_time
async def test_handoff_that_is_still_in_the_input_is_served(broker, connect, agent, stranded):
    async with connect() as client:
        handle, _ = await stranded(client)
        broker.delete("calf.journal.desk")
        async with Worker(connect(), [agent()]):
            assert await output_of(handle) == "Re: Help"


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
@in_virtual_time
async def test_handoff_that_was_served_is_not_taken_for_lost(broker, connect, agent, front, lose):
    async with connect() as client:
        async with Worker(connect(), [front, agent()]):
            runs = [await client.agent("front").execute("Help") for _ in range(8)]
        async with connect() as other:
            for _ in range(8):
                await other.agent("desk").send("Unread")
        lose(broker)
        async with client.events() as events, Worker(connect(), [agent()]):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(events), 30)
        assert {(await client.runs.get(r.correlation_id)).status for r in runs} == {"completed"}


@pytest.mark.parametrize("lose", ["retention", "made anew"])
@in_virtual_time
async def test_handoff_that_waits_for_a_slot_is_not_taken_for_lost(
    broker, connect, front, hold, lose
):
    desk = StatelessAgent("desk", model_client=ScriptedModel(lambda request: hold("Done.")))
    async with connect() as client, Worker(connect(), [front, desk], max_workers=1):
        handles = [await client.agent("front").start("Help") for _ in range(6)]
        await within(30, lambda: sum(broker.logs[p].end for p in broker.partitions(INPUT)) == 6)
        await asyncio.sleep(1)
        LOSSES[lose](broker)
        await asyncio.sleep(15)
        hold.release()
        assert [await output_of(handle) for handle in handles] == ["Done."] * 6


@pytest.mark.parametrize("lose", ["retention", "made anew", "deleted"])
@in_virtual_time
async def test_handoff_that_left_no_row_and_no_mark_is_told_from_one_that_is_lost(
    broker, connect, agent, front, stranded, monkeypatch, lose
):
    send = MemoryTransport.send

    async def refuse_rows_of_desk(self, topic, key, value, **options):
        if topic in RUN_INDEX and b'"node":"desk"' in value:
            raise ForbiddenTopicError([topic], "This user may not write it.")
        return await send(self, topic, key, value, **options)

    async with connect() as client:
        with monkeypatch.context() as patch:
            patch.setattr(MemoryTransport, "send", refuse_rows_of_desk)
            async with Worker(connect(), [front]), Worker(connect(), [agent()]):
                for _ in range(24):
                    await client.agent("front").execute("Help")
        await broker.clock.advance(2 * 24 * 3600, patience=1)
        handle, _ = await stranded(client)
        LOSSES[lose](broker)
        async with Worker(connect(), [agent()]):
            assert (await fault_of(handle)).error_type == FaultTypes.DELIVERY_FAILED
            await asyncio.sleep(5)
        failed = await client.runs.list(status="failed")
    assert [run.correlation_id for run in failed] == [handle.correlation_id]


@in_virtual_time
async def test_a_repeated_start_does_not_hide_that_its_handoff_is_lost(
    broker, connect, agent, front, stranded
):
    async with connect() as client, connect() as other:
        handle, _ = await stranded(client, correlation_id="run")
        ends = {partition: broker.logs[partition].end for partition in broker.partitions(INPUT)}
        async with Worker(connect(), [front]):
            await other.agent("front").start("Help", correlation_id="run")
            await asyncio.sleep(5)
        assert sum(broker.logs[partition].end for partition in ends) == 2
        for partition, end in ends.items():
            broker.expire(partition, end)
        async with Worker(connect(), [agent()]):
            assert (await fault_of(handle)).error_type == FaultTypes.DELIVERY_FAILED


@in_virtual_time
async def test_a_line_of_handoffs_is_not_forgotten_in_its_middle(
    broker, connect, agent, refund, hold
):
    model = ScriptedModel(lambda request: hand_off("front"))
    door = StatelessAgent("door", model_client=model, peers=[Handoff("front")])
    model = ScriptedModel([hand_off("desk"), *["Done."] * 24])
    front = StatelessAgent("front", model_client=model, peers=[Handoff("desk")])
    nodes = [door, front, agent(tools=[refund], permission=Interactive()), refund]
    hold.release()
    async with connect() as client, Worker(connect(), nodes):
        await client.agent("door").send("Help", correlation_id="run")
        [request] = await pending(client)
        await asyncio.sleep(5)
        await broker.clock.advance(25 * 3600, patience=1)
        for _ in range(24):  # Each of its partitions forgets what is old.
            await client.agent("front").execute("Other work")
        retry = await client.agent("door").start("Help", correlation_id="run")
        await asyncio.sleep(5)
        await client.approvals.resolve(request.id, Allow())
        assert await output_of(retry) == "Re: Help"
