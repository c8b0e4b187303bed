"""The four seams: their order, what they are given, and what their answers mean."""

import asyncio
import threading

import pytest

from calfkit import FaultTypes, NodeFaultError, agent_tool
from calfkit.exceptions import RegistryConfigError, SeamContractError
from calfkit.models import Call, Next, ReturnCall, State, TailCall, ToolCallRef
from calfkit.testing import tool_call
from harness.authoring import (
    agent,
    caller,
    fault_of,
    node,
    output_of,
    raises,
    result_of,
    topic_of,
    types_in,
    watcher,
)

SEAMS = ["before_node", "after_node", "on_node_error", "on_callee_error"]
NO_STOCK = NodeFaultError("shop.no_stock", message="None left.")


def reaching(seam, **options):
    """Nodes whose run reaches this seam of the first."""
    if seam == "on_callee_error":
        return caller("callee", **options), node("callee", raises(KeyError("x")))
    body = raises(KeyError("x")) if seam == "on_node_error" else lambda ctx: "body"
    return (node("caller", body, **options),)


@pytest.mark.parametrize("seam", SEAMS)
async def test_a_chain_runs_in_order_until_the_first_value(seam):
    ran = []

    async def second(*arguments):
        ran.append("second")

    first, *others = reaching(seam, **{seam: [lambda *_: ran.append("first"), second]})
    decorate = getattr(first, seam)
    assert decorate(second) is second
    decorate(lambda *_: "taken")
    decorate(lambda *_: ran.append("too late"))

    assert await output_of(first, *others) in ("taken", ["taken"])
    assert ran == ["first", "second", "second"]


@pytest.mark.parametrize("seam", SEAMS)
@pytest.mark.parametrize("value", [False, 0, "", []])
async def test_a_false_value_is_an_answer(seam, value):
    output = await output_of(*reaching(seam, **{seam: lambda *_: value}))
    assert repr(output) == repr([value] if seam == "on_callee_error" else value)


@pytest.mark.parametrize("seam", SEAMS)
async def test_a_fault_minted_in_a_seam_arrives_as_written_and_skips_on_node_error(seam):
    minted = NodeFaultError("shop.closed", message="Later.", retryable=True, details={"at": 9})
    first, *others = reaching(seam, **{seam: raises(minted)})
    first.on_node_error(lambda ctx, fault: "recovered")

    report = await fault_of(first, *others)

    assert (report.error_type, report.message) == ("shop.closed", "Later.")
    assert (report.retryable, report.details, report.exception) == (True, {"at": 9}, None)
    assert report.origin_node_id == "caller"
    replaced = ["KeyError"] if seam.endswith("error") else []
    assert [cause.exception.type for cause in report.causes] == replaced


async def test_a_fault_minted_in_the_body_skips_on_node_error():
    shop = node("shop", raises(NO_STOCK), on_node_error=lambda ctx, fault: "recovered")
    assert types_in(await fault_of(shop)) == ["shop.no_stock"]


@pytest.mark.parametrize("seam", SEAMS[2:])
async def test_an_error_seam_that_returns_none_lets_the_fault_go_on_unchanged(seam):
    seen = []
    report = await fault_of(*reaching(seam, **{seam: lambda ctx, fault: seen.append(fault)}))
    assert seen == [report]


@pytest.mark.parametrize("seam", SEAMS[2:])
async def test_an_error_seam_may_raise_its_own_fault_again(seam):
    def again(ctx, fault):
        raise NodeFaultError(fault)

    assert types_in(await fault_of(*reaching(seam, **{seam: again}))) == [FaultTypes.EXCEPTION]


@pytest.mark.parametrize("seam", SEAMS[2:])
@pytest.mark.parametrize("error", [ValueError("bug"), SystemExit("bug")])
async def test_an_error_seam_that_raises_has_declined(seam, error):
    report = await fault_of(*reaching(seam, **{seam: raises(error)}))
    assert report.exception.type == "KeyError"
    assert report.details[FaultTypes.SEAM_ERRORS] == [f"{type(error).__name__}: bug"]

    output = await output_of(*reaching(seam, **{seam: [raises(error), lambda *_: "next"]}))
    assert output in ("next", ["next"])


async def test_the_errors_of_seams_add_up_along_the_call_chain():
    inner = node("inner", raises(KeyError()), on_node_error=raises(ValueError("one")))
    report = await fault_of(caller("inner", on_callee_error=raises(ValueError("two"))), inner)
    assert report.details[FaultTypes.SEAM_ERRORS] == ["ValueError: one", "ValueError: two"]


@pytest.mark.parametrize("seam", SEAMS[:2])
async def test_an_exception_in_a_flow_seam_goes_to_on_node_error(seam):
    def once(ctx, *output):
        if output != ("recovered",):
            raise PermissionError("no")

    [guarded] = reaching(seam, **{seam: once}, on_node_error=lambda ctx, fault: "recovered")
    assert await output_of(guarded) == "recovered"


async def test_before_node_answers_without_asking_the_model():
    guarded, model = agent(before_node=lambda ctx: "Not today.")
    result = await result_of(guarded)
    assert (result.output, model.requests) == ("Not today.", [])
    assert [m.content for m in result.message_history.to_messages()] == ["go", "Not today."]


async def test_before_node_changes_the_input_through_the_state():
    def translate(ctx):
        ctx.state.message_history[-1].parts[0].content = "allez"
        ctx.state.temp_instructions = "Be brief."

    guarded, model = agent("oui", before_node=translate)
    await result_of(guarded)

    [request] = model.requests
    assert request.messages[-1].content == "allez"
    assert request.instructions.endswith("Be brief.")


@pytest.mark.parametrize("seam", ["before_node", "on_node_error"])
@pytest.mark.parametrize(
    ("action", "output"),
    [
        (lambda ctx: ReturnCall(ctx.state, "early"), "early"),
        (lambda ctx: TailCall(topic_of("spare"), ctx.state), "spare"),
        (lambda ctx: Call(topic_of("spare"), ctx.state), "via spare"),
    ],
)
async def test_a_seam_that_stands_in_for_the_body_may_return_an_action(seam, action, output):
    def act(ctx, *fault):
        return f"via {ctx.callee_result.value}" if ctx.callee_result else action(ctx)

    spare = node("spare", lambda ctx: "spare")
    assert await output_of(*reaching(seam, **{seam: act}), spare) == output


@pytest.mark.parametrize(
    "action",
    [
        Call("elsewhere", State()),
        [Call("elsewhere", State())],
        TailCall("elsewhere", State()),
        ReturnCall(State(), "x"),
        Next(),
    ],
)
async def test_after_node_may_not_return_an_action(action):
    caught = []
    [shaped] = reaching("after_node", after_node=lambda ctx, output: action)
    shaped.on_node_error(lambda ctx, fault: caught.append(ctx.exception))

    assert (await fault_of(shaped)).exception.type == "SeamContractError"
    assert isinstance(caught[0], SeamContractError)


async def test_after_node_sees_only_outputs():
    outputs = []
    first = caller("middle", after_node=lambda ctx, output: outputs.append(("caller", output)))
    middle = node("middle", lambda ctx: TailCall(topic_of("last"), ctx.state))
    last = node("last", lambda ctx: ReturnCall(ctx.state, 7))
    middle.after_node(lambda ctx, output: outputs.append(("middle", output)))
    last.after_node(lambda ctx, output: outputs.append(("last", output)))

    assert await output_of(first, middle, last) == [7]
    assert outputs == [("last", 7), ("caller", [7])]


@pytest.mark.parametrize("seam", ["before_node", "on_node_error"])
async def test_after_node_shapes_an_output_that_came_from_another_seam(seam):
    shout = {"after_node": lambda ctx, output: output.upper()}
    assert await output_of(*reaching(seam, **{seam: lambda *_: "seam"}, **shout)) == "SEAM"


async def test_what_after_node_replaces_is_gone_from_the_history_too():
    redacting, _ = agent("PIN 1234", after_node=lambda ctx, output: output.replace("1234", "****"))
    result = await result_of(redacting)
    assert result.output == "PIN ****"
    assert "1234" not in [
        word for m in result.message_history.to_messages() for word in m.content.split()
    ]


async def test_on_node_error_recovers_an_agent_from_its_models_failure():
    error, seen = RuntimeError("down"), []

    def apologise(ctx, fault):
        seen.append((ctx.exception, fault.error_type, fault.origin_node_id))
        return "Sorry."

    sorry, _ = agent(error, on_node_error=apologise)
    sorry.after_node(lambda ctx, output: seen.append(ctx.exception))

    assert await output_of(sorry) == "Sorry."
    assert seen == [(error, FaultTypes.EXCEPTION, "agent"), None]


@pytest.mark.parametrize("then", [ValueError("again"), SystemExit(1), NO_STOCK])
async def test_a_failure_after_a_recovery_keeps_the_first_fault_as_its_cause(then):
    options = {"on_node_error": lambda ctx, fault: "recovered", "after_node": raises(then)}
    report = await fault_of(*reaching("on_node_error", **options))
    assert (report.exception.type if report.exception else "NodeFaultError") == type(then).__name__
    assert [cause.exception.type for cause in report.causes] == ["KeyError"]


async def test_a_callees_fault_does_not_reach_on_node_error():
    nodes = reaching("on_callee_error", on_node_error=lambda ctx, fault: "recovered")
    assert (await fault_of(*nodes)).origin_node_id == "callee"


@pytest.mark.parametrize("substitute", [object(), b"\xff", ReturnCall(State(), 1)])
async def test_a_substitute_that_cannot_be_sent_is_a_typed_fault(substitute):
    report = await fault_of(*reaching("on_callee_error", on_callee_error=lambda *_: substitute))
    assert types_in(report) == [FaultTypes.SLOT_MATERIALIZATION_FAILED, FaultTypes.EXCEPTION]


@pytest.mark.parametrize(("callees", "kept"), [(["bad"], "noted"), (["bad", "good"], None)])
async def test_an_error_seams_change_to_the_state_lasts_only_outside_a_fan_out(callees, kept):
    def note(ctx, fault):
        ctx.state.metadata = "noted"
        return "instead"

    nodes = node("bad", raises(NO_STOCK)), node("good", lambda ctx: "fine")
    result = await result_of(caller(*callees, on_callee_error=note), *nodes)

    assert result.output == ["instead", "fine"][: len(callees)]
    assert result.metadata == kept


async def test_the_context_says_which_stage_a_seam_is_in():
    seen = []

    def body(ctx):
        if ctx.delivery_kind == "call":
            return Call(topic_of("good"), ctx.state, tag="one")
        if ctx.callee_results[0].tag == "one":
            return [Call(topic_of(name), ctx.state, tag=name) for name in ("bad", "good")]
        return "done"

    def start(ctx):
        call = Call(topic_of("middle"), ctx.state, route="order.paid", body={"id": 4})
        return "done" if ctx.callee_results else call

    middle = node("middle", body, before_node=seen.append)
    middle.on_callee_error(lambda ctx, fault: seen.append(ctx) or "instead")
    nodes = node("start", start), middle, node("bad", raises(NO_STOCK)), node("good", lambda ctx: 1)
    await result_of(*nodes, deps={"user": "ada"}, correlation_id="run-1")

    ingress, back, failing, closed = seen
    for ctx in seen:
        assert (ctx.node_id, ctx.correlation_id, ctx.emitter_node_id) == (
            "middle",
            "run-1",
            "start",
        )
        assert (ctx.payload, ctx.deps, ctx.resources) == ({"id": 4}, {"user": "ada"}, {})
        assert (ctx.awaiting_reply, ctx.exception) == (True, None)
        assert ctx.idempotency_key == ingress.idempotency_key
    assert [ctx.delivery_kind for ctx in seen] == ["call", "return", "fault", "fault"]
    assert [ctx.route for ctx in seen] == ["order.paid", None, None, None]
    assert [ctx.failing_call is None for ctx in seen] == [True, True, False, True]
    assert (ingress.callee_results, ingress.callee_result) == ([], None)
    assert (back.callee_result.tag, back.callee_result.value) == ("one", 1)
    assert (failing.failing_call.tag, failing.failing_call.handled) == ("bad", False)
    assert failing.failing_call.target_topic == topic_of("bad")
    assert closed.callee_result is None
    bad, good = closed.callee_results
    assert (bad.value, bad.handled, bad.fault.error_type) == ("instead", True, "shop.no_stock")
    assert (good.value, good.handled, good.fault) == (1, False, None)


async def test_only_the_state_of_a_context_can_be_changed():
    def meddle(ctx):
        for mapping in (ctx.deps, ctx.resources):
            with pytest.raises(TypeError):
                mapping["new"] = 1
        with pytest.raises(AttributeError, match=r"ctx\.state"):
            ctx.deps = {}
        with pytest.raises(TypeError, match="is a State"):
            ctx.state = {}
        with pytest.raises(TypeError, match="read-only"):
            ctx.deps["cart"].append("stolen")
        ctx.state = State(metadata="mine")

    first = caller("reader", before_node=meddle)
    reader = node("reader", lambda ctx: [ctx.deps["cart"], ctx.state.metadata])
    assert await output_of(first, reader, deps={"cart": []}) == [[[], "mine"]]


async def test_a_plain_seam_runs_in_a_thread_so_it_may_block():
    released = threading.Event()
    loop = asyncio.get_running_loop()

    def block(ctx):
        loop.call_soon_threadsafe(released.set)
        return released.wait(30)

    assert await output_of(*reaching("before_node", before_node=block)) is True


async def test_a_tool_takes_its_seams_as_decorators():
    @agent_tool
    def divide(a: int, b: int) -> float:
        return a / b

    payloads = []

    @divide.before_node
    def refuse_negatives(ctx):
        payloads.append(ctx.payload)
        return "refused" if ctx.payload.args["a"] < 0 else None

    divide.after_node(lambda ctx, output: f"<{output}>")
    divide.on_node_error(lambda ctx, fault: fault.exception.type)
    calls = [tool_call("divide", a=a, b=b) for a, b in [(1, 2), (-1, 2), (1, 0)]]
    asking, model = agent(calls, "done", tools=[divide])
    await result_of(asking, divide)

    told = [m.content for m in model.requests[-1].messages if m.role == "tool"]
    assert told == ["<0.5>", "<refused>", "<ZeroDivisionError>"]
    assert isinstance(payloads[0], ToolCallRef)
    assert (payloads[0].name, payloads[0].args) == ("divide", {"a": 1, "b": 2})


async def test_a_tool_can_call_another_node_from_a_seam():
    @agent_tool
    def refund() -> str:
        return "refunded"

    @refund.before_node
    def check(ctx):
        return None if ctx.callee_results else Call(topic_of("fraud"), ctx.state)

    refund.on_callee_error(lambda ctx, fault: "unchecked")
    refund.after_node(lambda ctx, output: f"{output}, {ctx.callee_result.value}")
    asking, _ = agent(tool_call("refund"), lambda asked: asked.messages[-1].content, tools=[refund])

    assert await output_of(asking, refund, node("fraud", raises(NO_STOCK))) == "refunded, unchecked"


@pytest.mark.parametrize("seam", SEAMS)
def test_a_consumer_has_no_seams(seam):
    with pytest.raises(RegistryConfigError, match="has no seams"):
        getattr(watcher("news")[0], seam)(lambda *_: None)


@pytest.mark.parametrize("seam", SEAMS)
@pytest.mark.parametrize("wrong", [lambda: None, lambda a, b, c: None, ["name"]])
def test_a_seam_of_the_wrong_shape_is_refused_when_it_is_added(seam, wrong):
    with pytest.raises(RegistryConfigError, match=rf"{seam} takes a function of \(ctx"):
        reaching(seam, **{seam: wrong})
