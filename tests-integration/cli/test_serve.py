import asyncio
import signal
import socket
import sys
from contextlib import suppress

import httpx2
import pytest

from calfkit_cli.output.problems import UsageProblem
from calfkit_cli.serve.listening import Address, listen_nearby
from harness.web.operator import Operator, link_in

pytestmark = pytest.mark.xdist_group("cli")

ANY_PORT = "--bind", "127.0.0.1:0"
TOKEN = "3f9c1b7e5a2d4c6f8e0b"
WITHOUT_THE_EXTRA = (
    sys.executable,
    "-c",
    "import sys; sys.modules['calfkit_server'] = None; from calfkit_cli.main import main; main()",
)
APP = """
from fastapi import Request

from calfkit import Client
from calfkit.server import Caller, create_app

async def authenticate(request):
    return Caller("guest")

app = create_app(Client.connect(), authenticate=authenticate)

@app.get("/slow")
async def slow(request: Request):
    print("waiting", flush=True)
    while (await request.receive())["type"] != "http.disconnect":
        pass
    print("the client left", flush=True)
"""


async def test_the_link_logs_an_operator_in_and_an_open_stream_does_not_hold_up_ctrl_c(
    desk, processes
):
    server = desk.spawn(processes, "serve", *ANY_PORT)
    await server.wait_for("Console: ")
    link = link_in(server.output)
    async with Operator(link) as operator, Operator(link, TOKEN) as stranger:
        assert (await stranger.get("/api/me")).status_code == 401
        assert (await operator.read("me"))["operator"]
        run = await operator.do("agents/triage/runs", prompt="refund")
        async with operator.stream("GET", f"/api/runs/{run['id']}/events") as stream:
            with suppress(httpx2.TransportError):
                async for line in stream.aiter_lines():
                    if line == "event: waiting":
                        server.signal(signal.SIGINT)
    assert await server.wait() == 0
    await desk.ck("cancel", run["correlation_id"])
    assert server.output.count(link.partition("#token=")[2]) == 1
    assert "ERROR" not in server.output and "Traceback" not in server.output


async def test_a_given_token_is_not_printed_and_a_missing_broker_is_told_of(shell, processes):
    env = {"CALFKIT_SERVER_TOKEN": f" {TOKEN}\n"}
    server = shell.spawn(processes, "serve", *ANY_PORT, "--allow-host", "desk.test", env=env)
    await server.wait_for("Console: ")
    async with Operator(link_in(server.output), TOKEN) as operator:
        for name, status in ("desk.test", 200), ("other.test", 421):
            assert (await operator.get("/api/me", headers={"Host": name})).status_code == status
    await server.wait_for("ck dev mesh start")
    assert await server.stop() == 0 and TOKEN not in server.output


async def test_an_app_of_your_own_is_served_and_a_stop_is_not_taken_for_a_client_that_left(
    shell, processes
):
    shell.write("web.py", APP)
    server = shell.spawn(processes, "serve", *ANY_PORT, "--app", "web:app")
    await server.wait_for("Serving web:app at ")
    async with Operator(server.output.split()[-1], "any") as guest:
        assert (await guest.read("me"))["id"] == "guest"
        waiting = asyncio.create_task(guest.get("/slow"))
        await server.wait_for("waiting")
        assert await server.stop() == 0
        with pytest.raises(httpx2.TransportError):
            await waiting
    assert server.output.splitlines()[1:] == ["waiting"]
    line = shell.refuses("serve", *ANY_PORT, "--app", "web:authenticate", status=2)
    assert "not an ASGI app" in line


@pytest.mark.parametrize(
    ("token", "advice"),
    [(" ", "is blank"), ("changeme", "guess"), ("ab" * 20, "guess"), (f"Bearer {TOKEN}", "space")],
)
def test_a_weak_token_is_refused_and_not_repeated(shell, token, advice):
    line = shell.refuses("serve", *ANY_PORT, env={"CALFKIT_SERVER_TOKEN": token}, status=2)
    assert advice in line and (token == " " or token not in line)


def test_what_cannot_be_served_is_refused_in_one_line(shell):
    assert "--allow-host" in shell.refuses("serve", "--bind", "0.0.0.0:0", status=2)
    assert "Leave out" in shell.refuses("serve", "--app", "a:b", "--allow-host", "x", status=2)
    for command in ["serve", *ANY_PORT], ["demo", "--console"]:
        assert "server extra" in shell.refuses(*command, program=WITHOUT_THE_EXTRA)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "is taken" in shell.refuses("serve", "--bind", port)
        with listen_nearby(port) as other:
            assert other.getsockname()[1] != port


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("9000", "127.0.0.1:9000"),
        (" HTTP://Localhost:9000/ ", "localhost:9000"),
        ("[::1]", "[::1]:8000"),
        *((bad, None) for bad in ("", ":9000", "a:b", "a:70000", "::1", "a:", "https://a", "²")),
    ],
)
def test_an_address_is_read_or_refused(given, meant):
    if meant:
        assert str(Address.parse(given)) == meant
    else:
        with pytest.raises(UsageProblem, match="host:port"):
            Address.parse(given)
