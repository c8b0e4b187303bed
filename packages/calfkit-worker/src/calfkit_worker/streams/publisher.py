"""Writes a frame's ending to a public topic, under the key of the record that started its run."""

from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import Transport, describe_one, partition_of
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.wire import Address, CallMessage, ReplyMessage
from calfkit_core.ids import derive_id
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.frame import Frame
from calfkit_worker.services.outbox import REFUSED, Outbox
from calfkit_worker.streams import plain_records
from calfkit_worker.streams.records import kept_record


class Publisher:
    def __init__(
        self, node: Node, outbox: Outbox, transport: Transport, retry: BrokerRetry
    ) -> None:
        self._node = node
        self._outbox = outbox
        self._transport = transport
        self._retry = retry
        self._keyless_partitions: int | None = None

    def takes_faults(self, address: Address | None) -> bool:
        """A plain topic has no way to say that a run failed."""
        node = self._node
        return address is not None and not (node.publish_as and address.topic == node.publish_topic)

    async def publish(self, frame: Frame, to: Address, reply: ReplyMessage) -> ErrorReport | None:
        """As durably as a reply. Return the fault that took an output's place, if one did."""
        call, plain = frame.call, frame.end and frame.end.plain
        if reply.report and not self.takes_faults(to):
            return None
        if not (plain and to.topic == self._node.publish_topic):
            key = call.trigger.key if call.trigger else None
            return await self._outbox.reply(self._node.name, to, reply, key)
        report = plain.failure
        try:
            if plain.value is not None:
                await self._send_plain(frame, to.topic, plain.value, reply)
        except REFUSED as error:
            message = f"What publish_as gave could not be sent. {error}"
            report = ErrorReport(
                error_type=FaultTypes.DELIVERY_FAILED,
                message=message,
                origin_node_id=self._node.name,
            )
        if report and not await self.dead_letter(call, report):
            failed = reply.model_copy(update={"report": report})
            await self._outbox.reply(self._node.name, None, failed)
        return report

    async def dead_letter(self, call: CallMessage, report: ErrorReport) -> bool:
        """Return whether the call still had its record, which can now be run again."""
        if record := kept_record(self._node, call):
            await self._outbox.dead_letter(self._node.name, report, record, record.topic)
        return record is not None

    async def _send_plain(
        self, frame: Frame, topic: str, value: bytes, reply: ReplyMessage
    ) -> None:
        call, partition = frame.call, None
        # The same after a resume and in a replay, so that a record's second output is a repeat.
        output_id = derive_id(self._node.name, call.idempotency_key, frame.first_start_id or "")
        key = call.trigger.key if call.trigger else call.correlation_id.encode()
        if key is None and (count := await self._retry(lambda: self._count_keyless(topic))):
            partition = partition_of(output_id.encode(), count)
        elif key is None:
            key = output_id.encode()
        headers = plain_records.headers_of(output_id, reply)
        try:
            await self._outbox.send_whole(topic, key, value, partition, headers)
        except REFUSED:
            if partition is None:
                raise
            self._keyless_partitions = None  # It may have been made anew, and smaller.
            await self._outbox.send_whole(topic, key, value, 0, headers)

    async def _count_keyless(self, topic: str) -> int:
        """Count the partitions that take a record with no key. A compacted topic has none."""
        if self._keyless_partitions is None:
            if not (info := await describe_one(self._transport, topic)):
                return 1
            policy = (await self._transport.configs(topic) or {}).get("cleanup.policy") or ""
            self._keyless_partitions = 0 if "compact" in policy else info.partitions
        return self._keyless_partitions
