"""Starting, reading, cancelling and resuming runs."""

import asyncio
import base64
from urllib.parse import quote

import pytest

from calfkit import Agent, FaultTypes, Worker
from calfkit.testing import MemoryMesh, ScriptedModel
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters
from calfkit_core.exceptions import ForbiddenTopicError
from calfkit_server.service import receipts, reports
from calfkit_server.service.receipts import Receipts
from calfkit_worker.testing.transport import MemoryTransport
from harness.served import Server, Shop
from harness.waiting import eventually


async def test_a_run_that_is_waited_for_gives_its_output(served, shop):
    run = await served.start("ada", "track it", wait=True)
    assert (run["status"], run["output"]) == ("completed", "It is done.")
    assert run["usage"]["total_tokens"] > 0
    assert shop.calls == [("track", {"customer": "secret-deps-of-ada"})]


async def test_a_typed_output_is_json(served):
    run = await served.start("ada", "Label this.", agent="labeller", wait=True)
    assert run["output"] == {"topic": "refunds", "urgency": 7}


async def test_another_replica_knows_a_run_at_once_and_has_its_output(served, replica, shop):
    run = await served.start("ada", "hold it")
    assert (await replica["ada"].get(f"/api/runs/{run['id']}")).status_code == 200
    await served.stop()
    shop.release.set()
    assert (await replica.run_when("ada", run["id"], "completed"))["output"] == "It is done."


async def test_a_run_that_no_worker_has_begun_is_known(client, served, replica):
    busy = Agent("busy", model_client=ScriptedModel(lambda _: never.wait()))
    never = asyncio.Event()
    async with Worker(client, [busy], max_workers=1):
        runs = [await served.start("ada", "Hello.", agent="busy") for _ in range(3)]
        for run in runs:
            found = await replica["ada"].get(f"/api/runs/{run['id']}")
            assert found.json()["status"] == "running"
        never.set()


async def test_one_id_at_two_replicas_at_once_runs_once(served, replica, shop):
    starts = [s.start("ada", "track it", id="r1", wait=True) for s in [served, replica] * 4]
    runs = await asyncio.gather(*starts)
    runs.append(await replica.start("ada", "track it", id="r1"))
    assert {(run["id"], run["output"]) for run in runs} == {("r1", "It is done.")}
    assert len(shop.calls) == 1


async def test_a_late_retry_joins_a_run_whose_server_died_as_it_sent_it(shop, monkeypatch):
    write = Receipts.write

    async def all_but_the_last(self, run, receipt):
        if not receipt.is_sent:
            await write(self, run, receipt)

    monkeypatch.setattr(Receipts, "write", all_but_the_last)
    async with (mesh := MemoryMesh(*shop.nodes)) as client, Server(client) as served:
        turn = {"conversation": "c", "wait": True}
        await served.start("ada", "track it", id="r1", **turn)
        await mesh.advance(2 * 24 * 3600)
        await served.start("ada", "Hello.", **turn)  # At this step, the worker forgets the id.
        assert (await served.start("ada", "track it", id="r1", **turn))["output"] == "It is done."
        await served.start("ada", "Goodbye.", **turn)
    assert len(shop.model.requests) == 4


async def test_an_idempotency_key_stands_in_for_the_id(served, shop):
    for _ in range(2):
        reply = await served["ada"].post(
            "/api/agents/desk/runs",
            json={"prompt": "track it", "wait": True},
            headers={"Idempotency-Key": "a/b c"},
        )
        assert reply.json()["output"] == "It is done."
    assert len(shop.calls) == 1
    assert (await served["ada"].get("/api/runs/a%2Fb%20c")).json()["id"] == "a/b c"


@pytest.mark.parametrize("id", [".", "..", "-"])
async def test_an_id_that_no_path_can_hold_is_given_in_the_query(served, id):
    await served.start("ada", "Hello.", id=id, conversation=id, wait=True)
    run = await served["ada"].get("/api/runs/-", params={"id": id})
    chat = await served["ada"].get("/api/agents/desk/conversations/-", params={"id": id})
    assert (run.json()["id"], len(chat.json()["messages"])) == (id, 2)
    assert (await served["ada"].get("/api/runs/-")).status_code == (200 if id == "-" else 404)


async def test_an_id_is_refused_for_another_prompt_or_agent(served, shop):
    await served.start("ada", "Hello.", id="r1", wait=True)
    for agent, prompt in ("desk", "track it"), ("labeller", "Hello."):
        body = {"prompt": prompt, "id": "r1"}
        reply = await served["ada"].post(f"/api/agents/{agent}/runs", json=body)
        assert (reply.status_code, reply.json()["error"]["code"]) == (409, "id_in_use")
    assert shop.calls == []


async def test_two_callers_may_choose_the_same_id(served):
    for login in "ada", "bob", "olga":
        await served.start(login, f"I am {login}.", id="r1", wait=True)
    for login in "ada", "bob", "olga":
        run = await served.run_when(login, "r1", "completed")
        assert run["output"] == f"You said: I am {login}."
        seen = await served["oscar"].get(f"/api/runs/{run['correlation_id']}")
        assert seen.json()["output"] == run["output"]


async def test_a_failure_is_a_200_whose_words_only_an_operator_gets(served):
    run = await served.start("ada", "collect it", wait=True)
    assert run["status"] == "failed"
    assert run["error"] == {"type": "calf.exception", "message": "The run failed.", "report": None}
    assert "secret" not in str(await served.run_when("ada", run["id"], "failed"))
    seen = await served.run_when("olga", run["id"], "failed")
    assert seen["error"]["message"] == "ConnectionError: The secret-carrier is down."


async def test_a_failed_run_is_resumed_and_no_longer_reads_as_failed(served, replica, shop):
    run = await served.start("ada", "collect it", wait=True)
    shop.is_carrier_up = True
    assert (await served["ada"].post(f"/api/runs/{run['id']}/resume")).status_code == 202
    assert (await replica["ada"].get(f"/api/runs/{run['id']}")).json()["status"] != "failed"
    events = [event async for event in replica.events("ada", run["id"])]
    assert (events[-1]["type"], events[-1]["output"]) == ("completed", "It is done.")
    await served.run_when("ada", run["id"], "completed")
    again = await served["ada"].post(f"/api/runs/{run['id']}/resume", json={"wait": True})
    assert (again.status_code, again.json()["error"]["code"]) == (409, "not_resumable")


async def test_a_run_is_cancelled_from_another_replica(served, replica, shop):
    run = await served.start("ada", "refund it")
    await served.approval()
    assert (await replica["ada"].post(f"/api/runs/{run['id']}/cancel")).status_code == 202
    await served.run_when("ada", run["id"], "cancelled")
    assert shop.calls == []


async def test_a_caller_who_leaves_does_not_cancel_the_run(served, shop):
    waiting = asyncio.create_task(served.start("ada", "hold it", id="r1", wait=True))
    await eventually(lambda: shop.calls)
    waiting.cancel()
    await asyncio.wait([waiting])
    shop.release.set()
    await served.run_when("ada", "r1", "completed")


async def test_a_file_reaches_the_model(client, served):
    png = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
    photo = {"media_type": "image/png", "data": base64.encodebytes(png).decode()}
    run = await served.start("olga", ["What is it?", photo], conversation="c", wait=True)
    seen = await served.run_when("oscar", run["id"], "completed")
    history = await client.agent("desk").conversation(seen["conversation"]).history()
    assert history[0].parts[0].content[1].data == png


async def test_an_operator_reads_a_run_that_a_client_started(client, served):
    result = await client.agent("desk").execute("track it", correlation_id="order/7")
    run = await served.run_when("olga", "order%2F7", "completed")
    assert run["output"] == result.output
    kinds = [event["type"] async for event in served.events("olga", "order%2F7")]
    assert kinds == ["tool_call", "tool_result", "text", "completed"]
    assert (await served["ada"].get("/api/runs/order%2F7")).status_code == 404


async def test_agents_appear_and_go(client, served):
    async def names(login):
        return [a["name"] for a in (await served[login].get("/api/agents")).json()["agents"]]

    async with Worker(client, [Agent("new", model_client=ScriptedModel(["Hello."]))]):
        assert await names("ada") == ["desk", "labeller", "new"]
        assert await names("bob") == ["desk"]
    assert await names("ada") == ["desk", "labeller"]
    reply = await served["ada"].post("/api/agents/new/runs", json={"prompt": "Hello."})
    assert reply.status_code == 404


async def test_a_server_that_starts_later_has_an_earlier_answer(client, served):
    run = await served.start("ada", "Hello.", wait=True)
    async with Server(client) as later:
        assert (await later.run_when("ada", run["id"], "completed"))["output"] == run["output"]


async def test_a_login_has_the_same_ids_in_every_release(served):
    run = await served.start("ada", "Hello.", id="r1")
    assert run["correlation_id"] == "wrpxyneih4gkxn6r.r1"


async def test_an_id_that_is_used_again_after_its_week_never_gives_the_earlier_answer(monkeypatch):
    monkeypatch.setattr(receipts, "_KEPT_FOR", 60)
    mesh = MemoryMesh(*Shop().nodes)
    async with mesh as client, Server(client) as server:
        await server.start("ada", "One.", id="same", wait=True)
        await server.run_when("ada", "same", "completed")
        await mesh.advance(120)
        await server.start("ada", "Two.", id="same")
        # The agent happens to remember the id, and so refuses it.
        retried = await server.start("ada", "Two.", id="same", wait=True)
        assert (retried["output"], retried["error"]["type"]) == (None, "calf.run.duplicate")
        assert (await server["ada"].get("/api/runs/same")).json()["output"] is None


async def test_a_request_that_was_refused_never_gets_the_answer_of_the_id_s_first_run(shop):
    async with (mesh := MemoryMesh(*shop.nodes)) as client, Server(client) as server:
        await server.start("ada", "One.", id="same", wait=True)
        await mesh.advance(6 * 24 * 3600)
        body = {"prompt": "Two.", "id": "same"}
        assert (await server["ada"].post("/api/agents/desk/runs", json=body)).status_code == 409
        await mesh.advance(2 * 24 * 3600)
        assert (await server.start("ada", **body, wait=True))["output"] != "You said: One."


async def test_a_request_that_the_agent_remembers_longer_gets_its_first_answer(monkeypatch):
    monkeypatch.setattr(receipts, "_KEPT_FOR", 60)
    mesh = MemoryMesh(*Shop().nodes)
    async with mesh as client, Server(client) as server:
        await server.start("ada", "One.", id="same", wait=True)
        await mesh.advance(120)
        await server.start("ada", "One.", id="same")
        assert (await server.run_when("ada", "same", "completed"))["output"] == "You said: One."


async def test_a_grant_on_callers_inboxes_covers_no_topic_of_the_servers(served, client):
    await served.start("ada", "track it", id="r1", wait=True)
    topics = {topic for topic, _ in connection_of(client).broker.broker.logs}
    assert {"calf.server.inbox", "calf.server.receipts"} <= topics
    assert not any(topic.startswith("calf.inbox.") for topic in topics)


@pytest.mark.parametrize(
    ("prompt", "kept"), [("track it", b"It is done."), ("collect it", b"carrier is down")]
)
async def test_a_reply_that_its_worker_may_not_send_is_an_error_and_is_kept(
    served, client, monkeypatch, caplog, prompt, kept
):
    send = MemoryTransport.send

    async def refuse(self, topic, *args, **options):
        if topic == "calf.server.inbox":
            raise ForbiddenTopicError([topic], "This user may not write to it.")
        return await send(self, topic, *args, **options)

    monkeypatch.setattr(MemoryTransport, "send", refuse)
    monkeypatch.setattr(reports, "_QUIET", 0.05)
    monkeypatch.setattr(reports, "_REPLY_LAG", 0.05)
    run = await served.start("ada", prompt, wait=True)
    fault = FaultTypes.DELIVERY_FAILED if prompt == "track it" else FaultTypes.EXCEPTION
    assert (run["status"], run["error"]["type"]) == ("failed", fault)
    [letter] = await eventually(lambda: read_dead_letters(connection_of(client).transport))
    assert kept in letter.record.value
    assert "'calf.server.inbox'" in caplog.text


async def test_an_id_may_end_as_a_route_does(served):
    for id in "a/events", "a/timeline", "a/timeline/content", "a/timeline/content/b", "a/cancel":
        await served.start("olga", "Hello.", id=id)
        escaped = quote(id, safe="")
        assert (await served.run_when("olga", escaped, "completed"))["id"] == id
        assert [event async for event in served.events("olga", escaped)][-1]["type"] == "completed"
        assert (await served["olga"].post(f"/api/runs/{escaped}")).status_code == 405
