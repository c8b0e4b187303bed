"""Calls, on both SDKs and both transports."""

import asyncio
import json

import psutil
import pytest

from calfkit import FaultTypes, NodeFaultError, Toolboxes, surface_to_model
from calfkit.mcp import MCPToolboxNode
from calfkit.testing import MemoryMesh
from harness import eventually
from harness.toolboxes import KINDS, PIXEL, Caller, hosting

on_every_kind = pytest.mark.parametrize("server", KINDS, indirect=True)
TOOLS = ["echo", "give", "repeat", "refuse", "wait", "crash", "toggle", "forget", "describe"]


@on_every_kind
async def test_tools_of_every_page_are_offered_and_answer_with_their_content(server):
    async with hosting(server.parameters()) as box:
        listed = (await box.client.mesh.get_tools())["box"]
        offered = await box.offered()
        assert [tool.name for tool in listed.tools] == TOOLS
        assert list(offered) == [f"box__{name}" for name in TOOLS]
        assert offered["box__echo"].description == "Say it back."
        assert await box.call("echo", text="blåbær 🫐\nline") == "blåbær 🫐\nline"
        assert await box.call("give", content=[], structuredContent={"a": 1}) == '{"a":1}'
        assert len(await box.call("repeat", count=1_200_000)) == 1_200_000

        image = {"type": "image", "mimeType": "image/png", "data": PIXEL}
        [shown] = (await box.returned("give", content=[image])).content
        assert (shown.media_type, shown.base64) == ("image/png", PIXEL)

        text = {"type": "text", "text": "No such order."}
        failed = await box.returned("give", content=[text], isError=True)
        assert (failed.outcome, failed.content) == ("failed", "No such order.")
    assert not any(map(psutil.pid_exists, [] if server.is_http else server.pids))


@on_every_kind
async def test_tools_come_and_go_as_the_server_announces(server):
    async with hosting(server.parameters()) as box:

        async def has_extra():
            return "box__extra" in await box.offered()

        async def lacks_extra():
            return not await has_extra()

        # Sooner than the regular check would find it.
        await box.call("toggle")
        await eventually(has_extra, timeout=20)
        assert await box.call("extra") == "extra"
        await box.call("toggle")
        await eventually(lacks_extra, timeout=20)


@pytest.mark.parametrize("server", ["stdio-2"], indirect=True)
async def test_tool_that_a_call_adds_is_there_on_the_next_turn(server):
    async with hosting(server.parameters()) as box:
        await box.call("toggle")
        assert "box__extra" in box.model.requests[-1].tools


@on_every_kind
async def test_cancelling_a_run_cancels_its_call_and_no_other(server):
    async with hosting(server.parameters()) as box:
        doomed, spared = await box.start("wait"), await box.start("wait")
        await eventually(lambda: server.events.count("called wait") == 2)
        await doomed.cancel()
        with pytest.raises(NodeFaultError) as caught:
            await doomed.result(timeout=30)
        assert caught.value.report.error_type == FaultTypes.RUN_CANCELLED
        await eventually(lambda: "cancelled" in server.events)
        server.set(released=True)
        assert (await spared.result(timeout=30)).output == "wait"


async def test_slow_call_times_out_and_is_cancelled_at_the_server(shared_servers):
    async def check(server):
        server.reset()
        await server.start()
        async with hosting(server.parameters(timeout=5)) as box:
            with pytest.raises(NodeFaultError, match="did not answer 'wait' in 5 s") as caught:
                await box.call("wait")
            assert caught.value.report.error_type == FaultTypes.DEADLINE_EXCEEDED
            await eventually(lambda: "cancelled" in server.events)
            assert await box.call("echo", text="still here") == "still here"
        assert server.events.count("called wait") == 1
        assert len(server.pids) <= 1

    # Together, so that the timeout is waited out once.
    await asyncio.gather(*map(check, shared_servers.values()))


@pytest.mark.parametrize("server", ["http-2", "http-1"], indirect=True)
async def test_protocol_error_is_a_fault_unless_the_model_can_fix_its_arguments(server):
    async with hosting(server.parameters()) as box:
        told = await box.returned("refuse", code=-32602, message="The date is in the past.")
        assert (told.outcome, told.content) == ("failed", "The date is in the past.")
        with pytest.raises(NodeFaultError, match="'box': MCPError: The disk is full") as caught:
            await box.call("refuse", code=-32603, message="The disk is full.")
        assert caught.value.report.details == {"code": -32603}


async def test_arguments_are_checked_before_the_server_is_called(server):
    async with hosting(server.parameters()) as box:
        assert "text: 7 is not of type 'string'" in await box.call("echo", text=7)
    assert server.events.count("called echo") == 0


async def test_agent_can_show_a_failure_to_its_model(server):
    async with hosting(server.parameters(), on_tool_error=surface_to_model()) as box:
        assert await box.call("refuse", code=1, message="Busy.") == "MCPError: Busy."


async def test_seams_of_the_toolbox_guard_and_rescue_calls(server):
    toolbox, box = MCPToolboxNode("box", server.parameters()), Caller()
    toolbox.before_node(lambda ctx: "Not allowed." if ctx.payload.name == "crash" else None)
    toolbox.on_node_error(lambda ctx, fault: f"Rescued from {fault.message}")
    async with MemoryMesh(toolbox, box.agent) as box.client:
        assert await box.call("crash") == "Not allowed."
        assert await box.call("refuse", code=1, message="this.") == "Rescued from this."


@pytest.mark.parametrize("server", ["stdio-1"], indirect=True)
async def test_program_gets_its_folder_and_only_the_variables_it_is_given(
    server, home, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "for-the-worker-alone")
    async with hosting(server.parameters(env={"LIMIT": 5, "ROOT": home}, cwd="~")) as box:
        seen = json.loads(await box.call("describe"))
    assert seen["cwd"] == str(home.resolve())
    assert (seen["env"]["LIMIT"], seen["env"]["ROOT"]) == ("5", str(home))
    assert "PATH" in seen["env"]
    assert "OPENAI_API_KEY" not in seen["env"]


async def test_toolboxes_with_the_same_tools_are_told_apart(server, shared_servers):
    other = shared_servers["http-1"]
    other.reset()
    await other.start()
    second = MCPToolboxNode("other", other.parameters())
    async with hosting(server.parameters(), second, tools=[Toolboxes(discover=True)]) as box:
        assert {"box__echo", "other__echo"} <= (await box.offered()).keys()
        await box.call("echo", text="hello")
    assert "called echo" in server.events
    assert "called echo" not in other.events
