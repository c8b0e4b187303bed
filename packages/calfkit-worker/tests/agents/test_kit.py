"""`MemoryMesh` and `ScriptedModel`."""

import asyncio
import subprocess
import sys

import pytest
from aiokafka.errors import MessageSizeTooLargeError
from pydantic_ai.messages import ToolCallPart

from calfkit import Client, ClientClosedError, NodeFaultError, agent_tool
from calfkit.testing import MemoryMesh, tool_call


async def test_a_mesh_runs_lifecycles_and_leaves_nothing_behind(scripted, add):
    log, before = [], asyncio.all_tasks()

    @add.resource("db")
    async def database(ctx):
        log.append("opened")
        yield
        log.append("closed")

    agent = scripted("maths", [tool_call("add", a=1, b=2), "It is 3."], tools=[add])
    async with MemoryMesh(agent, add) as client:
        assert isinstance(client, Client)
        assert (await client.agent("maths").execute("1 + 2?")).output == "It is 3."
        assert log == ["opened"]
    assert log == ["opened", "closed"]
    assert asyncio.all_tasks() == before
    with pytest.raises(ClientClosedError):
        await client.agent("maths").execute("Again?")


async def test_a_failed_start_raises_and_leaves_nothing_behind(add):
    before = asyncio.all_tasks()
    add.on_startup(lambda ctx: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        async with MemoryMesh(add):
            pass
    assert asyncio.all_tasks() == before


async def test_meshes_are_apart_and_may_serve_the_same_node(scripted, add):
    async with MemoryMesh(scripted("a", []), add) as one, MemoryMesh(add) as two:
        assert list(await one.mesh.get_agents()) == ["a"]
        assert list(await two.mesh.get_agents()) == []
        assert list(await two.mesh.get_tools()) == ["add"]


async def test_a_mesh_takes_the_options_of_a_client(scripted):
    agent = scripted("helper", lambda request: "Hi.")
    async with MemoryMesh(agent, deps_factory=lambda: {"a": 1}, max_message_bytes=5000) as client:
        assert (await client.agent("helper").execute("Go.")).deps == {"a": 1}
        with pytest.raises(MessageSizeTooLargeError):
            await client.agent("helper").execute("x" * 5000)


async def test_a_mesh_warns_of_a_tool_that_it_was_not_given(scripted, add, caplog):
    agent = scripted("maths", [], tools=[add])
    async with MemoryMesh(agent, add):
        assert caplog.messages == []
    async with MemoryMesh(agent):
        assert "'maths' may call 'add', which this mesh does not serve" in caplog.text


@pytest.mark.parametrize("progress", [False, True], ids=["whole", "streamed"])
async def test_a_script_takes_every_kind_of_turn(scripted, run, results, add, progress):
    async def computed(request):
        return tool_call("add", a=request.messages[-1].content, b=10)

    raw = ToolCallPart("add", '{"a": 1, "b": 1}', "call_0")
    script = [["Two sums.", tool_call("add", a=1, b=2), raw], computed, lambda _: " It is\n12. "]
    agent = scripted("maths", script, tools=[add])
    result = await run(agent, add, progress=progress)
    assert (result.output, results(agent)) == (" It is\n12. ", ["3", "2", "12"])
    first_turn = agent.asked[1].messages[1]
    assert (first_turn.content, first_turn.tool_calls[1].id) == ("Two sums.", "call_0")
    assert [len(request.messages) for request in agent.asked] == [1, 4, 6]
    assert result.usage.total_tokens > 0


async def test_a_script_may_be_one_answer(scripted, run):
    assert (await run(scripted("helper", "Hello."))).output == "Hello."


async def test_a_call_may_have_an_argument_called_name(scripted, run, results):
    greet = agent_tool(lambda name: f"Hi, {name}.", name="greet")
    agent = scripted("helper", [tool_call("greet", name="Ada"), "Done."], tools=[greet])
    await run(agent, greet)
    assert results(agent) == ["Hi, Ada."]


@pytest.mark.parametrize("progress", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([TimeoutError("Slow.")], "TimeoutError: Slow."),
        ([""], "script has 1 turn"),
        ([{"a": 1}], "no final_output_type"),
    ],
)
async def test_a_script_that_fails_is_a_fault_that_says_why(
    scripted, run, script, message, progress
):
    with pytest.raises(NodeFaultError, match=message):
        await run(scripted("helper", script), progress=progress)


def test_the_kit_opens_no_connection_and_loads_no_provider():
    program = """
import asyncio, sys
from calfkit import StatelessAgent
from calfkit.testing import MemoryMesh, ScriptedModel

async def main():
    sys.addaudithook(lambda event, args: event == "socket.connect" and print(args))
    async with MemoryMesh(StatelessAgent("a", model_client=ScriptedModel(["Hi."]))) as client:
        print((await client.agent("a").execute("Go.")).output)

asyncio.run(main())
print(*sys.modules.keys() & {"openai", "anthropic", "faststream"})
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["Hi."], "")
