"""A request has one decision, and a decision answers one request."""

import pytest

from calfkit import Agent, Allow, BackendAgent, Deny, Interactive, Worker, agent_tool
from calfkit.events import PermissionRequest, TurnEnd
from calfkit.exceptions import ApprovalNotPendingError
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from calfkit_client.broker.transport import TopicPartition
from calfkit_core.formats.wire import Decision, SignalMessage
from harness.control import fault_of, output_of, pending, produce


@agent_tool
async def pay() -> str:
    return "paid"


async def test_a_settled_request_that_lands_again_cannot_be_decided_twice(broker, client):
    model = ScriptedModel([tool_call("pay"), "Done."])
    desk = Agent("desk", model_client=model, tools=[pay], permission=Interactive())
    async with Worker(client, [desk, pay]):
        handle = await client.agent("desk").start("Go.")
        [request] = await pending(client)
        await client.approvals.resolve(request.id, Allow())
        assert await output_of(handle) == "Done."
    old = broker.logs["calf.approvals", 0].records[0]
    broker.append(TopicPartition("calf.approvals", 0), old.key, old.value)
    with pytest.raises(ApprovalNotPendingError):
        await client.approvals.resolve(request.id, Deny("Too late."))
    assert await client.approvals.list() == []


async def test_a_stale_owners_word_of_an_earlier_decision_does_not_answer_a_resume(
    agent, refund, paid
):
    desk = agent(tool_call("refund", order="A", euros=8), tools=[refund], permission=Interactive())
    async with (mesh := MemoryMesh(desk, refund)) as client:
        handle = await client.agent("desk").start("Go.", correlation_id="run", deadline=60)
        [request] = await pending(client)
        await mesh.advance(61)
        frame_id = (await fault_of(handle)).origin_frame_id
        resumed = await client.runs.resume("run")
        await pending(client)
        stale = SignalMessage(
            correlation_id="run",
            frame_id=frame_id,
            at=1,
            approval_id=request.id,
            decision=Decision(allow=Allow()),
        )
        await produce(client, "agent.desk.private.return", stale.encode(), b"run")
        await client.approvals.resolve(request.id, Deny("No."))
        assert await output_of(resumed) == "The call was denied. No."
    assert paid == []


async def test_a_coding_agents_second_try_does_not_inherit_a_decision():
    commands = iter(["ls", "rm -r build"])

    class Coder:
        async def start(self): ...
        async def close(self): ...
        async def invoke(self, request):
            command = next(commands)
            asking = PermissionRequest("1", "bash", detail={"args": {"command": command}})
            verdict = await Interactive().decide(asking)
            if command == "ls":
                raise OSError("The disk is full.")
            yield TurnEnd(type(verdict).__name__)

    async with MemoryMesh(BackendAgent("coder", backend=Coder())) as client:
        handle = await client.agent("coder").start("Tidy up.")
        [first] = await pending(client)
        await client.approvals.resolve(first.id, Allow())
        await fault_of(handle)

        resumed = await client.runs.resume(handle.correlation_id)
        [second] = await pending(client)
        await client.approvals.resolve(second.id, Deny("Keep it."))
        assert await output_of(resumed) == "Deny"
