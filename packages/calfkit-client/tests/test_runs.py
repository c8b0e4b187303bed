import asyncio
import json
from contextlib import aclosing

import pytest
from pydantic import BaseModel, ValidationError

from calfkit import (
    ClientClosedError,
    ClientTimeoutError,
    DeserializationError,
    Dispatch,
    NodeFaultError,
    RunCompleted,
    RunFailed,
    StatelessAgent,
    agent_tool,
)
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call


class Total(BaseModel):
    cents: int


@agent_tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def maths(script, **options):
    return StatelessAgent("maths", model_client=ScriptedModel(script), **options)


def echo():
    return maths(lambda request: request.messages[-1].content.upper())


def held_until(released):
    async def answer(request):
        await released.wait()
        return "Late."

    return maths(answer)


async def test_result_says_who_answered_what():
    async with MemoryMesh(echo()) as client:
        result = await client.agent("maths").execute("hi", correlation_id="run 1", deps={"n": 1})
    assert result.output == "HI"
    assert [part.text for part in result.output_parts] == ["HI"]
    assert (result.correlation_id, result.deps) == ("run 1", {"n": 1})
    assert (result.emitter_node_id, result.emitter_node_kind) == ("maths", "agent")
    assert [message.kind for message in result.message_history] == ["request", "response"]
    assert result.state.message_history == result.message_history
    assert not result.state_elided


async def test_concurrent_runs_each_get_their_own_answer():
    prompts = [f"run {number}" for number in range(50)]
    async with MemoryMesh(echo()) as client:
        results = await asyncio.gather(*map(client.agent("maths").execute, prompts))
    assert [result.output for result in results] == [prompt.upper() for prompt in prompts]


async def test_output_takes_the_gateways_type():
    async with MemoryMesh(maths(lambda _: Total(cents=5), final_output_type=Total)) as client:
        typed = await client.agent("maths", output_type=Total).execute("?")
        coerced = await client.agent("maths").execute("?")
        with pytest.raises(DeserializationError):
            await client.agent("maths", output_type=list[int]).execute("?")
    assert typed.output == Total(cents=5)
    assert json.loads(coerced.output) == {"cents": 5}


async def test_agent_is_reached_by_a_topic_that_it_subscribes_to():
    async with MemoryMesh(maths(["Yes."], subscribe_topics="sums")) as client:
        assert (await client.agent(topic="sums").execute("?")).output == "Yes."


async def test_a_runs_deps_override_the_factorys_which_is_asked_each_time():
    numbers = iter(range(2))
    async with MemoryMesh(echo(), deps_factory=lambda: {"n": next(numbers), "by": "web"}) as client:
        first = await client.agent("maths").execute("?")
        second = await client.agent("maths").execute("?", deps={"by": "cron"})
    assert (first.deps, second.deps) == ({"n": 0, "by": "web"}, {"n": 1, "by": "cron"})


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        (7, {}, "A prompt is a string"),
        ("?", {"deps": {"db": object()}}, "deps"),
        ("?", {"dependencies": {}}, "Unknown argument 'dependencies'"),
        ("?", {"correlation_id": "a\nb"}, "not a valid correlation id"),
        ("?", {"deadline": -1}, "positive number"),
        ("?", {"message_history": "Hello"}, "list of messages"),
    ],
)
async def test_bad_argument_is_refused_before_anything_is_sent(prompt, options, cause):
    model = ScriptedModel(["Fine."])
    async with MemoryMesh(StatelessAgent("maths", model_client=model)) as client:
        with pytest.raises((TypeError, ValueError), match=cause):
            await client.agent("maths").send(prompt, **options)
        await client.agent("maths").execute("good")
    assert len(model.requests) == 1


async def test_stream_gives_each_step_and_then_the_terminal_however_late_it_is_read():
    script = [["Adding.", tool_call("add", a=1, b=2)], "It is 3."]
    async with MemoryMesh(maths(script, tools=[add]), add) as client:
        handle = await client.agent("maths").start("?")
        live = [event async for event in handle.stream()]
        assert (await handle.result()).output == "It is 3."
        assert [event async for event in handle.stream()] == live
    said, called, answered, end = live
    assert [event.kind for event in live[:3]] == ["agent_message", "tool_call", "tool_result"]
    assert said.parts[0].text == "Adding."
    assert (called.name, called.args) == ("add", {"a": 1, "b": 2})
    assert (answered.tool_call_id, answered.outcome) == (called.tool_call_id, "success")
    assert {(e.emitter, e.frame_id, e.depth) for e in live[:3]} == {
        ("maths", said.frame_id, said.depth)
    }
    assert end == RunCompleted(
        output="It is 3.", correlation_id=handle.correlation_id, agent="maths"
    )
    for event in live:
        assert type(event).model_validate_json(event.model_dump_json()) == event
        with pytest.raises(ValidationError, match="frozen"):
            event.correlation_id = "other"


async def test_fault_is_raised_by_result_and_yielded_by_stream():
    async with MemoryMesh(maths([NodeFaultError("maths.too_hard")])) as client:
        handle = await client.agent("maths").start("?")
        with pytest.raises(NodeFaultError) as raised:
            await handle.result()
        [end] = [event async for event in handle.stream()]
    assert raised.value.report.error_type == "maths.too_hard"
    assert end == RunFailed(report=raised.value.report, correlation_id=handle.correlation_id)


async def test_run_survives_a_timeout_and_an_abandoned_wait():
    released = asyncio.Event()
    async with MemoryMesh(held_until(released)) as client:
        handle = await client.agent("maths").start("?")
        abandoned = asyncio.create_task(handle.result())
        with pytest.raises(ClientTimeoutError) as raised:
            await handle.result(timeout=0.01)
        abandoned.cancel()
        released.set()
        assert (await handle.result()).output == "Late."
    assert (raised.value.correlation_id, raised.value.timeout) == (handle.correlation_id, 0.01)


async def test_closing_ends_every_wait_and_refuses_new_runs():
    released = asyncio.Event()
    async with MemoryMesh(held_until(released)) as client, client.events() as events:
        handle = await client.agent("maths").start("?")
        waiting = asyncio.create_task(handle.result())
        await client.aclose()
        with pytest.raises(ClientClosedError) as raised:
            await waiting
        assert raised.value.correlation_id == handle.correlation_id
        assert [event async for event in events] == []
        uses = client.agent("maths").send("?"), client.cancel("run"), client.approvals.list()
        for use in *uses, client.mesh.get_agents():
            with pytest.raises(ClientClosedError):
                await use
        released.set()


async def test_sent_run_is_seen_by_every_event_stream():
    script = [tool_call("add", a=1, b=2), "It is 3."]
    async with (
        MemoryMesh(maths(script, tools=[add]), add) as client,
        client.events() as everything,
        client.events(terminal_only=True) as terminals,
    ):
        sent = await client.agent("maths").send("?")
        end = await anext(terminals)
        seen = [await anext(everything) for _ in range(3)]
    assert sent == Dispatch(end.correlation_id)
    assert not hasattr(sent, "result")
    assert [event.kind for event in seen] == ["tool_call", "tool_result", end.kind]


async def test_slow_event_stream_drops_the_oldest_and_counts_them():
    async with MemoryMesh(echo(), firehose_buffer_size=2) as client, client.events() as events:
        for prompt in "abcde":
            await client.agent("maths").execute(prompt)
        assert [(await anext(events)).output for _ in range(2)] == ["D", "E"]
        assert events.dropped == 3


async def test_leaving_a_stream_early_does_not_end_the_run():
    script = [tool_call("add", a=1, b=2), "It is 3."]
    async with MemoryMesh(maths(script, tools=[add]), add) as client:
        handle = await client.agent("maths").start("?")
        async with aclosing(handle.stream()) as steps:
            await anext(steps)
        assert (await handle.result()).output == "It is 3."


async def test_output_arrives_when_its_history_no_longer_fits():
    @agent_tool
    def read() -> str:
        """Read a page."""
        return "x" * 30_000

    agent = maths([*(tool_call("read") for _ in range(3)), "Read."], tools=[read])
    async with MemoryMesh(agent, read, max_message_bytes=50_000) as client:
        result = await client.agent("maths").execute("?")
    assert (result.output, result.state_elided) == ("Read.", True)
    for name in ("state", "message_history", "metadata"):
        with pytest.raises(Exception, match="did not fit in a message"):
            getattr(result, name)
