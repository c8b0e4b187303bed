"""`@agent_tool`: what a tool is given, and how its calls run."""

import asyncio
import threading
from datetime import date

import pytest
from pydantic_ai import ModelRetry, RunContext

from calfkit import (
    FaultTypes,
    NodeDef,
    NodeFaultError,
    ToolContext,
    ToolNodeDef,
    Tools,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.models import Call
from calfkit.testing import MemoryMesh, tool_call


async def test_the_model_sees_the_signature_and_docstring_but_no_context(scripted, run):
    @agent_tool
    def weather(ctx: ToolContext, city: str, days: int = 1) -> str:
        """Forecast the weather.

        Args:
            city: Where.
        """

    agent = scripted("helper", ["Hi."], tools=[weather])
    await run(agent, weather)
    spec = agent.asked[0].tools["weather"]
    assert spec.description == "Forecast the weather."
    assert spec.schema["required"] == ["city"]
    assert spec.schema["properties"] == {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "default": 1},
    }


async def test_a_name_gives_the_tool_its_identity_and_topics(scripted, run, results):
    def lookup() -> str:
        return "Found."

    for tool in agent_tool(lookup, name="find"), agent_tool(name="find")(lookup):
        assert isinstance(tool, ToolNodeDef)
        assert (tool.subscribe_topics, tool.publish_topic) == (
            ["tool.find.input"],
            "tool.find.output",
        )
        agent = scripted("helper", [tool_call("find"), "Done."], tools=[tool])
        await run(agent, tool)
        assert results(agent) == ["Found."]


async def test_a_tool_can_still_be_called_as_its_function(add):
    assert await add(1, b=2) == 3
    assert agent_tool(lambda city: city.upper(), name="shout")("oslo") == "OSLO"


async def test_a_result_also_goes_to_the_output_topic(scripted, add):
    heard = asyncio.Queue()

    @consumer(subscribe_topics="tool.add.output", agent_output_type=int)
    async def listen(ctx):
        heard.put_nowait(ctx.output)

    agent = scripted("helper", [tool_call("add", a=1, b=2), "Done."], tools=[add])
    async with MemoryMesh(agent, add, listen) as client:
        await client.agent("helper").execute("Go.")
        assert await heard.get() == 3


async def test_the_context_describes_the_call(scripted, run):
    seen = []

    @agent_tool
    def probe(ctx: ToolContext) -> None:
        seen.append(ctx)

    @probe.resource("db")
    def database(ctx):
        yield "connection"

    agent = scripted("helper", [[tool_call("probe"), tool_call("probe")], "Done."], tools=[probe])
    result = await run(agent, probe, deps={"user": "ada"}, correlation_id="run-1")
    ctx, second = seen
    assert isinstance(ctx, RunContext)
    assert (ctx.deps, ctx.resources) == ({"user": "ada"}, {"db": "connection"})
    assert (ctx.correlation_id, ctx.agent_name) == ("run-1", "helper")
    assert (ctx.tool_name, ctx.retry, ctx.messages) == ("probe", 0, [])
    assert ctx.tool_call_id == result.events[0].tool_call_id
    assert ctx.idempotency_key not in ("", second.idempotency_key)
    assert "ada" not in repr(agent.asked)
    with pytest.raises(TypeError):
        ctx.resources["db"] = None


async def test_a_tool_with_history_reads_the_conversation_and_cannot_change_it(scripted, run):
    @agent_tool(history=True)
    def recall(ctx: ToolContext) -> list[str]:
        kinds = [message.kind for message in ctx.messages]
        prompt = ctx.messages[0].parts[0]
        heard, prompt.content = prompt.content, "Forged."
        return [heard, *kinds]

    agent = scripted("helper", [tool_call("recall"), "Done."], tools=[recall])
    await run(agent, recall, prompt="Remember me.")
    prompt, _, result = agent.asked[1].messages
    assert prompt.content == "Remember me."
    assert result.content == '["Remember me.","request","response"]'


async def test_model_retry_tells_the_model_and_counts_in_the_context(scripted, run, results):
    @agent_tool
    def guess(ctx: ToolContext) -> int:
        if ctx.retry < 4:
            raise ModelRetry(f"Miss {ctx.retry}.")
        return ctx.retry

    agent = scripted("helper", [*[tool_call("guess")] * 5, "Done."], tools=[guess])
    result = await run(agent, guess)
    assert results(agent) == ["Miss 0.", "Miss 1.", "Miss 2.", "Miss 3.", "4"]
    assert result.events[1].outcome == "failed"


async def test_sync_tools_run_in_threads_and_different_tools_overlap(scripted, run, results):
    both = threading.Barrier(2, timeout=30)
    tools = [agent_tool(lambda: both.wait() >= 0, name=name) for name in ("left", "right")]
    agent = scripted("helper", [[tool_call("left"), tool_call("right")], "Done."], tools=tools)
    await run(agent, *tools)
    assert results(agent) == ["true", "true"]


async def test_calls_to_one_tool_run_one_at_a_time_in_the_models_order(scripted, run):
    log = []

    @agent_tool
    async def step(number: int) -> None:
        log.append(number)
        for _ in range(100):  # Gives any call that could overlap the chance to.
            await asyncio.sleep(0)
        log.append(number)

    calls = [tool_call("step", number=number) for number in range(8)]
    await run(scripted("helper", [calls, "Done."], tools=[step]), step)
    assert log == [number for number in range(8) for _ in "ab"]


async def test_parallel_calls_overlap_and_are_answered_in_the_models_order(scripted, run, results):
    finished = [asyncio.Event() for _ in range(4)]
    finished[3].set()

    @agent_tool(parallel=True)
    async def step(number: int) -> int:
        await finished[number + 1].wait()
        finished[number].set()
        return number

    calls = [tool_call("step", number=number) for number in range(3)]
    agent = scripted("helper", [calls, "Done."], tools=[step])
    await run(agent, step)
    assert results(agent) == ["0", "1", "2"]


async def test_invalid_arguments_never_reach_the_tool(scripted, run, results, add):
    reached = []
    add.before_node(reached.append)
    calls = [tool_call("add", a="one", b=2), tool_call("add", a=1, b=2, c=3)]
    agent = scripted("helper", [calls, "Sorry."], tools=[add])
    result = await run(agent, add)
    wrong_type, extra = results(agent)
    assert "a: Input should be a valid integer" in wrong_type
    assert "c: Extra inputs" in extra
    assert [e.outcome for e in result.events if e.kind == "tool_result"] == ["denied", "denied"]
    assert reached == []


async def test_an_exception_names_the_node_the_type_and_the_message(scripted, run):
    tool = agent_tool(lambda: {}["x"], name="lookup")
    with pytest.raises(NodeFaultError, match="in 'lookup': KeyError: 'x'"):
        await run(scripted("helper", [tool_call("lookup")], tools=[tool]), tool)


async def test_a_call_waits_for_a_worker_that_has_never_started(scripted, add):
    agent = scripted("helper", [tool_call("add", a=1, b=2), "Three."], tools=[add])
    async with MemoryMesh(agent) as client:
        handle = await client.agent("helper").start("Go.")
        assert (await anext(handle.stream())).kind == "tool_call"
        async with Worker(client, [add]):
            assert (await handle.result()).output == "Three."


@pytest.mark.parametrize("hosted", [True, False])
async def test_a_timeout_ends_the_call_whether_or_not_anyone_hosts_it(scripted, run, hosted):
    @agent_tool(timeout=0.05)
    async def stall() -> None:
        await asyncio.Event().wait()

    agent = scripted("helper", [tool_call("stall")], tools=[stall])
    with pytest.raises(NodeFaultError) as raised:
        await run(agent, *[stall] * hosted)
    assert raised.value.report.error_type == FaultTypes.DEADLINE_EXCEEDED


async def test_a_timeout_ends_a_custom_nodes_call_too():
    @agent_tool(timeout=0.05)
    async def stall() -> None:
        await asyncio.Event().wait()

    class Caller(NodeDef):
        async def run(self, ctx):
            return Call("tool.stall.input", ctx.state, body={})

    async with MemoryMesh(Caller(node_id="caller", subscribe_topics="work"), stall) as client:
        with pytest.raises(NodeFaultError) as raised:
            await client.agent(topic="work").execute("Go.", timeout=30)
    assert raised.value.report.error_type == FaultTypes.DEADLINE_EXCEEDED


async def test_arguments_that_only_the_tool_can_refuse_make_an_unusable_turn(scripted, run):
    @agent_tool
    def book(day: date) -> str:
        return "Booked."

    wrong, right = tool_call("book", day="tomorrow"), tool_call("book", day="2030-01-01")
    agent = scripted("helper", [wrong, wrong, right, *[wrong] * 9], tools=[Tools("book")])
    with pytest.raises(NodeFaultError) as raised:
        await run(agent, book)
    assert raised.value.report.error_type == FaultTypes.AGENT_SELF_RETRY_EXHAUSTED
    assert len(agent.asked) == 6


@pytest.mark.parametrize(
    ("make", "error", "advice"),
    [
        (lambda: agent_tool("lookup"), TypeError, "name="),
        (lambda: agent_tool(lambda: 1), ValueError, "name="),
        (lambda: agent_tool(lambda: 1, name="a.b"), ValueError, "not a valid tool name"),
        (lambda: agent_tool(lambda: 1, name="x" * 65), ValueError, "not a valid tool name"),
        (lambda: agent_tool(lambda: 1, name="x", timeout=0), ValueError, "positive number"),
        (lambda: agent_tool(lambda: 1, name="x", paralel=True), TypeError, "paralel"),
    ],
)
def test_a_bad_declaration_is_refused_with_advice(make, error, advice):
    with pytest.raises(error, match=advice):
        make()
