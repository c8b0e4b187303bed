"""A partition serves while most of its frames have yet to be replayed."""

import pytest
from pydantic_ai.exceptions import ModelHTTPError

from calfkit import Allow, FaultTypes, Interactive, Retry, Worker, agent_tool
from calfkit.testing import tool_call
from calfkit_worker.store import backlog
from harness import eventually
from harness.control import Hold, fault_of, output_of, pending, results_in


@pytest.fixture
def put_off(monkeypatch):
    """Makes the workers that start from then on replay only on demand, until it is released."""

    def put_off():
        hold, take_gradually = Hold(), backlog.Backlog.take_gradually

        async def when_released(self):
            await hold()
            await take_gradually(self)

        monkeypatch.setattr(backlog, "_BEFORE_SERVING", 0)
        monkeypatch.setattr(backlog.Backlog, "take_gradually", when_released)
        return hold

    return put_off


async def test_new_runs_and_replies_do_not_wait_for_the_replay(broker, client, desk, keys, put_off):
    agent, pay = desk()
    async with Worker(client, [agent]):
        old = await client.agent("desk").start("Pay.")
        await eventually(lambda: broker.logs["tool.pay.input", 0].end == 1)
    put_off()
    async with Worker(client, [agent, pay]):
        new = await client.agent("desk").start("Pay.")
        assert (await output_of(old), await output_of(new)) == ("Done.", "Done.")
    assert len(keys) == 2


async def test_what_people_decide_during_the_replay_counts(client, desk, keys, put_off):
    nodes = desk(permission=Interactive())
    async with Worker(client, nodes):
        allowed, cancelled, left = [await client.agent("desk").start("Pay.") for _ in range(3)]
        await pending(client, 3)
    replay = put_off()
    async with Worker(client, nodes):
        [request] = await pending(client, run=allowed.correlation_id)
        await client.approvals.resolve(request.id, Allow())
        await cancelled.cancel()
        assert (await fault_of(cancelled)).error_type == FaultTypes.RUN_CANCELLED
        replay.release()
        assert await output_of(allowed) == "Done."
        assert [each.correlation_id for each in await pending(client)] == [left.correlation_id]
    assert len(keys) == 1


async def test_a_frame_holds_its_key_before_it_is_replayed(broker, client, scripted, put_off):
    order = []

    @agent_tool(retry=Retry(first_delay=500, max_delay=500))
    async def work(number: int) -> str:
        order.append(number)
        if len(order) == 1:
            raise ConnectionError
        return "worked"

    def respond(request):
        return " ".join(results_in(request)) or [tool_call("work", number=n) for n in (1, 2)]

    nodes = [scripted("desk", respond, tools=[work]), work]
    async with Worker(client, nodes):
        handle = await client.agent("desk").start("Go.")
        await eventually(lambda: order)
        await broker.clock.advance(0, 0.1)
    replay = put_off()
    async with Worker(client, nodes):
        await broker.clock.advance(0, 0.01)
        replay.release()
        await broker.clock.advance(1000, 1)
        assert await output_of(handle) == "worked worked"
    assert order == [1, 1, 2]


async def test_a_new_runs_retry_does_not_wait_for_the_replay(client, desk, scripted, put_off):
    nodes, tries = desk(permission=Interactive()), []
    async with Worker(client, nodes):
        for _ in range(20):  # Some for each partition.
            await client.agent("desk").start("Pay.")
        await pending(client, 20)

    def respond(request):
        tries.append(request)
        if len(tries) == 1:
            raise ModelHTTPError(500, "scripted")
        return "Done."

    put_off()
    async with Worker(client, [scripted("desk", respond, retry=Retry(first_delay=0.01))]):
        assert await output_of(await client.agent("desk").start("Go.")) == "Done."
    assert len(tries) == 2
