"""The faults with which the framework itself ends a frame or a call."""

from collections.abc import Mapping

from calfkit_core import limits
from calfkit_core.faults import ErrorReport, FaultTypes, FrameRef, sendable
from calfkit_core.formats.wire import CallMessage
from calfkit_worker.contract.actions import Answer, Request

_CAUSES = (
    "Its process ended, or code blocked its event loop for longer than the session timeout, in "
    "which case its log names the node."
)

NO_ANSWER = Answer()
"""Settles a call whose frame is past caring how it ended."""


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


def overslept(tool: str, timeout: float) -> ErrorReport:
    message = f"{tool!r} would sleep past its timeout of {timeout:g} s."
    return ErrorReport(error_type=FaultTypes.DEADLINE_EXCEEDED, message=message)


def state_too_large(request: Request) -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_FAILED,
        message=(
            f"The node on {request.topic!r} answered, but its state is too large for a message. "
            "Call it with isolate_state=True, or raise max_message_bytes if you set it."
        ),
    )


def interrupted() -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_INTERRUPTED,
        message=(
            "A worker stopped answering during this call, which is not safe to repeat, and may or "
            f"may not have taken effect. {_CAUSES}"
        ),
    )


def not_repeated() -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_INTERRUPTED,
        message=(
            "This call may have taken effect before its run failed. It is not safe to repeat, so a "
            "resume does not run it. Give the agent an on_tool_error seam that supplies its result."
        ),
    )


def forgotten() -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_INTERRUPTED,
        message=(
            "The node's journal was deleted, so nothing says whether this call has run. It is not "
            "safe to repeat, and may or may not have taken effect. Check that before you retry."
        ),
    )


def not_resumable() -> ErrorReport:
    days = limits.FAILED_FRAME_MEMORY / (24 * 3600)
    message = f"There is nothing to resume. A failed step is kept for {days:g} days."
    return ErrorReport(error_type=FaultTypes.RUN_NOT_RESUMABLE, message=message)


def overtaken() -> ErrorReport:
    message = "Its conversation has gone on, been erased or expired. Send a new turn."
    return ErrorReport(error_type=FaultTypes.RUN_NOT_RESUMABLE, message=message)


def abandoned() -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_ABANDONED,
        message=(
            f"A worker stopped answering during {limits.MAX_ATTEMPTS} attempts at this step. "
            f"{_CAUSES} See `ck deadletters`."
        ),
    )


def unrecordable(reason: str) -> ErrorReport:
    message = f"This step could not be written to the journal and read back: {reason:.500}"
    return ErrorReport(error_type=FaultTypes.DELIVERY_FAILED, message=message)


def unreadable(reason: str) -> ErrorReport:
    message = f"A step of this run could not be read from the journal: {reason:.500}"
    return ErrorReport(error_type=FaultTypes.DELIVERY_UNDECODABLE, message=message)


def no_room() -> ErrorReport:
    return _over("open frames", limits.MAX_OPEN_FRAMES, retryable=True)


def over_limit(call: CallMessage, steps: int) -> ErrorReport | None:
    for what, count, limit in (
        ("nested calls", len(call.callers), limits.MAX_CALL_DEPTH),
        ("handoffs", call.handoffs or 0, limits.MAX_HANDOFFS),
        ("steps in one frame", steps + 1, limits.MAX_STEPS_PER_FRAME),
    ):
        if count > limit:
            return _over(what, limit, retryable=False)
    return None


def _over(what: str, limit: int, *, retryable: bool) -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.LIMIT_EXCEEDED,
        message=f"This is over the limit of {limit} {what}.",
        retryable=retryable,
        details={"limit": limit, "of": what},
    )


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


def with_origin(report: ErrorReport, node: str, topic: str, call: CallMessage) -> ErrorReport:
    """Say where a fault began, unless it is only passing through. Every fault comes by here."""
    report = sendable(report)
    if report.origin_node_id is not None:
        return report
    chain = [*call.callers, FrameRef(frame_id=call.frame_id, target_topic=topic)]
    origin = {"origin_node_id": node, "origin_frame_id": call.frame_id, "frame_chain": chain}
    return report.model_copy(update=origin)
