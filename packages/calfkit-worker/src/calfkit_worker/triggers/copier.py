"""What becomes of one record of a subscribed topic."""

from aiokafka.errors import MessageSizeTooLargeError

from calfkit_client.broker.pieces import is_piece, size_of
from calfkit_client.broker.room import Room
from calfkit_client.broker.transport import Jump, Record, TopicPartition
from calfkit_client.control.deadletters import ORIGIN_HEADER, Origin, producers_headers
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats import wire
from calfkit_core.formats.namespace import NAMESPACE_HEADER, Namespace
from calfkit_core.formats.pieces import is_head
from calfkit_core.formats.wire import Address, ReplyMessage
from calfkit_core.ids import derive_id
from calfkit_core.limits import MAX_HANDOFFS
from calfkit_core.logs import get_logger
from calfkit_worker.contract.node import Node
from calfkit_worker.services.outbox import Outbox
from calfkit_worker.streams.plain_records import is_plain
from calfkit_worker.triggers.homes import Homes

logger = get_logger("worker")

_LOSSES = {
    "expired": (FaultTypes.DELIVERY_FAILED, "were removed unread. Raise the topic's retention"),
    "unreadable": (FaultTypes.DELIVERY_UNDECODABLE, "cannot be decoded. Check their producer"),
}


class Copier:
    """A record may be copied twice. It carries its origin, by which the node drops the second."""

    def __init__(self, node: Node, outbox: Outbox, namespace: Namespace, homes: Homes) -> None:
        self._node = node
        self._outbox = outbox
        self._namespace = namespace
        self._homes = homes
        self._room = Room()
        self._has_warned = False

    async def copy(self, record: Record) -> None:
        if is_plain(record):
            return await self._copy(record)
        if is_piece(record) or self._is_anothers_call(record):
            return None
        if not is_head(record.value):
            return await self._copy(record)
        async with self._room.taken(size_of(record)):
            return await self._copy(await self._outbox.whole(record))

    async def _copy(self, record: Record) -> None:
        node = self._node
        if not node.only_observes and (fault := _fault_in(record)):
            return await self._pass_on(fault, record.key)
        key = record.key or b"%d.%d" % (record.partition, record.offset)
        home = await self._homes.partition(key) if node.ordered and _is_keyed(record) else None
        changes = {"namespace": self._namespace.name, "home": home}
        origin = Origin.at(record).model_copy(update=changes)
        headers = [*producers_headers(record), (ORIGIN_HEADER, origin.encode())]
        try:
            await self._outbox.send_bytes(node.topics.input, key, record.value, home, headers)
        except MissingTopicsError:
            self._homes.doubt()
            raise
        except MessageSizeTooLargeError as error:
            await self._copy_large(record, key, error)
        return None

    async def report_loss(self, partition: TopicPartition, jump: Jump) -> None:
        """Leave a dead letter for the records that reading has had to pass over, if any."""
        if jump.cause in _LOSSES:
            error_type, what = _LOSSES[jump.cause]
            where = f"partition {partition.partition} of {partition.topic!r}"
            message = f"Offsets {jump.start} to {jump.offset - 1} in {where} {what}."
            report = ErrorReport(error_type=error_type, message=message)
            await self._outbox.report_loss(self._node.name, report)

    def _is_anothers_call(self, record: Record) -> bool:
        """A user's topic is common to all namespaces, but a call on it is for its sender's."""
        sender = (dict(record.headers).get(NAMESPACE_HEADER) or b"").decode(errors="replace")
        if sender == (self._namespace.name or ""):
            return False
        found = wire.salvage(record.value)
        if not (found and found.kind == "call" and found.frame_id):
            return False
        if not self._has_warned:
            self._has_warned = True
            message = "%r leaves alone the calls on %r from other namespaces, such as %.80r."
            logger.warning(message, self._node.name, record.topic, sender)
        return True

    async def _copy_large(self, record: Record, key: bytes, refusal: Exception) -> None:
        node, found = self._node, wire.salvage(record.value)
        call = found if found and found.kind == "call" and found.reply_to else None
        if call:
            try:  # A call is known by its own id, so it can do without the headers.
                await self._outbox.send_bytes(node.topics.input, key, record.value)
                return
            except MessageSizeTooLargeError as error:
                refusal = error
        report = ErrorReport(
            error_type=FaultTypes.DELIVERY_FAILED, message=str(refusal), origin_node_id=node.name
        )
        await self._outbox.dead_letter(node.name, report, record, None)
        if call and not node.only_observes:
            fault = wire.reply_to(call, report=report, emitter_node_id=node.name)
            await self._outbox.reply(node.name, call.reply_to, fault)

    async def _pass_on(self, fault: ReplyMessage, key: bytes | None) -> None:
        """A fault starts no run. It goes down the chain, and is a dead letter at a dead end."""
        node, hops = self._node, (fault.handoffs or 0) + 1
        is_its_own = fault.report is not None and fault.report.origin_node_id == node.name
        is_in_a_ring = is_its_own or hops > MAX_HANDOFFS
        topic = None if is_in_a_ring or node.publish_as else node.publish_topic
        changes = {
            "emitter_node_id": node.name,
            "emitter_node_kind": node.kind,
            "call_id": fault.call_id and derive_id(fault.emitter_node_id or "", fault.call_id),
            "frame_id": None,
            "handoffs": hops,
        }
        address = Address(topic=topic) if topic else None
        await self._outbox.reply(node.name, address, fault.model_copy(update=changes), key)


def _is_keyed(record: Record) -> bool:
    """A key that is only the id of the message's own run has no order to keep."""
    found = wire.salvage(record.value) if b'"correlation_id"' in (record.value or b"") else None
    return bool(record.key) and record.key != (found and found.correlation_id.encode())


def _fault_in(record: Record) -> ReplyMessage | None:
    if is_plain(record) or b'"report"' not in (record.value or b""):
        return None  # This spares nearly every record from being decoded twice.
    try:
        message = wire.decode(record.value)
    except ValueError:
        return None  # The node makes the dead letter.
    return message if isinstance(message, ReplyMessage) and message.report else None
