"""Finds, in the run index, the handoffs of which no successor has told."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from calfkit_client.broker.transport import Record, TopicPartition, Transport, read_range
from calfkit_core.formats.run_rows import RunRow
from calfkit_core.formats.topics import RUN_INDEX, RUN_STEPS


class Handoffs:
    """Of one worker. A search reads the whole index, so those who ask at one time share it."""

    def __init__(self, transport: Transport) -> None:
        self.inputs: set[str] = set()
        """Those of the worker's nodes."""
        self._transport = transport
        self._turn = asyncio.Lock()
        self._begun = 0
        self._finished = 0
        self._found: list[RunRow] = []

    async def unheard_of(self, topic: str) -> list[RunRow]:
        """Give the rows that passed a run to this topic, by a search that begins after the call."""
        asked_after = self._begun
        async with self._turn:
            if self._finished <= asked_after:
                self._begun += 1
                self._found = await self._search()
                self._finished = self._begun
        return [row for row in self._found if row.handoff == topic]

    async def _search(self) -> list[RunRow]:
        handed: dict[str, RunRow] = {}

        def note(row: RunRow) -> None:
            if row.successor and row.handoff in self.inputs:
                handed[row.successor.frame_id] = row

        await self._read(RUN_STEPS, lambda record: b'"successor"' in (record.value or b""), note)
        runs = {row.correlation_id.encode() for row in handed.values()}
        for topic in RUN_INDEX if runs else ():
            await self._read(topic, lambda r: r.key in runs, lambda r: handed.pop(r.frame_id, None))
        return list(handed.values())

    async def _read(
        self, topic: str, is_wanted: Callable[[Record], bool], take: Callable[[RunRow], object]
    ) -> None:
        def see(record: Record) -> None:
            if is_wanted(record):
                with suppress(ValidationError):  # Such as the note of an erasure.
                    take(RunRow.model_validate_json(record.value or b""))

        place = TopicPartition(topic, 0)
        await read_range(self._transport, place, await self._transport.offsets(place), see)
