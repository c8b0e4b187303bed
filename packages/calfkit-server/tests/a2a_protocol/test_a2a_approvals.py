"""An approval is `input-required` to an operator, and nothing to anyone else."""

import json

import pytest
from a2a.types import TaskState
from a2a.utils import errors

from calfkit import Agent, Interactive, Worker, agent_tool
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from harness.served import Server
from harness.web.a2a_caller import A2ACaller, approvals_in, state_of, text_of


@pytest.fixture
async def olga(served):
    return await A2ACaller.of(served, "olga")


def payer(paid, *turns):
    @agent_tool
    async def pay(what: dict) -> str:
        """Pay."""
        paid.append(json.dumps(what))
        return "Paid."

    model = ScriptedModel([*turns, "Done."])
    return MemoryMesh(Agent("desk", model_client=model, tools=[pay], permission=Interactive()), pay)


@pytest.mark.parametrize("version", ["1.0", "0.3"])
async def test_operator_is_asked_and_allows_at_another_replica(served, replica, shop, version):
    task = await (await A2ACaller.of(served, "olga", version=version)).send("refund it")
    [approval] = approvals_in(task)
    assert (state_of(task), approval["tool"], shop.calls) == ("input_required", "refund", [])
    assert '"euros": 80}' in task.status.message.parts[0].text
    there = await A2ACaller.of(replica, "olga", version=version)
    assert state_of(await there.get(task)) == "input_required"
    done = await there.send(" Allow. ", task_id=task.id, context_id=task.context_id)
    assert (done.id, text_of(done), shop.calls) == (task.id, "It is done.", [("refund", 80)])
    standing = (await served["olga"].get(f"/api/approvals/{approval['id']}")).json()
    assert standing["settled"]["by"] == "olga"


async def test_stream_ends_at_the_question_and_a_denial_tells_the_model_why(olga, shop):
    first, *_, last = [each async for each in olga.stream("refund it")]
    assert state_of(last.status_update) == "input_required"
    *_, last = [each async for each in olga.stream("deny: Too much.", task_id=first.task.id)]
    assert (state_of(last.status_update), shop.calls) == ("completed", [])
    assert "Too much." in shop.model.requests[-1].messages[-1].content


async def test_customer_sees_a_working_task_and_cannot_answer(served, olga, shop):
    ada = await A2ACaller.of(served, "ada")
    task = await ada.start("refund it")
    approval = await served.approval()
    updates = ada.subscribe(task)
    seen = [await anext(updates), await ada.get(task), *(await ada.listed(1)).tasks]
    assert [state_of(each) for each in (seen[0].task, *seen[1:])] == ["working"] * 3
    assert not (await ada.list(status=TaskState.TASK_STATE_INPUT_REQUIRED)).tasks
    with pytest.raises(errors.UnsupportedOperationError):
        await ada.send(f"allow {approval['id']}", task_id=task.id)
    assert shop.calls == []
    await olga.send(f"allow {approval['id']}", task_id=task.id)
    seen += [each async for each in updates]
    assert state_of(seen[-1].status_update) == "completed"
    assert not any(word in str(seen) for word in ("secret", "INPUT_REQUIRED", approval["id"]))


async def test_subscriber_sees_the_task_go_on_when_someone_else_decides(served, olga):
    task = await olga.send("refund it")
    await olga.listed(1, status=TaskState.TASK_STATE_INPUT_REQUIRED)
    updates = olga.subscribe(task)
    assert state_of((await anext(updates)).task) == "input_required"
    oscar = await A2ACaller.of(served, "oscar")
    await oscar.send("allow", task_id=task.id)
    *_, last = [each async for each in updates]
    assert state_of(last.status_update) == "completed"


async def test_unclear_answer_decides_nothing(olga, shop, subtests):
    task = await olga.send("refund it")
    other = approvals_in(await olga.send("refund that"))[0]["id"]
    for parts in (
        ["yes"],
        ["allow?"],
        ["do not allow"],
        ["allow, but only 40"],
        ["allow: 40 euros"],
        ["allow\ndeny"],
        ["allow", "deny"],
        ["allow", "if it is under 50"],
        ["true"],
        [""],
        [f"allow {other}"],
        [f"allow {'0' * 24}"],
        [{"approved": "true"}],
        [{"approved": 1}],
        [{"approved": True, "args": {"euros": 40}}],
        [{"approved": True, "reason": "Only 40."}],
        [{"approved": True, "editedArgs": {"order": "A", "euros": 2**53 + 1}}],
        [{"editedArgs": {}}],
        ['{"approved": false, "approved": true}'],
    ):
        with subtests.test(str(parts)), pytest.raises(errors.InvalidParamsError):
            await olga.send(*parts, task_id=task.id)
    with pytest.raises(errors.InvalidParamsError, match="contextId"):
        await olga.send("allow", task_id=task.id, context_id="another")
    assert (state_of(await olga.get(task)), shop.calls) == ("input_required", [])


@pytest.mark.parametrize(("form", "number"), [(dict, 7), (json.dumps, 2**53 + 1)])
async def test_edited_arguments_reach_the_tool_exactly(form, number):
    paid = []
    async with payer(paid, tool_call("pay", what={"n": 80})) as client, Server(client) as server:
        olga = await A2ACaller.of(server, "olga")
        task = await olga.send("Pay.")
        answer = {"approved": True, "editedArgs": {"what": {"n": number}}}
        await olga.send(form(answer), task_id=task.id)
    assert paid == [f'{{"n": {number}}}']


async def test_answer_that_is_sent_again_does_not_allow_the_next_call():
    paid, turns = [], [tool_call("pay", what={"n": n}) for n in (1, 2)]
    async with payer(paid, *turns) as client, Server(client) as server:
        olga = await A2ACaller.of(server, "olga")
        task = await olga.send("Pay.")
        [first] = approvals_in(task)
        [second] = approvals_in(await olga.send("allow", task_id=task.id))
        with pytest.raises(errors.InvalidParamsError, match="Name the approval"):
            await olga.send("allow", task_id=task.id)
        assert approvals_in(await olga.send(f"allow {first['id']}", task_id=task.id)) == [second]
        with pytest.raises(errors.InvalidParamsError, match="allowed by olga"):
            await olga.send(f"deny {first['id']}", task_id=task.id)
        assert paid == ['{"n": 1}']
        for _ in range(2):
            assert text_of(await olga.send(f"allow {second['id']}", task_id=task.id)) == "Done."
    assert len(paid) == 2


async def test_one_message_answers_the_calls_of_one_turn():
    paid, turn = [], [tool_call("pay", what={"n": n}) for n in (1, 2)]
    async with payer(paid, turn) as client, Server(client) as server:
        olga = await A2ACaller.of(server, "olga")
        task = await olga.send("Pay.")
        while len(approvals := approvals_in(task)) < 2:
            task = await olga.get(task)
        with pytest.raises(errors.InvalidParamsError, match="Name the approval"):
            await olga.send("allow", task_id=task.id)
        answers = [{"id": a["id"], "approved": a["args"]["what"]["n"] == 2} for a in approvals]
        assert text_of(await olga.send(*answers, task_id=task.id)) == "Done."
    assert paid == ['{"n": 2}']


async def test_task_that_has_ended_takes_no_message(served, olga):
    task = await olga.send("Hi.")
    await served.run_when("olga", task.id, "completed")
    with pytest.raises(errors.UnsupportedOperationError, match="contextId"):
        await olga.send("And then?", task_id=task.id)


async def test_task_stays_completed_while_the_agent_that_its_result_starts_waits(client, served):
    front = Agent("front", model_client=ScriptedModel(["refund it"]), publish_topic="noted")

    @agent_tool
    async def pay() -> str:
        """Pay."""
        return "Paid."

    model = ScriptedModel([tool_call("pay")])
    back = Agent(
        "back", model_client=model, tools=[pay], subscribe_topics="noted", permission=Interactive()
    )
    async with Worker(client, [front, back, pay]):
        ada = await A2ACaller.of(served, "ada", "front")
        task = await ada.send("Hello.")
        await served.approval()
        await served.run_when("ada", task.id, "completed")
        assert [state_of(each) for each in (await ada.list()).tasks] == ["completed"]
