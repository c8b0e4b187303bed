"""Threads that a timeout could not stop are bounded."""

import asyncio
import threading

import pytest
from pydantic_ai import Tool

from calfkit import FaultTypes, agent_tool
from calfkit.testing import MemoryMesh, tool_call
from calfkit_core.limits import MAX_SPARE_THREADS
from harness import authoring, eventually
from harness.control import fault_of, output_of, results_in


class Stuck:
    """`run` blocks until `released` is set."""

    def __init__(self):
        self.threads = []
        self.released = threading.Event()

    def run(self, ctx=None) -> str:
        self.threads.append(threading.current_thread())
        self.released.wait(120)
        return "Done."


@pytest.fixture
def stuck():
    yield (stuck := Stuck())
    stuck.released.set()


def calling(name):
    return lambda request: results_in(request)[0] if results_in(request) else tool_call(name)


async def test_function_that_keeps_outlasting_its_timeout_has_few_threads(scripted, stuck, caplog):
    async def times_out():
        report = await fault_of(await client.agent("desk").start("Go."))
        assert report.error_type == FaultTypes.DEADLINE_EXCEEDED
        return len(stuck.threads) >= most

    async def is_served():
        handle = await client.agent("desk").start("Go.")
        [ended] = await asyncio.gather(output_of(handle), return_exceptions=True)
        return ended == "Done."

    most = 1 + MAX_SPARE_THREADS
    slow = agent_tool(stuck.run, name="slow", timeout=0.1)
    quick = agent_tool(Tool(lambda: "Quick.", name="quick"))
    desk = scripted("desk", calling("slow"), tools=[slow])
    other = scripted("other", calling("quick"), tools=[quick])
    async with MemoryMesh(desk, other, slow, quick, max_workers=1) as client:
        await eventually(times_out)
        for _ in range(4):
            await times_out()
        assert len(stuck.threads) == most
        assert await output_of(await client.agent("other").start("Go.")) == "Quick."
        stuck.released.set()
        await eventually(is_served)
    assert "Stuck.run waits for a thread" in caplog.text


async def test_threads_that_cancelled_runs_left_are_bounded_for_any_node(stuck):
    entered = []
    slow = authoring.node("slow", stuck.run)

    @slow.before_node
    async def note(ctx):
        entered.append(ctx.correlation_id)

    async with MemoryMesh(slow, max_workers=2) as client:
        most = 2 + MAX_SPARE_THREADS
        for count in range(1, most + 3):
            handle = await client.agent("slow").start("Go.")
            await eventually(
                lambda n=count: (len(entered), len(stuck.threads)) == (n, min(n, most))
            )
            await handle.cancel()
            await fault_of(handle)
        last = await client.agent("slow").start("Go.")
        stuck.released.set()
        assert await output_of(last) == "Done."
    assert len(stuck.threads) == most + 1


async def test_function_can_use_every_slot_of_its_worker(scripted, run, results):
    together = threading.Barrier(12, timeout=60)
    meet = agent_tool(lambda: together.wait() >= 0, name="meet", parallel=True)
    desk = scripted("desk", [[tool_call("meet")] * 12, "Over."], tools=[meet])
    await run(desk, meet)
    assert results(desk) == ["true"] * 12
