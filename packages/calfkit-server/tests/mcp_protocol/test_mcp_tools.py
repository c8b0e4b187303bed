"""The SDK's own client, on each version, with each agent as a tool."""

import asyncio
import base64
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fastapi import FastAPI
from mcp import MCPError, types

from calfkit import Agent, Worker
from calfkit.exceptions import MeshUnavailableError
from calfkit.models import FilePart, TextPart
from calfkit.server import create_app
from calfkit.testing import MemoryMesh, ScriptedModel
from calfkit_cli.serve import hosting
from calfkit_server import limits
from calfkit_server.service.approvals import ApprovalBoard
from calfkit_server.service.hub import Hub
from harness import eventually
from harness.served import Balancer, Server, authenticate, listening

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
ONLY_2025 = pytest.mark.parametrize("version", ["2025-11-25"])


def text_of(result):
    return result.content[0].text


async def names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def start_holding(client, shop, **arguments):
    """Give the task of a call whose tool is running, and its run's id."""
    steps = []

    async def note(progress, total, message):
        steps.append(message)

    call = client.call_tool("desk", {"prompt": "hold it", **arguments}, progress_callback=note)
    calling = asyncio.create_task(call)
    await eventually(lambda: shop.calls and steps)
    return calling, steps[0].removeprefix("The run is ").removesuffix(".")


async def test_the_tools_are_the_agents_that_a_login_may_call(served, host):
    async with host(served) as ada, host(served, "bob") as bob:
        assert await names(ada) == ["desk", "labeller"]
        [desk] = (await bob.list_tools()).tools
        assert (desk.description, desk.input_schema["required"]) == (
            "Answers customers.",
            ["prompt"],
        )
        for name, arguments in ("labeller", {"prompt": "Hi"}), ("labeller", {}), ("nobody", {}):
            with pytest.raises(MCPError, match="There is no agent") as error:
                await bob.call_tool(name, arguments)
            assert error.value.code == types.INVALID_PARAMS
        assert await names(bob) == ["desk"]


async def test_a_call_is_a_run_whose_steps_are_its_progress(served, replica, shop, host):
    steps = []

    async def note(progress, total, message):
        steps.append((progress, message))

    async with host(Balancer(served, replica)) as ada:
        result = await ada.call_tool("desk", {"prompt": "track it"}, progress_callback=note)
        await eventually(lambda: len(steps) == 3)
        assert not (await ada.call_tool("desk", {"prompt": "track it"})).is_error
    run = result.meta["calfkit/run"]
    assert (text_of(result), result.structured_content) == ("It is done.", None)
    assert [message for _, message in steps] == [
        f"The run is {run['id']}.",
        "desk calls track.",
        "track has answered.",
    ]
    assert steps[0][0] < steps[1][0] < steps[2][0]
    assert shop.calls == [("track", {"customer": "secret-deps-of-ada"})] * 2
    assert (await served.run_when("ada", run["id"], "completed"))["usage"] == run["usage"]
    assert "secret" not in result.model_dump_json()


async def test_typed_outputs_and_files_keep_their_form(host):
    outputs = {
        "object": {"topic": "refunds", "owner": None},
        "number": 7,
        "files": [
            TextPart("Here."),
            FilePart("image/png", data=PNG),
            FilePart("audio/wav", data=b"RIFF"),
            FilePart("application/pdf", data=b"%PDF"),
            FilePart("text/html", uri="https://shop.example.com/terms"),
        ],
    }
    agent = Agent("maker", model_client=ScriptedModel(lambda request: request.messages[-1].content))
    agent.after_node(lambda ctx, output: outputs[output])
    async with MemoryMesh(agent) as client, Server(client) as server, host(server) as ada:
        made = {kind: await ada.call_tool("maker", {"prompt": kind}) for kind in outputs}
    assert made["object"].structured_content == outputs["object"]
    assert (text_of(made["number"]), made["number"].structured_content) == ("7", {"result": 7})
    blocks = made["files"].content
    assert [block.type for block in blocks] == [
        "text",
        "image",
        "audio",
        "resource",
        "resource_link",
    ]
    assert base64.b64decode(blocks[1].data) == PNG


async def test_a_conversation_and_files_reach_the_agent(served, client, shop, host):
    photo = {"media_type": "image/png", "data": base64.b64encode(PNG).decode()}
    async with host(served) as ada, host(served, "bob") as bob:
        await ada.call_tool("desk", {"prompt": "Look.", "conversation": "one", "files": [photo]})
        await ada.call_tool("desk", {"prompt": "Again.", "conversation": "one", "id": ""})
        await bob.call_tool("desk", {"prompt": "And I?", "conversation": "one"})
    assert [len(request.messages) for request in shop.model.requests] == [1, 3, 1]
    assert "image/png" in (await served["ada"].get("/api/agents/desk/conversations/one")).text


async def test_bad_arguments_and_a_failed_run_are_results_that_a_model_can_read(served, host):
    async with host(served) as ada:
        await ada.call_tool("desk", {"prompt": "Hi", "id": "one"})
        for why, arguments in {
            "prompt: Field required": {},
            "prompt: Input should be a valid string": {"prompt": 7},
            "deps: Extra inputs": {"prompt": "Hi", "deps": {"customer": 1}},
            "not base64": {"prompt": "Hi", "files": [{"media_type": "image/png", "data": "@"}]},
            "used for another request": {"prompt": "Bye", "id": "one"},
            "The run failed.": {"prompt": "collect it"},
        }.items():
            result = await ada.call_tool("desk", arguments)
            assert result.is_error and why in text_of(result)
            assert "secret" not in result.model_dump_json()


async def test_a_cancel_stops_the_run(served, replica, shop, host):
    async with host(Balancer(served, replica)) as ada:
        calling, run = await start_holding(ada, shop)
        calling.cancel()
        await served.run_when("ada", run, "cancelled")


async def test_a_run_with_an_id_outlives_its_call(served, replica, shop, host):
    async with host(served) as ada:
        calling, _ = await start_holding(ada, shop, id="long")
        calling.cancel()
        await asyncio.wait([calling])
        await ada.call_tool("labeller", {"prompt": "Hi"})
    shop.release.set()
    async with host(replica) as ada:
        assert (
            text_of(await ada.call_tool("desk", {"prompt": "hold it", "id": "long"}))
            == "It is done."
        )
    assert len(shop.calls) == 1


@ONLY_2025
async def test_a_call_goes_on_at_another_server_when_its_own_dies(served, replica, shop, host):
    balancer = Balancer(served)
    async with host(balancer) as ada:
        calling, _ = await start_holding(ada, shop)
        balancer.servers = [replica]
        await served.stop()
        shop.release.set()
        assert text_of(await calling) == "It is done."
    assert len(shop.calls) == 1


@pytest.mark.parametrize("version", ["2026-07-28"])
async def test_a_server_that_stops_is_not_taken_for_a_cancel(served, shop, host):
    listener, ready = socket.create_server(("127.0.0.1", 0)), asyncio.Event()
    server = hosting._Server(served.app, ready.set)
    serving = asyncio.create_task(server.serve([listener]))
    await ready.wait()
    async with host(SimpleNamespace(url=f"http://127.0.0.1:{listener.getsockname()[1]}")) as ada:
        calling, run = await start_holding(ada, shop)
        server.stop()
        await serving
        with pytest.raises(MCPError):
            await calling
    shop.release.set()
    await served.run_when("ada", run, "completed")


async def test_a_host_hears_when_its_tools_change(served, client, version, host):
    heard, balancer = asyncio.Queue(), Balancer(served)
    newcomer = Agent("newcomer", model_client=ScriptedModel("Hi."))

    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            heard.put_nowait(message)

    async def change(next_change):
        async with Worker(client, [newcomer]):
            await next_change()
            assert "newcomer" in await names(ada)
        await next_change()
        assert "newcomer" not in await names(ada)

    async with host(balancer, message_handler=hear) as ada:
        assert ada.server_capabilities.tools.list_changed
        if version < "2026":
            await eventually(lambda: "GET" in balancer.answered)
            await change(heard.get)
        else:
            async with ada.listen(tools_list_changed=True, prompts_list_changed=True) as changes:
                assert not changes.honored.prompts_list_changed
                await change(lambda: anext(changes))


@pytest.mark.parametrize("path", ["/agents/mcp", "/agents/mcp/"])
async def test_it_is_served_from_within_another_app(client, host, path):
    outer = FastAPI()
    outer.mount("/agents", create_app(client, authenticate=authenticate))
    async with listening(outer) as url:
        balancer = Balancer(SimpleNamespace(url=url))
        async with host(balancer, path=path) as ada:
            assert text_of(await ada.call_tool("desk", {"prompt": "track it"})) == "It is done."
    assert {request.url.path for request in balancer.requests} == {path}


async def test_an_outage_and_a_stream_too_many_are_errors_that_pass(served, host, monkeypatch):
    async def fail(hub):
        raise MeshUnavailableError("The broker is away.")

    balancer = Balancer(served)
    async with host(balancer) as ada:
        with monkeypatch.context() as patch:
            patch.setattr(Hub, "agents", fail)
            patch.setattr(limits, "MAX_STREAMS_PER_CALLER", 0)
            with pytest.raises(MCPError, match="cannot use its broker"):
                await ada.list_tools()
            with pytest.raises(MCPError, match="open streams"):
                await ada.call_tool("desk", {"prompt": "Hi"})
        assert balancer.answered["POST"][-2:] == [503, 429]
        assert text_of(await ada.call_tool("desk", {"prompt": "Hi"})) == "You said: Hi"


@pytest.mark.parametrize("version", ["2026-07-28"])
async def test_an_outage_after_the_start_does_not_invite_a_second_run(served, host, monkeypatch):
    async def fail(board):
        raise MeshUnavailableError("The broker is away.")

    monkeypatch.setattr(ApprovalBoard, "follow", fail)
    balancer = Balancer(served)
    async with host(balancer) as ada:
        with pytest.raises(MCPError, match="Do not start it again"):
            await ada.call_tool("desk", {"prompt": "Hi"})
    assert 503 not in balancer.answered["POST"]


def test_making_the_app_does_not_import_the_sdk():
    program = (
        "import sys; from calfkit import Client; from calfkit.server import create_app\n"
        "create_app(Client.connect(), authenticate=print)\n"
        "sys.exit(bool({'mcp', 'openai'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
