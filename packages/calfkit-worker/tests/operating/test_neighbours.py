"""What a worker holds, and waits for, on behalf of others."""

import asyncio
import gc

from calfkit import Allow, Interactive, StatelessAgent, Worker, agent_tool
from calfkit.testing import ScriptedModel, tool_call
from calfkit_core.formats.rows import ApprovalRow
from harness.control import output_of, pending, results_in
from harness.virtual_time import in_virtual_time


def requests_in_memory():
    gc.collect()
    return sum(type(each) is ApprovalRow and each.agent == "other" for each in gc.get_objects())


@in_virtual_time
async def test_worker_holds_no_request_of_anothers_agent_and_leaves_its_decision_alone(
    own_heap, connect, agent, refund, hold
):
    hold.release()
    other = agent("other", tools=[refund], permission=Interactive())
    async with connect() as caller, Worker(connect(), [agent(), refund]):
        async with Worker(connect(), [other]), connect() as approver:
            handle = await caller.agent("other").start("Refund")
            [approval] = await pending(approver)
        async with connect() as approver:
            await approver.approvals.resolve(approval.id, Allow())
        del approver
        await asyncio.sleep(300)
        assert requests_in_memory() == 0
        async with Worker(connect(), [other]):
            assert await output_of(handle) == "Re: Refund"


@in_virtual_time
async def test_worker_holds_no_decoded_request_of_its_own_agent(own_heap, connect, agent, refund):
    other = agent("other", tools=[refund], permission=Interactive())
    async with Worker(connect(), [other, refund]):
        async with connect() as caller:
            await caller.agent("other").send("Refund")
            await pending(caller)
        del caller
        await asyncio.sleep(300)
        assert requests_in_memory() == 0


@in_virtual_time
async def test_step_events_that_cannot_be_sent_do_not_pile_up(link, connect, monkeypatch):
    send, waiting = link.send, []

    async def hang_on_events(topic, key, value, **options):
        if b'"kind":"event"' in (value or b""):
            waiting.append(len(value))
            await asyncio.Event().wait()
        return await send(topic, key, value, **options)

    @agent_tool
    async def fetch() -> str:
        return "x" * 10_000

    monkeypatch.setattr(link, "send", hang_on_events)
    monkeypatch.setattr("calfkit_worker.services.outbox._MAX_NOTICE_BYTES_IN_FLIGHT", 50_000)
    model = ScriptedModel(lambda request: "Done." if results_in(request) else tool_call("fetch"))
    desk = StatelessAgent("desk", model_client=model, tools=[fetch])
    async with connect() as client, Worker(link.client(), [desk, fetch]):
        for _ in range(20):
            assert (await client.agent("desk").execute("Fetch")).output == "Done."
    assert 50_000 <= sum(waiting) < 62_000
