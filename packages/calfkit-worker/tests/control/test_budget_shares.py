"""Consults that are made together share a budget, and borrow what the others leave."""

from collections import Counter

import pytest

from calfkit import Budget, FaultTypes, Handoff, Messaging, Worker, consumer, surface_to_model
from calfkit.testing import MemoryMesh, tool_call
from harness import eventually
from harness.control import (
    consult,
    fault_of,
    hand_off,
    outcomes_of,
    output_of,
    records_in,
    results_in,
)


@pytest.fixture
def worker(agent, refund):
    """Makes a peer that takes as many turns as its prompt says."""

    def turn(request):
        needed = int(request.messages[0].content.split()[-1])
        taken = len(results_in(request)) + 1
        return f"Took {taken}." if taken == needed else tool_call("refund", amount=taken)

    return lambda name="peer", **options: agent(turn, name, tools=[refund], **options)


@pytest.fixture
def asking(agent):
    """Makes an agent that consults in one turn, and then says what it was told."""

    def make(name, consults, **options):
        def turn(request):
            return " ".join(results_in(request)) or [consult(n, str(m)) for n, m in consults]

        return agent(turn, name, peers=[Messaging(discover=True)], **options)

    return make


async def started(client, **options):
    return await client.agent("front").start("Go", **options)


@pytest.mark.parametrize(
    "budget", [None, Budget(max_turns=40), Budget(max_turns=500, max_tokens=4000)]
)
async def test_one_of_twenty_consults_takes_seven_turns(asking, worker, refund, paid, budget):
    front, peer = asking("front", [("peer", 1)] * 19 + [("peer", 7)]), worker()
    async with MemoryMesh(front, peer, refund) as client:
        handle = await started(client, budget=budget, progress=True)
        result = await handle.result()
        assert await outcomes_of(handle) == ["success"] * 26
    assert result.output == "Took 1. " * 19 + "Took 7."
    assert (paid, len(peer.requests)) == ([1, 2, 3, 4, 5, 6], 26)


async def test_borrowed_turns_are_counted_once(asking, worker, refund):
    async def usage(budget):
        front = asking("front", [("peer", 1)] * 9 + [("peer", 12)] * 2)
        async with MemoryMesh(front, worker(), refund) as client:
            return (await (await started(client, budget=budget)).result()).usage

    assert await usage(Budget(max_turns=40)) == await usage(Budget(max_turns=1000))


async def test_consult_of_a_consult_borrows_through_its_caller(asking, worker, refund, paid):
    front = asking("front", [("peer", 1)] * 19 + [("middle", 0)])
    middle = asking("middle", [("peer", 2), ("peer", 9)], on_tool_error=surface_to_model())
    async with MemoryMesh(front, middle, worker(), refund) as client:
        assert (await output_of(await started(client))).endswith("Took 2. Took 9.")
    assert Counter(paid) == Counter([1, *range(1, 9)])
    assert len(middle.requests) == 2


async def test_more_consults_than_turns_end_at_the_budget(asking, worker, refund):
    front, peer = asking("front", [("peer", 1)] * 12), worker()
    async with MemoryMesh(front, peer, refund) as client:
        report = await fault_of(await started(client, budget=Budget(max_turns=10)))
    assert report.find(FaultTypes.BUDGET_EXCEEDED)
    assert len(peer.requests) == 9


async def test_consult_that_never_ends_leaves_its_caller_room_to_answer(asking, worker, refund):
    front = asking("front", [("peer", 1), ("peer", 999)], on_tool_error=lambda *_: "Gave up.")
    peer = worker()
    async with MemoryMesh(front, peer, refund) as client:
        handle = await started(client, budget=Budget(max_turns=20))
        assert await output_of(handle) == "Took 1. Gave up."
    assert len(peer.requests) == 17


@pytest.mark.parametrize("handed_off", [False, True])
async def test_borrowing_stops_at_the_peers_own_budget(asking, agent, refund, handed_off):
    own = {"budget": Budget(max_turns=8)}
    endless = lambda request: tool_call("refund", amount=1)  # noqa: E731
    slow = agent(endless, "slow", tools=[refund], **({} if handed_off else own))
    first = agent([hand_off("slow")], "first", peers=[Handoff("slow")], **own)
    consults = [("quick", 0)] * 19 + [("first" if handed_off else "slow", 0)]
    front = asking("front", consults, on_tool_error=lambda *_: "Gave up.")
    async with MemoryMesh(front, first, slow, agent(lambda _: "Hi.", "quick"), refund) as client:
        assert (await output_of(await started(client))).endswith("Gave up.")
    assert len(first.requests) + len(slow.requests) == 8


async def test_nothing_is_lent_once_another_call_has_failed(asking, agent, worker, refund):
    front, peer = asking("front", [("broken", 0), ("peer", 9)]), worker()
    async with MemoryMesh(front, peer, agent([KeyError()], "broken"), refund) as client:
        await fault_of(await started(client, budget=Budget(max_turns=11)))
    assert len(peer.requests) == 5


async def test_peer_publishes_its_output_and_no_fault(asking, worker, refund):
    seen = []
    reader = consumer(subscribe_topics="answers", name="reader")(lambda c: seen.append(c.output))
    front, peer = asking("front", [("peer", 1), ("peer", 7)]), worker(publish_topic="answers")
    async with MemoryMesh(front, peer, refund, reader) as client:
        await output_of(await started(client, budget=Budget(max_turns=11)))
        await eventually(lambda: "Took 7." in seen)
    assert seen == ["Took 1.", "Took 7."]


async def test_consult_waits_for_more_through_a_restart(asking, agent, worker, refund, paid, hold):
    def nodes():
        return [asking("front", [("late", 0), ("peer", 7)]), worker()]

    async with MemoryMesh(refund, agent([hold.then("Sorry.")], "late")) as client:
        async with Worker(client, nodes()):
            handle = await started(client, budget=Budget(max_turns=11))
            await eventually(lambda: records_in(client, "agent.front.private.return"))
        async with Worker(client, nodes()):
            hold.release()
            assert await output_of(handle) == "Sorry. Took 7."
    assert paid == [1, 2, 3, 4, 5, 6]


async def test_run_is_resumed_in_a_consult_that_had_borrowed(asking, worker, refund, paid):
    failures = [KeyError()]

    @refund.before_node
    def fail_once(ctx):
        if ctx.payload.args["amount"] == 8 and failures:
            raise failures.pop()

    front = asking("front", [("peer", 1)] * 19 + [("peer", 12)])
    async with MemoryMesh(front, worker(), refund) as client:
        handle = await started(client)
        assert (await fault_of(handle)).exception.type == "KeyError"
        resumed = await client.runs.resume(handle.correlation_id)
        assert (await output_of(resumed)).endswith("Took 12.")
    assert paid == list(range(1, 12))
