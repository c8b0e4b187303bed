"""A run's steps as server-sent events."""

import asyncio
import tracemalloc

import pytest

from calfkit import Agent, BackendAgent, Messaging, Worker
from calfkit.events import ToolCall, ToolResult, TurnEnd
from calfkit.exceptions import MeshUnavailableError
from calfkit.models import TextPart
from calfkit.testing import ScriptedModel, tool_call
from calfkit_client.client import connection_of
from calfkit_core.formats.run_events import ToolResultEvent
from calfkit_core.formats.topics import SERVER_INBOX
from calfkit_core.formats.wire import EventMessage
from calfkit_server import limits
from calfkit_server.service import spool
from calfkit_server.service.run import Run
from harness.served import Server
from harness.waiting import eventually


async def until(events, kind):
    seen = [await anext(events)]
    while seen[-1]["type"] != kind:
        seen.append(await anext(events))
    return seen


def steps(events):
    return [event["type"] for event in events if event["type"] != "text"]


def text(events):
    return "".join(event["text"] for event in events if event["type"] == "text")


async def test_a_caller_gets_text_and_steps_and_an_operator_their_contents(served):
    run = await served.start("ada", "track it")
    own = [event async for event in served.events("ada", run["id"])]
    assert steps(own) == ["tool_call", "tool_result", "completed"]
    assert text(own) == "One moment.\n\nIt is done."
    assert "secret" not in str(own)

    whole = {event["type"]: event async for event in served.events("olga", run["id"])}
    assert whole["tool_call"]["args"] == {"order": "secret-order"}
    assert whole["tool_result"]["result"] == "secret-result"


async def test_another_replica_goes_on_after_any_event(served, replica):
    run = await served.start("ada", "track it")
    whole = [event async for event in served.events("ada", run["id"])]
    assert len({event["id"] for event in whole}) == len(whole)
    for number, event in enumerate(whole, 1):
        rest = [each async for each in replica.events("ada", run["id"], event["id"])]
        assert rest == whole[number:]


async def test_a_server_that_was_not_there_has_what_came_while_nobody_listened(
    client, served, shop
):
    run = await served.start("ada", "hold it")
    before = await until(events := served.events("ada", run["id"]), "tool_call")
    await events.aclose()
    await served.stop()
    shop.release.set()

    async def has_ended():
        return (await client.runs.get(run["correlation_id"])).ended_at

    await eventually(has_ended)
    async with Server(client) as later:
        after = [event async for event in later.events("ada", run["id"], before[-1]["id"])]
    assert steps(before + after) == ["tool_call", "tool_result", "completed"]
    assert text(before + after) == "One moment.\n\nIt is done."


async def test_to_its_caller_a_run_that_needs_approval_is_simply_waiting(served, replica):
    run = await served.start("ada", "refund it")
    own, whole = served.events("ada", run["id"]), replica.events("olga", run["id"])
    assert (await until(own, "waiting"))[-1]["approvals"] == []
    assert "secret" not in str(state := await served.run_when("ada", run["id"], "waiting"))
    assert (state["waiting_for"], state["approvals"]) == ([], [])

    [approval] = (await until(whole, "waiting"))[-1]["approvals"]
    assert approval["args"] == {"order": "secret-order", "euros": 80}
    await replica["olga"].post(f"/api/approvals/{approval['id']}", json={"decision": "allow"})
    for events in own, whole:
        assert [event async for event in events][-1]["output"] == "It is done."


async def test_a_consult_is_kept_from_the_caller(client, served):
    expert = Agent("expert", model_client=ScriptedModel(["A secret-opinion."]))
    ask = tool_call("message_agent", name="expert", message="A secret-question?")
    front = Agent("front", model_client=ScriptedModel([ask, "No."]), peers=[Messaging("expert")])
    async with Worker(client, [front, expert]):
        run = await served.start("ada", "May I?", agent="front")
        own = [event async for event in served.events("ada", run["id"])]
        whole = [event async for event in served.events("olga", run["id"])]
    assert (text(own), "secret" in str(own)) == ("No.", False)
    assert "A secret-opinion." in str(whole)


async def test_the_agent_that_a_result_starts_is_not_the_callers_business(client, served):
    front = Agent("front", model_client=ScriptedModel(["Noted."]), publish_topic="noted")
    model = ScriptedModel([RuntimeError("Down."), "A secret-score."])
    scorer = Agent("scorer", model_client=model, subscribe_topics="noted", retry=None)
    async with Worker(client, [front, scorer]):
        run = await served.start("ada", "Hello.", agent="front", wait=True)
        await served.run_when("olga", run["id"], "failed")
        assert (await served["ada"].post(f"/api/runs/{run['id']}/resume")).status_code == 409
        resumed = await served["olga"].post(f"/api/runs/{run['id']}/resume", json={"wait": True})
        assert resumed.json()["output"] == "A secret-score."

        assert (await served.run_when("ada", run["id"], "completed"))["output"] == "Noted."
        assert text([event async for event in served.events("ada", run["id"])]) == "Noted."
        listed = (await served["ada"].get("/api/runs")).json()["runs"]
        assert [each["agent"] for each in listed] == ["front"]


async def test_a_stream_ends_rightly_when_the_inbox_is_deleted(client, served, shop):
    run = await served.start("ada", "hold it")
    before = await until(events := served.events("ada", run["id"]), "tool_call")
    await connection_of(client).transport.delete(SERVER_INBOX)
    shop.release.set()
    after = [event async for event in events]
    assert after[-1]["output"] == "It is done."
    assert text(before + after) == "One moment.\n\nIt is done."
    assert (await served.start("ada", "Hello.", wait=True))["output"] == "You said: Hello."


async def test_the_start_of_an_answer_is_never_given_as_the_answer(client, served):
    prompt = "x" * 2_000_000
    run = await served.start("ada", prompt, id="r1", wait=True)
    assert run["output"] == f"You said: {prompt}"
    assert (await served.run_when("ada", "r1", "completed"))["output"] == run["output"]

    await connection_of(client).transport.delete(SERVER_INBOX)
    async with Server(client) as later:
        assert (await later.run_when("ada", "r1", "completed"))["output"] is None
        [ending] = [event async for event in later.events("ada", "r1")]
    assert ending["error"]["type"] == "calf.run.answer_gone"


async def test_a_reader_that_falls_behind_costs_no_memory_and_misses_nothing(
    client, served, shop, monkeypatch
):
    monkeypatch.setattr(spool, "_BLOCK", 16)
    monkeypatch.setattr(spool, "_KEPT_BYTES", 1_000_000)
    run = await served.start("olga", "hold it")
    await until(events := served.events("olga", run["id"]), "tool_call")

    def result(number):
        where = {"correlation_id": run["id"], "depth": 0, "frame_id": "f", "emitter": "desk"}
        parts = [TextPart("x" * 100_000)]
        event = ToolResultEvent(tool_call_id=str(number), name="n", parts=parts, **where)
        return EventMessage(correlation_id=run["id"], event=event).encode()

    results = list(map(result, range(400)))
    tracemalloc.start()
    try:
        for value in results:
            await connection_of(client).transport.send(SERVER_INBOX, run["id"].encode(), value)
        shop.release.set()
        await served.run_when("olga", run["id"], "completed")
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 10_000_000
    calls = [event.get("call_id") async for event in events]
    assert calls[:400] == list(map(str, range(400)))


@pytest.mark.parametrize("limit", ["MAX_STREAMS_PER_CALLER", "MAX_OPEN_STREAMS"])
async def test_a_stream_too_many_is_refused_and_starts_nothing(served, shop, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 2)
    run = await served.start("ada", "hold it")
    streams = [served.events("ada", run["id"]) for _ in range(2)]
    await asyncio.gather(*(until(events, "tool_call") for events in streams))

    async def status(login):
        body = {"prompt": "track it", "wait": True}
        return (await served[login].post("/api/agents/desk/runs", json=body)).status_code

    assert await status("ada") == 429
    assert "track" not in dict(shop.calls)
    assert await status("bob") == (429 if limit == "MAX_OPEN_STREAMS" else 200)

    async def is_admitted():
        return await status("ada") == 200

    await streams[0].aclose()
    await eventually(is_admitted)
    await streams[1].aclose()


async def test_a_quiet_stream_is_kept_alive(served, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_EVERY", 0.01)
    run = await served.start("ada", "hold it")
    async with served["ada"].stream("GET", f"/api/runs/{run['id']}/events") as reply:
        assert await anext(line async for line in reply.aiter_lines() if line == ":")


async def test_an_event_id_that_is_none_of_ours_is_refused(served):
    run = await served.start("ada", "Hello.")
    reply = await served["ada"].get(f"/api/runs/{run['id']}/events", headers={"Last-Event-ID": "7"})
    assert reply.status_code == 422


class Coder:
    """A backend that runs its own tool."""

    async def start(self): ...

    async def close(self): ...

    async def invoke(self, request):
        yield ToolCall("1", "execute", {"command": "cat secret"}, title="cat secret")
        yield ToolResult("1", "ok", "secret-content")
        yield TurnEnd("I have read it.")


async def test_a_backends_own_call_is_told_once_and_its_content_only_to_an_operator(client, served):
    async with Worker(client, [BackendAgent("coder", backend=Coder())]):
        run = await served.start("ada", "Read it.", agent="coder")
        for login in "ada", "olga":
            events = [event async for event in served.events(login, run["id"])]
            assert [e["type"] for e in events] == ["tool_call", "tool_result", "text", "completed"]
            assert ("secret" in str(events)) == (login == "olga")


async def test_a_wait_that_is_cut_off_is_to_be_repeated_only_with_an_id(served, shop, monkeypatch):
    async def fail(run):
        raise MeshUnavailableError("The broker is away.")

    monkeypatch.setattr(Run, "result", fail)
    url, body = "/api/agents/desk/runs", {"prompt": "Hi", "wait": True}
    assert (await served["ada"].post(url, json=body | {"id": "mine"})).status_code == 503
    reply = await served["ada"].post(url, json=body)
    assert (reply.status_code, reply.json()["error"]["code"]) == (424, "wait_interrupted")
    run = reply.json()["error"]["message"].split("'")[1]
    assert (await served.run_when("ada", run, "completed"))["output"] == "You said: Hi"
