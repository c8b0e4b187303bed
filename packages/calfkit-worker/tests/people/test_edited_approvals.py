import json
from dataclasses import replace
from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import AfterValidator
from pydantic_ai import Tool

from calfkit import (
    Allow,
    BackendAgent,
    Deny,
    Interactive,
    NodeFaultError,
    Retry,
    ToolAllowlist,
    Tools,
    Worker,
    agent_tool,
)
from calfkit.events import PermissionRequest, TurnEnd
from calfkit.testing import MemoryMesh, tool_call
from calfkit_client.client import connection_of
from harness import eventually
from harness.control import fault_of, output_of, pending, records_in, tables_empty

REFUND = tool_call("refund", order="A-1", euros=800)
EDIT = {"order": "A-1", "euros": 80}
TOLD = (
    "The person who approved this call changed its arguments to "
    '{"order":"A-1","euros":80,"notify":true}.\nPaid.'
)


async def decide(client, args=None, by="ada"):
    """Allow the one request that waits, and return it."""
    [asked] = await pending(client)
    await client.approvals.resolve(asked.id, Allow(), by=by, args=args)
    return asked


async def edited(client, args=EDIT):
    handle = await client.agent("desk").start("Refund A-1.")
    await decide(client, args)
    return handle


@pytest.mark.parametrize("by_name", [False, True])
async def test_the_tool_gets_the_edit_and_the_model_is_told(agent, refund, paid, by_name):
    desk = agent(REFUND, tools=[Tools("refund") if by_name else refund], permission=Interactive())
    async with MemoryMesh(desk, refund) as client:
        assert await output_of(await edited(client)) == TOLD
        await tables_empty(client)
    assert paid == [80]


async def test_a_number_from_a_form_is_that_number(agent, refund, paid):
    async with MemoryMesh(
        agent(REFUND, tools=[refund], permission=Interactive()), refund
    ) as client:
        assert await output_of(await edited(client, EDIT | {"euros": "80"})) == TOLD
    assert paid == [80]


async def test_a_tool_that_requires_approval_takes_an_edit(agent, paid):
    def refund(order: str, euros: int) -> None:
        paid.append(euros)

    tool = agent_tool(Tool(refund, requires_approval=True))
    async with MemoryMesh(agent(REFUND, tools=[tool]), tool) as client:
        await output_of(await edited(client))
    assert paid == [80]


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize("args", [EDIT | {"euros": "lots"}, {"euros": 80}, EDIT | {"eros": 8}, {}])
async def test_an_edit_that_is_not_valid_runs_nothing(agent, refund, paid, args, by_name):
    desk = agent(REFUND, tools=[Tools("refund") if by_name else refund], permission=Interactive())
    async with MemoryMesh(desk, refund) as client:
        assert "which are not valid" in await output_of(await edited(client, args))
    assert paid == []


async def test_a_validator_does_not_convert_an_edit_a_second_time(agent, paid):
    @agent_tool
    def refund(order: str, euros: Annotated[int, AfterValidator(lambda n: n * 100)]) -> None:
        paid.append(euros)

    async with MemoryMesh(
        agent(REFUND, tools=[refund], permission=Interactive()), refund
    ) as client:
        told = await output_of(await edited(client, EDIT | {"euros": 8000}))
    assert "euros would be 800000" in told
    assert paid == []


@pytest.mark.parametrize(
    ("args", "amounts"),
    [(EDIT | {"notify": False}, [80]), (EDIT, []), (EDIT | {"notify": True, "euros": "x"}, [])],
)
async def test_an_edit_is_checked_though_the_tool_is_offline(agent, refund, paid, args, amounts):
    desk = agent(REFUND, tools=[Tools("refund")], permission=Interactive())
    async with MemoryMesh(desk) as client:
        async with Worker(client, [refund]):
            handle = await client.agent("desk").start("Refund A-1.")
            await pending(client)
        await decide(client, args)
        await tables_empty(client)
        async with Worker(client, [refund]):
            await output_of(handle)
    assert paid == amounts


async def test_an_edit_holds_through_retries_a_resume_and_new_workers(agent):
    tried = []

    @agent_tool(retry=Retry(attempts=2, first_delay=0.001))
    async def refund(order: str, euros: int, notify: bool = True) -> str:
        tried.append(euros)
        if len(tried) < 3:
            raise NodeFaultError("bank.down", retryable=True)
        return "Paid."

    nodes = [agent(REFUND, tools=[refund], permission=Interactive()), refund]
    async with MemoryMesh() as client:
        async with Worker(client, nodes):
            handle = await client.agent("desk").start("Refund A-1.")
            await pending(client)
        await decide(client, EDIT)
        async with Worker(client, nodes):
            assert (await fault_of(handle)).error_type == "bank.down"
        async with Worker(client, nodes):
            assert await output_of(await client.runs.resume(handle.correlation_id)) == TOLD
    assert tried == [80, 80, 80]


class Tiers:
    async def decide(self, request):
        euros = request.detail["args"]["euros"]
        if euros > 5000:
            return Deny("Too much.")
        role = "clerk" if euros <= 1000 else "director"
        return await Interactive().decide(replace(request, detail={"role": role}))


async def test_the_policy_can_deny_an_edit(agent, refund, paid):
    async with MemoryMesh(agent(REFUND, tools=[refund], permission=Tiers()), refund) as client:
        told = await output_of(await edited(client, EDIT | {"euros": 8000}))
    assert '"euros":8000' in told
    assert told.endswith("The call was denied. Too much.")
    assert paid == []


async def test_an_editor_does_not_speak_for_whom_the_policy_then_asks(agent, refund, paid):
    async with MemoryMesh(agent(REFUND, tools=[refund], permission=Tiers()), refund) as client:
        handle = await edited(client, EDIT | {"euros": 4000})
        detail = (await decide(client)).request.detail
        assert (detail["role"], detail["args"]["euros"]) == ("director", 4000)
        await output_of(handle)
    assert paid == [4000]


async def test_whoever_approved_before_an_edit_is_asked_again(agent, refund, paid):
    class Both:
        async def decide(self, request):
            for role in ("clerk", "director"):
                verdict = await Interactive().decide(replace(request, detail={"role": role}))
                if isinstance(verdict, Deny):
                    break
            return verdict

    async with MemoryMesh(agent(REFUND, tools=[refund], permission=Both()), refund) as client:
        handle = await client.agent("desk").start("Refund A-1.")
        asked = [await decide(client, args) for args in (None, EDIT | {"euros": 900}, None)]
        await output_of(handle)
        [run] = await connection_of(client).index.histories(handle.correlation_id)
    shown = [(a.request.detail["role"], a.request.detail["args"]["euros"]) for a in asked]
    assert shown == [("clerk", 800), ("director", 800), ("clerk", 900)]
    assert paid == [900]
    [call] = run.frames[0].calls.values()
    assert [a.decided_in.decided.edited for a in call.approvals.values()] == [None, True, None]


@pytest.mark.parametrize(
    ("args", "in_version_2"),
    [
        (None, []),
        ({"notify": True, "euros": 800, "order": "A-1"}, []),
        (EDIT, ["decision", "signal", "entry"]),
    ],
)
async def test_only_what_holds_an_edit_is_in_version_2(agent, refund, args, in_version_2):
    async with MemoryMesh(
        agent(REFUND, tools=[refund], permission=Interactive()), refund
    ) as client:
        told = await output_of(await edited(client, args))
        topics = "calf.approvals", "agent.desk.private.return", "tool.refund.input"
        values = [r.value for topic in topics for r in await records_in(client, topic) if r.value]
        kinds = [value["kind"] for value in map(json.loads, values) if value["v"] == 2]
        journal = b"".join(r.value or b"" for r in await records_in(client, "calf.journal.desk"))
    assert kinds + ["entry"] * journal.count(b'{"v":2,"kind":"entry"') == in_version_2
    assert ("changed" in told) == bool(in_version_2)


async def test_who_decided_and_when_outlasts_the_request(agent, refund):
    mesh = MemoryMesh(agent(REFUND, tools=[refund], permission=Interactive()), refund)
    async with mesh as client:
        began = mesh.now
        handle = await client.agent("desk").start("Refund A-1.")
        [asked] = await pending(client)
        assert began <= asked.requested_at <= mesh.now
        await mesh.advance(3600)
        await client.approvals.resolve(asked.id, Deny("No."), by="Åsa")
        await output_of(handle)
        await tables_empty(client)
        [run] = await connection_of(client).index.histories(handle.correlation_id)
        [decided] = [row.decided for row in run.frames[0].rows if row.decided]
        assert (decided.approval_id, decided.by, decided.allowed) == (asked.id, "Åsa", False)
        earliest = asked.requested_at + timedelta(hours=1)
        assert earliest.timestamp() <= decided.at <= mesh.now.timestamp()


async def test_a_decision_that_is_wrongly_put_leaves_the_request_open(agent, refund):
    async with MemoryMesh(
        agent(REFUND, tools=[refund], permission=Interactive()), refund
    ) as client:
        await client.agent("desk").start("Refund A-1.")
        [asked] = await pending(client)
        for decision, options, says in [
            (Deny(), {"args": EDIT}, "Give args with Allow"),
            (Allow(), {"args": '{"euros": 80}'}, "args is a dict"),
            (Allow(), {"args": {"euros": float("nan")}}, "JSON would not carry"),
            (Allow(), {"args": {"order": "x" * 300_000}}, "Shorten"),
            (Allow(), {"by": "ada\x1b[2J"}, "who decided"),
            (Allow(), {"by": 7}, "who decided"),
        ]:
            with pytest.raises((TypeError, ValueError), match=says):
                await client.approvals.resolve(asked.id, decision, **options)
        assert await client.approvals.list() == [asked]


async def test_a_coding_agents_request_cannot_be_edited():
    class Coder:
        async def start(self): ...
        async def close(self): ...
        async def invoke(self, request):
            asking = PermissionRequest("1", "bash", detail={"args": {"command": "rm -r build"}})
            yield TurnEnd(type(await Interactive().decide(asking)).__name__)

    async with MemoryMesh(BackendAgent("coder", backend=Coder())) as client:
        handle = await client.agent("coder").start("Tidy up.")
        with pytest.raises(ValueError, match="cannot be edited"):
            await decide(client, {"command": "ls"})
        assert (await decide(client)).requested_at
        assert await output_of(handle) == "Allow"


class ByDeps:
    async def decide(self, request, ctx):
        if request.detail["args"]["euros"] <= ctx.deps["limit"]:
            return Allow()
        return await Interactive().decide(request, ctx)


class ByKeyword:
    async def decide(self, request, *, ctx=None):
        return await ToolAllowlist((), ByDeps()).decide(request, ctx)


@pytest.mark.parametrize("policy", [ByDeps(), ToolAllowlist({"track"}, ByDeps()), ByKeyword()])
async def test_a_policy_may_go_by_the_runs_deps(agent, refund, paid, policy):
    async with MemoryMesh(agent(REFUND, tools=[refund], permission=policy), refund) as client:
        await client.agent("desk").execute("Refund A-1.", deps={"limit": 1000})
        await client.agent("desk").send("Refund A-1.", deps={"limit": 10})
        await decide(client, EDIT)
        await eventually(lambda: len(paid) == 2)
    assert paid == [800, 80]


async def test_a_policys_own_second_parameter_keeps_its_default(agent, refund, paid):
    class Capped:
        async def decide(self, request, most=1000):
            return Allow() if request.detail["args"]["euros"] <= most else Deny()

    async with MemoryMesh(agent(REFUND, tools=[refund], permission=Capped()), refund) as client:
        await client.agent("desk").execute("Refund A-1.")
    assert paid == [800]
