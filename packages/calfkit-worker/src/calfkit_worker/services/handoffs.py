"""Finds, in the run index, the handoffs of which no successor has told."""

from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import Record, TopicPartition, Transport
from calfkit_core.formats.run_rows import RunRow
from calfkit_core.formats.topics import RUN_INDEX, RUN_STEPS
from calfkit_worker.tasks import SharedWork


class Handoffs:
    """Of one worker. A search reads the whole index, so those who ask at one time share it."""

    def __init__(self, transport: Transport) -> None:
        self.inputs: set[str] = set()
        """Those of the worker's nodes."""
        self._transport = transport
        self._searches = SharedWork(self._search)
        self._found: list[RunRow] = []

    async def unheard_of(self, topic: str) -> list[RunRow]:
        """Give the rows that passed a run to this topic, by a search that begins after the call."""
        await self._searches.run()
        return [row for row in self._found if row.handoff == topic]

    async def _search(self) -> None:
        handed: dict[str, RunRow] = {}

        def note(row: RunRow) -> None:
            if row.successor and row.handoff in self.inputs:
                handed[row.successor.frame_id] = row

        await self._read(RUN_STEPS, lambda record: b'"successor"' in (record.value or b""), note)
        runs = {row.correlation_id.encode() for row in handed.values()}
        for topic in RUN_INDEX if runs else ():
            await self._read(topic, lambda r: r.key in runs, lambda r: handed.pop(r.frame_id, None))
        self._found = list(handed.values())

    async def _read(
        self, topic: str, is_wanted: Callable[[Record], bool], take: Callable[[RunRow], object]
    ) -> None:
        def see(record: Record) -> None:
            if is_wanted(record):
                with suppress(ValidationError):  # Such as the note of an erasure.
                    take(RunRow.model_validate_json(record.value or b""))

        place = TopicPartition(topic, 0)
        await read_range(self._transport, place, await self._transport.offsets(place), see)
