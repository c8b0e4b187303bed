"""What is refused before it reaches a route."""

import asyncio
import json

import httpx2
import pytest
from mcp.types import JSONRPCError
from starlette.applications import Starlette
from starlette.routing import Mount

from calfkit.server import Caller, create_app
from calfkit.testing import MemoryMesh
from calfkit_server import limits
from calfkit_server.limits import MAX_BODY_BYTES
from harness.served import Server, authenticate, listening
from harness.waiting import eventually

START = "/api/agents/desk/runs"
JSON = {"Content-Type": "application/json"}


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


async def test_only_its_own_names_are_served(client):
    async with Server(client, allowed_hosts=[" HTTPS://Desk.Example.com:8443/ "]) as served:
        for host in "localhost:1", "LOCALHOST.", "[::1]:80", "desk.example.com":
            assert (await served["ada"].get("/api/me", headers={"Host": host})).status_code == 200
        for host in "evil.test", "localhost.evil.test", "evil.test@localhost", "localhost/x", "[":
            for path in "/api/me", "/openapi.json":
                reply = await served["ada"].get(path, headers={"Host": host})
                assert refusal(reply) == (421, "unknown_host")


async def test_only_its_own_pages_and_those_allowed_may_call_it(client, shop):
    async with Server(client, allowed_origins=["https://Shop.example.com:443/"]) as served:

        def post(**headers):
            return served["ada"].post(START, json={"prompt": "track it"}, headers=headers)

        for origin in "https://evil.test", "null", "http://127.0.0.1:1", "http://shop.example.com":
            assert refusal(await post(origin=origin)) == (403, "foreign_origin")
        assert refusal(await post(**{"sec-fetch-site": "same-site"})) == (403, "foreign_origin")
        assert shop.model.requests == []

        assert (await post(origin=served.url)).status_code == 202
        allowed = await post(origin="https://shop.example.com")
        assert allowed.status_code == 202
        assert allowed.headers["access-control-allow-origin"] == "https://shop.example.com"


async def test_a_bad_body_is_refused_with_its_cause(served, shop):
    async def too_much():
        for _ in range(MAX_BODY_BYTES // 2**20):
            yield b" " * 2**20
        yield b" "

    for body, headers, expected in [
        (b'{"prompt": "x"}', {"Content-Type": "text/plain"}, (415, "not_json")),
        (b'{"prompt": ', JSON, (400, "malformed")),
        (b'{"prompt": "\\ud800"}', JSON, (400, "malformed")),
        (b'{"prompt": "\xff"}', JSON, (400, "malformed")),
        (b"[" * 70 + b"]" * 70, JSON, (400, "too_deep")),
        (b"[" * 500_000, JSON, (400, "too_deep")),
        (b"[" + b"0," * 2_000_000 + b"0]", JSON, (413, "too_large")),
        (too_much(), JSON, (413, "too_large")),
        (b'{"prompt": "x", "deps": {"customer": 1}}', JSON, (422, "invalid")),
        (b'{"prompt": "x", "id": "a\\nb"}', JSON, (422, "invalid")),
        (b'{"prompt": []}', JSON, (422, "invalid")),
        (b'{"prompt": [{"media_type": "image/png", "data": "?"}]}', JSON, (422, "invalid")),
    ]:
        assert refusal(await served["ada"].post(START, content=body, headers=headers)) == expected
    assert shop.model.requests == []


async def test_a_login_that_reads_the_body_is_within_the_limit_too(client):
    async def by_signature(request):
        return Caller("ada") if b"signed" in await request.body() else None

    async def too_much():
        for _ in range(MAX_BODY_BYTES // 2**20 + 1):
            yield b" " * 2**20

    async with Server(client, authenticate=by_signature) as served:
        assert (await served.start("", "signed", wait=True))["output"] == "You said: signed"
        assert refusal(await served[""].post(START, content=too_much())) == (413, "too_large")


async def test_one_login_cannot_fill_the_memory_with_requests_that_wait(client, shop, monkeypatch):
    monkeypatch.setattr(limits, "MAX_HELD_BYTES_PER_CALLER", 3000)
    body = {"prompt": "x" * 2000}
    async with Server(client) as served:
        waiting = asyncio.create_task(served.start("ada", "hold " + "x" * 2000, wait=True))
        await eventually(lambda: shop.calls)
        assert refusal(await served["ada"].post(START, json=body)) == (429, "too_much_at_once")
        assert (await served["bob"].post(START, json=body)).status_code == 202
        shop.release.set()
        await waiting
        assert (await served["ada"].post(START, json=body)).status_code == 202


async def test_an_error_in_making_deps_is_not_told_to_the_caller(shop):
    def make_deps():
        raise ValueError("The secret-vault is shut.")

    async with MemoryMesh(*shop.nodes, deps_factory=make_deps) as client:
        app = create_app(client, authenticate=authenticate)
        async with listening(app) as url, Server.at(url) as served:
            reply = await served["ada"].post(START, json={"prompt": "Hello."})
    assert (reply.status_code, "secret" in reply.text) == (500, False)


async def test_a_body_as_windows_saves_it_is_read(served):
    body = json.dumps({"prompt": "Grüße", "wait": True}, indent=2, ensure_ascii=False)
    reply = await served["ada"].post(
        START,
        content=body.replace("\n", "\r\n").encode("utf-8-sig"),
        headers={"Content-Type": "Application/JSON; charset=UTF-8"},
    )
    assert reply.json()["output"] == "You said: Grüße"


async def test_it_serves_and_guards_when_mounted_in_another_app(client):
    app = Starlette(routes=[Mount("/desk", create_app(client, authenticate=authenticate))])
    async with listening(app) as url, httpx2.AsyncClient(trust_env=False) as http:
        body = {"prompt": "Hello.", "wait": True}
        assert (await http.post(f"{url}/desk{START}", json=body)).status_code == 401
        assert (await http.get(f"{url}/desk/openapi.json")).status_code == 200
        login = {"Authorization": "Bearer ada"}
        reply = await http.post(f"{url}/desk{START}", json=body, headers=login)
    assert reply.json()["output"] == "You said: Hello."


@pytest.mark.parametrize("given", [True, "ada", {"id": "ada"}])
async def test_a_login_that_is_no_caller_lets_nobody_in(client, given):
    async def careless(request):
        return given

    async with Server(client, authenticate=careless) as served:
        assert (await served["ada"].get("/api/agents")).status_code == 500


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"id": ""}, "id is a string"),
        ({"id": 7}, "id is a string"),
        ({"agents": "desk"}, "list of names"),
        ({"operator": "false"}, "True or False"),
        ({"deps": {"at": object()}}, "JSON"),
    ],
)
def test_a_caller_that_could_be_misread_is_refused(fields, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Caller(**{"id": "ada"} | fields)


@pytest.mark.parametrize(
    "sites",
    [
        {"allowed_hosts": "desk.example.com"},
        {"allowed_hosts": ["*"]},
        {"allowed_origins": ["*"]},
        {"allowed_origins": ["shop.example.com"]},
    ],
)
async def test_a_list_of_sites_that_could_be_misread_is_refused(client, sites):
    with pytest.raises((TypeError, ValueError), match="example"):
        create_app(client, authenticate=authenticate, **sites)


async def test_what_is_refused_at_mcp_is_refused_in_json_rpc(served):
    ada = served["ada"]
    for reply, status, code, cause in [
        (await served["wrong"].post("/mcp", json={}), 401, -32600, "unauthorized"),
        (await ada.post("/mcp/", json={}, headers={"Host": "a.test"}), 421, -32600, "unknown_host"),
        (await ada.post("/mcp", content=b"{", headers=JSON), 400, -32700, "malformed"),
        (await ada.delete("/mcp"), 405, -32600, "method_not_allowed"),
    ]:
        error = JSONRPCError.model_validate_json(reply.content).error
        assert (reply.status_code, error.code, error.data) == (status, code, {"code": cause})
