"""What an agent and its model make of a call that failed."""

import pytest

from calfkit import (
    AgentSeamContext,
    ErrorReport,
    ExceptionInfo,
    FaultTypes,
    Messaging,
    NodeFaultError,
    ToolCall,
    ToolResultEvent,
    agent_tool,
    render_fault_for_model,
    retry_text_part,
    surface_to_model,
)
from calfkit.exceptions import RegistryConfigError
from calfkit.models import Call, TextPart
from calfkit.testing import MemoryMesh, tool_call
from harness.authoring import agent, fault_of, node, output_of, raises, topic_of, types_in


@pytest.fixture
def lookup():
    @agent_tool
    def lookup(sku: str) -> str:
        if sku == "retired":
            raise NodeFaultError("shop.retired", message="No longer sold.", details={"cost": 3})
        return {"a": "apple"}[sku]

    return lookup


@pytest.fixture
def looking_up(lookup):
    """Gives the nodes of an agent that looks these up, and then says what it was told."""

    def told(request):
        return "|".join(m.content for m in request.messages if m.role == "tool")

    def build(*skus, **seams):
        calls = [tool_call("lookup", sku=sku) for sku in skus]
        return agent(calls, told, tools=[lookup], **seams)[0], lookup

    return build


async def outcomes_and_output(*nodes):
    async with MemoryMesh(*nodes) as client:
        handle = await client.agent("agent").start("go")
        events = [event async for event in handle.stream()]
    return [e.outcome for e in events if isinstance(e, ToolResultEvent)], events[-1].output


async def test_a_tools_failure_ends_the_run_unless_a_seam_takes_it(looking_up):
    report = await fault_of(*looking_up("x", on_tool_error=lambda call, ctx, report: None))
    assert str(NodeFaultError(report)) == "calf.exception in 'lookup': KeyError: 'x'"


async def test_a_substitute_is_a_success_to_the_model_and_the_stream(looking_up):
    nodes = looking_up("x", on_tool_error=lambda call, ctx, report: f"no {call.args['sku']}")
    assert await outcomes_and_output(*nodes) == (["success"], "no x")


async def test_a_retry_part_is_an_error_to_the_model_and_the_stream(looking_up):
    nodes = looking_up("x", on_tool_error=lambda call, ctx, report: retry_text_part("Try 'a'."))
    assert await outcomes_and_output(*nodes) == (["failed"], "Try 'a'.")


async def test_a_tool_can_show_the_model_its_own_error(looking_up, lookup):
    lookup.on_node_error(lambda ctx, fault: retry_text_part("Unknown SKU."))
    assert await outcomes_and_output(*looking_up("x")) == (["failed"], "Unknown SKU.")


async def test_surface_to_model_shows_each_failure_as_one_line(looking_up):
    nodes = looking_up("x", "a", "retired", on_tool_error=[surface_to_model()])
    outcomes, output = await outcomes_and_output(*nodes)
    assert outcomes == ["failed", "success", "failed"]
    assert output == "KeyError: 'x'|apple|No longer sold."


async def test_surface_to_model_covers_a_consulted_peer():
    ask = tool_call("message_agent", name="peer", message="Well?")
    options = {"peers": [Messaging("peer")], "on_tool_error": surface_to_model()}
    asking, _ = agent(ask, lambda request: request.messages[-1].content, **options)
    peer, _ = agent(RuntimeError("down"), name="peer")
    assert await output_of(asking, peer) == "RuntimeError: down"


async def test_the_handler_is_given_the_call_the_context_and_the_report(looking_up):
    seen = []
    nodes = looking_up("retired", on_tool_error=lambda *given: seen.extend(given))
    nodes[0].on_callee_error(lambda ctx, fault: seen.append(ctx.tool_call) or "fine")
    nodes[0].after_node(lambda ctx, output: seen.append(ctx.tool_call))
    await output_of(*nodes)

    call, ctx, report, from_context, afterwards = seen
    assert isinstance(call, ToolCall)
    assert (call.tool_name, call.args) == ("lookup", {"sku": "retired"})
    assert isinstance(ctx, AgentSeamContext)
    assert ctx.tool_call == from_context == call
    assert (report.error_type, report.origin_node_id) == ("shop.retired", "lookup")
    assert afterwards is None


async def test_tool_handlers_and_callee_handlers_are_one_chain(looking_up):
    ran = []

    def noting(name):
        return lambda *_: ran.append(name)

    asking, lookup = looking_up(
        "x", on_callee_error=noting(2), on_tool_error=[noting(0), noting(1)]
    )
    asking.on_callee_error(noting(3))
    asking.on_tool_error(noting(4))
    asking.on_callee_error(noting(5))
    await fault_of(asking, lookup)

    assert ran == [0, 1, 2, 3, 4, 5]


async def test_a_tool_handler_mints_or_declines_by_raising(looking_up):
    handlers = [raises(ValueError("bug")), raises(NodeFaultError("shop.unknown"))]
    report = await fault_of(*looking_up("x", on_tool_error=handlers))
    assert types_in(report) == ["shop.unknown", FaultTypes.EXCEPTION]
    assert report.causes[0].details[FaultTypes.SEAM_ERRORS] == ["ValueError: bug"]


async def test_a_tool_handler_passes_over_a_call_that_the_model_did_not_make():
    def check(ctx):
        return Call(topic_of("check"), ctx.state)

    asking, _ = agent(before_node=check, on_tool_error=surface_to_model())
    report = await fault_of(asking, node("check", raises(NodeFaultError("check.failed"))))
    assert report.error_type == "check.failed"


def test_surface_to_model_must_be_called():
    with pytest.raises(RegistryConfigError, match=r"\(tool_call, ctx, report\)"):
        agent(on_tool_error=[surface_to_model])


def test_a_retry_part_is_marked_text():
    assert retry_text_part("No.") == TextPart("No.", metadata={"calf.retry": True})


@pytest.mark.parametrize(
    ("exception", "message", "line"),
    [
        ("KeyError", "'x'", "KeyError: 'x'"),
        ("TimeoutError", "", "TimeoutError"),
        (None, "Too slow.", "Too slow."),
        (None, "", "some.code"),
    ],
)
def test_a_fault_is_rendered_without_its_details_or_causes(exception, message, line):
    report = ErrorReport(
        error_type="some.code",
        message=message,
        details={"private": 1},
        exception=exception and ExceptionInfo(type=exception, attrs={"private": 1}),
        causes=[ErrorReport(error_type="private")],
    )
    assert render_fault_for_model(report) == line
