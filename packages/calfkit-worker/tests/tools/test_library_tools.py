"""Each setting of pydantic-ai's `Tool`, toolsets and `ToolReturn` holds here, or is refused."""

import asyncio
import inspect
from dataclasses import fields

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    FunctionToolset,
    ImageUrl,
    ModelRetry,
    RunContext,
    Tool,
    ToolReturn,
)
from pydantic_ai.exceptions import ToolFailed, UnexpectedModelBehavior
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.tools import GenerateToolJsonSchema, ToolAnnotations
from pydantic_ai.toolsets import CombinedToolset

from calfkit import FaultTypes, NodeFaultError, StatelessAgent, Worker, agent_tool, agent_tools
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call
from calfkit_worker.runtime import host
from harness.control import Hold, fault_of, results_in


def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any.
    """
    return 2 * number


def halve(number: int) -> float:
    return number / 2


class Titled(GenerateToolJsonSchema):
    def generate(self, schema, mode="validation"):
        return super().generate(schema, mode) | {"title": "Mine"}


IN_THE_DEFINITION = {
    "function": halve,
    "takes_ctx": False,
    "name": "twice",
    "description": "Twice as much.",
    "docstring_format": "numpy",
    "require_parameter_descriptions": True,
    "schema_generator": Titled,
    "function_schema": Tool(halve).function_schema,
    "strict": True,
    "metadata": {"owner": "maths"},
}
REFUSED = {
    "prepare": lambda ctx, definition: definition,
    "sequential": True,
    "tool_kind": "tool-search",
    "durable": False,
    "ui_visibility": "hidden",
    "defer_loading": True,
    "include_return_schema": True,
}
TESTED_APART = {"max_retries", "args_validator", "timeout", "annotations", "requires_approval"}


def test_every_setting_of_the_library_is_accounted_for():
    known = {*IN_THE_DEFINITION, *REFUSED, *TESTED_APART}
    assert {f.name for f in fields(Tool)} | inspect.signature(Tool).parameters.keys() == known
    of_a_toolset = inspect.signature(FunctionToolset).parameters.keys()
    assert of_a_toolset - known == {"tools", "id", "instructions"}
    of_a_return = {field.name for field in fields(ToolReturn)}
    assert of_a_return == {"return_value", "content", "metadata", "tools", "kind"}


@pytest.fixture
def offered(run):
    """Gives what a model is told of tools by Calfkit, and what by pydantic-ai."""

    async def offered(nodes, **declared):
        seen = []

        def respond(messages, info):
            tools = info.function_tools
            seen.append(
                [(t.name, t.description, t.parameters_json_schema, t.strict) for t in tools]
            )
            return ModelResponse([TextPart("Hi.")])

        model = FunctionModel(respond)
        await run(StatelessAgent("helper", model_client=model, tools=nodes), *nodes)
        await Agent(model, **declared).run("Go.")
        return seen

    return offered


@pytest.mark.parametrize("setting", IN_THE_DEFINITION)
async def test_model_is_offered_a_tool_as_the_library_offers_it(offered, setting):
    tool = Tool(**{"function": double, setting: IN_THE_DEFINITION[setting]})
    ours, theirs = await offered([agent_tool(tool)], tools=[tool])
    assert ours == theirs != []


@pytest.mark.parametrize("setting", REFUSED)
def test_setting_that_would_mean_something_else_is_refused(setting):
    given = {setting: REFUSED[setting]}
    with pytest.raises(TypeError, match=f"{setting}=, which Calfkit cannot honour"):
        agent_tool(Tool(double, **given))
    if setting in inspect.signature(FunctionToolset).parameters:
        with pytest.raises(TypeError, match=f"{setting}="):
            agent_tools(FunctionToolset([Tool(double)], **given))


def maths():
    return FunctionToolset([double, halve], id="maths", strict=True)


@pytest.mark.parametrize(
    "toolset",
    [
        maths(),
        maths().prefixed("my").renamed({"twice": "my_double"}),
        CombinedToolset([maths(), maths().prefixed("more").with_metadata(team="a")]),
    ],
)
async def test_toolset_is_offered_as_the_library_offers_it(offered, toolset):
    ours, theirs = await offered(agent_tools(toolset), toolsets=[toolset])
    assert ours == theirs != []


class Audited(FunctionToolset):
    async def call_tool(self, *args):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: agent_tools(FunctionToolset(instructions="Be kind.")), "system_prompt"),
        (lambda: agent_tools(maths().filtered(lambda *_: True)), "permission="),
        (lambda: agent_tools(maths().prepared(lambda _, tools: tools)), "permission="),
        (lambda: agent_tools(maths().approval_required(lambda *_: True)), "permission="),
        (lambda: agent_tools(Audited([double])), "overrides call_tool"),
        (lambda: agent_tools(CombinedToolset([maths(), maths()])), "2 tools named 'double'"),
        (lambda: agent_tools([double]), "takes a FunctionToolset"),
        (lambda: agent_tool(maths()), "agent_tools"),
        (lambda: agent_tool(Tool.from_schema(double, "d", None, {"type": "text"})), "would refuse"),
        (lambda: StatelessAgent("a", model_client="test", tools=[Tool(double)]), "agent_tool"),
    ],
)
def test_declaration_that_cannot_be_served_is_refused_with_advice(make, advice):
    with pytest.raises((TypeError, ValueError), match=advice):
        make()


async def test_renamed_tool_runs_and_knows_its_own_name(scripted, run, results):
    def whoami(ctx: RunContext) -> str:
        return ctx.tool_name

    toolset = FunctionToolset([whoami]).prefixed("my")
    [node] = agent_tools(toolset)
    agent = scripted("helper", [tool_call("my_whoami"), "Done."], tools=[node])
    await run(agent, node)
    theirs = await Agent(ScriptedModel([tool_call("my_whoami"), "Done."]), toolsets=[toolset]).run(
        ""
    )
    assert results(agent) == [theirs.all_messages()[2].parts[0].content]


@pytest.mark.parametrize("of_the_toolset", [False, True])
@pytest.mark.parametrize(
    "outcomes",
    ["retry retry retry", "retry retry ok retry", "retry other retry other retry", "fail " * 4],
)
async def test_retries_are_counted_and_limited_as_in_the_library(run, outcomes, of_the_toolset):
    seen = []

    def attempt(ctx: RunContext, outcome: str) -> str:
        seen.append((ctx.retry, ctx.max_retries, ctx.last_attempt))
        if outcome == "ok":
            return outcome
        raise ModelRetry("Again.") if outcome == "retry" else ToolFailed("No.")

    limit = {"max_retries": 2}
    tool = Tool(attempt, **{} if of_the_toolset else limit)
    toolset = FunctionToolset([tool, double], **limit if of_the_toolset else {})
    script = [
        tool_call("double", number=1)
        if outcome == "other"
        else tool_call("attempt", outcome=outcome)
        for outcome in outcomes.split()
    ]
    try:
        theirs = (await Agent(ScriptedModel([*script, "Done."]), toolsets=[toolset]).run("")).output
    except UnexpectedModelBehavior:
        theirs = FaultTypes.AGENT_SELF_RETRY_EXHAUSTED
    counted, seen[:] = list(seen), []
    nodes = agent_tools(toolset)
    agent = StatelessAgent("helper", model_client=ScriptedModel([*script, "Done."]), tools=nodes)
    try:
        ours = (await run(agent, *nodes)).output
    except NodeFaultError as error:
        ours = error.report.error_type
    assert (ours, seen) == (theirs, counted)


class Limits(BaseModel):
    most: int


async def test_args_validator_stops_a_call_before_the_function(scripted, run, results):
    def within(ctx: RunContext[Limits], number: int) -> None:
        if number > ctx.deps.most:
            raise ModelRetry(f"At most {ctx.deps.most}.")

    node = agent_tool(Tool(double, args_validator=within))
    calls = [tool_call("double", number=number) for number in ("9", 3, "many")]
    agent = scripted("helper", [calls, "Done."], tools=[node])
    await run(agent, node, deps={"most": 5})
    over, fine, invalid = results(agent)
    assert (over, fine) == ("At most 5.", "6")
    assert "valid integer" in invalid


@pytest.mark.parametrize("of_the_toolset", [False, True])
async def test_timeout_asks_the_model_to_try_again(scripted, run, results, of_the_toolset):
    async def stall() -> None:
        await asyncio.Event().wait()

    [node] = (
        agent_tools(FunctionToolset([Tool(stall)], timeout=0.01))
        if of_the_toolset
        else [agent_tool(Tool(stall, timeout=0.01))]
    )
    agent = scripted("helper", [tool_call("stall"), "Done."], tools=[node])
    await run(agent, node)
    assert results(agent) == ["Timed out after 0.01 seconds."]


async def test_tool_that_is_not_idempotent_is_not_run_again(scripted, monkeypatch):
    async def charge() -> None:
        await hold()

    monkeypatch.setattr(host, "DRAIN_SECONDS", 0)
    hold, node = Hold(), agent_tool(Tool(charge, annotations=ToolAnnotations(idempotent=False)))
    async with MemoryMesh(scripted("helper", [tool_call("charge")], tools=[node])) as client:
        async with Worker(client, [node]):
            handle = await client.agent("helper").start("Go.")
            await hold.reached()
        async with Worker(client, [node]):
            assert (await fault_of(handle)).error_type == FaultTypes.DELIVERY_INTERRUPTED
    assert hold.entered == 1


CHART = BinaryContent(b"\x89PNG\r\n\x1a\n", media_type="image/png")


@pytest.mark.parametrize("adopt", [lambda function: function, Tool])
@pytest.mark.parametrize("value", ["Sold.", {"count": 3}, None])
async def test_tool_return_is_recorded_as_in_the_library(run, adopt, value):
    def report() -> ToolReturn:
        content = ["The chart:", CHART]
        return ToolReturn(value, content=content, metadata={"cost": "secret"}, tools=["nothing"])

    def recorded(messages):
        parts = [part for message in messages[2:-1] for part in message.parts]
        kept = [part for part in parts if part.part_kind in ("tool-return", "user-prompt")]
        return [(part.part_kind, part.content, getattr(part, "metadata", None)) for part in kept]

    script, node = [tool_call("report"), "Done."], agent_tool(adopt(report))
    model = ScriptedModel(script)
    ours = await run(StatelessAgent("helper", model_client=model, tools=[node]), node)
    theirs = await Agent(ScriptedModel(script), tools=[report]).run("Go.")
    for _, content, _ in recorded(ours.message_history)[1:]:
        assert (content[0], content[1].data) == ("The chart:", CHART.data)
    assert recorded(ours.message_history)[0] == recorded(theirs.all_messages())[0]
    assert len(recorded(ours.message_history)) == len(recorded(theirs.all_messages())) == 2
    assert "secret" not in repr(model.requests)


async def test_address_in_a_tool_return_is_shown_and_never_fetched(scripted, run):
    url = "http://127.0.0.1/chart.png"
    node = agent_tool(lambda: ToolReturn("Drawn.", content=[ImageUrl(url)]), name="draw")
    agent = scripted("helper", [tool_call("draw"), "Done."], tools=[node])
    await run(agent, node)
    assert results_in(agent.asked[-1]) == ["Drawn."]
    assert agent.asked[-1].messages[-1].content == f"[A file at {url}]"


async def test_tool_return_in_a_list_is_refused_rather_than_shown(scripted, run):
    node = agent_tool(lambda: [ToolReturn("a", metadata="secret")], name="many")
    with pytest.raises(NodeFaultError, match="returned by itself"):
        await run(scripted("helper", [tool_call("many")], tools=[node]), node)


@pytest.mark.parametrize("seam", ["before_node", "on_node_error", "on_tool_error"])
async def test_tool_return_from_a_seam_keeps_its_metadata_too(scripted, run, results, seam):
    node = agent_tool(lambda: 1 / 0, name="divide")
    agent = scripted("helper", [tool_call("divide"), "Done."], tools=[node])
    owner = agent if seam == "on_tool_error" else node
    getattr(owner, seam)(lambda *_: ToolReturn("Cached.", metadata="secret"))
    await run(agent, node)
    assert results(agent) == ["Cached."]
