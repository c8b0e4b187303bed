"""`publish_topic`, and the nodes that read it."""

from functools import partial

import pytest
from pydantic import BaseModel

from calfkit import ConsumerNode, NodeDef, Worker, agent_tool, consumer, handler
from calfkit.exceptions import RegistryConfigError
from calfkit.models import ConsumerContext, DataPart, Next, State, TextPart
from calfkit.testing import MemoryMesh, tool_call
from harness import eventually
from harness.authoring import agent, node, raises, watcher


class Order(BaseModel):
    id: int


async def run_until(condition, first, *others, **options):
    async with MemoryMesh(first, *others) as client:
        await client.agent(first.name).send("go", **options)
        return await eventually(condition)


async def test_a_consumer_sees_an_agents_result_with_its_context():
    seen = []

    @consumer(subscribe_topics="agent.out", agent_output_type=str)
    async def audit(ctx: ConsumerContext[str]) -> None:
        seen.append(ctx)

    audit.on_startup(lambda ctx: ctx.resources.update(db="open"))
    talker, _ = agent("Hello.", publish_topic="agent.out")
    talker.before_node(lambda ctx: setattr(ctx.state, "metadata", {"n": 1}))
    [ctx] = await run_until(lambda: seen, talker, audit, deps={"user": "ada"}, correlation_id="r")

    assert isinstance(audit, ConsumerNode)
    assert audit.name == "audit"
    assert isinstance(ctx, ConsumerContext)
    assert (ctx.output, ctx.output_parts, ctx.fault) == ("Hello.", [TextPart("Hello.")], None)
    assert (ctx.correlation_id, ctx.emitter_node_id, ctx.emitter_node_kind) == (
        "r",
        "agent",
        "agent",
    )
    assert (ctx.deps, ctx.resources) == ({"user": "ada"}, {"db": "open"})
    assert [m.content for m in ctx.message_history.to_messages()] == ["go", "Hello."]
    assert (ctx.message_history, ctx.metadata) == (ctx.state.message_history, {"n": 1})
    with pytest.raises(AttributeError):
        ctx.state = State()
    with pytest.raises(ValueError, match="frozen"):
        ctx.state.metadata = None
    for mapping in (ctx.deps, ctx.resources):
        with pytest.raises(TypeError):
            mapping["new"] = 1


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ({}, {"id": 4}),
        ({"agent_output_type": Order}, Order(id=4)),
        ({"agent_output_type": str}, '{"id":4}'),
    ],
)
async def test_the_output_is_read_as_the_type_that_is_asked_for(options, output):
    tap, seen = watcher("out", **options)
    [ctx] = await run_until(
        lambda: seen, node("a", lambda ctx: Order(id=4), publish_topic="out"), tap
    )
    assert (ctx.output, ctx.output_parts) == (output, [DataPart({"id": 4})])


async def test_a_call_and_a_fault_have_no_output():
    tap, seen = watcher(["shop.in", "shop.out"], agent_output_type=Order)
    shop = node("shop", raises(KeyError()), subscribe_topics="shop.in", publish_topic="shop.out")
    async with MemoryMesh(shop, tap) as client:
        await client.agent(topic="shop.in").send("go")
        await eventually(lambda: len(seen) == 2)

    call, fault = sorted(seen, key=lambda ctx: ctx.fault is not None)
    assert [(ctx.output, ctx.output_parts) for ctx in seen] == [(None, [])] * 2
    assert (call.emitter_node_kind, len(call.message_history)) == ("client", 1)
    assert fault.fault.exception.type == "KeyError"


async def test_each_node_publishes_its_ending_and_nothing_before_it():
    @agent_tool
    def add(a: int, b: int) -> int:
        return a + b

    adding, _ = agent(["Wait.", tool_call("add", a=1, b=2)], "3.", tools=[add], publish_topic="out")
    (tap, seen), (tool_tap, tool_seen) = watcher("out"), watcher("tool.add.output", "tools")
    await run_until(lambda: seen and tool_seen, adding, add, tap, tool_tap)

    assert [ctx.output for ctx in seen] == ["3."]
    assert [(ctx.output, ctx.emitter_node_kind) for ctx in tool_seen] == [(3, "tool")]


async def test_every_consumer_gets_every_message_and_replicas_share_them():
    (one, seen_by_one), (two, seen_by_two) = watcher("out", "one"), watcher("out", "two")
    replica, seen_by_replica = watcher("out", "one")
    source = node("source", lambda ctx: ctx.correlation_id, publish_topic="out")
    runs = [f"run-{n:02}" for n in range(20)]
    async with MemoryMesh(source, one, two) as client, Worker(client, [replica]):
        for run in runs:
            await client.agent("source").send("go", correlation_id=run)
        await eventually(lambda: len(seen_by_two) == len(seen_by_one + seen_by_replica) == 20)

    assert seen_by_one
    assert seen_by_replica
    for seen in (seen_by_one + seen_by_replica, seen_by_two):
        assert sorted(ctx.output for ctx in seen) == runs


@pytest.mark.parametrize("first", [{"id": 0}, "not an order"])
async def test_a_message_that_a_consumer_cannot_handle_is_a_dead_letter(first, caplog):
    seen = []

    @consumer(subscribe_topics="out", agent_output_type=Order)
    def ledger(ctx):
        seen.append(1 / ctx.output.id)

    source = node("source", lambda ctx: ctx.deps["say"], publish_topic="out")
    async with MemoryMesh(source, ledger) as client:
        for say in (first, {"id": 2}):
            await client.agent("source").execute("go", deps={"say": say}, timeout=30)
        await eventually(lambda: seen and "Dead letter from 'ledger'" in caplog.text)
    assert seen == [0.5]


async def test_a_published_output_starts_a_run_on_a_node_that_subscribes():
    class Shipping(NodeDef):
        @handler("*", schema=Order)
        def ship(self, ctx, order):
            return f"shipped {order.id} from {ctx.emitter_node_id}"

    source = node("source", lambda ctx: Order(id=4), publish_topic="orders")
    shipping = Shipping(node_id="shipping", subscribe_topics="orders", publish_topic="shipped")
    tap, seen = watcher("shipped")
    [ctx] = await run_until(lambda: seen, source, shipping, tap, correlation_id="run-1")
    assert (ctx.output, ctx.correlation_id) == ("shipped 4 from source", "run-1")


async def test_a_node_that_owes_no_reply_may_decline_in_silence(caplog):
    awaiting = []

    async def decline(ctx):
        awaiting.append(ctx.awaiting_reply)
        return Next()

    source = node("source", lambda ctx: "news", publish_topic="out")
    await run_until(lambda: awaiting, source, node("picky", decline, subscribe_topics="out"))
    assert (awaiting, caplog.records) == ([False], [])


@pytest.mark.parametrize(
    ("function", "options", "error", "advice"),
    [
        (lambda ctx: None, {"name": "a", "subscribe_topics": []}, ValueError, "at least one topic"),
        (lambda ctx: None, {}, ValueError, "name="),
        (partial(print), {}, ValueError, "name="),
        (lambda: None, {"name": "a"}, RegistryConfigError, r"function of \(ctx\)"),
    ],
)
def test_a_consumer_that_could_not_work_is_refused(function, options, error, advice):
    with pytest.raises(error, match=advice):
        consumer(**{"subscribe_topics": "out", **options})(function)
