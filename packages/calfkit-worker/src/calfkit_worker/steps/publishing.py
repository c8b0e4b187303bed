"""Runs `publish_as` within the step that ends a frame, so that a replay writes the same bytes."""

from calfkit_core.faults import report_exception
from calfkit_core.formats import wire
from calfkit_worker.contract.actions import Answer
from calfkit_worker.contract.context import SeamContext, step_of
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.endings import with_origin
from calfkit_worker.engine.entries import Ending, Plain
from calfkit_worker.engine.outputs import public_topics
from calfkit_worker.user_code import is_failure, log_failure


async def with_plain_record(
    node: Node, ctx: SeamContext, ending: Ending, handed: Answer | None
) -> Ending:
    """`handed` is the answer of the node that took the run over, if one did."""
    call = step_of(ctx).call
    topics = {*public_topics(node, call, handed), call.reply_to and call.reply_to.topic}
    if not node.publish_as or ending.parts is None or node.publish_topic not in topics:
        return ending
    name, kind = (handed and handed.emitter) or (node.name, node.kind)
    reply = wire.reply_to(call, parts=ending.parts, emitter_node_id=name, emitter_node_kind=kind)
    try:
        plain = Plain(value=await node.plain_record(ctx, reply))
    except BaseException as error:
        if not is_failure(error):
            raise
        report = report_exception(error)
        log_failure(f"publish_as of {node.name!r} raised", error, report)
        report = report.model_copy(update={"message": f"publish_as failed: {report.message}"})
        if call.trigger and call.is_root:
            return Ending(report=report)
        # Its caller asked for an answer, and has one.
        plain = Plain(failure=with_origin(report, node.name, node.topics.input, call))
    return ending.model_copy(update={"plain": plain})
