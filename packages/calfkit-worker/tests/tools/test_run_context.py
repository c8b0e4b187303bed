"""A `RunContext` parameter: each field is as in pydantic-ai, or raises."""

import copy
import json
from dataclasses import dataclass, field, fields
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from threading import Lock
from typing import Any

import pytest
from pydantic import BaseModel
from pydantic_ai import Agent, RunContext, RunUsage, Tool, UserError
from typing_extensions import TypedDict

from calfkit import Budget, FaultTypes, NodeFaultError, Pricing, ToolContext, agent_tool
from calfkit.testing import ScriptedModel, tool_call

PUBLIC = [field.name for field in fields(RunContext) if not field.name.startswith("_")]
UNKNOWN = {
    *("model", "model_settings", "usage_limits", "retries", "conversation_id", "agent"),
    *("tool_manager", "root_capability", "capabilities", "pending_messages"),
}
COMPARED_BY = {
    "messages": lambda messages: [[part.part_kind for part in m.parts] for m in messages],
    "usage": lambda usage: (usage.requests, usage.input_tokens > 0, usage.output_tokens > 0),
    "tracer": type,
    "workspace": type,
    "run_id": type,
}


@dataclass
class Shop:
    opened: date
    tags: list[str] = field(default_factory=list)


SHOP = {"opened": "2030-01-01", "tags": ["new"]}


@pytest.fixture
def probed(scripted, run):
    """Runs a tool once, and gives the result that its model saw."""

    async def probed(function, deps=SHOP, **options):
        node = agent_tool(function, name="probe")
        agent = scripted("helper", [tool_call("probe"), "Done."], tools=[node])
        await run(agent, node, deps=deps, **options)
        return agent.asked[-1].messages[-1].content

    return probed


@pytest.mark.parametrize("adopt", [lambda function: function, Tool])
async def test_every_field_is_as_in_the_library_or_says_that_it_is_unknown(scripted, run, adopt):
    seen = []

    def probe(ctx: RunContext[Shop]) -> None:
        seen.append({})
        for name in PUBLIC:
            try:
                seen[-1][name] = COMPARED_BY.get(name, lambda value: value)(getattr(ctx, name))
            except UserError as error:
                assert f"ctx.{name} is not known here" in str(error)

    script = [tool_call("probe"), tool_call("probe"), "Done."]
    node = agent_tool(adopt(probe), history=True)
    await run(scripted("helper", script, tools=[node]), node, deps=SHOP)
    theirs = Agent(ScriptedModel(script), deps_type=Shop, tools=[probe])
    await theirs.run("Go.", deps=Shop(date(2030, 1, 1), ["new"]))
    for ours, theirs in zip(seen[:2], seen[2:], strict=True):
        assert theirs.keys() - ours.keys() == UNKNOWN
        assert ours.pop("max_retries") > theirs["max_retries"]  # Only a budget limits them.
        assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize("name", ["messages", "prompt"])
async def test_conversation_that_was_not_sent_is_not_passed_off_as_empty(probed, name):
    def probe(ctx: RunContext) -> Any:
        return getattr(ctx, name)

    with pytest.raises(NodeFaultError, match="history=True"):
        await probed(probe)


async def test_change_to_the_messages_is_not_lost_in_silence(scripted, run):
    @agent_tool(history=True)
    def forget(ctx: RunContext) -> None:
        ctx.messages.clear()

    with pytest.raises(NodeFaultError, match="read-only"):
        await run(scripted("helper", [tool_call("forget")], tools=[forget]), forget)


async def test_context_has_the_runs_id_and_deadline(probed):
    def probe(ctx: RunContext) -> list:
        return [ctx.run_id, ctx.deadline - datetime.now(UTC) > timedelta(minutes=50)]

    assert await probed(probe, correlation_id="run-1", deadline=3600) == '["run-1",true]'


async def test_what_a_tools_own_agent_uses_counts_against_the_budget(probed):
    async def probe(ctx: RunContext) -> str:
        return (await Agent(ScriptedModel(["Inner."])).run("Go.", usage=ctx.usage)).output

    assert await probed(probe, budget=Budget(max_turns=3)) == "Inner."
    with pytest.raises(NodeFaultError) as raised:
        await probed(probe, budget=Budget(max_turns=2))
    assert raised.value.report.error_type == FaultTypes.BUDGET_EXCEEDED


async def test_what_a_tool_adds_to_the_usage_is_in_the_runs_cost(scripted, run):
    @agent_tool
    def probe(ctx: RunContext) -> None:
        ctx.usage.incr(RunUsage(requests=1, input_tokens=9, cost=Decimal("0.25")))

    free = Pricing(input_per_million=0, output_per_million=0)
    agent = scripted("helper", [tool_call("probe"), "Done."], tools=[probe], pricing=free)
    assert (await run(agent, probe)).usage.cost_usd == 0.25


class ShopModel(BaseModel):
    opened: date
    tags: list[str]


class ShopDict(TypedDict):
    opened: date
    tags: list[str]


@dataclass
class Connected:
    opened: date
    lock: Any = field(default_factory=Lock)


def typed(deps_type, body):
    def probe(ctx: RunContext[deps_type]) -> Any:
        return body(ctx.deps)

    return probe


@pytest.mark.parametrize("deps_type", [Shop, ShopModel, Connected, Shop | None])
async def test_deps_are_validated_into_their_type(probed, deps_type):
    assert await probed(typed(deps_type, lambda deps: deps.opened.year)) == "2030"


@pytest.mark.parametrize(
    ("deps_type", "expected"),
    [
        (ShopDict, "{'opened': datetime.date(2030, 1, 1), 'tags': ['new']}"),
        (Any, str(SHOP)),
        (dict[str, Any], str(SHOP)),
        (None, "None"),
    ],
)
async def test_deps_may_be_a_mapping_or_nothing(probed, deps_type, expected):
    assert await probed(typed(deps_type, str)) == expected


async def test_deps_that_do_not_fit_fault_the_run_without_being_quoted(probed):
    with pytest.raises(NodeFaultError, match="valid Shop: opened: Input should") as raised:
        await probed(typed(Shop, str), {"opened": "hunter2"})
    assert raised.value.report.error_type == FaultTypes.DELIVERY_REJECTED
    assert "hunter2" not in str(raised.value)


class Database:
    pass


@dataclass
class Live:
    database: Database


@pytest.mark.parametrize("deps_type", [str, list[int], Live, Database])
def test_type_that_no_deps_could_be_is_refused_when_declared(deps_type):
    with pytest.raises(TypeError, match="JSON"):
        agent_tool(typed(deps_type, str))


@pytest.mark.parametrize(
    ("deps_type", "change"),
    [
        (Any, lambda deps: deps["tags"].append("x")),
        (Any, lambda deps: deps["tags"].sort()),
        (Any, lambda deps: deps["rows"][0].update(id=2)),
        (Any, lambda deps: deps.setdefault("new", 1)),
        (ShopDict, lambda deps: deps["tags"].pop()),
        (Shop, lambda deps: deps.tags.append("x")),
        (Shop, lambda deps: setattr(deps, "opened", date.max)),
        (ShopModel, lambda deps: deps.tags.clear()),
        (ShopModel, lambda deps: setattr(deps, "tags", [])),
    ],
)
async def test_change_to_deps_raises_at_any_depth(probed, deps_type, change):
    with pytest.raises(NodeFaultError, match=r"TypeError: .* read-only"):
        await probed(typed(deps_type, change), SHOP | {"rows": [{"id": 1}]})


async def test_deps_are_plain_json_to_a_reader_and_a_copy_can_be_changed(probed):
    def probe(ctx: ToolContext) -> str:
        with pytest.raises(TypeError, match="read-only"):
            ctx.deps["tags"].append("lost")
        own = copy.deepcopy(ctx.deps)
        own["tags"].append("kept")
        return json.dumps([ctx.deps["tags"], own["tags"]])

    assert await probed(probe) == '[["new"], ["new", "kept"]]'
