"""What is refused before it reaches a route."""

import json

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from calfkit.server import Caller, create_app
from calfkit_server.limits import MAX_BODY_BYTES
from harness.served import Server, authenticate, listening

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
