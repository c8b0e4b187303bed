"""Runs a node's body between its seams, and turns what comes out into calls or an ending."""

from collections.abc import Sequence
from typing import Any

from calfkit_core.exceptions import NodeFaultError, SeamContractError, fault
from calfkit_core.faults import ErrorReport, FaultTypes, report_exception, with_details
from calfkit_core.limits import MAX_CALLS_PER_TURN
from calfkit_core.logs import get_logger
from calfkit_core.parts import to_parts
from calfkit_core.state import State, copy_state
from calfkit_core.values import json_value
from calfkit_worker.engine.entries import Ending
from calfkit_worker.nodes.actions import (
    Answer,
    Batch,
    Call,
    Next,
    Request,
    ReturnCall,
    TailCall,
    is_action,
)
from calfkit_worker.nodes.context import SeamContext
from calfkit_worker.nodes.node import BaseNodeDef, Seam
from calfkit_worker.user_code import call_user, is_failure

logger = get_logger("worker")


async def run_node(node: BaseNodeDef, ctx: SeamContext) -> Batch | Ending:
    try:
        node._prepare(ctx)
        result = await _first(node._seams["before_node"], ctx)
        if result is not None:
            return await _conclude(node, ctx, result, from_seam=True)
        return await _conclude(node, ctx, await node._body(ctx), from_seam=False)
    except NodeFaultError as minted:
        return Ending(report=minted.report)
    except BaseException as error:
        if not is_failure(error):
            raise
        logger.debug("%r raised.", node.node_id, exc_info=True)
        ctx.exception = error
        value, report = await _recover(node._seams["on_node_error"], ctx, node._describe(error))
        ctx.exception = None
    if value is None:
        return Ending(report=report)
    try:
        return await _conclude(node, ctx, value, from_seam=True)
    except Exception as error:
        second = error.report if isinstance(error, NodeFaultError) else node._describe(error)
        return Ending(report=second.model_copy(update={"causes": [*second.causes, report]}))


async def answer_fault(node: BaseNodeDef, ctx: SeamContext, report: ErrorReport) -> Answer:
    """Give `on_callee_error` its chance at a failed call."""
    value, report = await _recover(node._seams["on_callee_error"], ctx, report)
    if value is None:
        return Answer(report=report)
    try:
        if is_action(value):
            raise ValueError("An action cannot stand in for a call's result. Return a value.")
        return Answer(parts=to_parts(value, "The substitute"), report=report)
    except ValueError as error:
        failed = FaultTypes.SLOT_MATERIALIZATION_FAILED
        return Answer(report=ErrorReport(error_type=failed, message=str(error), causes=[report]))


async def _first(seams: Sequence[Seam], *args: Any) -> Any:
    for seam in seams:
        if (value := await call_user(seam, *args)) is not None:
            return value
    return None


async def _recover(
    seams: Sequence[Seam], ctx: SeamContext, report: ErrorReport
) -> tuple[Any, ErrorReport]:
    """Return the first value that a seam gives, if any, and the fault as it then stands."""
    errors = []
    for seam in seams:
        try:
            if (value := await call_user(seam, ctx, report)) is not None:
                return value, report
        except NodeFaultError as minted:
            return None, minted.report
        except Exception as error:
            described = report_exception(error)
            errors.append(f"{type(error).__name__}: {described.message}")
            logger.warning(
                "An error seam of %r raised, and so declined: %r", ctx.node_id, errors[-1]
            )
    return None, with_details(report, {FaultTypes.SEAM_ERRORS: errors}) if errors else report


async def _conclude(
    node: BaseNodeDef, ctx: SeamContext, result: Any, *, from_seam: bool
) -> Batch | Ending:
    if isinstance(result, ReturnCall | TailCall):
        ctx.state = _checked(result.state)
    match result:
        case TailCall():
            return Ending(handoff=result.target_topic)
        case Next() if ctx.awaiting_reply:
            raise fault(FaultTypes.DELIVERY_REJECTED, f"{node.node_id!r} declined the call.")
        case Next():
            return Ending()
        case ReturnCall():
            result = result.value
        case _ if is_action(result):
            return _batch(result, ctx)
    replacement = await _first(node._seams["after_node"], ctx, result)
    if is_action(replacement):
        raise SeamContractError("after_node may replace the output, but may not return an action.")
    parts = to_parts(result if replacement is None else replacement)
    if from_seam or replacement is not None:
        node._record_output(ctx, parts)
    return Ending(parts=parts)


def _batch(result: Batch | Call | list[Any], ctx: SeamContext) -> Batch:
    calls = result.calls if isinstance(result, Batch) else result
    calls = [calls] if isinstance(calls, Call) else calls
    if len(calls) > MAX_CALLS_PER_TURN:
        message = f"{len(calls)} calls at once is over the limit of {MAX_CALLS_PER_TURN}."
        raise fault(FaultTypes.FANOUT_ABORTED, message, reason="too_many_calls")
    if isinstance(result, Batch):
        return result
    return Batch([(_request(call, ctx, alone=len(calls) == 1), None) for call in calls])


def _request(call: object, ctx: SeamContext, *, alone: bool) -> Request:
    if not isinstance(call, Call):
        raise TypeError(f"A list of calls holds nothing else, such as {type(call).__name__}.")
    own = call.state is ctx.state
    return Request(
        topic=call.target_topic,
        route=json_value(call.route),
        body=json_value(call.body, "A call's body"),
        tag=json_value(call.tag),
        state=None if own else copy_state(_checked(call.state)),
        shares_state=own or None,
        takes_state=(alone and not call.isolate_state) or None,
    )


def _checked(state: object) -> State:
    if not isinstance(state, State):
        raise TypeError(f"An action takes a State, such as ctx.state, not {type(state).__name__}.")
    return state
