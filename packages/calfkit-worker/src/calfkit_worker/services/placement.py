"""Writes into an entry the partition of each call that it makes.

More partitions move a run's key. A call that is sent again must reach the partition that had it
first, since only that one would know it for a repeat.
"""

from contextlib import suppress
from math import inf

from calfkit_client.broker.transport import Transport, describe_one, partition_of
from calfkit_core.exceptions import CalfkitError
from calfkit_worker.engine.entries import Entry
from calfkit_worker.engine.frame import Frame

_FRESH_FOR = 30.0


class Placement:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._sizes: dict[str, int] = {}
        self._looked_at: dict[str, float] = {}

    async def placed(self, frame: Frame, entry: Entry) -> Entry:
        run = frame.call.correlation_id.encode()
        if entry.end and entry.end.handoff:
            partition = await self._partition(entry.end.handoff, run)
            end = entry.end.model_copy(update={"partition": partition})
            return entry.model_copy(update={"end": end})
        if not entry.sent:
            return entry
        requests, sent = entry.batch or frame.batch, {}
        for call_id, terms in entry.sent.items():
            if earlier := frame.terms.get(call_id):
                partition = earlier.partition
            elif frame.call.trigger and frame.call.relays_to:
                partition = frame.call.trigger.partition
            else:
                partition = await self._partition(requests[call_id].topic or "", run)
            sent[call_id] = terms.model_copy(update={"partition": partition})
        return entry.model_copy(update={"sent": sent})

    async def _partition(self, topic: str, key: bytes) -> int | None:
        now = self._transport.now()
        if topic not in self._sizes or now - self._looked_at.get(topic, -inf) > _FRESH_FOR:
            self._looked_at[topic] = now
            with suppress(CalfkitError):  # Then it goes by its key, or by the last count.
                if info := await describe_one(self._transport, topic):
                    self._sizes[topic] = info.partitions
        return partition_of(key, self._sizes[topic]) if topic in self._sizes else None
