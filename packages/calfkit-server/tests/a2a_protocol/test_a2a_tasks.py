"""Tasks, through a2a-sdk's client."""

import asyncio
import json

import pytest
from a2a.client import A2AClientError
from a2a.types import Part, TaskState
from a2a.utils import errors
from google.protobuf.json_format import MessageToDict

from calfkit import Agent
from calfkit.models import FilePart
from calfkit.testing import MemoryMesh, ScriptedModel
from calfkit_client.client import connection_of
from calfkit_core.formats.topics import SERVER_INBOX
from calfkit_server.service import access
from harness.served import Server
from harness.waiting import eventually
from harness.web.a2a_caller import A2ACaller, state_of, text_of

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
versions = pytest.mark.parametrize("version", ["1.0", "0.3"])


@versions
async def test_run_with_a_tool_completes_with_its_answer_and_usage(served, shop, version):
    ada = await A2ACaller.of(served, "ada", version=version)
    task = await ada.send("track it", metadata={"deps": {"customer": "another"}})
    assert (state_of(task), text_of(task)) == ("completed", "It is done.")
    assert task.metadata["usage"]["input_tokens"] > 0
    assert shop.calls == [("track", {"customer": "secret-deps-of-ada"})]
    assert "secret" not in str(task)


@versions
async def test_stream_has_the_text_in_pieces_and_then_the_whole_answer(served, version):
    ada = await A2ACaller.of(served, "ada", version=version)
    first, *pieces, whole, last = [each async for each in ada.stream("track it")]
    assert state_of(first.task) == "working"
    updates = [piece.artifact_update for piece in pieces]
    assert [each.append for each in updates] == [False] + [True] * (len(pieces) - 1)
    assert "".join(u.artifact.parts[0].text for u in updates) == "One moment.\n\nIt is done."
    assert (whole.artifact_update.append, whole.artifact_update.last_chunk) == (False, True)
    assert whole.artifact_update.artifact.parts[0].text == "It is done."
    assert state_of(last.status_update) == "completed"


@versions
async def test_odd_line_breaks_in_streamed_text_stay_text(served, version):
    ada = await A2ACaller.of(served, "ada", version=version)
    text = "a\u2028b\x85c\r\n\ndata: é"
    *_, whole, _ = [each async for each in ada.stream(text)]
    assert whole.artifact_update.artifact.parts[0].text == f"You said: {text}"


async def test_context_is_a_conversation_of_its_caller_alone(served, replica, shop):
    first = await (await A2ACaller.of(served, "ada")).send("I am Ada.")
    ada = await A2ACaller.of(replica, "ada")
    await ada.send("Who?", context_id=first.context_id)
    await (await A2ACaller.of(served, "bob")).send("Who?", context_id=first.context_id)
    await ada.send("Who?")
    assert [len(request.messages) for request in shop.model.requests] == [1, 3, 1, 1]


async def test_repeated_message_joins_the_first_run_at_any_replica(served, replica, shop):
    here, there = await A2ACaller.of(served, "ada"), await A2ACaller.of(replica, "ada")
    parts = "track it", dict.fromkeys("zyxwvutsr", 7)
    tasks = await asyncio.gather(*(each.send(*parts, message_id="m") for each in (here, there)))
    tasks.append(await there.send(*parts, message_id="m"))
    assert len({(task.id, task.context_id, text_of(task)) for task in tasks}) == 1
    assert len(shop.calls) == 1
    with pytest.raises(errors.InvalidParamsError, match="another request"):
        await here.send("Something else.", message_id="m")


async def test_one_message_id_serves_other_agents_and_contexts(served):
    desk, labeller = [await A2ACaller.of(served, "ada", name) for name in ("desk", "labeller")]
    tasks = [await agent.send("Hi.", message_id="1") for agent in (desk, labeller)]
    tasks.append(await desk.send("Hi.", message_id="1", context_id="other"))
    assert len({task.id for task in tasks}) == 3


@versions
async def test_task_is_followed_at_another_replica_once_its_own_has_stopped(
    served, replica, shop, version
):
    task = await (await A2ACaller.of(served, "ada", version=version)).start("hold it")
    await served.stop()
    ada = await A2ACaller.of(replica, "ada", version=version)
    assert state_of(task) == state_of(await ada.get(task)) == "working"
    updates = ada.subscribe(task)
    assert (await anext(updates)).task.id == task.id
    shop.release.set()
    *_, last = [each async for each in updates]
    assert state_of(last.status_update) == "completed"
    assert text_of(await ada.get(task)) == "It is done."
    with pytest.raises(errors.UnsupportedOperationError):
        await anext(ada.subscribe(task))


async def test_cancel_at_one_replica_ends_the_wait_at_another(served, replica, shop):
    here, there = await A2ACaller.of(served, "ada"), await A2ACaller.of(replica, "ada")
    waiting = asyncio.create_task(here.send("hold it"))
    await eventually(lambda: shop.calls)
    [task] = (await there.listed(1)).tasks
    for ended in await there.cancel(task), await waiting, await here.cancel(task):
        assert state_of(ended) == "canceled"
    with pytest.raises(errors.TaskNotCancelableError):
        await there.cancel(await here.send("Hi."))


async def test_client_that_leaves_does_not_cancel_its_run(served, shop):
    ada = await A2ACaller.of(served, "ada")
    waiting = asyncio.create_task(ada.send("hold it", message_id="m"))
    await eventually(lambda: shop.calls)
    waiting.cancel()
    await asyncio.wait([waiting])
    shop.release.set()
    assert text_of(await ada.send("hold it", message_id="m")) == "It is done."
    assert len(shop.calls) == 1


async def test_task_is_unknown_to_other_callers_and_at_other_agents(served):
    ada = await A2ACaller.of(served, "ada")
    task = await ada.start("hold it")
    await ada.listed(1)
    for other in await A2ACaller.of(served, "bob"), await A2ACaller.of(served, "ada", "labeller"):
        asking = other.get(task), other.cancel(task), other.send("allow", task_id=task.id)
        for attempt in *asking, anext(other.subscribe(task)):
            with pytest.raises(errors.TaskNotFoundError):
                await attempt
        assert not (await other.list()).tasks
    assert state_of(await (await A2ACaller.of(served, "olga")).get(task)) == "working"


async def test_list_is_by_last_change_in_pages_and_takes_filters(
    served, replica, shop, monkeypatch
):
    monkeypatch.setattr(access, "_RUNS_AT_ONCE", 2)
    ada, there = await A2ACaller.of(served, "ada"), await A2ACaller.of(replica, "ada")
    held = await ada.start("hold it")
    failed, done = await ada.send("collect it"), await ada.send("Hi.", context_id="c")
    assert (await ada.listed(1, status=TaskState.TASK_STATE_WORKING)).tasks[0].id == held.id
    shop.release.set()
    await ada.listed(2, status=TaskState.TASK_STATE_COMPLETED)
    first = await ada.list(page_size=2)
    second = await there.list(page_size=2, page_token=first.next_page_token)
    assert [t.id for t in [*first.tasks, *second.tasks]] == [held.id, done.id, failed.id]
    assert (first.total_size, second.next_page_token) == (3, "")
    assert not first.tasks[0].artifacts
    [whole] = (await ada.list(context_id="c", include_artifacts=True)).tasks
    assert text_of(whole) == "You said: Hi."
    recent = await ada.list(status_timestamp_after=first.tasks[1].status.timestamp)
    assert [task.id for task in recent.tasks] == [held.id, done.id]
    for wrong in {"page_token": "made-up"}, {"page_size": 101}, {"context_id": "\n"}:
        with pytest.raises(errors.InvalidParamsError):
            await ada.list(**wrong)


async def test_fault_is_a_failed_task_whose_words_only_an_operator_reads(served):
    task = await (await A2ACaller.of(served, "ada")).send("collect it")
    assert (state_of(task), task.status.message.parts[0].text) == ("failed", "The run failed.")
    assert task.metadata["error_type"].startswith("calf.")
    assert "secret-carrier" in str(await (await A2ACaller.of(served, "olga")).get(task))


@versions
async def test_typed_output_is_a_data_part(served, version):
    task = await (await A2ACaller.of(served, "ada", "labeller", version)).send("Late!")
    assert MessageToDict(task.artifacts[0].parts[0].data) == {"topic": "refunds", "urgency": 7}


@pytest.mark.parametrize("output", [{"id": 2**53 + 1}, json.loads('{"a":' * 40 + "1" + "}" * 40)])
async def test_output_that_a_data_part_would_spoil_is_json_in_a_text_part(output):
    agent = Agent("desk", model_client=ScriptedModel(["x"]))
    agent.after_node(lambda ctx, _: output)
    async with MemoryMesh(agent) as client, Server(client) as server:
        task = await (await A2ACaller.of(server, "ada")).send("Hi.")
    assert json.loads(text_of(task)) == output


async def test_answer_that_the_broker_has_lost_is_no_empty_success(client, served):
    prompt = "x" * 2_000_000
    task = await (await A2ACaller.of(served, "ada")).send(prompt, message_id="m")
    await served.run_when("ada", task.id, "completed")
    await connection_of(client).transport.delete(SERVER_INBOX)
    async with Server(client) as later:
        task = await (await A2ACaller.of(later, "ada")).get(task)
    assert (state_of(task), task.metadata["error_type"]) == ("completed", "calf.run.answer_gone")
    assert "no longer" in task.status.message.parts[0].text


async def test_data_reaches_the_model_with_its_whole_numbers_whole(served):
    task = await (await A2ACaller.of(served, "ada")).send("See", {"n": [7, 0.5, None], "é": True})
    assert text_of(task) == 'You said: See\n{"n": [7, 0.5, null], "é": true}'


@versions
async def test_files_go_both_ways_as_bytes(version):
    agent = Agent("desk", model_client=ScriptedModel(["x"]))
    agent.after_node(lambda ctx, _: FilePart("image/png", data=PNG))
    async with MemoryMesh(agent) as client, Server(client) as server:
        ada = await A2ACaller.of(server, "ada", version=version)
        task = await ada.send("Look.", Part(raw=PNG, filename="a.png"), context_id="c")
        chat = (await server["ada"].get("/api/agents/desk/conversations/c")).json()
    assert list(task.artifacts[0].parts) == [Part(raw=PNG, media_type="image/png")]
    assert chat["messages"][0]["files"] == ["image/png"]


async def test_reference_to_a_task_of_the_same_context_is_taken(served):
    ada = await A2ACaller.of(served, "ada")
    first = await ada.send("Hi.")
    await ada.listed(1)
    second = await ada.send("More.", context_id=first.context_id, reference_task_ids=[first.id])
    assert state_of(second) == "completed"
    with pytest.raises(errors.UnsupportedOperationError):
        await ada.send("More.", reference_task_ids=[first.id])


async def test_agent_that_is_not_the_callers_has_no_card(served):
    with pytest.raises(A2AClientError, match="404"):
        await A2ACaller.of(served, "bob", "labeller")
