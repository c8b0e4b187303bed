"""An agent's arguments, its instructions and its loop."""

import asyncio

import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

import calfkit
from calfkit import (
    FaultTypes,
    Messaging,
    NodeFaultError,
    StatelessAgent,
    Tools,
    Worker,
    agent_tool,
    consumer,
)
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call


def test_agent_is_another_name_for_stateless_agent():
    assert calfkit.Agent is StatelessAgent


async def test_an_agent_needs_only_a_name_and_a_model(scripted, run):
    agent = scripted("helper", ["Hello."])
    result = await run(agent, prompt="Hi.")
    assert (result.output, result.emitter_node_id, result.emitter_node_kind) == (
        "Hello.",
        "helper",
        "agent",
    )
    [request] = agent.asked
    assert request.instructions == "You are a helpful AI assistant."
    assert [(m.role, m.content) for m in request.messages] == [("user", "Hi.")]
    assert request.tools == {}


async def test_an_agent_remembers_nothing_between_runs(scripted):
    agent = scripted("helper", ["One.", "Two."])
    async with MemoryMesh(agent) as client:
        await client.agent("helper").execute("First.", temp_instructions="Whisper.")
        await client.agent("helper").execute("Second.")
    assert [m.content for m in agent.asked[1].messages] == ["Second."]
    assert "Whisper." not in agent.asked[1].instructions


@pytest.mark.parametrize("topics", ["tickets", ["tickets", "mail"]])
async def test_public_topics_add_to_the_private_inbox(scripted, topics):
    agent = scripted("helper", lambda request: request.messages[0].content, subscribe_topics=topics)
    public = [topics] if isinstance(topics, str) else topics
    async with MemoryMesh(agent) as client:
        assert (await client.agent("helper").execute("By name.")).output == "By name."
        for topic in [*public, "agent.helper.private.input"]:
            assert (await client.agent(topic=topic).execute(topic)).output == topic


async def test_the_output_also_goes_to_the_publish_topic(scripted):
    heard = asyncio.Queue()

    @consumer(subscribe_topics="answers")
    async def listen(ctx):
        heard.put_nowait((ctx.correlation_id, ctx.output))

    async with MemoryMesh(scripted("helper", ["Hi."], publish_topic="answers"), listen) as client:
        result = await client.agent("helper").execute("Go.")
        assert await heard.get() == (result.correlation_id, "Hi.")


async def test_model_settings_reach_the_model_and_override_its_own(run):
    def echo(messages, info):
        return ModelResponse([TextPart(str(sorted(info.model_settings.items())))])

    model = FunctionModel(echo, settings={"temperature": 1.0, "seed": 7})
    settings = {"temperature": 0.0, "openai_user": "me"}
    result = await run(StatelessAgent("helper", model_client=model, model_settings=settings))
    assert result.output == "[('openai_user', 'me'), ('seed', 7), ('temperature', 0.0)]"


async def test_a_model_can_be_named_by_a_string(run):
    result = await run(StatelessAgent("helper", model_client="test"))
    assert result.output == "success (no tool calls)"


async def test_an_unknown_model_name_stops_the_start():
    with pytest.raises(Exception, match="nobody"):
        async with MemoryMesh(StatelessAgent("helper", model_client="nobody:nothing")):
            pass


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"name": "two words"}, ValueError, "not a valid node name"),
        ({"name": ""}, ValueError, "not a valid node name"),
        ({"description": "x" * 513}, ValueError, "512"),
        ({"subscribe_topics": "a b"}, ValueError, "not a valid topic name"),
        ({"subscribe_topics": "a", "publish_topic": "a"}, ValueError, "its own output"),
        ({"model_client": None}, TypeError, "model_client"),
        ({"model_client": ScriptedModel}, TypeError, "model_client"),
        ({"system_prompt": lambda: "Hi."}, TypeError, "@agent.instructions"),
        ({"model_settings": {"temprature": 0}}, TypeError, "'temperature'"),
        ({"tools": Tools("add")}, TypeError, "in a list"),
        ({"peers": Messaging("billing")}, TypeError, "in a list"),
        ({"tools": [len]}, TypeError, "@agent_tool"),
        ({"tools": ["add"]}, TypeError, r"Tools\(...\)"),
        ({"tools": [Messaging("billing")]}, TypeError, "peers="),
        ({"peers": ["billing"]}, TypeError, r"Messaging\(...\)"),
    ],
)
def test_a_bad_argument_is_refused_with_advice(options, error, advice):
    with pytest.raises(error, match=advice):
        StatelessAgent(**{"name": "helper", "model_client": ScriptedModel([]), **options})


async def test_instructions_are_computed_each_turn_and_kept_out_of_the_history(scripted, run, add):
    script = [tool_call("add", a=1, b=1), "Two."]
    agent = scripted("helper", script, system_prompt="Be brief.", tools=[add])
    ticks = iter("12")

    @agent.instructions
    def clock():
        return f"Tick {next(ticks)}."

    @agent.instructions
    async def customer(ctx):
        return f"Serve {ctx.deps['user']}."

    @agent.instructions
    async def nothing():
        return None

    result = await run(agent, add, deps={"user": "Ada"}, temp_instructions="Use French.")
    assert [request.instructions for request in agent.asked] == [
        f"Be brief.\n\nTick {turn}.\n\nServe Ada.\n\nUse French." for turn in (1, 2)
    ]
    assert "Tick" not in result.message_history.to_json()
    assert await nothing() is None


async def test_instructions_that_are_not_text_fail_the_run_by_name(scripted, run):
    agent = scripted("helper", ["Hi."])

    @agent.instructions
    def profile():
        return {"tier": "gold"}

    with pytest.raises(NodeFaultError, match=r"profile.* not dict"):
        await run(agent)


def test_instructions_with_the_wrong_parameters_are_refused(scripted):
    with pytest.raises(TypeError, match=r"\(ctx\)"):
        scripted("helper", []).instructions(lambda ctx, extra: "")


async def test_an_empty_system_prompt_sends_no_instructions(scripted, run):
    agent = scripted("helper", ["Hi."], system_prompt="")
    await run(agent)
    assert agent.asked[0].instructions is None


async def test_tools_added_to_a_serving_agent_are_offered_next_turn(scripted, results, add):
    @agent_tool
    def today() -> str:
        return "Monday"

    def add_more(request):
        agent.add_tools(Tools("today"))
        return tool_call("add", a=1, b=2)

    agent = scripted("helper", [add_more, tool_call("today"), "Done."])
    async with MemoryMesh(agent) as client, Worker(client, [add, today]):
        agent.add_tools(add)
        await client.agent("helper").execute("Go.")
    assert [list(request.tools) for request in agent.asked[:2]] == [["add"], ["add", "today"]]
    assert results(agent) == ["3", "Monday"]


async def test_a_refused_add_tools_changes_nothing(scripted, run, add):
    agent = scripted("helper", ["Hi."], tools=[add])
    with pytest.raises(ValueError, match="'add' is declared twice"):
        agent.add_tools(Tools("other"), Tools("add"))
    await run(agent, add)
    assert list(agent.asked[0].tools) == ["add"]


async def test_a_turn_streams_as_its_text_its_calls_and_their_results(scripted, run, add):
    script = [["Adding.", tool_call("add", a=1, b=2)], "Three."]
    result = await run(scripted("helper", script, tools=[add]), add)
    said, called, answered, completed = result.events
    assert (said.kind, said.parts[0].text, said.emitter) == ("agent_message", "Adding.", "helper")
    assert (called.name, called.args) == ("add", {"a": 1, "b": 2})
    assert (answered.tool_call_id, answered.outcome) == (called.tool_call_id, "success")
    assert (completed.output, completed.agent) == ("Three.", "helper")


async def test_an_unknown_tool_is_denied_and_its_siblings_run(scripted, run, results, add):
    agent = scripted("helper", [[tool_call("sum"), tool_call("add", a=1, b=2)], "3."], tools=[add])
    result = await run(agent, add)
    assert results(agent) == ["There is no such tool. You have: add.", "3"]
    assert [e.outcome for e in result.events if e.kind == "tool_result"] == ["denied", "success"]


async def test_a_good_turn_forgives_the_bad_ones_before_it(scripted, run, add):
    bad, good = tool_call("add", a=1), tool_call("add", a=1, b=2)
    agent = scripted("helper", [bad, "", good, bad, bad, "Done."], tools=[add])
    assert (await run(agent, add)).output == "Done."


async def test_bad_turns_of_any_kind_add_up(scripted, run, add):
    agent = scripted("helper", [tool_call("add"), " ", tool_call("sum"), "Late."], tools=[add])
    with pytest.raises(NodeFaultError) as raised:
        await run(agent, add)
    assert raised.value.report.error_type == FaultTypes.AGENT_SELF_RETRY_EXHAUSTED
    assert len(agent.asked) == 3


async def test_concurrent_runs_keep_their_own_conversations(scripted, add):
    def double(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else tool_call("add", a=last.content, b=1)

    async with MemoryMesh(scripted("helper", double, tools=[add]), add) as client:
        runs = [client.agent("helper").execute(str(number)) for number in range(20)]
        outputs = [result.output for result in await asyncio.gather(*runs)]
    assert outputs == [str(number + 1) for number in range(20)]


@pytest.mark.parametrize(("statuses", "retryable"), [((400, 503), True), ((400, 401), False)])
async def test_a_fallback_model_is_worth_retrying_if_any_of_its_models_is(run, statuses, retryable):
    model = FallbackModel(*(ScriptedModel([ModelHTTPError(status, "m")]) for status in statuses))
    with pytest.raises(NodeFaultError) as raised:
        await run(StatelessAgent("helper", model_client=model, retry=None))
    assert raised.value.report.retryable is retryable
