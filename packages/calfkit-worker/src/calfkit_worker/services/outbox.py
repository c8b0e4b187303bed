"""Everything that a worker sends. What cannot be delivered becomes a fault or a dead letter."""

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import suppress
from typing import TypeVar

from aiokafka.errors import MessageSizeTooLargeError
from pydantic_core import from_json, to_json

from calfkit_client.broker.pieces import send_value, whole
from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.room import Room
from calfkit_client.broker.transport import Headers, Record, Transport
from calfkit_client.control.deadletters import DEAD_HEADER, Cause, Origin, producers_headers
from calfkit_core.content.parts import TextPart, least_size
from calfkit_core.content.stand_ins import PRIVATE
from calfkit_core.exceptions import ForbiddenTopicError, MissingTopicsError, TopicConfigError
from calfkit_core.faults import ErrorReport, FaultTypes, stripped, with_details
from calfkit_core.formats import topics as names
from calfkit_core.formats import wire
from calfkit_core.formats.wire import Address, CallMessage, Envelope, EventMessage, ReplyMessage
from calfkit_core.logs import get_logger
from calfkit_worker import telemetry
from calfkit_worker.engine.endings import is_cancel_of, with_origin
from calfkit_worker.tasks import Tasks

logger = get_logger("worker")

REFUSED = (MissingTopicsError, TopicConfigError, MessageSizeTooLargeError)

_MAX_NOTICES_IN_FLIGHT = 10_000
_MAX_NOTICE_BYTES_IN_FLIGHT = 32 * 1024 * 1024
_GONE_FOR = 5.0
_SHOWN_KEY_BYTES = 256

_T = TypeVar("_T")


async def remaking(topics: Topics, topic: str, write: Callable[[], Awaitable[_T]]) -> _T:
    """Write to a topic. If it is missing, make it, where that is a worker's to do, and go on."""
    try:
        return await write()
    except MissingTopicsError:
        if names.is_made_by_reader(topic):
            raise
        await (topics.remake if names.is_own(topic) else topics.expect)([topic])
        return await write()


class Outbox:
    def __init__(self, transport: Transport, topics: Topics, retry: BrokerRetry) -> None:
        self._transport = transport
        self._topics = topics
        self._retry = retry
        self._notices = Tasks(lambda error: logger.debug("A step event was dropped: %r", error))
        self._notice_bytes = 0
        self._room = Room()
        self._gone: dict[str, float] = {}
        self._handoffs: set[tuple[str, str]] = set()

    async def close(self) -> None:
        await self._notices.wait(0.5)
        await self._notices.cancel()

    async def call(self, node: str, address: Address, call: CallMessage) -> int | ErrorReport:
        """Return a call's offset, or else the fault that has answered it on its callee's behalf."""
        topic = address.topic
        try:
            offset = await self.send_call(address, call)
            if call.handoffs:
                self._handoffs.add((node, topic))
        except REFUSED as error:
            report = _undeliverable(f"The call to {topic!r}", error)
            is_handoff = call.reply_to and call.reply_to.call_id != call.frame_id
            await self.fail(node, topic, call, report, None if is_handoff else address)
            return report
        return offset

    async def send_call(self, address: Address, call: CallMessage) -> int:
        try:
            return await self.send(address, call)
        except MissingTopicsError:
            if not address.partition or (call.resumes and not call.is_question):
                raise
            # It was made anew, and smaller.
            return await self.send(Address(topic=address.topic), call)

    def fail(
        self,
        node: str,
        topic: str,
        call: CallMessage,
        report: ErrorReport,
        resume_at: Address | None = None,
    ) -> Coroutine[None, None, object]:
        """Answer a call to this topic with a fault. The sending keeps no hold on the call."""
        report = with_origin(report, node, topic, call)
        report = with_details(report, {"frame_id": call.frame_id, "target_topic": topic})
        fault = wire.reply_to(
            call, report=report, emitter_node_id=node, spent=call.spent, resume_at=resume_at
        )
        return self.reply(node, call.reply_to, fault)

    def take_handoffs(self) -> set[tuple[str, str]]:
        """Which nodes have lately passed a run to which topics. No frame waits for such a call."""
        taken, self._handoffs = self._handoffs, set()
        return taken

    async def reply(
        self, node: str, address: Address | None, reply: ReplyMessage, key: bytes | None = None
    ) -> ErrorReport | None:
        """Send as much of a reply as fits, and return the fault that it came to, if any.

        A fault that has nowhere to go is a dead letter.
        """
        report = reply.report
        try:
            if address:
                return await self._send_what_fits(node, address, reply, key)
        except REFUSED as error:
            # A client that has closed wants no output, but nobody else would learn of a fault.
            if not _client_has_closed(error):
                report = _undeliverable("The reply", error, origin_node_id=node)
        if report and not is_cancel_of(report, reply.correlation_id):
            key = reply.correlation_id.encode()
            await self._dead_letter(Cause(node=node, report=report), key, reply.encode())
        return report

    async def _send_what_fits(
        self, node: str, address: Address, reply: ReplyMessage, key: bytes | None
    ) -> ErrorReport | None:
        for version in _ever_smaller(node, reply):
            try:
                await self.send(address, version, key)
            except MessageSizeTooLargeError as error:
                refusal = error
            else:
                return version.report
        raise refusal

    async def dead_letter(
        self, node: str, report: ErrorReport, record: Record, replay_to: str | None
    ) -> None:
        cause = Cause(node=node, report=report, origin=Origin.of(record), replay_to=replay_to)
        await self._dead_letter(cause, record.key or b"", record.value, producers_headers(record))

    async def report_loss(self, node: str, report: ErrorReport) -> None:
        """Leave a dead letter for records that cannot be had."""
        await self._dead_letter(Cause(node=node, report=report), b"", b"")

    async def send(self, address: Address, message: Envelope, key: bytes | None = None) -> int:
        key, limit = key or message.correlation_id.encode(), self._transport.max_message_bytes
        # Many large ones may be waiting for room, so none is kept encoded meanwhile.
        size, value = least_size(getattr(message, "parts", ())) * 4 // 3, b""
        if size <= limit:
            size = len(value := message.encode())
        if size <= limit:
            return await self.send_bytes(address.topic, key, value, address.partition)
        if not self._room.has(size):
            value = b""
        async with self._room.taken(size):
            value = value or message.encode()
            return await self.send_bytes(address.topic, key, value, address.partition)

    async def whole(self, record: Record) -> Record:
        """Fetch what a record stands for, if it was sent in pieces."""
        return await self._retry(lambda: whole(self._transport, record))

    async def send_bytes(
        self,
        topic: str,
        key: bytes,
        value: bytes | None,
        partition: int | None = None,
        headers: Headers = (),
    ) -> int:
        """Wait for the broker for as long as it takes. Raises only what is in `REFUSED`."""

        async def attempt() -> int:
            return await send_value(
                self._transport, topic, key, value, partition=partition, headers=headers
            )

        return await self._retry(lambda: remaking(self._topics, topic, attempt))

    async def send_whole(
        self, topic: str, key: bytes | None, value: bytes, partition: int | None, headers: Headers
    ) -> None:
        """The same, for readers that could not put pieces together."""

        async def attempt() -> None:
            await self._transport.send(topic, key, value, partition=partition, headers=headers)

        await self._retry(lambda: remaking(self._topics, topic, attempt))

    def notify(self, topic: str, message: EventMessage) -> None:
        """Send a step event if that is easy. It never fails or delays a run."""
        gone = self._gone.get(topic, 0) > self._transport.now()
        is_full = (
            len(self._notices) >= _MAX_NOTICES_IN_FLIGHT
            or self._notice_bytes >= _MAX_NOTICE_BYTES_IN_FLIGHT
        )
        if not (gone or is_full):
            limit, parts = self._transport.max_message_bytes, getattr(message.event, "parts", ())
            if least_size(parts) > limit or len(value := message.encode()) > limit:
                value = (message := _abridged(message)).encode()
            self._notice_bytes += len(value)
            self._notices.start(self._notify(topic, message, value))

    async def _notify(self, topic: str, message: EventMessage, value: bytes) -> None:
        key = message.correlation_id.encode()
        try:
            try:
                await self._transport.send(topic, key, value)
            except MessageSizeTooLargeError:
                await self._transport.send(topic, key, _abridged(message).encode())
        except MissingTopicsError:
            now = self._transport.now()
            self._gone = {name: until for name, until in self._gone.items() if until > now}
            self._gone[topic] = now + _GONE_FOR
        finally:
            self._notice_bytes -= len(value)

    async def _dead_letter(
        self, cause: Cause, key: bytes, value: bytes | None, headers: Headers = ()
    ) -> None:
        node, report, short_key = cause.node, cause.report, key[:_SHOWN_KEY_BYTES]
        # The key of a call or a reply is its run's id.
        shown = short_key.decode(errors="replace"), report.error_type, report.message
        logger.warning("Dead letter from %r, with the key %r: %s %r", node, *shown)
        if value and not cause.replay_to:
            value = _without_hidden(value)
        brief = cause.model_copy(update={"report": stripped(report)})
        origin = cause.origin and cause.origin.model_copy(update={"key": None})
        bare = brief.model_copy(update={"replay_to": None, "origin": origin})

        async def send(cause: Cause, key: bytes, value: bytes | None, headers: Headers) -> None:
            headers = [*headers, (DEAD_HEADER, cause.encode())]
            await self.send_bytes(names.DEAD_LETTERS, key, value, 0, headers)
            telemetry.dead_letters.add(1, {"calfkit.node": node, "error.type": report.error_type})

        for each in cause, brief:
            with suppress(MessageSizeTooLargeError):
                return await send(each, key, value, headers)
        return await send(bare, short_key, b"", ())


def _without_hidden(record: bytes) -> bytes:
    """What a reply hides is for its caller alone. The reply may be one that cannot be read."""
    has_private = to_json(PRIVATE) in record
    found = wire.salvage(record) if has_private or b'"snapshot"' in record else None
    if not (found and found.kind == "reply"):
        return record
    fields = from_json(record)
    if has_private:
        fields.pop("state", None)
    for part in fields["parts"] if isinstance(fields.get("parts"), list) else ():
        if isinstance(part, dict):
            part.pop("snapshot", None)
    return to_json(fields)


def _abridged(message: EventMessage) -> EventMessage:
    """An event is never sent in pieces, as the run's end would then overtake it."""
    blanks = {"parts": [TextPart("[Too large to show]")], "args": None}
    changes = {name: blank for name, blank in blanks.items() if hasattr(message.event, name)}
    return message.model_copy(update={"event": message.event.model_copy(update=changes)})


def _ever_smaller(node: str, reply: ReplyMessage) -> Iterator[ReplyMessage]:
    yield reply
    reply = reply.model_copy(update={"state": None, "deps": None, "state_elided": True})
    yield reply
    report = reply.report or ErrorReport(
        error_type=FaultTypes.DELIVERY_FAILED,
        message=(
            "The output is too large for a message. Return less than 64 MiB, or than "
            "max_message_bytes if that is set."
        ),
        origin_node_id=node,
    )
    yield reply.model_copy(update={"parts": [], "report": stripped(report)})


def _undeliverable(what: str, error: Exception, origin_node_id: str | None = None) -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_FAILED,
        message=f"{what} could not be sent. {error}",
        origin_node_id=origin_node_id,
    )


def _client_has_closed(error: Exception) -> bool:
    if not isinstance(error, MissingTopicsError) or isinstance(error, ForbiddenTopicError):
        return False
    return names.is_made_by_reader(error.topics[0])
