import pytest

from calfkit import (
    Allow,
    FaultTypes,
    Handoff,
    Interactive,
    Messaging,
    Worker,
    agent_tool,
    surface_to_model,
)
from calfkit.testing import MemoryMesh, tool_call
from harness import eventually
from harness.control import (
    consult,
    fault_of,
    hand_off,
    outcomes_of,
    output_of,
    pending,
    records_in,
    results_in,
)

HOUR = 3600


async def expired(handle):
    report = await fault_of(handle)
    assert report.error_type == FaultTypes.DEADLINE_EXCEEDED
    return report


async def sent_to(client, tool):
    await eventually(lambda: records_in(client, f"tool.{tool}.input"))


async def answered(client):
    """Wait until a callee of the agent has dealt with its call."""

    async def replies():
        records = await records_in(client, "agent.desk.private.return")
        return [record for record in records if b'"kind":"reply"' in record.value]

    await eventually(replies)


@pytest.fixture(autouse=True)
def patient_client(monkeypatch):
    """So that it is a worker that reports a deadline, however slow the machine."""
    monkeypatch.setattr("calfkit_client.inbox.feed._DEADLINE_GRACE", HOUR)


@pytest.fixture
def timed(refund):
    async def pay(amount: int) -> str:
        return await refund(amount)

    return lambda seconds: agent_tool(pay, name="refund", timeout=seconds)


async def test_deadline_stops_the_model_and_no_seam_recovers(agent, hold):
    desk = agent([hold.then("Late.")], on_node_error=lambda ctx, fault: "Recovered.")
    async with MemoryMesh(desk) as client:
        report = await expired(await client.agent("desk").start("Go", deadline=0.3))
    assert report.origin_node_id == "desk"
    assert hold.cancelled == hold.entered


async def test_deadline_follows_the_run_through_handoffs_consults_and_tools(
    agent, refund, paid, skip
):
    front = agent([hand_off("middle")], "front", peers=[Handoff("middle")])
    middle = agent([consult("desk")], "middle", peers=[Messaging("desk")])
    desk = agent([tool_call("refund", amount=5)], tools=[refund], on_tool_error=surface_to_model())
    async with MemoryMesh() as client:
        async with Worker(client, [front, middle, desk]):
            handle = await client.agent("front").start("Go", deadline=HOUR)
            await sent_to(client, "refund")
        skip(client, HOUR + 1)
        async with Worker(client, [refund]):
            await answered(client)
        async with Worker(client, [front, middle, desk]):
            await expired(handle)
    assert (paid, len(desk.requests), len(middle.requests)) == ([], 1, 1)


async def test_deadline_fires_while_the_callee_is_down(agent, refund):
    desk = agent([tool_call("refund", amount=5)], tools=[refund], on_tool_error=surface_to_model())
    async with MemoryMesh(desk) as client:
        report = await expired(await client.agent("desk").start("Go", deadline=0.3))
    assert report.origin_node_id == "desk"


async def test_client_reports_the_deadline_of_an_agent_that_is_down(agent, monkeypatch):
    monkeypatch.setattr("calfkit_client.inbox.feed._DEADLINE_GRACE", 0)
    desk = agent(["Late."])
    async with MemoryMesh() as client:
        handle = await client.agent("desk").start("Go", deadline=0.05)
        assert (await expired(handle)).origin_node_id is None
        async with Worker(client, [desk]):
            again = await client.attach(handle.correlation_id)
            assert (await expired(again)).origin_node_id == "desk"
    assert desk.requests == []


async def test_run_within_its_deadline_and_timeout_is_untouched(agent, timed):
    refund = timed(HOUR)
    desk = agent([tool_call("refund", amount=5), "Over."], tools=[refund])
    async with MemoryMesh(desk, refund) as client:
        assert await output_of(await client.agent("desk").start("Go", deadline=HOUR)) == "Over."


async def test_timeout_cancels_the_tool_and_a_seam_may_recover(agent, hold):
    @agent_tool(timeout=0.3)
    async def slow() -> str:
        return await hold("Late.")

    def recover(call, ctx, report):
        return report.error_type

    desk = agent([tool_call("slow"), "Over."], tools=[slow], on_tool_error=recover)
    async with MemoryMesh(desk, slow) as client:
        assert await output_of(await client.agent("desk").start("Go")) == "Over."
        await eventually(lambda: hold.cancelled == hold.entered)
    assert results_in(desk.requests[1]) == [FaultTypes.DEADLINE_EXCEEDED]


async def test_timeout_fires_with_nobody_hosting_and_the_call_never_starts(agent, timed, paid):
    refund = timed(0.05)
    async with MemoryMesh(agent([tool_call("refund", amount=5)], tools=[refund])) as client:
        report = await expired(await client.agent("desk").start("Go"))
        assert "'refund'" in report.message
        async with Worker(client, [refund]):
            await answered(client)
    assert paid == []


@pytest.mark.parametrize(("in_time", "outcome"), [(True, "success"), (False, "failed")])
async def test_timeout_survives_a_restart_but_yields_to_an_answer_that_came_in_time(
    agent, timed, skip, in_time, outcome
):
    refund = timed(HOUR)
    script = [tool_call("refund", amount=5), "Over."]
    desk = agent(script, tools=[refund], on_tool_error=surface_to_model())
    async with MemoryMesh() as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Go")
            await sent_to(client, "refund")
        if in_time:
            async with Worker(client, [refund]):
                await answered(client)
        skip(client, HOUR + 1)
        async with Worker(client, [desk]):
            assert await outcomes_of(handle) == [outcome]


async def test_timer_is_set_again_after_a_restart_that_comes_before_it(agent, timed, skip):
    desk = agent([tool_call("refund", amount=5)], tools=[timed(HOUR)])
    async with MemoryMesh() as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Go")
            await sent_to(client, "refund")
        skip(client, HOUR - 0.5)
        async with Worker(client, [desk]):
            await expired(handle)


async def test_time_spent_waiting_for_a_person_is_not_the_tools(agent, timed, paid, skip):
    refund = timed(HOUR)
    script = [tool_call("refund", amount=5), "Over."]
    async with MemoryMesh(
        agent(script, tools=[refund], permission=Interactive()), refund
    ) as client:
        handle = await client.agent("desk").start("Go")
        [approval] = await pending(client)
        skip(client, 2 * HOUR)
        await client.approvals.resolve(approval.id, Allow())
        assert await outcomes_of(handle) == ["success"]
    assert paid == [5]


@pytest.mark.parametrize("seconds", [0, -1, "60", float("inf"), float("nan")])
async def test_what_is_no_duration_is_refused(timed, seconds):
    with pytest.raises(ValueError, match="timeout must be"):
        timed(seconds)
    async with MemoryMesh() as client:
        with pytest.raises(ValueError, match="deadline must be"):
            await client.agent("desk").start("Go", deadline=seconds)


async def test_parallel_tool_overlaps_the_calls_of_one_turn(agent, hold):
    @agent_tool(parallel=True)
    async def echo(n: int) -> int:
        return await hold(n)

    desk = agent([[tool_call("echo", n=n) for n in range(3)], "Over."], tools=[echo])
    async with MemoryMesh(desk, echo) as client:
        handle = await client.agent("desk").start("Go")
        await hold.reached(3)
        hold.release()
        await output_of(handle)
    assert results_in(desk.requests[1]) == ["0", "1", "2"]
