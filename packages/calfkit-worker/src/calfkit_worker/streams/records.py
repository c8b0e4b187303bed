"""A subscribed topic's record, as its call carries it. A run may outlive the record itself."""

from calfkit_client.broker.transport import PlainRecord, Record
from calfkit_client.control.deadletters import Origin, producers_headers
from calfkit_core.formats.wire import CallMessage, KeptRecord, Trigger
from calfkit_worker.contract.node import Node
from calfkit_worker.contract.triggers import TriggerRecord


def triggered_by(
    node: Node, call: CallMessage, record: Record, *, is_unread: bool = False
) -> CallMessage:
    key = _key_of(Origin.of(record))
    # What a client's run publishes has the run's id for a key, and shares it with no other run.
    is_keyed = bool(key) and key != call.correlation_id.encode()
    trigger = Trigger(
        key=key,
        is_ordered=(is_keyed and node.ordered) or None,
        record=KeptRecord(
            value=record.value or b"", headers=[(n, v or b"") for n, v in record.headers]
        ),
        is_unread=is_unread or None,
    )
    # A worker that reads only version 1 would write its own kind of message to the plain topic.
    return call.model_copy(update={"trigger": trigger, "v": 2 if node.publish_as else 1})


def kept_record(node: Node, call: CallMessage) -> Record | None:
    """Make the record again, as it was in the node's input. Its headers say where it came from."""
    if not (call.trigger and (kept := call.trigger.record)):
        return None
    key = call.trigger.key or call.correlation_id.encode()
    return PlainRecord(node.topics.input, 0, 0, 0, key, kept.value, kept.headers)


def as_shown(record: Record) -> TriggerRecord:
    origin = Origin.of(record)
    headers = {name: value or b"" for name, value in producers_headers(record)}
    where = origin.topic, origin.partition, origin.offset, origin.timestamp
    return TriggerRecord(*where, _key_of(origin), record.value or b"", headers)


def _key_of(origin: Origin) -> bytes | None:
    return None if origin.key is None else bytes.fromhex(origin.key)
