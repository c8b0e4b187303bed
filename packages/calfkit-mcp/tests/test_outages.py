"""Servers that die, forget, refuse or never start."""

import asyncio
import sys

import psutil
import pytest

from calfkit import FaultTypes, NodeFaultError, StatelessAgent, Worker, surface_to_model
from calfkit.mcp import MCPToolboxNode, StdioServerParameters, StreamableHttpParameters
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from harness import eventually
from harness.toolboxes import KINDS, Server, hosting


async def fault_of(work):
    with pytest.raises(NodeFaultError) as caught:
        await work
    return caught.value.report


async def failed_start(parameters):
    with pytest.raises(ConnectionError, match="The MCP server of 'box'") as caught:
        async with hosting(parameters):
            pass
    return str(caught.value)


@pytest.mark.parametrize("own_server", KINDS, indirect=True)
async def test_exit_in_a_call_faults_it_and_the_toolbox_is_unlisted_until_it_is_back(own_server):
    server = own_server
    # With this timeout, only noticing the exit can end the call.
    async with hosting(server.parameters(timeout=3600)) as box:
        server.set(exit="Not yet.")
        report = await fault_of(box.call("crash"))
        assert (report.error_type, report.retryable) == (FaultTypes.DELIVERY_INTERRUPTED, False)
        await eventually(box.is_unlisted)
        assert await box.offered() == {}
        server.set()
        await server.restart()
        await eventually(box.is_listed)
        assert await box.call("echo", text="back") == "back"
    assert server.events.count("called crash") == 1


@pytest.mark.parametrize("own_server", KINDS, indirect=True)
async def test_exit_between_calls_is_noticed(own_server, caplog):
    async with hosting(own_server.parameters()) as box:
        await box.call("echo", text="up")
        own_server.set(exit="Not yet.")
        own_server.kill()
        await eventually(box.is_unlisted, timeout=25)  # Sooner than the regular check.
    assert "The MCP server of 'box' is down." in caplog.text


@pytest.mark.parametrize("own_server", ["stdio-2"], indirect=True)
async def test_worker_is_live_but_not_ready_while_the_server_is_down(own_server):
    toolbox = MCPToolboxNode("box", own_server.parameters())
    async with MemoryMesh() as client, Worker(client, [toolbox]) as worker:
        assert worker.health().ready
        own_server.set(exit="Not yet.")
        own_server.kill()
        [problem] = await eventually(lambda: worker.health().problems)
        assert problem.startswith("The MCP server of 'box' is down.")
        assert (worker.health().live, worker.health().ready) == (True, False)
        own_server.set()
        await eventually(lambda: worker.health().ready)


@pytest.mark.parametrize("server", ["stdio-1"], indirect=True)
async def test_model_can_try_again_straight_after_an_exit(server):
    toolbox = MCPToolboxNode("box", server.parameters())
    model = ScriptedModel([tool_call("box__crash"), tool_call("box__echo", text="back"), "Done."])
    agent = StatelessAgent(
        "agent", model_client=model, tools=[toolbox], on_tool_error=surface_to_model()
    )
    async with MemoryMesh(toolbox, agent) as client:
        await client.agent("agent").execute("Go.", timeout=60)
    first, second = (request.messages[-1].content for request in model.requests[1:])
    assert "went away during 'crash'" in first
    assert second == "back"


@pytest.mark.parametrize("server", ["http-1"], indirect=True)
async def test_forgotten_session_faults_one_call_and_spares_those_in_flight(server):
    async def call_on_a_forgotten_session():
        server.reset()
        await box.call("forget")
        try:
            await box.call("echo", text="lost")
        except NodeFaultError as error:
            return error.report

    async with hosting(server.parameters()) as box:
        in_flight = await box.start("wait")
        await eventually(lambda: "called wait" in server.events)
        # If a routine check is the first to find out, the call gets a new session and works.
        report = await eventually(call_on_a_forgotten_session)
        assert (report.error_type, report.retryable) == (FaultTypes.DELIVERY_FAILED, True)
        assert "forgotten the session" in report.message
        assert await box.call("echo", text="next") == "next"
        server.set(released=True)
        assert (await in_flight.result(timeout=30)).output == "wait"
    assert server.events.count("called echo") == 1


async def test_call_that_finds_the_server_down_is_told_so_without_waiting_for_its_timeout(server):
    refused = []

    async def once_it_is_down(request):
        server.set(status=503)
        refused.append(await fault_of(box.call("echo", text="first")))
        await eventually(box.is_unlisted)
        return tool_call("box__echo", text="second")

    toolbox = MCPToolboxNode("box", server.parameters())
    late = StatelessAgent("late", model_client=ScriptedModel([once_it_is_down]), tools=[toolbox])
    async with hosting(server.parameters(timeout=3600), late) as box:
        report = await fault_of(box.client.agent("late").execute("Go.", timeout=60))
    assert (report.error_type, report.retryable) == (FaultTypes.DELIVERY_FAILED, True)
    assert "HTTP 503" in refused[0].message
    assert "HTTP 503" in report.message
    assert "called echo" not in server.events


async def test_pauses_between_attempts_grow(tmp_path):
    attempts = tmp_path / "attempts"
    with Server("stdio-1", tmp_path) as server:
        real = server.parameters()
        script = f'echo >> {attempts}; [ -e {tmp_path}/down ] || exec "$@"'
        wrapped = StdioServerParameters("sh", ["-c", script, "sh", real.command, *real.args])
        async with hosting(wrapped):
            (tmp_path / "down").touch()
            killed = asyncio.get_running_loop().time()
            server.kill()
            await eventually(lambda: attempts.read_text().count("\n") > 4)
            # A busy machine can only make it longer.
            assert asyncio.get_running_loop().time() - killed >= 0.1 + 0.2 + 0.4 + 0.8


async def test_missing_program_stops_the_start(tmp_path):
    message = await failed_start(StdioServerParameters(command=tmp_path / "absent"))
    assert "No such file" in message
    assert "absent" in message


async def test_whole_command_line_as_the_command_is_explained():
    assert "args=[...]" in await failed_start(StdioServerParameters(command="absent --stdio"))


async def test_program_that_exits_at_once_is_quoted():
    script = "import sys; print('x' * 200_000, file=sys.stderr); sys.exit('\\x1b[2JSet DB_URL.')"
    message = await failed_start(StdioServerParameters(sys.executable, ["-c", script]))
    assert "Set DB_URL." in message
    assert message.isprintable()
    assert len(message) < 2000


async def test_server_that_is_not_listening_stops_the_start(tmp_path):
    with Server("http-2", tmp_path) as server:
        message = await failed_start(server.parameters())
    assert f"127.0.0.1:{server.port}" in message
    assert "connection" in message


async def test_server_that_never_answers_stops_the_start():
    async def say_nothing(reader, writer):
        await reader.read()
        writer.close()

    async with await asyncio.start_server(say_nothing, "127.0.0.1", 0) as silent:
        url = f"http://127.0.0.1:{silent.sockets[0].getsockname()[1]}/mcp"
        assert "did not answer in time" in await failed_start(
            StreamableHttpParameters(url, timeout=0.2)
        )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"status": 401}, "HTTP 401"), ({"listing": "loops"}, "never ends")],
)
async def test_refusal_stops_the_start(server, settings, reason):
    server.set(**settings)
    assert reason in await failed_start(server.parameters())


@pytest.mark.parametrize("server", ["stdio-1"], indirect=True)
async def test_endless_pages_stop_the_start_and_the_program(server):
    server.set(listing="endless")
    assert "limit of 1000 pages" in await failed_start(server.parameters())
    assert not any(map(psutil.pid_exists, server.pids))


async def test_stopping_a_worker_that_is_still_connecting_ends_the_program(tmp_path):
    noted = tmp_path / "pid"
    mute = StdioServerParameters("sh", ["-c", f"echo $$ > {noted}; exec sleep 600"])
    async with MemoryMesh() as client:
        worker = Worker(client, [MCPToolboxNode("box", mute)])
        starting = asyncio.create_task(worker.start())
        pid = int(await eventually(lambda: noted.exists() and noted.read_text()))
        await worker.stop()
        await starting
    assert not psutil.pid_exists(pid)
