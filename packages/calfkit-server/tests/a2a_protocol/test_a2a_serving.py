"""The card's address, what is refused, and a server without the extra."""

import subprocess
import sys

import pytest
from a2a import types
from a2a.utils import errors
from fastapi import FastAPI

from calfkit.server import create_app
from calfkit_server import limits
from calfkit_server.protocols.a2a import routes
from calfkit_server.service.access import Access
from harness.served import authenticate, listening
from harness.web.a2a_caller import A2ACaller, state_of

CARD = ".well-known/agent-card.json"
MESSAGE = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "hold it"}]}


async def rpc(http, method, params, url="/a2a/desk"):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return await http.post(url, json=body, headers={"A2A-Version": "1.0"})


def behind_proxy(app, prefix):
    """What uvicorn does with `--root-path` and `X-Forwarded-Proto`."""

    async def proxied(scope, receive, send):
        if scope["type"] == "http":
            scope |= {"root_path": prefix, "path": prefix + scope["path"], "scheme": "https"}
        await app(scope, receive, send)

    return proxied


@pytest.mark.parametrize(("proxy", "mount"), [("", "/my mesh"), ("/edge", ""), ("/edge", "/mesh")])
async def test_card_has_the_address_that_its_reader_must_use(client, served, proxy, mount):
    outer = FastAPI()
    outer.mount(mount, create_app(client, authenticate=authenticate))
    async with listening(behind_proxy(outer, proxy) if proxy else outer) as url:
        card = (await served["ada"].get(f"{url}{mount}/a2a/desk/{CARD}?x=1")).json()
    base = url.replace("http", "https") if proxy else url
    expected = f"{base}{proxy}{mount}/a2a/desk".replace(" ", "%20")
    assert {card["url"], *(each["url"] for each in card["supportedInterfaces"])} == {expected}
    assert card["description"] == "Answers customers."


async def test_what_cannot_be_honoured_is_refused_and_starts_nothing(served, shop, subtests):
    ada = await A2ACaller.of(served, "ada")
    push = {"task_push_notification_config": {"url": f"{served.url}/hook"}}
    for error, parts, fields in (
        (errors.PushNotificationNotSupportedError, ["Hi."], {"configuration": push}),
        (errors.ContentTypeNotSupportedError, [types.Part(url=f"{served.url}/a.png")], {}),
        (
            errors.ContentTypeNotSupportedError,
            ["Hi."],
            {"configuration": {"accepted_output_modes": ["audio/wav"]}},
        ),
        (errors.InvalidParamsError, [], {}),
        (errors.InvalidParamsError, [types.Part()], {}),
        (errors.InvalidParamsError, [types.Part(raw=b"")], {}),
        (errors.InvalidParamsError, [types.Part(raw=b"x", media_type="png")], {}),
        (errors.InvalidParamsError, [{"order": 2**53 + 1}], {}),
        (errors.InvalidParamsError, ["Hi."], {"role": types.Role.ROLE_AGENT}),
        (errors.InvalidParamsError, ["Hi."], {"message_id": ""}),
        (errors.InvalidParamsError, ["Hi."], {"context_id": "c" * 201}),
        (errors.TaskNotFoundError, ["Hi."], {"task_id": "\0" * 5000}),
    ):
        with subtests.test(f"{parts} {fields}"[:200]):
            with pytest.raises(error):
                await ada.send(*parts, **fields)
            with pytest.raises(error):
                await anext(ada.stream(*parts, **fields))
    for method, params, code in (
        ("CreateTaskPushNotificationConfig", {"taskId": "t", "url": served.url}, -32003),
        ("GetTaskPushNotificationConfig", {"taskId": "t", "id": "c"}, -32003),
        ("ListTaskPushNotificationConfigs", {"taskId": "t"}, -32003),
        ("DeleteTaskPushNotificationConfig", {"taskId": "t", "id": "c"}, -32003),
        ("GetExtendedAgentCard", {}, -32004),
        ("SendMessage", {"message": MESSAGE, "tenant": "other"}, -32602),
        ("SendMessage", {"message": 7}, -32602),
        ("Dance", {}, -32601),
    ):
        assert (await rpc(served["ada"], method, params)).json()["error"]["code"] == code
    assert shop.model.requests == []


async def test_outage_is_a_503_and_no_error_shows_its_own_words(served, monkeypatch):
    for error, status in (TimeoutError("secret-broker"), 503), (KeyError("secret-key"), 500):

        async def fail(*args, error=error, **options):
            raise error

        monkeypatch.setattr(Access, "start", fail)
        for method in "SendMessage", "SendStreamingMessage":
            reply = await rpc(served["ada"], method, {"message": MESSAGE})
            assert (reply.status_code, reply.json()["error"]["code"]) == (status, -32603)
            assert ("retry-after" in reply.headers) == (status == 503)
            assert "secret" not in reply.text


async def test_waiting_requests_count_as_streams(served, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STREAMS_PER_CALLER", 1)
    ada = await A2ACaller.of(served, "ada")
    updates = ada.stream("hold it")
    assert state_of((await anext(updates)).task) == "working"
    for method in "SendMessage", "SendStreamingMessage":
        assert (await rpc(served["ada"], method, {"message": MESSAGE})).status_code == 429
    assert len((await ada.listed(1)).tasks) == 1
    await updates.aclose()


async def test_without_the_extra_the_routes_say_how_to_install_it(served, monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "a2a"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "a2a", None)
    routes._load_sdk.cache_clear()
    for reply in await served["ada"].get(f"/a2a/desk/{CARD}"), await rpc(served["ada"], "x", {}):
        assert reply.status_code == 501
        assert "calfkit[a2a]" in reply.json()["error"]["message"]


def test_server_is_made_without_the_sdk():
    program = (
        "import sys; sys.modules['a2a'] = sys.modules['google.protobuf'] = None\n"
        "from calfkit import Client; from calfkit.server import create_app\n"
        "create_app(Client.connect(), authenticate=print)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
