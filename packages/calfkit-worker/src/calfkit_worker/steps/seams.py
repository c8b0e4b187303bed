"""Runs a node's body between its seams, and turns what comes out into calls or an ending."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import GeneratorType
from typing import Any, TypeAlias

from calfkit_core.content.parts import ContentPart, snapshot_of, to_parts
from calfkit_core.content.state import copy_state
from calfkit_core.exceptions import NodeFaultError, SeamContractError, fault
from calfkit_core.faults import ErrorReport, FaultTypes, caused_by, with_details
from calfkit_core.formats.wire import Deferral
from calfkit_core.limits import MAX_CALLS_PER_TURN
from calfkit_core.logs import get_logger, printable
from calfkit_core.values import json_value
from calfkit_worker.contract.actions import (
    Answer,
    Batch,
    Call,
    Next,
    Request,
    ReturnCall,
    Sleep,
    TailCall,
    is_action,
)
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.contract.node import Node, Seam
from calfkit_worker.engine.endings import overslept, with_origin
from calfkit_worker.engine.entries import Ending, Retrying, Sleeping
from calfkit_worker.steps.retries import Try
from calfkit_worker.user_code import call_user, is_failure, log_failure

logger = get_logger("worker")

Outcome: TypeAlias = Batch | Ending | Sleeping


async def run_node(
    node: Node, ctx: SeamContext, body: Try, raise_if_cut_short: Callable[[], None]
) -> Outcome | Retrying:
    try:
        node.prepare(ctx)
        result = await _first(node.seams["before_node"], ctx)
        if result is not None:
            return await _conclude(node, ctx, result, from_seam=True)
        result = await _run_body(node, ctx, body, raise_if_cut_short)
        if isinstance(result, Retrying):
            return result
        return await _conclude(node, ctx, result, from_seam=False)
    except NodeFaultError as minted:
        return Ending(report=minted.report)
    except BaseException as error:
        if not is_failure(error):
            raise
        return await _on_error(node, ctx, error)


async def _run_body(
    node: Node, ctx: SeamContext, body: Try, raise_if_cut_short: Callable[[], None]
) -> Any:
    step = step_of(ctx)
    step.may_have_acted = True
    try:
        result = await node.body(ctx)
    except BaseException as error:
        raise_if_cut_short()  # No seam is to act on what the body made of a cancel.
        if not is_failure(error):
            raise
        step.may_have_acted = node.may_have_acted(error)
        if retry := body.failed(error):
            logger.warning("%r failed, and will try again: %s", node.name, printable(retry.reason))
            return retry
        raise
    raise_if_cut_short()
    body.succeeded()
    return result


async def answer_fault(node: Node, ctx: SeamContext, report: ErrorReport) -> Answer:
    """Give `on_callee_error` its chance at a failed call."""
    value, report = await _recover(node, "on_callee_error", ctx, report)
    if value is None:
        return Answer(report=report)
    try:
        if is_action(value):
            raise ValueError("An action cannot stand in for a call's result. Return a value.")
        return Answer(parts=to_parts(value, "The substitute"), report=report)
    except ValueError as error:
        failed = ErrorReport(error_type=FaultTypes.SLOT_MATERIALIZATION_FAILED, message=str(error))
        return Answer(report=_from_here(node, ctx, caused_by(failed, report)))


async def _on_error(node: Node, ctx: SeamContext, error: BaseException) -> Outcome:
    described = _from_here(node, ctx, node.describe(error))
    ctx.exception = error
    value, report = await _recover(node, "on_node_error", ctx, described)
    ctx.exception = None
    if value is None:
        log_failure(f"{node.name!r} failed", error, described)
        return Ending(report=report)
    try:
        return await _conclude(node, ctx, value, from_seam=True)
    except NodeFaultError as minted:
        return Ending(report=caused_by(minted.report, report))
    except BaseException as again:
        if not is_failure(again):
            raise
        second = node.describe(again)
        log_failure(f"{node.name!r} failed after on_node_error had recovered", again, second)
        return Ending(report=caused_by(second, report))


async def _first(seams: Sequence[Seam], *args: Any) -> Any:
    for seam in seams:
        if (value := await call_user(seam, *args)) is not None:
            return value
    return None


async def _recover(
    node: Node, name: str, ctx: SeamContext, report: ErrorReport
) -> tuple[Any, ErrorReport]:
    """Return the first value that a seam gives, if any, and the fault as it then stands."""
    for seam in node.seams[name]:
        try:
            if (value := await call_user(seam, ctx, report)) is not None:
                return value, _from_here(node, ctx, report)
        except NodeFaultError as minted:
            return None, _from_here(node, ctx, caused_by(minted.report, report))
        except BaseException as error:
            if not is_failure(error):
                raise
            described = node.describe(error)
            log_failure(f"An {name} seam of {node.name!r} raised, so declined", error, described)
            earlier = report.details.get(FaultTypes.SEAM_ERRORS, [])
            errors = [*earlier, f"{type(error).__name__}: {described.message}"]
            report = with_details(report, {FaultTypes.SEAM_ERRORS: errors})
    return None, _from_here(node, ctx, report)


def _from_here(node: Node, ctx: SeamContext, report: ErrorReport) -> ErrorReport:
    return with_origin(report, node.name, node.topics.input, step_of(ctx).call)


async def _conclude(node: Node, ctx: SeamContext, result: Any, *, from_seam: bool) -> Outcome:
    if isinstance(result, GeneratorType):  # Else a generator of calls would be sent as data.
        result = await call_user(list, result)
    if isinstance(result, ReturnCall | TailCall):
        ctx.state = result.state
    if from_seam:  # It may hand the run on with an answer that `after_node` refused.
        node.record_fault(ctx)
    match result:
        case TailCall():
            return Ending(handoff=result.target_topic)
        case Next() if ctx.awaiting_reply:
            raise fault(FaultTypes.DELIVERY_REJECTED, f"{node.name!r} declined the call.")
        case Next():
            return Ending()
        case Deferral():
            return Ending(deferred=result)
        case Sleep():
            return _sleeping(node, ctx, result, await _output(node, ctx, result.result, from_seam))
        case ReturnCall():
            result = result.value
        case _ if is_action(result):
            return _batch(result, ctx)
    return await _output(node, ctx, result, from_seam)


async def _output(node: Node, ctx: SeamContext, result: Any, from_seam: bool) -> Ending:
    before = _as_said(node, result)
    replacement = await _first(node.seams["after_node"], ctx, result)
    if is_action(replacement):
        raise SeamContractError("after_node may replace the output, but may not return an action.")
    from_seam = from_seam or replacement is not None
    output = result if replacement is None else replacement
    if from_seam or not node.converses:  # A model's answer is its own, though a peer gave the same.
        output = _with_its_type(ctx, output)
    parts = node.parts_of(output, from_seam=from_seam)
    if from_seam or before not in (None, parts):
        node.record_output(ctx, parts)
    return Ending(parts=parts)


def _as_said(node: Node, output: Any) -> list[ContentPart] | None:
    """An agent's output as its history has it, if `after_node` may yet change that in place."""
    if node.converses and node.seams["after_node"]:
        with suppress(ValueError):  # The seam may replace it with something that JSON can hold.
            return node.parts_of(output, from_seam=False)
    return None


def _with_its_type(ctx: SeamContext, output: Any) -> Any:
    """A callee's value that is passed on unchanged keeps its snapshot."""
    same = (result.parts for result in ctx.callee_results if result.value is output)
    return next(filter(snapshot_of, same), output)


def _sleeping(node: Node, ctx: SeamContext, sleep: Sleep, ending: Ending) -> Sleeping:
    if not node.is_leaf:
        raise TypeError("Only a tool can return a Sleep. Call a tool that does.")
    now = step_of(ctx).services.now()
    # An agent times its calls from their sending. A custom node does not know the timeout.
    if node.timeout and node.timeout < sleep.seconds:
        report = _from_here(node, ctx, overslept(node.name, node.timeout))
        return Sleeping(until=now + node.timeout, then=Ending(report=report))
    return Sleeping(until=now + sleep.seconds, then=ending)


def _batch(result: Batch | Call | Sequence[Any], ctx: SeamContext) -> Batch:
    if isinstance(result, Call):
        return Batch([(_request(result, ctx, alone=True), None)])
    count = len(result.calls if isinstance(result, Batch) else result)
    if count > MAX_CALLS_PER_TURN:
        message = f"{count} calls at once is over the limit of {MAX_CALLS_PER_TURN}."
        raise fault(FaultTypes.FANOUT_ABORTED, message, reason="too_many_calls")
    if isinstance(result, Batch):
        return result
    # Even a list of one, so that what becomes of the state does not hang on the data.
    return Batch([(_request(call, ctx, alone=False), None) for call in result])


def _request(call: object, ctx: SeamContext, *, alone: bool) -> Request:
    if not isinstance(call, Call):
        raise TypeError(f"A list of calls holds nothing else, such as {type(call).__name__}.")
    own = call.state is ctx.state
    return Request(
        topic=call.target_topic,
        route=json_value(call.route),
        body=json_value(call.body, "A call's body"),
        tag=json_value(call.tag),
        state=None if own else copy_state(call.state),
        shares_state=own or None,
        takes_state=(alone and not call.isolate_state) or None,
    )
