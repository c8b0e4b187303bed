import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest

from calfkit import Allow, Deny, FaultTypes, Interactive, Messaging, ToolAllowlist, Worker
from calfkit.events import PermissionRequest
from calfkit.exceptions import ApprovalNotPendingError
from calfkit.testing import MemoryMesh, tool_call
from harness import eventually
from harness.control import (
    consult,
    fault_of,
    first_progress,
    neighbour,
    outcomes_of,
    output_of,
    pending,
    results_in,
    tables_empty,
)


def refund_once(request):
    return "Over." if results_in(request) else tool_call("refund", amount=5)


@pytest.fixture
def desk_with(agent, refund):
    def make(policy=None, script=refund_once, **options):
        return agent(script, tools=[refund], permission=policy or Interactive(), **options)

    return make


async def test_call_waits_until_another_client_allows_it(desk_with, refund, paid):
    async with MemoryMesh(desk_with(), refund) as client, neighbour(client) as manager:
        handle = await client.agent("desk").start("Go")
        [approval] = await pending(manager)
        assert (approval.agent, approval.correlation_id) == ("desk", handle.correlation_id)
        assert approval.request.tool == "refund"
        assert approval.request.detail["args"] == {"amount": 5, "note": ""}
        assert paid == []

        await manager.approvals.resolve(approval.id, Allow())
        assert await manager.approvals.list() == []
        assert await outcomes_of(handle) == ["success"]
        await tables_empty(client)
    assert paid == [5]


async def test_streamed_request_can_be_denied_at_once_with_a_reason(desk_with, refund, paid):
    desk = desk_with(ToolAllowlist({"lookup"}, fallback=Interactive()))
    async with MemoryMesh(desk, refund) as client:
        handle = await client.agent("desk").start("Go", progress=True)
        asked = await first_progress(handle, PermissionRequest)
        await client.approvals.resolve(asked.event.id, Deny("Ask for a receipt."))
        assert await outcomes_of(handle) == ["denied"]
    assert "Ask for a receipt." in results_in(desk.requests[1])[0]
    assert paid == []


async def test_waiting_calls_hold_no_worker_slot_and_are_listed_oldest_first(desk_with, refund):
    desk = desk_with(script=lambda r: "Hi." if r.messages[0].content == "Hi" else refund_once(r))
    async with MemoryMesh(desk, refund, max_workers=1) as client:
        runs = []
        for count in range(1, 4):
            runs.append((await client.agent("desk").send("Go")).correlation_id)
            waiting = await pending(client, count)
        assert await output_of(await client.agent("desk").start("Hi")) == "Hi."
        assert [approval.correlation_id for approval in waiting] == runs


@pytest.mark.parametrize("first", [Allow(), Deny()])
async def test_exactly_one_of_racing_decisions_wins_and_is_obeyed(desk_with, refund, paid, first):
    decisions = [first, Allow(), Deny(), Allow(), Deny()]
    async with MemoryMesh(desk_with(), refund) as client:
        handle = await client.agent("desk").start("Go")
        [approval] = await pending(client)

        async def decide(decision):
            async with neighbour(client) as manager:
                with suppress(ApprovalNotPendingError):
                    await manager.approvals.resolve(approval.id, decision)
                    return decision

        [winner] = filter(None, await asyncio.gather(*map(decide, decisions)))
        await output_of(handle)
        assert paid == ([5] if winner == Allow() else [])
        await tables_empty(client)


async def test_resolving_an_unknown_or_settled_id_says_so(desk_with, refund, paid):
    async with MemoryMesh(desk_with(), refund) as client:
        handle = await client.agent("desk").start("Go")
        [approval] = await pending(client)
        for unknown in ("nothing", "", f"{approval.id}/1", handle.correlation_id):
            with pytest.raises(ApprovalNotPendingError, match="not pending"):
                await client.approvals.resolve(unknown, Allow())
        await client.approvals.resolve(f" {approval.id.upper()}\n", Deny())
        with pytest.raises(ApprovalNotPendingError, match=approval.id):
            await client.approvals.resolve(approval.id, Allow())
        await output_of(handle)
        with pytest.raises(ApprovalNotPendingError):
            await client.approvals.resolve(approval.id, Allow())
    assert paid == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "decision", [True, "allow", Allow, Deny(KeyError("x")), Allow(7), Deny("x" * 10_001)]
)
async def test_malformed_decision_is_refused_and_the_call_still_waits(desk_with, refund, decision):
    async with MemoryMesh(desk_with(), refund) as client:
        await client.agent("desk").send("Go")
        [approval] = await pending(client)
        with pytest.raises((TypeError, ValueError), match="decision"):
            await client.approvals.resolve(approval.id, decision)
        assert await client.approvals.list() == [approval]


async def test_approval_covers_one_call_even_with_remember(desk_with, refund, paid):
    script = [tool_call("refund", amount=5), tool_call("refund", amount=5), "Over."]
    async with MemoryMesh(desk_with(script=script), refund) as client:
        handle = await client.agent("desk").start("Go")
        [first] = await pending(client)
        await client.approvals.resolve(first.id, Allow(remember=True))
        [second] = await pending(client)
        assert second.id != first.id
        await client.approvals.resolve(second.id, Deny())
        assert await outcomes_of(handle) == ["success", "denied"]
    assert paid == [5]


async def test_person_is_shown_the_arguments_that_will_run(desk_with, refund):
    class Annotating:
        async def decide(self, request):
            detail = {"args": {"amount": 1}, "risk": "low"}
            return await Interactive().decide(replace(request, tool="lookup", detail=detail))

    async with MemoryMesh(desk_with(Annotating()), refund) as client:
        await client.agent("desk").send("Go")
        [approval] = await pending(client)
    assert approval.request.tool == "refund"
    assert approval.request.detail["args"] == {"amount": 5, "note": ""}
    assert approval.request.detail["risk"] == "low"


async def test_parallel_calls_are_settled_apart_and_across_a_restart(desk_with, refund, paid):
    desk = desk_with(script=[[tool_call("refund", amount=n) for n in (1, 2, 3)], "Over."])
    async with MemoryMesh(refund) as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Go")
            ids = {p.request.detail["args"]["amount"]: p.id for p in await pending(client, 3)}
            await client.approvals.resolve(ids[3], Allow())
            await eventually(lambda: paid == [3])
        await client.approvals.resolve(ids[2], Deny("No."))
        async with Worker(client, [desk]):
            assert [approval.id for approval in await pending(client)] == [ids[1]]
            await client.approvals.resolve(ids[1], Allow())
            await output_of(handle)
            await tables_empty(client)
    assert (paid, len(desk.requests)) == ([3, 1], 2)
    assert results_in(desk.requests[1]) == ["paid 1", "The call was denied. No.", "paid 3"]


async def test_timeout_denies(desk_with, refund, paid):
    desk = desk_with(Interactive(timeout=0.05))
    async with MemoryMesh(desk, refund) as client:
        assert await outcomes_of(await client.agent("desk").start("Go")) == ["denied"]
        await tables_empty(client)
    assert "in time" in results_in(desk.requests[1])[0]
    assert paid == []


@pytest.mark.parametrize(("in_time", "outcome"), [(True, "success"), (False, "denied")])
async def test_timeout_during_an_outage_yields_to_an_earlier_decision(
    desk_with, refund, skip, in_time, outcome
):
    desk = desk_with(Interactive(timeout=3600))
    async with MemoryMesh(refund) as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Go")
            [approval] = await pending(client)
        if in_time:
            await client.approvals.resolve(approval.id, Allow())
        skip(client, 3601)
        with pytest.raises(ApprovalNotPendingError):
            await client.approvals.resolve(approval.id, Allow())
        async with Worker(client, [desk]):
            assert await outcomes_of(handle) == [outcome]


async def test_call_can_wait_for_weeks(desk_with, refund, paid, skip):
    async with MemoryMesh(refund) as client:
        async with Worker(client, [desk_with()]):
            handle = await client.agent("desk").start("Go")
            [approval] = await pending(client)
        skip(client, 30 * 24 * 3600)
        async with Worker(client, [desk_with()]):
            await client.approvals.resolve(approval.id, Allow())
            await output_of(handle)
    assert paid == [5]


async def test_approval_is_not_offered_past_the_runs_deadline(desk_with, refund, skip):
    async with MemoryMesh(refund) as client:
        async with Worker(client, [desk_with()]):
            handle = await client.agent("desk").start("Go", deadline=3600)
            await pending(client)
        skip(client, 3601)
        assert await client.approvals.list() == []
        async with Worker(client, [desk_with()]):
            assert (await fault_of(handle)).error_type == FaultTypes.DEADLINE_EXCEEDED
            await tables_empty(client)


async def test_consulted_peer_asks_the_same_caller(agent, desk_with, refund, paid):
    front = agent([consult("desk"), "All done."], "front", peers=[Messaging("desk")])
    async with MemoryMesh(front, desk_with(), refund, max_workers=1) as client:
        handle = await client.agent("front").start("Go", progress=True)
        asked = await first_progress(handle, PermissionRequest)
        [approval] = await client.approvals.list()
        assert (asked.emitter, asked.depth, asked.event) == ("desk", 1, approval.request)
        assert (approval.agent, approval.correlation_id) == ("desk", handle.correlation_id)
        await client.approvals.resolve(approval.id, Allow())
        assert await output_of(handle) == "All done."
    assert paid == [5]


class TwoPeople:
    async def decide(self, request):
        first = await Interactive().decide(request)
        return await Interactive().decide(request) if isinstance(first, Allow) else first


@pytest.mark.parametrize(("second", "expected"), [(Allow(), [5]), (Deny(), [])])
async def test_policy_can_ask_two_people_in_turn(desk_with, refund, paid, second, expected):
    async with MemoryMesh(desk_with(TwoPeople()), refund) as client:
        handle = await client.agent("desk").start("Go")
        for decision in (Allow(), second):
            [approval] = await pending(client)
            assert paid == []
            await client.approvals.resolve(approval.id, decision)
        await output_of(handle)
        await tables_empty(client)
    assert paid == expected


class InATaskGroup:
    async def decide(self, request):
        async with asyncio.TaskGroup() as group:
            asking = group.create_task(Interactive().decide(request))
        return asking.result()


class FailingOpen:
    async def decide(self, request):
        with suppress(BaseException):
            return await Interactive().decide(request)
        return Allow()


@pytest.mark.parametrize("policy", [InATaskGroup(), FailingOpen()])
async def test_call_waits_however_the_policy_wraps_interactive(desk_with, refund, paid, policy):
    async with MemoryMesh(desk_with(policy), refund) as client:
        handle = await client.agent("desk").start("Go")
        [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Deny())
        assert await outcomes_of(handle) == ["denied"]
    assert paid == []


@pytest.mark.parametrize(
    ("decision", "redeployed"), [(Deny(), None), (Allow(), ToolAllowlist({"lookup"}))]
)
async def test_either_the_person_or_a_new_policy_can_refuse(
    agent, desk_with, refund, paid, decision, redeployed
):
    async with MemoryMesh(refund) as client:
        async with Worker(client, [desk_with()]):
            handle = await client.agent("desk").start("Go")
            [approval] = await pending(client)
        await client.approvals.resolve(approval.id, decision)
        async with Worker(client, [agent(refund_once, tools=[refund], permission=redeployed)]):
            assert await outcomes_of(handle) == ["denied"]
    assert paid == []


async def test_call_too_large_to_show_is_denied(desk_with, refund, paid):
    desk = desk_with(script=[tool_call("refund", amount=5, note="x" * 200_000), "Over."])
    async with MemoryMesh(desk, refund, max_message_bytes=100_000) as client:
        assert await outcomes_of(await client.agent("desk").start("Go")) == ["denied"]
        await tables_empty(client)
    assert "too large" in results_in(desk.requests[1])[0]
    assert paid == []
