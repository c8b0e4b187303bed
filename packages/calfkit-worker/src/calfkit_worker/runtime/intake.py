"""Reads a record as an input for one node."""

from dataclasses import dataclass

from pydantic_core import to_jsonable_python

from calfkit_client import tracing
from calfkit_client.broker.transport import Record
from calfkit_client.control.deadletters import (
    ORIGIN_HEADER,
    REPLAY_HEADER,
    Origin,
)
from calfkit_core.content.files import prompt_in, words_of
from calfkit_core.content.parts import value_of
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats import wire
from calfkit_core.formats.pieces import is_head
from calfkit_core.formats.wire import Address, CallMessage, ReplyMessage, SignalMessage, WireMessage
from calfkit_core.ids import derive_id
from calfkit_core.values import check_message_depth
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.entries import Source, SourceTopic
from calfkit_worker.engine.index_rows import start_of
from calfkit_worker.engine.states import Input
from calfkit_worker.streams import plain_records
from calfkit_worker.streams.records import triggered_by


@dataclass(slots=True)
class Delivery:
    """A record, and what it means. With no `message` and no `problem`, it is not for this node."""

    topic: SourceTopic
    record: Record
    message: Input | None = None
    problem: ErrorReport | None = None
    has_run: bool = False
    """The call is made again for a resume, and may have taken effect before."""
    is_forgotten: bool = False
    """The call may have run under a journal that has been deleted."""

    @property
    def source(self) -> Source:
        return self.topic, self.record.offset

    @property
    def is_trigger(self) -> bool:
        """Whether it was copied from one of the node's `subscribe_topics`."""
        return any(name == ORIGIN_HEADER for name, _ in self.record.headers)

    @property
    def replay_to(self) -> str | None:
        """Where a dead letter of it can be replayed. A reply is of no use a second time."""
        return self.record.topic if self.topic == "input" else None


def read(node: Node, topic: SourceTopic, record: Record) -> Delivery:
    delivery = Delivery(topic, record)
    headers = dict(record.headers)
    forwarded = ORIGIN_HEADER in headers
    if record.value is None and forwarded:
        return delivery  # A tombstone on a public topic.
    message: WireMessage | None
    try:
        message = wire.decode(record.value)
        check_message_depth(record.value or b"")
    except ValueError as error:
        message, reason = None, str(error)
    else:
        reason = f"a {message.kind} does not belong on this topic"
    if is_plain := forwarded and plain_records.is_plain(record):
        message = plain_records.as_reply(record) if node.only_observes else None
        reason = "it was written by publish_as"

    if topic == "returns":
        if isinstance(message, ReplyMessage | SignalMessage):
            delivery.message = message
        else:
            delivery.message = wire.unreadable_reply(record.value, reason)
            delivery.problem = _undecodable(reason)
    elif message and node.only_observes:
        seen = _observed(message, record)
        delivery.message = triggered_by(node, seen, record) if forwarded else seen
    elif isinstance(message, CallMessage):
        delivery.message = message
    elif forwarded and node.prompt_from and (is_plain or not _is_our_own(record)):
        delivery.message = triggered_by(node, _triggered(node, record), record, is_unread=True)
    elif forwarded and isinstance(message, ReplyMessage) and not message.report:
        delivery.message = triggered_by(node, _chained(node, message, record), record)
    elif not (forwarded and message):
        advice = " To read other producers' records, set prompt_from=." if forwarded else ""
        delivery.problem = _undecodable(reason + "." + advice)

    if (replay := headers.get(REPLAY_HEADER)) and isinstance(delivery.message, CallMessage):
        delivery.message = _replayed(delivery.message, replay)
    if isinstance(call := delivery.message, CallMessage) and call.is_root:
        start = start_of(node, call, record.timestamp / 1000, is_again=bool(replay))
        delivery.message = call.model_copy(update={"start": start})
    return delivery


def _replayed(call: CallMessage, replay: bytes) -> CallMessage:
    """A frame of its own, or it would be dropped as a repeat."""
    frame_id = derive_id(call.frame_id, replay.hex())
    changes = {"frame_id": frame_id, "replay_of": call.idempotency_key, "deadline": None}
    return call.model_copy(update=changes)


def _undecodable(reason: str) -> ErrorReport:
    message = f"The record could not be read: {reason}"
    return ErrorReport(error_type=FaultTypes.DELIVERY_UNDECODABLE, message=message)


def _is_our_own(record: Record) -> bool:
    found = wire.salvage(record.value)
    return is_head(record.value) or bool(found and found.kind == "call" and found.reply_to)


def _record_id(record: Record) -> str:
    if plain_records.is_plain(record):
        return plain_records.id_of(record)
    origin = Origin.of(record)
    return origin.derive_id(origin.partition, origin.offset, origin.timestamp)


def _reply_id(reply: ReplyMessage, record: Record) -> str:
    """The same for a reply that a restarted worker sent twice."""
    if reply.call_id is None:
        return _record_id(record)
    resumed = [reply.attempt] if reply.attempt else []  # Its result is no repeat of its fault.
    return Origin.of(record).derive_id(reply.emitter_node_id or "", reply.call_id, *resumed)


def _results_address(node: Node) -> Address | None:
    return Address(topic=node.publish_topic) if node.publish_topic else None


def _observed(message: WireMessage, record: Record) -> CallMessage:
    reply = message if isinstance(message, ReplyMessage) else None
    frame_id = _reply_id(reply, record) if reply else _record_id(record)
    if isinstance(message, CallMessage) and message.digest and message.start_id:
        # A client sends a start again when retention removes it before an agent has answered.
        frame_id = Origin.of(record).derive_id(message.frame_id, message.start_id)
    shown = ("emitter_node_id", "emitter_node_kind", "state", "deps", "trace")
    return CallMessage(
        correlation_id=message.correlation_id,
        frame_id=frame_id,
        body=reply,
        **{name: value for name in shown if (value := getattr(message, name, None)) is not None},
    )


def _triggered(node: Node, record: Record) -> CallMessage:
    run = derive_id(node.name, _record_id(record))
    return CallMessage(
        correlation_id=run,
        frame_id=derive_id("run", run),
        reply_to=_results_address(node),
        wants_state=True,
        trace=tracing.trace_in(record.headers),
    )


def _chained(node: Node, reply: ReplyMessage, record: Record) -> CallMessage:
    """Another node's published output starts a run here, with its conversation if it has one."""
    converses = node.converses and reply.state is not None and reply.state.message_history
    body = to_jsonable_python(value_of(reply.parts))
    if node.converses and not prompt_in(body):
        body = words_of(reply.parts)
    return CallMessage(
        correlation_id=reply.correlation_id,
        frame_id=derive_id(node.name, _reply_id(reply, record)),
        reply_to=_results_address(node),
        emitter_node_id=reply.emitter_node_id,
        emitter_node_kind=reply.emitter_node_kind,
        handoffs=(reply.handoffs or 0) + 1,  # So that a ring of agents comes to an end.
        body=None if converses and reply.emitter_node_kind == "agent" else body,
        deps=reply.deps or {},
        state=reply.state,
        wants_state=True,
        trace=reply.trace,
    )
