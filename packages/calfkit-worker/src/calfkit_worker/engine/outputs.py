"""The messages that an entry calls for. A replay of the journal gives the same ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from calfkit_core.budget import Share
from calfkit_core.content.stand_ins import HELD, PRIVATE, shown_state
from calfkit_core.content.typed.withholding import public_parts
from calfkit_core.faults import FrameRef
from calfkit_core.formats import wire
from calfkit_core.formats.rows import ApprovalRow
from calfkit_core.formats.wire import (
    Address,
    CallMessage,
    ConversationRef,
    ReplyMessage,
    SignalMessage,
    Trigger,
)
from calfkit_worker.contract.actions import Answer
from calfkit_worker.contract.node import Node
from calfkit_worker.engine import shares, turns
from calfkit_worker.engine.entries import Entry, Terms
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.index_rows import start_of

Trace: TypeAlias = dict[str, str] | None


@dataclass(slots=True)
class Outputs:
    calls: list[tuple[Address, CallMessage]] = field(default_factory=list)
    approvals: list[ApprovalRow] = field(default_factory=list)
    reply: ReplyMessage | None = None
    """For the caller, if there is one."""
    copies: list[tuple[str, ReplyMessage]] = field(default_factory=list)
    """For the topics to which the node publishes."""
    notice: SignalMessage | None = None
    """Tells the calling frame why there is no answer yet."""


def outputs_of(node: Node, partition: int, frame: Frame, entry: Entry) -> Outputs:
    """`entry` must be the last that was applied to the frame."""
    call, outputs = frame.call, Outputs()
    outputs.calls = calls_of(node, partition, frame, entry.sent or {}, entry.trace)
    outputs.approvals = [approval_row(node, partition, frame, i) for i in entry.parked or ()]
    end = entry.end
    if end and end.handoff:
        successor = Address(topic=end.handoff, partition=end.partition)
        outputs.calls.append((successor, _handoff(node, frame, entry)))
    elif end and (end.report or end.parts is not None):
        handed = turns.answer_of_successor(frame.batch, frame.answers)
        name, kind = (handed and handed.emitter) or (node.name, node.kind)
        whole = wire.reply_to(
            call,
            emitter_node_id=name,
            emitter_node_kind=wire.KEEPER if call.action else kind,
            parts=end.parts or [],
            report=end.report,
            state=None if node.is_leaf else turns.final_state(node, frame),
            deps=call.deps or None,
            spent=frame.spent if frame.spent.turns else None,
            handoffs=call.handoffs,
            trace=entry.trace,
            wants_budget=end.wants_budget,
            resume_at=_resume_at(node, partition, frame),
        )
        unwanted = {"state": None} if not call.wants_state else {}
        outputs.reply = whole.model_copy(update=unwanted | ({} if call.is_root else {"deps": None}))
        if _answers_in_public(node, call):
            outputs.reply = _public(outputs.reply)
        # With `wants_budget`, its output may yet come.
        if not end.wants_budget and (topics := public_topics(node, call, handed)):
            copy = _public(whole.model_copy(update={"deps": None}) if node.is_leaf else whole)
            outputs.copies = [(topic, copy) for topic in topics]
    elif not end or end.deferred:
        outputs.notice = _notice(node, frame, entry)
    return outputs


def public_topics(node: Node, call: CallMessage, handed: Answer | None) -> list[str]:
    """Where a frame's ending goes, apart from its reply."""
    published = None if handed or call.action else node.publish_topic
    others = {call.reply_to and call.reply_to.topic, call.trigger and call.trigger.published_to}
    return sorted(filter(None, {published, call.also_to} - others))


def _answers_in_public(node: Node, call: CallMessage) -> bool:
    """A run that a record or a schedule began has no caller, and answers on a `publish_topic`."""
    to = call.reply_to
    return call.is_root and not (to and to.topic == call.inbox != node.publish_topic)


def _public(reply: ReplyMessage) -> ReplyMessage:
    state = reply.state and shown_state(reply.state, HELD, PRIVATE)
    return reply.model_copy(update={"parts": public_parts(reply.parts), "state": state})


def _notice(node: Node, frame: Frame, entry: Entry) -> SignalMessage | None:
    caller = frame.call.reply_to
    if not (caller and caller.frame_id):
        return None
    notice = partial(
        SignalMessage, correlation_id=frame.call.correlation_id, frame_id=caller.frame_id, at=0
    )
    if entry.end:
        return notice(deferred=entry.end.deferred)
    if entry.retry and node.is_leaf:  # Only its caller can tell a client.
        return notice(retry=entry.retry.event())
    return notice(asleep=caller.call_id) if frame.is_asleep else None


def _resume_at(node: Node, partition: int, frame: Frame) -> Address | None:
    if frame.call.is_root or not (frame.end and frame.end.report):
        return None
    if frame.kept_until:
        return Address(topic=node.topics.input, partition=partition, frame_id=frame.call.frame_id)
    return Address(topic=node.topics.input) if node.is_leaf else None


def calls_of(
    node: Node, partition: int, frame: Frame, sent: Mapping[str, Terms], trace: Trace
) -> list[tuple[Address, CallMessage]]:
    """Give each of these calls of the frame's batch, with its topic."""
    return [
        _call(node, frame, call_id, terms, waiter(node, partition, frame.call, call_id), trace)
        for call_id, terms in sent.items()
        if call_id not in frame.deferred
    ]


def approval_row(node: Node, partition: int, frame: Frame, call_id: str) -> ApprovalRow:
    parked = frame.parked[call_id]
    return ApprovalRow(
        correlation_id=frame.call.correlation_id,
        agent=node.name,
        request=parked.request,
        waiter=waiter(node, partition, frame.call, call_id),
        requested_at=parked.requested_at,
        expires=min(filter(None, [parked.expires, frame.call.deadline]), default=None),
    )


def waiter(node: Node, partition: int, call: CallMessage, call_id: str | None) -> Address:
    return Address(
        topic=node.topics.returns, partition=partition, frame_id=call.frame_id, call_id=call_id
    )


def _call(
    node: Node, frame: Frame, call_id: str, terms: Terms, address: Address, trace: Trace
) -> tuple[Address, CallMessage]:
    call, request = frame.call, frame.batch[call_id]
    body = request.body
    if request.tool and request.tool_call:
        body = request.tool_call.model_copy(update={"name": request.tool})
    withholds_text = not request.tool and (call.withholds_text or node.withholds_text())
    place = list(frame.batch).index(call_id)
    made = CallMessage(
        v=2 if terms.attempt else 1,
        correlation_id=call.correlation_id,
        start_id=None if request.tool else call.start_id,
        frame_id=call_id,
        replay_of=frame.first_callee_id(node.topics.input, frame.batch_step, place),
        reply_to=address,
        emitter_node_id=node.name,
        emitter_node_kind=node.kind,
        callers=[*call.callers, FrameRef(frame_id=call.frame_id, target_topic=node.topics.input)],
        handoffs=call.handoffs,
        route=request.route,
        body=body,
        deps=call.deps,
        state=frame.state() if request.shares_state else request.state,
        wants_state=request.takes_state,
        parallel=request.parallel,
        inbox=None if request.tool else call.inbox,
        progress=None if request.tool else call.progress,
        withholds_text=withholds_text or None,
        deadline=terms.deadline,
        budget=terms.budget,
        share=Share() if terms.is_share else None,
        approved=terms.approved,
        attempt=terms.attempt,
        trace=trace or call.trace,
    )
    if request.hands_over:
        state = turns.released_state(node, frame)
        made = made.model_copy(update={**_as_successor(node, call), "state": state})
    if (kept := terms.resumes) is None:
        return Address(topic=request.topic or "", partition=terms.partition), made
    made = made.model_copy(update={"body": None, "state": None, "deps": {}})
    return kept, made.model_copy(update={"frame_id": kept.frame_id, "resumes": True})


def _as_successor(node: Node, call: CallMessage) -> dict[str, object]:
    """It speaks to the run's caller in the frame's place, as after any other handoff."""
    same: dict[str, object] = {"callers": call.callers, "withholds_text": call.withholds_text}
    if call.trigger:
        same["trigger"] = _passed_on(call.trigger, node.publish_topic if call.is_root else None)
    if call.relays_to:
        turn = ConversationRef(id=call.relays_to, is_relayed=True)
        asked = {"body": call.body, "emitter_node_id": None, "emitter_node_kind": None}
        return same | asked | {"v": 2, "conversation": turn}
    conversation = call.conversation and ConversationRef(id=call.conversation.id)
    return same | {"conversation": conversation, "handoffs": (call.handoffs or 0) + 1}


def _passed_on(trigger: Trigger, published_to: str | None) -> Trigger:
    """The next node publishes under the record's key, but neither holds it nor has the record."""
    return Trigger(key=trigger.key, published_to=published_to or trigger.published_to)


def _handoff(node: Node, frame: Frame, entry: Entry) -> CallMessage:
    call = frame.call
    changes = {
        "frame_id": frame.callee_id(node.topics.input, entry.step, "handoff"),
        "replay_of": frame.first_callee_id(node.topics.input, entry.step, "handoff"),
        "emitter_node_id": node.name,
        "emitter_node_kind": node.kind,
        "handoffs": (call.handoffs or 0) + 1,
        "start": start_of(node, call, entry.stamp.timing.began) if entry.stamp else call.start,
        "trigger": call.trigger and _passed_on(call.trigger, None),
        "route": None,
        "body": None,
        "approved": None,
        "not_before": None,
        "first_sent": None,
        "state": turns.released_state(node, frame),
        "budget": node.budget_for(call.budget),
        "share": shares.handed_on(node, call),
        "spent": frame.spent,
        "trace": entry.trace or call.trace,
    }
    return call.model_copy(update=changes)
