"""The faults with which the framework itself ends a frame or a call."""

from collections.abc import Mapping

from calfkit_core import limits
from calfkit_core.faults import ErrorReport, FaultTypes, FrameRef, sendable
from calfkit_core.formats.wire import CallMessage
from calfkit_worker.contract.actions import Answer, Request
from calfkit_worker.engine.frame import Frame


def cancelled(correlation_id: str) -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.RUN_CANCELLED,
        message="The run was cancelled.",
        details={"correlation_id": correlation_id},
    )


def is_cancel_of(report: ErrorReport | None, correlation_id: str) -> bool:
    """A tool may pass on the fault of some other run that it started, which is no cancel."""
    return (
        report is not None
        and report.error_type == FaultTypes.RUN_CANCELLED
        and report.details.get("correlation_id") == correlation_id
    )


def past_deadline() -> ErrorReport:
    return ErrorReport(error_type=FaultTypes.DEADLINE_EXCEEDED, message="The deadline has passed.")


def timed_out(request: Request) -> ErrorReport:
    callee = request.tool_call.name if request.tool_call else request.topic
    message = f"{callee!r} did not answer in time. Check that its worker is running."
    return ErrorReport(error_type=FaultTypes.DEADLINE_EXCEEDED, message=message)


def state_too_large(request: Request) -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_FAILED,
        message=(
            f"The node on {request.topic!r} answered, but its state is too large for a message. "
            "Call it with isolate_state=True, or raise max_message_bytes."
        ),
    )


def interrupted() -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_INTERRUPTED,
        message=(
            "A worker stopped during this call, which is not safe to repeat. It may or may not "
            "have taken effect."
        ),
    )


def abandoned() -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_ABANDONED,
        message=(
            f"The worker died during each of {limits.MAX_ATTEMPTS} attempts at this step. "
            "See `ck deadletters`."
        ),
    )


def over_limit(frame: Frame, open_frames: int) -> ErrorReport | None:
    call = frame.call
    for what, count, limit in (
        ("nested calls", len(call.callers), limits.MAX_CALL_DEPTH),
        ("handoffs", call.handoffs or 0, limits.MAX_HANDOFFS),
        ("steps in one frame", frame.steps + 1, limits.MAX_STEPS_PER_FRAME),
        ("open frames", 0 if frame.steps else open_frames + 1, limits.MAX_OPEN_FRAMES),
    ):
        if count > limit:
            return ErrorReport(
                error_type=FaultTypes.LIMIT_EXCEEDED,
                message=f"This is over the limit of {limit} {what}.",
                retryable=what == "open frames",
                details={"limit": limit, "of": what},
            )
    return None


def escalation(batch: Mapping[str, Request], answers: Mapping[str, Answer]) -> ErrorReport | None:
    """Return the fault of a finished batch, if any of its calls failed and has no substitute."""
    failed = {i: a.report for i in batch if (a := answers[i]).report and a.parts is None}
    causes = list(failed.values())
    topology = [
        {"frame_id": i, "target_topic": request.topic, "tag": request.tag, "failed": i in failed}
        for i, request in (batch.items() if failed else ())
    ]
    unsent = [
        cause
        for i, cause in failed.items()
        if cause.error_type == FaultTypes.DELIVERY_FAILED and cause.details.get("frame_id") == i
    ]
    if unsent and len(batch) > 1:
        return ErrorReport(
            error_type=FaultTypes.FANOUT_ABORTED,
            message=f"Not every call could be sent. {unsent[0].message}",
            details={"reason": "dispatch_failed", FaultTypes.FANOUT_TOPOLOGY: topology},
            causes=causes,
        )
    if len(causes) <= 1:
        return next(iter(causes), None)
    return ErrorReport(
        error_type=FaultTypes.FAULT_GROUP,
        message=f"{len(causes)} of {len(batch)} calls failed.",
        retryable=all(cause.retryable for cause in causes),
        details={FaultTypes.FANOUT_TOPOLOGY: topology},
        causes=causes,
    )


def stamped(report: ErrorReport, node: str, topic: str, call: CallMessage) -> ErrorReport:
    """Say where a fault began, unless it is only passing through. Every fault comes by here."""
    report = sendable(report)
    if report.origin_node_id is not None:
        return report
    chain = [*call.callers, FrameRef(frame_id=call.frame_id, target_topic=topic)]
    origin = {"origin_node_id": node, "origin_frame_id": call.frame_id, "frame_chain": chain}
    return report.model_copy(update=origin)
