"""Each limit on a frame: the most that is allowed works, and one more is a typed fault."""

import asyncio

import pytest

from calfkit import FaultTypes, NodeFaultError, Worker
from calfkit.models import Call, DataPart, ReturnCall, State, TailCall
from calfkit_core import limits
from harness import eventually
from harness.authoring import caller, fault_of, node, output_of, topic_of


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


async def assert_limit(build, limit, of):
    assert await output_of(*build(limit)) == "done"
    report = await fault_of(*build(limit + 1))
    assert report.error_type == FaultTypes.LIMIT_EXCEEDED
    assert report.details == {"limit": limit, "of": of}


async def test_calls_nest_16_deep():
    def build(depth):
        def recurse(ctx):
            if ctx.callee_results or ctx.payload == depth:
                return "done"
            return Call(topic_of("deep"), ctx.state, body=(ctx.payload or 0) + 1)

        return [node("deep", recurse)]

    await assert_limit(build, 16, "nested calls")


async def test_a_run_is_handed_on_128_times():
    def build(count):
        async def hand_on(ctx):
            so_far = ctx.state.metadata or 0
            return (
                "done" if so_far == count else TailCall(topic_of("a"), State(metadata=so_far + 1))
            )

        return [node("a", hand_on)]

    await assert_limit(build, 128, "handoffs")


async def test_a_frame_takes_only_so_many_steps(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS_PER_FRAME", 5)  # The real one takes minutes to reach.

    def build(steps):
        def loop(ctx):
            ctx.state.metadata = (ctx.state.metadata or 0) + 1
            return "done" if ctx.state.metadata == steps else Call(topic_of("b"), ctx.state)

        return node("a", loop), node("b", lambda ctx: None)

    await assert_limit(build, 5, "steps in one frame")


async def test_a_node_with_too_many_open_frames_refuses_new_calls_for_now(client, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OPEN_FRAMES", 1)
    waiting = []
    release = asyncio.Event()

    async def slow(ctx):
        waiting.append(ctx)
        return await release.wait()

    async with Worker(client, [caller("slow"), node("slow", slow)]):
        gateway = client.agent("caller", output_type=list)
        first = await gateway.start("go")
        await eventually(lambda: waiting)
        with pytest.raises(NodeFaultError, match="open frames") as raised:
            await gateway.execute("go", timeout=30)
        release.set()
        assert (await first.result(timeout=30)).output == [True]
    assert raised.value.report.retryable


async def test_a_fan_out_holds_256_calls_and_a_wider_one_sends_none():
    served = []

    async def serve(ctx):
        served.append(ctx.idempotency_key)
        return 1

    report = await fault_of(caller(*["b"] * 257), node("b", serve))
    assert (report.error_type, served) == (FaultTypes.FANOUT_ABORTED, [])
    assert report.details == {"reason": "too_many_calls"}

    assert await output_of(caller(*["b"] * 256), node("b", serve)) == [1] * 256
    assert len(set(served)) == len(served) == 256


CARRIERS = {
    "output": lambda value, ctx: value,
    "part": lambda value, ctx: DataPart(value),
    "metadata": lambda value, ctx: ReturnCall(State(metadata=value)),
    "body": lambda value, ctx: Call(topic_of("b"), ctx.state, body=value),
    "state of a call": lambda value, ctx: [Call(topic_of("b"), State(metadata=value))],
}


@pytest.mark.parametrize("carry", CARRIERS.values(), ids=CARRIERS)
async def test_json_nests_64_deep(carry):
    def build(depth):
        first = node("a", lambda ctx: 1 if ctx.callee_results else carry(nested(depth), ctx))
        return first, node("b", lambda ctx: ctx.payload)

    await output_of(*build(64))
    assert "more than 64 levels" in (await fault_of(*build(65))).message
    assert "JSON" in (await fault_of(*build(5000))).message


async def test_the_deepest_details_survive_a_group_at_every_level_of_the_deepest_call():
    def branch(ctx):
        if ctx.payload == "leaf":
            raise NodeFaultError("leaf")
        if ctx.payload == 16:
            raise NodeFaultError("deepest", details={"d": nested(63)})
        bodies = (ctx.payload or 0) + 1, "leaf"
        return [Call(topic_of("a"), ctx.state, body=body) for body in bodies]

    report = await fault_of(node("a", branch))
    assert report.find("deepest").details == {"d": nested(63)}


@pytest.mark.parametrize("name", ["tool.refund", "toolbox.git", "consumer.audit", "a.forward"])
def test_a_name_that_would_share_another_nodes_journal_or_group_is_refused(name):
    with pytest.raises(ValueError, match="another node's journal"):
        node(name, lambda ctx: 1)


async def test_the_longest_names_work():
    far = node("n" * 64, lambda ctx: "done", subscribe_topics="t" * 249)
    first = node("a", lambda ctx: TailCall("t" * 249, ctx.state))
    assert await output_of(first, far) == "done"


@pytest.mark.parametrize("name", ["n" * 65, "", "a b", "a/b", "kü", ".a", "-a", "a\n", None])
def test_a_name_that_cannot_be_part_of_a_topic_is_refused(name):
    with pytest.raises(ValueError, match="not a valid node name"):
        node(name, print)


@pytest.mark.parametrize("option", ["subscribe_topics", "publish_topic"])
@pytest.mark.parametrize("topic", ["t" * 250, "", "..", "a,b", " a"])
def test_a_topic_that_kafka_would_refuse_is_refused_at_once(option, topic):
    with pytest.raises(ValueError, match="not a valid topic name"):
        node("a", print, **{option: topic})
