"""Everything that a worker sends. What cannot be delivered becomes a fault or a dead letter."""

from collections.abc import Iterator

from aiokafka.errors import MessageSizeTooLargeError

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import Headers, Record, Transport
from calfkit_client.control.deadletters import DEAD_HEADER, Cause, Origin
from calfkit_core.exceptions import MissingTopicsError, TopicConfigError
from calfkit_core.faults import ErrorReport, FaultTypes, stripped, with_details
from calfkit_core.formats import topics as names
from calfkit_core.formats import wire
from calfkit_core.formats.wire import Address, CallMessage, Envelope, ReplyMessage
from calfkit_core.logs import get_logger
from calfkit_worker.engine.endings import stamped
from calfkit_worker.tasks import Tasks

logger = get_logger("worker")

REFUSED = (MissingTopicsError, TopicConfigError, MessageSizeTooLargeError)

_MAX_NOTICES_IN_FLIGHT = 10_000
_GONE_FOR = 5.0


class Outbox:
    def __init__(self, transport: Transport, topics: Topics, retry: BrokerRetry) -> None:
        self._transport = transport
        self._topics = topics
        self._retry = retry
        self._notices = Tasks(lambda error: logger.debug("A notice was dropped: %r", error))
        self._gone: dict[str, float] = {}

    async def close(self) -> None:
        await self._notices.wait(0.5)
        await self._notices.cancel()

    async def call(self, node: str, topic: str, call: CallMessage) -> None:
        """Send a call, or else answer it with a fault on its callee's behalf."""
        try:
            await self.send(Address(topic=topic), call)
        except REFUSED as error:
            report = stamped(_undeliverable(f"The call to {topic!r}", error), node, topic, call)
            report = with_details(report, {"frame_id": call.frame_id, "target_topic": topic})
            fault = wire.reply_to(call, report=report, emitter_node_id=node, spent=call.spent)
            await self.reply(node, call.reply_to, fault)

    async def reply(self, node: str, address: Address | None, reply: ReplyMessage) -> None:
        """Send as much of a reply as fits. A fault that has nowhere to go is a dead letter."""
        report = reply.report
        try:
            if address:
                return await self._send_what_fits(node, address, reply)
        except REFUSED as error:
            if isinstance(error, MissingTopicsError) and _is_ephemeral(error):
                return None  # The client has closed, and with that said it is not waiting.
            report = _undeliverable("The reply", error, origin_node_id=node)
        if report:
            key = reply.correlation_id.encode()
            await self._dead_letter(Cause(node=node, report=report), key, reply.encode())
        return None

    async def publish(self, node: str, topic: str, copy: ReplyMessage) -> None:
        """Write an ending to a `publish_topic`, as durably as a reply."""
        await self.reply(node, Address(topic=topic), copy)

    async def _send_what_fits(self, node: str, address: Address, reply: ReplyMessage) -> None:
        for version in _ever_smaller(node, reply):
            try:
                return await self.send(address, version)
            except MessageSizeTooLargeError as error:
                refusal = error
        raise refusal

    async def dead_letter(
        self, node: str, report: ErrorReport, record: Record, replay_to: str | None
    ) -> None:
        cause = Cause(node=node, report=report, origin=Origin.of(record), replay_to=replay_to)
        await self._dead_letter(cause, record.key or b"", record.value)

    async def send(self, address: Address, message: Envelope) -> None:
        key = message.correlation_id.encode()
        await self.send_bytes(address.topic, key, message.encode(), address.partition)

    async def send_bytes(
        self,
        topic: str,
        key: bytes,
        value: bytes | None,
        partition: int | None = None,
        headers: Headers = (),
    ) -> None:
        """Wait for the broker for as long as it takes. Raises only what is in `REFUSED`."""

        async def attempt() -> None:
            await self._transport.send(topic, key, value, partition=partition, headers=headers)

        try:
            await self._retry(attempt)
        except MissingTopicsError:
            if topic.startswith(names.EPHEMERAL_INBOX):
                raise
            create = self._topics.require if names.is_own(topic) else self._topics.expect
            await self._retry(lambda: create([topic]))
            await self._retry(attempt)

    def notify(self, node: str, topic: str, message: Envelope) -> None:
        """Send a step event or a tap if that is easy. It never fails or delays a run."""
        gone = self._gone.get(topic, 0) > self._transport.now()
        if not gone and len(self._notices) < _MAX_NOTICES_IN_FLIGHT:
            self._notices.start(self._notify(node, topic, message))

    async def _notify(self, node: str, topic: str, message: Envelope) -> None:
        key = message.correlation_id.encode()
        versions = _ever_smaller(node, message) if isinstance(message, ReplyMessage) else [message]
        for version in versions:
            try:
                return await self._transport.send(topic, key, version.encode())
            except MessageSizeTooLargeError:
                continue
            except MissingTopicsError:
                now = self._transport.now()
                self._gone = {name: until for name, until in self._gone.items() if until > now}
                self._gone[topic] = now + _GONE_FOR
                break
        return None

    async def _dead_letter(self, cause: Cause, key: bytes, value: bytes | None) -> None:
        report = cause.report
        logger.warning("Dead letter from %r: %s %r", cause.node, report.error_type, report.message)
        brief = cause.model_copy(update={"report": stripped(report)})
        bare = brief.model_copy(update={"replay_to": None})
        for header, kept in (cause, value), (brief, value), (bare, b""):
            try:
                headers = [(DEAD_HEADER, header.encode())]
                return await self.send_bytes(names.DEAD_LETTERS, key, kept, 0, headers)
            except MessageSizeTooLargeError:
                continue
        logger.error("The dead letter of %r is too large to keep, even without its value.", key)
        return None


def _ever_smaller(node: str, reply: ReplyMessage) -> Iterator[ReplyMessage]:
    yield reply
    reply = reply.model_copy(update={"state": None, "deps": None, "state_elided": True})
    yield reply
    report = reply.report or ErrorReport(
        error_type=FaultTypes.DELIVERY_FAILED,
        message="The output is too large for a message. Return less, or raise max_message_bytes.",
        origin_node_id=node,
    )
    yield reply.model_copy(update={"parts": [], "report": stripped(report)})


def _undeliverable(what: str, error: Exception, origin_node_id: str | None = None) -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_FAILED,
        message=f"{what} could not be sent. {error}",
        origin_node_id=origin_node_id,
    )


def _is_ephemeral(error: MissingTopicsError) -> bool:
    return error.topics[0].startswith(names.EPHEMERAL_INBOX) and not error.args[1]
