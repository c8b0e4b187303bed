import asyncio

import pytest

from calfkit import FaultTypes, Handoff, RunNotResumableError, Worker, agent_tool, consumer
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from harness import eventually
from harness.control import fault_of, hand_off, neighbour, output_of, produce, results_in


@pytest.fixture
def outage():
    """`ship` fails while this is not empty."""
    return ["down"]


@pytest.fixture
def shop(scripted, outage, ran):
    """Makes an agent that pays, ships and then answers 42, and its tools."""

    @agent_tool
    async def pay() -> str:
        ran.append("pay")
        return "paid"

    @agent_tool
    async def ship() -> str:
        ran.append("ship")
        if outage:
            raise ConnectionError("The carrier is down.")
        return "shipped"

    def respond(request):
        done = [result for result in results_in(request) if result in ("paid", "shipped")]
        return [tool_call("pay"), tool_call("ship"), "42"][len(done)]

    return lambda **options: [scripted("desk", respond, tools=[pay, ship], **options), pay, ship]


async def test_another_client_resumes_a_handed_off_run_by_its_id_alone(shop, scripted, outage, ran):
    triage = scripted("triage", [hand_off("desk")], peers=[Handoff("desk")])
    async with MemoryMesh(triage, *shop()) as client:
        await fault_of(await client.agent("triage").start("Go.", correlation_id="run"))
        [failed] = await client.runs.list(status="failed")
        assert failed.error_message == "The carrier is down."
        await fault_of(await client.runs.resume("run"))
        outage.clear()
        async with neighbour(client) as other:
            assert await output_of(await other.runs.resume("run", output_type=int)) == 42
        [run] = await client.runs.list()
        assert await client.runs.list(status="failed") == []
    assert ran == ["pay", "ship", "ship", "ship"]
    assert (run.agent, run.status, run.error_type) == ("triage", "completed", None)
    assert run.started_at == failed.started_at


async def test_a_run_that_is_being_resumed_is_not_failed_and_a_second_resume_joins_it(
    scripted, hold, until
):
    desk = scripted("desk", [KeyError("bug"), hold.then("Done.")])
    async with MemoryMesh(desk) as client, neighbour(client) as other:
        await fault_of(await client.agent("desk").start("Go.", correlation_id="run"))
        handles = await asyncio.gather(client.runs.resume("run"), other.runs.resume("run"))
        await until(client, "run", status="running", ended_at=None)
        async with neighbour(client) as cold:
            assert await cold.runs.list(status="failed") == []
        handles.append(await other.runs.resume("run"))
        hold.release()
        assert [await output_of(handle) for handle in handles] == ["Done."] * 3
    assert hold.entered == 1


async def test_a_second_resume_joins_one_that_is_handed_on(scripted):
    triage = scripted("triage", [hand_off("desk")], peers=[Handoff("desk")])
    desk = scripted("desk", [KeyError("bug"), hand_off("expert")], peers=[Handoff("expert")])
    expert = scripted("expert", ["Done.", "Twice."])
    async with MemoryMesh(triage, expert) as client, neighbour(client) as other:
        async with Worker(client, [desk]):
            await fault_of(await client.agent("triage").start("Go.", correlation_id="run"))
        handles = [await each.runs.resume("run") for each in (client, other)]
        async with Worker(client, [desk]):
            assert [await output_of(handle) for handle in handles] == ["Done."] * 2


async def test_a_second_resume_joins_one_that_ends_a_moment_later(
    scripted, hold, until, monkeypatch
):
    async def look_and_let_it_end(correlation_id):
        found = await look(correlation_id)
        hold.release()
        await until(client, "run", status="completed")
        return found

    desk = scripted("desk", [KeyError("bug"), hold.then("Done."), "Twice."])
    async with MemoryMesh(desk) as client, neighbour(client) as other:
        await fault_of(await client.agent("desk").start("Go.", correlation_id="run"))
        first = await client.runs.resume("run")
        await hold.reached()
        await until(client, "run", status="running")
        look = connection_of(other).index.histories
        monkeypatch.setattr(connection_of(other).index, "histories", look_and_let_it_end)
        second = await other.runs.resume("run")
        assert await output_of(second) == await output_of(first) == "Done."


async def test_a_triggered_run_is_found_resumed_and_published(shop, outage):
    published = []

    @consumer(subscribe_topics="out")
    async def sink(ctx):
        published.append(ctx.fault.error_type if ctx.fault else ctx.output)

    nodes = shop(subscribe_topics="in", publish_topic="out", prompt_from=lambda r: r.text())
    async with MemoryMesh(*nodes, sink) as client:
        await produce(client, "in", b"Go.")
        [run] = await eventually(lambda: client.runs.list(status="failed"))
        outage.clear()
        assert await output_of(await client.runs.resume(run.correlation_id)) == "42"
        await eventually(lambda: published == [FaultTypes.EXCEPTION, "42"])


async def test_the_error_says_why_a_run_cannot_be_resumed(desk, refund, until, skip):
    async def why(run):
        with pytest.raises(RunNotResumableError) as raised:
            await client.runs.resume(run)
        assert raised.value.correlation_id == run
        return str(raised.value)

    async with MemoryMesh(desk(), desk("billing", tools=[refund]), refund) as client:
        await client.agent("desk").execute("Hello", correlation_id="done")
        await fault_of(await client.agent("desk").start("Fail", correlation_id="old"))
        await client.agent("billing").send("Hello", correlation_id="open")
        await until(client, "open", status="waiting")
        assert "It has completed" in await why("done")
        assert "has nothing of it" in await why("unknown")
        assert "It has not failed: it is waiting" in await why("open")
        await client.cancel("open")
        await until(client, "open", status="cancelled")
        assert "It was cancelled" in await why("open")
        skip(client, 8 * 86400)
        assert "kept only until" in await why("old")
