"""How a fault begins, travels, joins others and shrinks."""

import asyncio
import logging
import uuid

import pytest
from pydantic_ai.exceptions import ModelContextWindowExceededError

from calfkit import ErrorReport, FaultTypes, NodeFaultError, RunFailed
from calfkit.models import Call, Next, TailCall
from calfkit.testing import MemoryMesh, tool_call
from harness import eventually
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

SMALL = 20_000
BULK = "x" * (2 * SMALL)


class QuotaError(Exception):
    def __init__(self, message, **attrs):
        super().__init__(message)
        vars(self).update(attrs, message=message)


def failing(name, **fields):
    return node(name, raises(NodeFaultError(f"{name}.failed", **fields)))


async def test_an_exception_arrives_as_data_with_its_causes():
    error = QuotaError("Over quota.", used=(1, 2))
    error.__cause__ = OSError("disk")
    error.__context__ = KeyError("unrelated")

    report = await fault_of(node("billing", raises(error)))

    assert (report.error_type, report.message) == (FaultTypes.EXCEPTION, "Over quota.")
    assert (report.exception.type, report.exception.module) == ("QuotaError", __name__)
    assert report.exception.attrs == {"used": [1, 2]}
    assert [(c.exception.type, c.message) for c in report.causes] == [("OSError", "disk")]
    assert not report.retryable


async def test_a_fault_keeps_its_identity_and_origin_all_the_way_up():
    seen, frames = [], []

    def note_frame(ctx):
        frames.append(ctx.idempotency_key)

    watch = {"on_callee_error": lambda ctx, fault: seen.append(fault), "before_node": note_frame}
    last = failing("last")
    last.before_node(note_frame)
    report = await fault_of(caller("middle", **watch), caller("last", name="middle", **watch), last)

    assert seen == [report, report]
    assert uuid.UUID(report.report_id).version == 7
    assert (report.origin_node_id, report.origin_frame_id) == ("last", frames[-1])
    assert [ref.model_dump() for ref in report.frame_chain] == [
        {"frame_id": frame, "target_topic": topic_of(name)}
        for frame, name in zip(frames, ["caller", "middle", "last"], strict=True)
    ]


async def test_a_retryable_fault_is_not_retried():
    ran = []
    flaky = failing("flaky", retryable=True)
    flaky.before_node(ran.append)
    assert (await fault_of(caller("flaky"), flaky)).retryable
    assert len(ran) == 1


async def test_the_stream_the_result_and_the_tap_show_the_same_fault():
    tap, seen = watcher("shop.out")
    async with MemoryMesh(
        node("shop", raises(KeyError()), publish_topic="shop.out"), tap
    ) as client:
        handle = await client.agent("shop").start("go")
        [terminal] = [event async for event in handle.stream()]
        with pytest.raises(NodeFaultError) as raised:
            await handle.result()
        await eventually(lambda: seen)
    assert isinstance(terminal, RunFailed)
    assert terminal.report == raised.value.report == seen[0].fault


@pytest.mark.parametrize("error", [SystemExit(3), asyncio.CancelledError(), StopIteration()])
async def test_a_body_that_exits_fails_its_run_and_not_the_worker(error):
    def body(ctx):
        if ctx.deps:
            raise error
        return "alive"

    async with MemoryMesh(node("shop", body)) as client:
        with pytest.raises(NodeFaultError, match=type(error).__name__):
            await client.agent("shop").execute("go", deps={"exit": True}, timeout=30)
        assert (await client.agent("shop").execute("go", timeout=30)).output == "alive"


async def test_a_typed_fault_inside_a_task_group_can_still_be_found():
    async def charge():
        raise NodeFaultError("card.declined", details={"code": 51})

    async def body(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(charge())

    report = await fault_of(node("shop", body))
    assert report.find("card.declined").details == {"code": 51}


async def test_failed_siblings_form_a_group_in_the_order_of_their_calls():
    nodes = failing("a", retryable=True), node("b", lambda ctx: 1), failing("c")
    report = await fault_of(caller("c", "b", "a"), *nodes)

    assert types_in(report) == [FaultTypes.FAULT_GROUP, "c.failed", "a.failed"]
    assert (report.origin_node_id, report.exception, report.retryable) == ("caller", None, False)
    assert report.find("a.failed").origin_node_id == "a"
    topology = report.details[FaultTypes.FANOUT_TOPOLOGY]
    assert [(call["tag"], call["failed"]) for call in topology] == [
        ("c", True),
        ("b", False),
        ("a", True),
    ]
    assert "a.failed in 'a'" in str(NodeFaultError(report))


async def test_groups_nest_and_are_retryable_if_every_member_is():
    nodes = caller("a", "a", name="inner"), failing("a", retryable=True)
    report = await fault_of(caller("inner", "a"), *nodes)
    assert types_in(report) == [*[FaultTypes.FAULT_GROUP] * 2, *["a.failed"] * 3]
    assert report.retryable


async def test_one_failed_sibling_goes_up_by_itself_once_the_others_have_ended():
    failed, ended = asyncio.Event(), []

    async def slow(ctx):
        await failed.wait()
        ended.append("slow")

    async def note(ctx, fault):
        failed.set()

    nodes = caller("a", "slow", on_callee_error=note), failing("a"), node("slow", slow)
    assert types_in(await fault_of(*nodes)) == ["a.failed"]
    assert ended == ["slow"]


async def test_faults_that_a_seam_mints_for_siblings_say_where_they_began():
    first = caller("a", "a", on_callee_error=raises(NodeFaultError("mine")))
    report = await fault_of(first, failing("a"))
    assert [cause.origin_node_id for cause in report.causes] == ["caller", "caller"]


async def test_a_declined_call_is_rejected():
    report = await fault_of(node("picky", lambda ctx: Next()))
    assert (report.error_type, report.exception) == (FaultTypes.DELIVERY_REJECTED, None)


@pytest.mark.parametrize(
    ("script", "code"),
    [
        ([tool_call("invented")] * 3, FaultTypes.AGENT_SELF_RETRY_EXHAUSTED),
        (
            [ModelContextWindowExceededError(400, "model")],
            FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED,
        ),
    ],
)
async def test_a_model_that_cannot_go_on_gives_a_framework_fault(script, code):
    report = await fault_of(agent(*script)[0])
    assert (report.error_type, report.exception) == (code, None)


async def test_the_frameworks_own_verdict_skips_on_node_error():
    stuck, _ = agent(*[tool_call("invented")] * 3, on_node_error=lambda ctx, fault: "recovered")
    assert (await fault_of(stuck)).error_type == FaultTypes.AGENT_SELF_RETRY_EXHAUSTED


async def test_a_call_too_large_to_send_fails_as_if_its_callee_had():
    def body(ctx):
        result = ctx.callee_result
        return result.value if result else Call(topic_of("b"), ctx.state, body=BULK)

    first = node("a", body, on_callee_error=lambda ctx, fault: fault.error_type)
    assert await output_of(first, max_message_bytes=SMALL) == FaultTypes.DELIVERY_FAILED


async def test_a_handoff_too_large_to_send_ends_the_run():
    def body(ctx):
        ctx.state.metadata = BULK
        return TailCall(topic_of("b"), ctx.state)

    report = await fault_of(node("a", body), max_message_bytes=SMALL)
    assert (report.error_type, report.origin_node_id) == (FaultTypes.DELIVERY_FAILED, "a")
    assert [frame.target_topic for frame in report.frame_chain] == [topic_of("b")]


async def test_a_fan_out_with_a_call_that_cannot_be_sent_is_aborted():
    def body(ctx):
        return [Call(topic_of("b"), ctx.state, body=body) for body in ("small", BULK)]

    report = await fault_of(node("a", body), node("b", lambda ctx: 1), max_message_bytes=SMALL)
    assert types_in(report) == [FaultTypes.FANOUT_ABORTED, FaultTypes.DELIVERY_FAILED]
    assert report.details["reason"] == "dispatch_failed"


async def test_an_output_too_large_to_send_is_its_own_nodes_fault():
    nodes = caller("big", "small"), node("big", lambda ctx: BULK), node("small", lambda ctx: 1)
    report = await fault_of(*nodes, max_message_bytes=SMALL)
    assert (report.error_type, report.origin_node_id) == (FaultTypes.DELIVERY_FAILED, "big")
    assert "max_message_bytes" in report.message


async def test_a_callees_state_that_does_not_fit_is_not_lost_in_silence():
    def hoard(ctx):
        ctx.state.metadata = BULK
        return "done"

    report = await fault_of(caller("hoarder"), node("hoarder", hoard), max_message_bytes=SMALL)
    assert report.error_type == FaultTypes.DELIVERY_FAILED
    assert "isolate_state" in report.message


@pytest.mark.parametrize(
    ("metadata", "detail", "state_elided", "report_elided"),
    [("m", "d", False, False), (BULK, "d", True, False), ("m", BULK, True, True)],
    ids=["whole", "without its state", "only its identity"],
)
async def test_a_fault_sheds_its_state_and_then_its_content_to_fit(
    metadata, detail, state_elided, report_elided
):
    minted = NodeFaultError("shop.failed", message="Why.", retryable=True, details={"d": detail})

    def body(ctx):
        ctx.state.metadata = metadata
        raise minted

    tap, seen = watcher("shop.out")
    shop = node("shop", body, publish_topic="shop.out")
    async with MemoryMesh(shop, tap, max_message_bytes=SMALL) as client:
        with pytest.raises(NodeFaultError) as raised:
            await client.agent("shop").execute("go", deps={"user": "ada"}, timeout=30)
        [tapped] = await eventually(lambda: seen)

    report = raised.value.report
    assert (report.error_type, report.message, report.retryable) == ("shop.failed", "Why.", True)
    assert (report.report_id, report.origin_node_id) == (minted.report.report_id, "shop")
    assert report.details == ({FaultTypes.ELIDED: True} if report_elided else {"d": "d"})
    assert (tapped.fault, tapped.state_elided) == (report, state_elided)
    carried = tapped.metadata, dict(tapped.deps), len(tapped.message_history)
    assert carried == ((None, {}, 0) if state_elided else ("m", {"user": "ada"}, 1))


async def test_a_group_too_large_to_send_still_ends_the_run():
    half = failing("half", details={"d": "x" * (SMALL // 2)})
    report = await fault_of(caller("half", "half"), half, max_message_bytes=SMALL)
    assert (report.error_type, report.causes) == (FaultTypes.FAULT_GROUP, [])


async def test_a_fault_that_cannot_fit_at_all_is_logged(caplog):
    wide = NodeFaultError("🐄" * 200, message="🐄" * 200)
    async with MemoryMesh(node("shop", raises(wide)), max_message_bytes=1500) as client:
        await client.agent("shop").send("go")
        await eventually(lambda: "Dead letter from 'shop'" in caplog.text)


def cyclic():
    report = ErrorReport(error_type="odd")
    report.causes.append(report)
    return report


def towering():
    report = ErrorReport(error_type="odd")
    for _ in range(90):
        report = ErrorReport(error_type="odd", causes=[report])
    return report


@pytest.mark.parametrize(
    "make", [cyclic, towering, lambda: ErrorReport(error_type="odd", details={"x": object()})]
)
async def test_a_hand_made_report_that_cannot_be_written_arrives_as_its_identity(make):
    made = make()
    report = await fault_of(caller("odd"), node("odd", raises(NodeFaultError(made))))
    assert (report.report_id, report.details) == (made.report_id, {FaultTypes.ELIDED: True})


async def test_a_seam_that_spoils_a_siblings_report_does_not_lose_the_run():
    def spoil(ctx, fault):
        fault.details["connection"] = object()
        return "instead"

    nodes = caller("a", "a", on_callee_error=spoil), failing("a")
    assert await output_of(*nodes) == ["instead", "instead"]


async def test_the_worker_logs_where_an_exception_came_from_without_its_secrets(caplog):
    password = "hunter" + "2"

    def connect_to_the_ledger(ctx):
        raise OSError(f"postgres://app:{password}@db\n\x1b[2Jforged line")

    with caplog.at_level(logging.DEBUG, "calfkit"):
        report = await fault_of(node("shop", connect_to_the_ledger), correlation_id="run-1")

    [record] = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert record.correlation_id == "run-1"
    assert record.getMessage().splitlines()[1].endswith("in connect_to_the_ledger")
    assert "\x1b" not in record.getMessage()
    assert password not in caplog.text + report.model_dump_json()


async def test_an_exception_that_a_seam_recovers_from_is_not_logged(caplog):
    await result_of(node("shop", raises(KeyError()), on_node_error=lambda ctx, fault: "fine"))
    assert not caplog.records
