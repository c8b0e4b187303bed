"""Custom nodes: routes, actions, and what becomes of the state."""

import asyncio
from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel

from calfkit import BaseNodeDef, FaultTypes, NodeDef, agent_tool, handler
from calfkit.exceptions import RegistryConfigError
from calfkit.models import (
    Call,
    DataPart,
    FilePart,
    Next,
    ReturnCall,
    State,
    TailCall,
    TextPart,
    ToolCallPart,
)
from calfkit.testing import MemoryMesh
from harness.authoring import agent, caller, fault_of, node, output_of, result_of, topic_of


class Order(BaseModel):
    id: int
    due: date | None = None


@dataclass
class Point:
    x: int


class Orders(NodeDef[str]):
    @handler("*")
    def anything(self, ctx):
        return Next() if ctx.payload == "pass" else "anything"

    @handler("order.*")
    async def any_order(self, ctx):
        return Next() if ctx.payload in ("pass", "not mine") else "any order"

    @handler("order.paid", schema=Order)
    @handler("order.settled", schema=Order)
    async def paid(self, ctx, order):
        return f"paid {order.id} in {order.due.year}"

    async def run(self, ctx):
        return "run"


def sender(target, **call):
    def run(ctx):
        return ctx.callee_result.value if ctx.callee_result else Call(target, ctx.state, **call)

    return node("sender", run)


def routed(kind, route, body=None):
    target = kind(node_id="orders", subscribe_topics="orders.in")
    return sender("orders.in", route=route, body=body), target


@pytest.mark.parametrize(
    ("route", "body", "taker"),
    [
        ("order.paid", Order(id=4, due=date(2030, 1, 2)), "paid 4 in 2030"),
        ("order.settled", {"id": "5", "due": "2031-01-02"}, "paid 5 in 2031"),
        ("order.paid", {"id": "four"}, "any order"),
        ("order.paid.late", None, "any order"),
        ("order.*", None, "any order"),
        ("order", None, "anything"),
        ("orders.paid", None, "anything"),
        (None, None, "anything"),
        ("order.lost", "not mine", "anything"),
        ("order.lost", "pass", "run"),
    ],
)
async def test_the_most_particular_handler_that_accepts_a_call_takes_it(route, body, taker):
    assert await output_of(*routed(Orders, route, body)) == taker


async def test_a_subclass_inherits_overrides_and_moves_handlers():
    class Special(Orders):
        def anything(self, ctx):
            return "overridden"

        @handler("order.refunded")
        def paid(self, ctx):
            return "moved"

    assert await output_of(*routed(Special, "other")) == "overridden"
    assert await output_of(*routed(Special, "order.refunded")) == "moved"
    assert await output_of(*routed(Special, "order.paid", {"id": 1})) == "any order"


@pytest.mark.parametrize(
    ("route", "reason"), [("order.paid", "id: Field required"), ("order.lost", "no handler")]
)
async def test_a_call_that_no_handler_takes_is_rejected_with_the_reason(route, reason):
    class Strict(NodeDef):
        @handler("order.paid", schema=Order)
        def paid(self, ctx, order):
            return "paid"

    report = await fault_of(*routed(Strict, route, {}))
    assert (report.error_type, report.details) == (FaultTypes.DELIVERY_REJECTED, {"route": route})
    assert reason in report.message


async def test_the_same_handler_runs_again_when_its_call_returns():
    class Asking(NodeDef):
        @handler("order.paid", schema=Order)
        def paid(self, ctx, order):
            if ctx.delivery_kind == "call":
                return Call(topic_of("stock"), ctx.state)
            return f"{order.id}: {ctx.callee_result.value}"

    nodes = *routed(Asking, "order.paid", {"id": 4}), node("stock", lambda ctx: "reserved")
    assert await output_of(*nodes) == "4: reserved"


async def test_node_def_can_be_used_as_it_is():
    plain = NodeDef(node_id="plain", subscribe_topics=["a", "b", "a"], publish_topic="c")
    assert isinstance(plain, BaseNodeDef)
    assert (plain.node_id, plain.subscribe_topics, plain.publish_topic) == (
        "plain",
        ["a", "b"],
        "c",
    )
    assert (await fault_of(plain)).error_type == FaultTypes.DELIVERY_REJECTED

    plain.before_node(lambda ctx: "from a seam")
    assert await output_of(plain) == "from a seam"


async def test_a_client_reaches_a_custom_node_by_name_or_topic_with_its_prompt_in_the_state():
    def echo(ctx):
        return [ctx.state.message_history.to_messages()[-1].content, ctx.payload, ctx.route]

    async with MemoryMesh(node("echo", echo, subscribe_topics="echo.in")) as client:
        for address in {"name": "echo"}, {"topic": "echo.in"}:
            result = await client.agent(**address, output_type=list).execute("hello", timeout=30)
            assert result.output == ["hello", None, None]
            assert (result.emitter_node_id, result.emitter_node_kind) == ("echo", "node")


PARTS = [
    TextPart("a", metadata={"lang": "en"}),
    DataPart({"b": None}),
    FilePart("image/png", data=b"\xfb\xff\x00"),
    FilePart("text/csv", "s3://bucket/file"),
    ToolCallPart("id", "add", {"a": 1}),
]


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        ("text", [TextPart("text")]),
        (None, []),
        ([], [DataPart([])]),
        (Order(id=1), [DataPart({"id": 1, "due": None})]),
        ((Point(1), date(2030, 1, 2)), [DataPart([{"x": 1}, "2030-01-02"])]),
        (PARTS[2], [PARTS[2]]),
        (PARTS, PARTS),
        (tuple(PARTS), PARTS),
    ],
)
async def test_a_plain_value_is_the_output(value, parts):
    assert (await result_of(node("plain", lambda ctx: value))).output_parts == parts


@pytest.mark.parametrize("value", [object(), "\ud800", b"\xff", Next])
async def test_an_output_that_json_cannot_hold_is_a_fault(value):
    report = await fault_of(node("odd", lambda ctx: value))
    assert "The output cannot be written as JSON" in report.message


async def test_metadata_that_json_cannot_hold_is_a_fault():
    report = await fault_of(node("odd", lambda ctx: ReturnCall(State(metadata=object()))))
    assert "state.metadata cannot be written as JSON" in report.message


async def test_return_call_ends_in_the_state_that_it_is_given():
    result = await result_of(node("end", lambda ctx: ReturnCall(State(metadata={"n": 1}), "bye")))
    assert (result.output, result.state) == ("bye", State(metadata={"n": 1}))


async def test_the_target_of_a_tail_call_answers_the_original_caller():
    middle = node("middle", lambda ctx: TailCall(topic_of("last"), State(metadata="passed")))
    last = node("last", lambda ctx: [ctx.state.metadata, ctx.emitter_node_id, ctx.deps["user"]])

    direct = await result_of(middle, last, deps={"user": "ada"})
    assert (direct.output, direct.emitter_node_id) == (["passed", "middle", "ada"], "last")
    assert await output_of(caller("middle"), middle, last, deps={"user": "ada"}) == [direct.output]


@pytest.mark.parametrize(
    ("action", "kept"),
    [
        (lambda to, ctx: Call(to, ctx.state), ["caller", "callee"]),
        (lambda to, ctx: Call(to, State(metadata=[])), ["callee"]),
        (lambda to, ctx: Call(to, ctx.state, isolate_state=True), ["caller"]),
        (lambda to, ctx: [Call(to, ctx.state)], ["caller"]),
        (lambda to, ctx: [Call(to, ctx.state), Call(to, State(metadata=[]))], ["caller"]),
    ],
)
async def test_only_a_single_call_that_is_not_isolated_takes_its_callees_state(action, kept):
    def call(ctx):
        if ctx.callee_results:
            return "done"
        ctx.state.metadata = ["caller"]
        return action(topic_of("callee"), ctx)

    callee = node("callee", lambda ctx: ctx.state.metadata.append("callee"))
    assert (await result_of(node("caller", call), callee)).metadata == kept


@pytest.mark.parametrize("collect", [list, tuple, lambda calls: calls])
async def test_a_fan_out_runs_once_more_with_results_in_the_order_of_its_calls(collect):
    others_done, runs = asyncio.Event(), []

    async def slow(ctx):
        await others_done.wait()
        return ctx.payload

    async def quick(ctx):
        others_done.set()
        return ctx.payload

    def spread(ctx):
        runs.append(ctx.delivery_kind)
        if ctx.callee_results:
            return [[result.tag, result.value] for result in ctx.callee_results]
        names = enumerate(["slow", "quick", "quick"])
        return collect(Call(topic_of(name), ctx.state, body=n, tag=name) for n, name in names)

    output = await output_of(node("spread", spread), node("slow", slow), node("quick", quick))
    assert output == [["slow", 0], ["quick", 1], ["quick", 2]]
    assert runs == ["call", "return"]


@pytest.mark.parametrize("stray", ["text", ReturnCall(State())])
async def test_a_list_of_calls_holds_nothing_else(stray):
    report = await fault_of(node("mixed", lambda ctx: [Call("somewhere", ctx.state), stray]))
    assert "holds nothing else" in report.message


async def test_a_custom_node_can_consult_an_agent_and_call_a_tool():
    @agent_tool
    def count(text: str) -> int:
        return len(text)

    def pipeline(ctx):
        result = ctx.callee_result
        if result is None:
            return Call(topic_of("agent"), State(), body="Name a fruit.", isolate_state=True)
        if result.tag is None:
            return Call("tool.count.input", ctx.state, body={"text": result.value}, tag="count")
        return result.value

    asked, model = agent("apple")
    result = await result_of(node("pipeline", pipeline), asked, count)

    assert (result.output, len(result.message_history)) == (5, 1)
    [question] = model.requests[0].messages
    assert question.content.endswith("Name a fruit.")


@pytest.mark.parametrize(
    ("make", "error", "advice"),
    [
        (lambda: Call("no spaces", State()), ValueError, "topic name"),
        (lambda: Call("t", {}), TypeError, "takes a State"),
        (lambda: Call("t", State(), tag=1), TypeError, "tag is a string"),
        (lambda: Call("t", State(), route=["a"]), TypeError, "route is a string"),
        (lambda: TailCall("t", None), TypeError, "takes a State"),
        (lambda: ReturnCall("the output"), TypeError, "takes a State"),
        (lambda: ReturnCall(State(), Call("t", State())), TypeError, "takes an output"),
    ],
)
def test_a_malformed_action_is_refused_where_it_is_written(make, error, advice):
    with pytest.raises(error, match=advice):
        make()


@pytest.mark.parametrize("route", ["", "a..b", "a.", "*.paid", "a.*.b", "a*", "a b", None, print])
def test_a_malformed_route_is_refused(route):
    with pytest.raises(RegistryConfigError, match="is not a route"):
        handler(route)


@pytest.mark.parametrize(
    ("schema", "method"), [(None, lambda self, ctx, payload: 1), (Order, lambda self, ctx: 1)]
)
def test_a_handler_takes_a_payload_if_and_only_if_it_has_a_schema(schema, method):
    with pytest.raises(RegistryConfigError, match="must take"):
        handler("a", schema=schema)(method)


def test_two_handlers_of_one_route_are_refused():
    twins = {name: handler("a")(lambda self, ctx: 1) for name in ("one", "two")}
    with pytest.raises(RegistryConfigError, match="two handlers for 'a'"):
        type("Twins", (NodeDef,), twins)


def test_a_helper_method_cannot_replace_the_frameworks_by_accident():
    with pytest.raises(RegistryConfigError, match=r"Mine\._define .* Rename it"):
        type("Mine", (NodeDef,), {"_define": lambda self, order: order})


@pytest.mark.parametrize(
    ("topics", "advice"),
    [
        ({"subscribe_topics": "loop", "publish_topic": "loop"}, "its own output"),
        ({"publish_topic": topic_of("mine")}, "its own output"),
        ({"publish_topic": topic_of("other")}, "Calfkit's own"),
        ({"publish_topic": "calf.deadletters"}, "Calfkit's own"),
        ({"subscribe_topics": "calf.journal.other"}, "Calfkit's own"),
    ],
)
def test_topics_that_would_loop_or_corrupt_a_run_are_refused(topics, advice):
    with pytest.raises(ValueError, match=advice):
        node("mine", print, **topics)
