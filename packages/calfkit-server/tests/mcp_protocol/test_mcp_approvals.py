"""An operator's host is asked about approvals. No state or session reaches another's run."""

import asyncio
import base64
import json

import pytest
from mcp import MCPError, types

from harness import eventually
from harness.served import Balancer

REFUND = "desk", {"prompt": "refund it"}
YES = types.ElicitResult(action="accept", content={"approved": True})
ONLY_2026 = pytest.mark.parametrize("version", ["2026-07-28"])


class Person:
    """Fills in each form with the next of `answers`."""

    def __init__(self, *answers):
        self.forms = []
        self.answers = asyncio.Queue()
        for answer in answers:
            self.answers.put_nowait(answer)

    async def __call__(self, context, form):
        self.forms.append(form)
        return await self.answers.get()


async def decide(server, decision):
    approval = (await server.approval())["id"]
    await server["oscar"].post(f"/api/approvals/{approval}", json={"decision": decision})


async def test_an_operator_approves_in_a_form_at_any_server(served, replica, shop, host):
    olga = Person()
    async with host(Balancer(served, replica), "olga", elicitation_callback=olga) as client:
        calling = asyncio.create_task(client.call_tool(*REFUND))
        approval = (await served.approval())["id"]
        olga.answers.put_nowait(YES)
        assert (await calling).content[0].text == "It is done."
    [form] = olga.forms
    assert form.message == 'May desk call refund with {"order": "secret-order", "euros": 80}?'
    assert form.requested_schema["properties"].keys() == {"approved", "reason"}
    assert shop.calls == [("refund", 80)]
    standing = (await served["oscar"].get(f"/api/approvals/{approval}")).json()
    assert standing["settled"]["by"] == "olga"


async def test_a_no_and_a_declined_form_deny_the_call(served, shop, host):
    no = types.ElicitResult(action="accept", content={"approved": False, "reason": "Too much."})
    olga = Person(types.ElicitResult(action="decline"), no)
    async with host(served, "olga", elicitation_callback=olga) as client:
        for _ in range(2):
            assert (await client.call_tool(*REFUND)).content[0].text == "It was not done."
    assert "Too much." in shop.model.requests[-1].messages[-1].content
    assert shop.calls == []


@pytest.mark.parametrize("who", ["a customer", "a host with no forms", "one who dismisses it"])
async def test_to_anyone_who_does_not_decide_the_run_waits(served, shop, host, who):
    login, person = {
        "a customer": ("ada", Person(YES)),
        "a host with no forms": ("olga", None),
        "one who dismisses it": ("olga", Person(types.ElicitResult(action="cancel"))),
    }[who]
    steps = []

    async def note(progress, total, message):
        steps.append(message)

    async with host(served, login, elicitation_callback=person) as client:
        calling = asyncio.create_task(client.call_tool(*REFUND, progress_callback=note))
        await eventually(lambda: "Waiting for an approval." in steps)
        await eventually(lambda: who != "one who dismisses it" or person.answers.empty())
        assert shop.calls == []
        await decide(served, "allow")
        assert (await calling).content[0].text == "It is done."
    assert len(person.forms if person else []) == (who == "one who dismisses it")
    assert "secret" not in str(steps)


async def test_a_form_that_is_answered_too_late_changes_nothing(served, shop, host):
    olga = Person()
    async with host(served, "olga", elicitation_callback=olga) as client:
        calling = asyncio.create_task(client.call_tool(*REFUND))
        await eventually(lambda: olga.forms)
        await decide(served, "deny")
        olga.answers.put_nowait(YES)
        assert (await calling).content[0].text == "It was not done."
    assert shop.calls == []


@ONLY_2026
async def test_a_request_state_opens_only_its_caller_s_own_run(served, shop, host):
    adas = (await served.start("ada", "refund it"))["id"]
    adas_approval = (await served.approval())["id"]

    async def go_on(login, state, approval, tool="desk"):
        async with host(served, login, elicitation_callback=Person()) as client:
            with pytest.raises(MCPError) as error:
                await client.call_tool(
                    tool, REFUND[1], request_state=state, input_responses={approval: YES}
                )
        return error.value.message

    async with host(served, "olga", elicitation_callback=Person()) as olga:
        paused = await olga.session.call_tool(*REFUND, allow_input_required=True)
        state, [approval] = paused.request_state, paused.input_requests
        for login in "ada", "oscar":
            assert "There is no run" in await go_on(login, state, approval)
        assert "There is no run" in await go_on("olga", state, approval, tool="labeller")
        assert "did not come from this server" in await go_on("olga", state + "x", approval)
        forged = json.dumps({"run": adas, "asked": [adas_approval]})
        assert "Only an operator" in await go_on("ada", forged, adas_approval)
        assert "There is no run" in await go_on("olga", forged, adas_approval)

        again = await olga.session.call_tool(
            *REFUND, request_state=state, allow_input_required=True
        )
        assert again.input_requests.keys() == {approval}
    assert shop.calls == []


async def test_a_session_and_its_events_are_their_caller_s_own(served, shop):
    headers = {"Accept": "application/json, text/event-stream"}

    async def post(login, **message):
        return await served[login].post("/mcp", json={"jsonrpc": "2.0", **message}, headers=headers)

    offer = {
        "protocolVersion": "2025-11-25",
        "capabilities": {"elicitation": {}},
        "clientInfo": {"name": "test", "version": "1"},
    }
    session = (await post("ada", id=1, method="initialize", params=offer)).headers["mcp-session-id"]
    headers |= {"MCP-Protocol-Version": "2025-11-25", "Mcp-Session-Id": session}
    call = {"jsonrpc": "2.0", "id": 2, "method": "tools/call"}
    call["params"] = {"name": "desk", "arguments": REFUND[1]}
    async with served["ada"].stream("POST", "/mcp", json=call, headers=headers) as reply:
        event_id = (await anext(reply.aiter_lines())).removeprefix("id: ")
    approval = (await served.approval())["id"]
    run = json.loads(base64.urlsafe_b64decode(event_id))["run"]
    in_mesh = (await served.run_when("ada", run, "waiting"))["correlation_id"]

    yes = {"id": f"1/{approval}/{run}", "result": {"action": "accept", "content": YES.content}}
    assert (await post("ada", **yes)).status_code == 403
    cancel = {"method": "notifications/cancelled", "params": {"requestId": 2}}
    for login in "bob", "olga":
        assert (await post(login, **cancel)).status_code == 404
        place = json.dumps({"run": in_mesh, "request": 2, "progress_token": None})
        for stolen in event_id, base64.urlsafe_b64encode(place.encode()).decode():
            wanted = {"Accept": "text/event-stream", "Last-Event-ID": stolen}
            assert (await served[login].get("/mcp", headers=wanted)).status_code == 404

    await decide(served, "allow")
    rest = await served["ada"].get("/mcp", headers=headers | {"Last-Event-ID": event_id})
    assert "It is done." in rest.text and "secret" not in rest.text
    again = await post("ada", **call | {"params": {"name": "desk", "arguments": {"prompt": "Hi"}}})
    assert "You said: Hi" in again.text
