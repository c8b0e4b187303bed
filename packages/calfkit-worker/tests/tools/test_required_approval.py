"""A tool with `requires_approval=True` runs only once a person has allowed that very call."""

import re

import pytest
from pydantic_ai import ApprovalRequired, FunctionToolset, RunContext, Tool

from calfkit import (
    Allow,
    AllowAll,
    Deny,
    DenyAll,
    FaultTypes,
    Interactive,
    NodeFaultError,
    ToolAllowlist,
    Tools,
    Worker,
    agent_tool,
    agent_tools,
)
from calfkit.models import Call
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from calfkit_client.control.deadletters import read_dead_letters, replay
from calfkit_core.formats.wire import CallMessage
from harness import authoring, eventually
from harness.control import fault_of, outcomes_of, pending, produce, records_in

SCRIPT = [tool_call("refund", euros=5), "Over."]
DECLARATIONS = {
    "tool": lambda f: agent_tool(Tool(f, requires_approval=True)),
    "toolset": lambda f: agent_tools(FunctionToolset([f], requires_approval=True))[0],
    "tool in toolset": lambda f: agent_tools(FunctionToolset([Tool(f)], requires_approval=True))[0],
    "wrapper": lambda f: agent_tools(FunctionToolset([f]).approval_required())[0],
}


@pytest.fixture
def function(ran):
    def refund(ctx: RunContext, euros: int) -> str:
        ran.append((euros, ctx.tool_call_approved))
        return "Paid."

    return refund


@pytest.fixture
def refund(function):
    return DECLARATIONS["tool"](function)


async def decided(client, verdict):
    """Start a run, and settle its one approval."""
    handle = await client.agent("desk").start("Go.")
    [approval] = await pending(client)
    await client.approvals.resolve(approval.id, verdict)
    return await outcomes_of(handle)


@pytest.mark.parametrize("declaration", DECLARATIONS)
@pytest.mark.parametrize("by_name", [False, True])
async def test_call_waits_for_a_person(scripted, function, ran, declaration, by_name):
    refund = DECLARATIONS[declaration](function)
    desk = scripted("desk", SCRIPT * 2, tools=[Tools("refund") if by_name else refund])
    async with MemoryMesh(desk, refund) as client:
        assert await decided(client, Deny()) == ["denied"]
        assert ran == []
        assert await decided(client, Allow()) == ["success"]
    assert ran == [(5, True)]


@pytest.mark.parametrize("policy", [AllowAll(), ToolAllowlist("refund"), Interactive()])
async def test_person_is_asked_once_whatever_the_policy_allows(scripted, refund, ran, policy):
    desk = scripted("desk", SCRIPT, tools=[refund], permission=policy)
    async with MemoryMesh(desk, refund) as client:
        assert await decided(client, Allow()) == ["success"]
    assert ran == [(5, True)]


class AllowIfNobodyAnswers:
    async def decide(self, request):
        await Interactive(timeout=0.01).decide(request)
        return Allow()


@pytest.mark.parametrize("policy", [DenyAll(), AllowIfNobodyAnswers()])
async def test_policy_can_deny_but_cannot_stand_in_for_a_person(scripted, refund, ran, policy):
    desk = scripted("desk", SCRIPT, tools=[refund], permission=policy)
    async with MemoryMesh(desk, refund) as client:
        assert await outcomes_of(await client.agent("desk").start("Go.")) == ["denied"]
    assert ran == []


async def test_agent_whose_copy_of_the_tool_is_older_cannot_run_it(scripted, function, refund, ran):
    desk = scripted("desk", SCRIPT, tools=[agent_tool(function)])
    async with MemoryMesh(desk, refund) as client:
        report = await fault_of(await client.agent("desk").start("Go."))
    assert (report.error_type, ran) == (FaultTypes.DELIVERY_REJECTED, [])
    assert "nobody has approved" in report.message


@pytest.mark.parametrize(
    "body", [{"euros": 5}, {"name": "refund", "args": {"euros": 5}, "approved": True}]
)
async def test_custom_node_cannot_run_it(refund, ran, body):
    caller = authoring.node("caller", lambda ctx: Call("tool.refund.input", ctx.state, body=body))
    assert "nobody has approved" in (await authoring.fault_of(caller, refund)).message
    assert ran == []


async def test_approval_of_one_tool_does_not_pass_to_a_tool_that_it_calls(scripted, refund, ran):
    relay = agent_tool(Tool(lambda: None, name="relay", requires_approval=True))
    relay.before_node(lambda ctx: Call("tool.refund.input", ctx.state, body={"euros": 5}))
    desk = scripted("desk", [tool_call("relay")], tools=[relay])
    async with MemoryMesh(desk, relay, refund) as client:
        handle = await client.agent("desk").start("Go.")
        [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Allow())
        assert "nobody has approved" in (await fault_of(handle)).message
    assert ran == []


async def test_node_cannot_be_called_as_a_function_or_wrapped_in_another(
    scripted, run, refund, ran
):
    with pytest.raises(TypeError, match="requires approval"):
        refund(None, 5)
    wrapper = agent_tool(refund)
    with pytest.raises(NodeFaultError, match="requires approval"):
        await run(scripted("desk", SCRIPT, tools=[wrapper]), wrapper)
    assert ran == []


async def test_record_sent_to_its_topic_is_refused_and_so_is_its_replay(refund, ran):
    async def letters(count):
        found = await read_dead_letters(connection_of(client).transport)
        return len(found) == count and found

    call = CallMessage(correlation_id="run", frame_id="frame", body={"euros": 5})
    async with MemoryMesh(refund) as client:
        await produce(client, "tool.refund.input", call.encode(), b"run")
        [letter] = await eventually(lambda: letters(1))
        await replay(connection_of(client).transport, letter)
        _, again = await eventually(lambda: letters(2))
    assert "nobody has approved" in again.cause.report.message
    assert ran == []


async def test_approval_is_still_owed_and_still_counts_after_restarts(scripted, refund, ran):
    desk = scripted("desk", SCRIPT, tools=[refund])
    async with MemoryMesh(authoring.node("idle", print)) as client:
        async with Worker(client, [desk]):
            handle = await client.agent("desk").start("Go.")
            [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Allow())
        async with Worker(client, [desk, refund]):
            assert await outcomes_of(handle) == ["success"]
    assert ran == [(5, True)]


@pytest.mark.parametrize(("requires_approval", "versions"), [(True, {1, 2}), (False, {1})])
async def test_older_worker_is_kept_from_what_it_would_misread(
    scripted, function, requires_approval, versions
):
    async def versions_in(topic):
        values = b"".join(record.value or b"" for record in await records_in(client, topic))
        return set(map(int, re.findall(rb'"v":(\d)', values)))

    refund = agent_tool(Tool(function, requires_approval=requires_approval))
    desk = scripted("desk", SCRIPT, tools=[refund], permission=Interactive())
    async with MemoryMesh(desk, refund) as client:
        await decided(client, Allow())
        assert await versions_in("calf.journal.desk") == versions
        assert await versions_in("calf.capabilities") == {max(versions)}


async def test_function_that_raises_approval_required_is_told_what_to_use(scripted, run):
    @agent_tool
    def refund(euros: int) -> str:
        raise ApprovalRequired

    with pytest.raises(NodeFaultError, match="requires_approval=True"):
        await run(scripted("desk", SCRIPT, tools=[refund]), refund)
