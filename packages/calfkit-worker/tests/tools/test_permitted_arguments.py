"""What a policy or a person allowed is what runs, through conversions and deploys."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretStr
from pydantic_ai import Tool
from typing_extensions import TypedDict

from calfkit import Allow, Deny, Interactive, ToolAllowlist, Tools, Worker, agent_tool
from calfkit.testing import MemoryMesh, tool_call
from harness.control import outcomes_of, pending


class DryRunsOnly:
    async def decide(self, request):
        return Allow() if request.detail["args"].get("dry_run", True) else Deny()


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(
    "args", [{"dry_run": "false"}, {"dry_run": "no"}, {"dry_run": "0"}, {}, {"dry_run": False}]
)
async def test_policy_that_allows_only_dry_runs_lets_no_real_one_through(
    scripted, run, ran, by_name, args
):
    @agent_tool
    def refund(dry_run: bool = False) -> None:
        ran.append(dry_run)

    script = [[tool_call("refund", **args), tool_call("refund", dry_run=True)], "Over."]
    tools = [Tools("refund") if by_name else refund]
    await run(scripted("desk", script, tools=tools, permission=DryRunsOnly()), refund)
    assert ran == [True]


class Line(BaseModel):
    count: int = Field(1, alias="Count")
    hidden: bool = Field(False, exclude=True)


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class Ticket(BaseModel):
    id: UUID = Field(default_factory=uuid4)
    urgent: bool = False


Cents = Annotated[int, AfterValidator(lambda euros: euros * 100)]


def taking(annotation, ran):
    def act(value: annotation, times: int = 1) -> None:
        ran.append(value)

    return agent_tool(act)


@pytest.mark.parametrize(
    ("annotation", "written", "shown", "got"),
    [
        (int, "80", 80, 80),
        (Cents, 5, 500, 500),
        (Decimal, 0.1, 0.1, Decimal("0.1")),
        (date, "2030-01-01", "2030-01-01", date(2030, 1, 1)),
        (set[int], [2, "1", 2], [1, 2], {1, 2}),
        (dict[int, bool], {"1": "off"}, {"1": False}, {1: False}),
        (SecretStr, "s", "s", SecretStr("s")),
        (list[Line], [{"hidden": "yes"}], [{"Count": 1, "hidden": True}], [Line(hidden=True)]),
        (Open, {"any": 1}, {"any": 1}, Open(any=1)),
        (Ticket, {"urgent": "no"}, {"urgent": False}, None),
    ],
)
async def test_approver_sees_what_the_tool_gets(scripted, ran, annotation, written, shown, got):
    act = taking(annotation, ran)
    script = [tool_call("act", value=written), "Over."]
    async with MemoryMesh(
        scripted("desk", script, tools=[act], permission=Interactive()), act
    ) as c:
        handle = await c.agent("desk").start("Go.")
        [approval] = await pending(c)
        await c.approvals.resolve(approval.id, Allow())
        assert await outcomes_of(handle) == ["success"]
    assert approval.request.detail["args"] == {"value": shown, "times": 1}
    assert ran == [got or Ticket(id=ran[0].id)]


class Anything:
    async def decide(self, request):
        return Allow()


async def test_tool_known_by_name_refuses_a_call_that_it_reads_otherwise(
    scripted, run, results, ran
):
    act = taking(Annotated[str, AfterValidator(str.upper)], ran)
    script = [tool_call("act", value="ada"), tool_call("act", value="ADA"), "Over."]
    desk = scripted("desk", script, tools=[Tools("act")], permission=Anything())
    await run(desk, act)
    assert 'value would be "ADA", but was permitted as "ada"' in results(desk)[0]
    assert ran == ["ADA"]


@pytest.mark.parametrize("policy", [None, ToolAllowlist("act")])
async def test_call_that_nobody_judges_by_its_arguments_is_converted_as_ever(
    scripted, run, ran, policy
):
    act = taking(Cents, ran)
    script = [tool_call("act", value=5), "Over."]
    await run(scripted("desk", script, tools=[Tools("act")], permission=policy), act)
    assert ran == [500]


async def test_tool_made_from_a_schema_runs_under_a_policy(scripted, run, ran):
    schema = {"type": "object", "properties": {"loud": {"type": "boolean", "default": False}}}
    act = agent_tool(Tool.from_schema(lambda **args: ran.append(args), "act", None, schema))
    await run(
        scripted("desk", [tool_call("act"), "Over."], tools=[act], permission=Anything()), act
    )
    assert ran == [{}]


class Before(BaseModel):
    dry_run: bool = False


class After(BaseModel):
    preview: bool = False


@dataclass
class AfterClass:
    preview: bool = False


class AfterDict(TypedDict, total=False):
    preview: bool


@pytest.mark.parametrize(
    ("before", "after", "value"),
    [
        *((Before, after, {"dry_run": True}) for after in (After, AfterClass, AfterDict)),
        (Before | None, After | None, {"dry_run": True}),
        (list[Before], list[After], [{"dry_run": True}]),
        (dict[str, Before], dict[str, After], {"a": {"dry_run": True}}),
    ],
)
async def test_field_that_a_deploy_renamed_is_refused_at_any_depth(
    scripted, run, results, ran, before, after, value
):
    desk = scripted("desk", [tool_call("act", value=value), "Over."], tools=[taking(before, ran)])
    await run(desk, taking(after, ran))
    assert "dry_run: Extra inputs are not permitted" in results(desk)[0]
    assert ran == []


async def test_renamed_field_of_a_tools_only_parameter_is_refused(scripted, run, results, ran):
    def old(order: Before) -> None: ...

    def new(order: After) -> None:
        ran.append(order)

    script = [tool_call("act", dry_run=True), "Over."]
    desk = scripted("desk", script, tools=[agent_tool(old, name="act")])
    await run(desk, agent_tool(new, name="act"))
    assert "dry_run: Extra inputs" in results(desk)[0]
    assert ran == []


@pytest.fixture
def approved_after_a_deploy(scripted):
    """An agent with the tools `before` parks a call. One with `after` hears that it is allowed."""

    async def approve(served, before, after):
        first = scripted("desk", [tool_call("act")], tools=before, permission=Interactive())
        second = scripted("desk", ["Over."], tools=after, permission=Interactive())
        async with MemoryMesh(served) as client:
            async with Worker(client, [first]):
                handle = await client.agent("desk").start("Go.")
                [approval] = await pending(client)
            async with Worker(client, [second]):
                await client.approvals.resolve(approval.id, Allow())
                await handle.result(timeout=60)
        return second.asked[-1].messages[-1].content

    return approve


@pytest.mark.parametrize(
    ("after", "runs"),
    [
        ([], False),
        ([Tools("other")], False),
        ([Tools("act")], True),
        ([Tools(discover=True)], True),
    ],
)
async def test_approved_call_runs_only_if_the_agent_still_has_the_tool(
    approved_after_a_deploy, ran, after, runs
):
    act = agent_tool(lambda: ran.append(1) or "Done.", name="act")
    told = await approved_after_a_deploy(act, [act], after)
    assert told == ("Done." if runs else "The call was denied. The agent no longer has this tool.")
    assert ran == [1] * runs


async def test_approved_call_does_not_run_with_a_default_that_has_changed(
    approved_after_a_deploy, ran
):
    def version(default):
        def act(dry_run: bool = default) -> None:
            ran.append(dry_run)

        return agent_tool(act)

    told = await approved_after_a_deploy(version(False), [version(True)], [version(False)])
    assert "dry_run would be false, but was permitted as true" in told
    assert ran == []


async def test_approved_call_runs_on_a_tool_that_has_gained_a_parameter(approved_after_a_deploy):
    def act(loud: bool = False) -> str:
        return "Done."

    old, new = agent_tool(lambda: None, name="act"), agent_tool(act)
    assert await approved_after_a_deploy(new, [old], [new]) == "Done."


async def test_name_that_providers_refuse_is_changed_for_the_model_alone(scripted, ran):
    @agent_tool
    def find(top: Annotated[int, Field(alias="$top")], størrelse: int, st_rrelse: int = 0) -> None:
        ran.append((top, størrelse))

    script = [tool_call("find", top=1, st_rrelse_2=2), "Over."]
    desk = scripted("desk", script, tools=[find], permission=Interactive())
    async with MemoryMesh(desk, find) as client:
        handle = await client.agent("desk").start("Go.")
        [approval] = await pending(client)
        await client.approvals.resolve(approval.id, Allow())
        await handle.result(timeout=60)
    schema = desk.asked[0].tools["find"].schema
    assert list(schema["properties"]) == ["top", "st_rrelse_2", "st_rrelse"]
    assert schema["required"] == ["top", "st_rrelse_2"]
    assert schema["properties"]["top"]["description"] == "Stands for '$top'."
    assert approval.request.detail["args"] == {"$top": 1, "størrelse": 2, "st_rrelse": 0}
    assert ran == [(1, 2)]
