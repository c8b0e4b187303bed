"""A frame, as its node's body and seams are shown it."""

from calfkit_core.content.state import copy_state
from calfkit_core.values import json_value
from calfkit_worker.contract.context import (
    MessageKind,
    SeamContext,
    StepState,
    result_of,
)
from calfkit_worker.contract.node import Node
from calfkit_worker.contract.read_only import read_only
from calfkit_worker.engine.frame import Frame
from calfkit_worker.steps.draft import Draft


def context_of(
    node: Node, frame: Frame, draft: Draft, step: StepState, kind: MessageKind
) -> SeamContext:
    call, answers = frame.call, frame.answers | draft.answers
    body = json_value(call.body) if isinstance(call.body, dict | list) else call.body
    return node.context_type(
        state=copy_state(draft.state or frame.state()),
        deps=read_only(call.deps),
        resources=step.services.resources,
        payload=node.payload(body),
        route=call.route if kind == "call" else None,
        delivery_kind=kind,
        callee_results=[
            result_of(i, r, answers[i])
            for i, r in (frame.batch | draft.edited).items()
            if i in answers
        ],
        node_id=node.name,
        correlation_id=call.correlation_id,
        emitter_node_id=call.emitter_node_id,
        awaiting_reply=call.reply_to is not None,
        _step=step,
    )
