"""The servers' inbox, as any number of streams read it, each at its own pace.

Its newest part is copied to a temporary file as it comes, and an older part when it is asked for.
A stream holds only its position, so a slow one costs no memory, and none has a connection.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import closing, suppress
from math import inf
from weakref import WeakValueDictionary

from calfkit_client.broker.pieces import is_piece
from calfkit_client.broker.ranges import RangeReader
from calfkit_client.broker.transport import PlainRecord, Record, TopicPartition
from calfkit_client.connection import Connection
from calfkit_client.index.reader import QUICK_TO_MOVE
from calfkit_core.exceptions import ClientClosedError
from calfkit_core.formats.wire import ERASURE_HEADER
from calfkit_core.scratch import open_scratch
from calfkit_server.errors import OUTAGES
from calfkit_server.limits import BROKER_PATIENCE

_BLOCK = 1024
"""How many offsets are read, kept and dropped together."""
_KEPT_BYTES = 128 * 1024 * 1024
_PAGE_BYTES = 32 * 1024
_JUST_NOW = 0.02


class Bell(asyncio.Event):
    """Is set when there is news of a run."""

    quiet_until = 0
    """The run has had no record before this offset, since the bell was made."""


class Spool:
    """Everything before `end` can be read. When `losses` changes, offsets mean nothing any more."""

    def __init__(self, connection: Connection) -> None:
        self.end = 0
        self.losses = 0
        self._heard_to = 0
        self._heard_at = -inf
        self._connection = connection
        self._partition = TopicPartition(connection.inbox.topic, 0)
        self._reader = RangeReader(connection.transport, BROKER_PATIENCE, QUICK_TO_MOVE)
        self._db = open_scratch()
        self._db.executescript(
            "CREATE TABLE records (offset INTEGER PRIMARY KEY, key, timestamp, value);"
            "CREATE INDEX by_key ON records (key, offset)"
        )
        self._sizes: OrderedDict[int, int] = OrderedDict()
        """Of each block that has records here, the least recently used first."""
        self._held_from: dict[int, int] = {}
        """The offset from which each block is here with no gap."""
        self._loading: int | None = None
        self._lock = asyncio.Lock()
        self._bells: WeakValueDictionary[bytes, Bell] = WeakValueDictionary()
        self._moved = asyncio.Event()
        self._closed = False
        connection.inbox.taps.append(self)
        connection.close_with(self.close)

    async def open(self) -> int:
        """Return the offset that the inbox's next record will get. It asks the broker."""
        async with asyncio.timeout(BROKER_PATIENCE):
            await self._connection.open_inbox()
            losses = self.losses
            stop = (await self._connection.transport.offsets(self._partition)).stop
        if losses != self.losses:
            return await self.open()
        self.end = self.end or stop  # From then on, the inbox's reader moves it.
        return stop

    async def position(self) -> tuple[int, int]:
        """Return `losses`, and an offset that no later record is before, if the broker is there.

        On a busy server, the records that keep coming show that, and the broker is not asked.
        """
        is_there = self.end and time.monotonic() - self._heard_at < _JUST_NOW
        offset = self.end if is_there else await self.open()
        return self.losses, offset

    async def offset_at(self, moment: float) -> int:
        stop = await self.open()
        async with asyncio.timeout(BROKER_PATIENCE):
            found = await self._connection.transport.offset_at(self._partition, moment)
        return stop if found is None else min(found, stop)

    async def catch_up(self, run: str) -> None:
        """Hear all that has been written so far, and then wake those who follow a run."""
        with suppress(*OUTAGES):
            stop = await self.open()
            async with asyncio.timeout(BROKER_PATIENCE):
                while self.end < stop:
                    self._moved.clear()
                    await self._moved.wait()
        self.ring(run.encode())

    def bell(self, run: str) -> Bell:
        return self._bells.setdefault(run.encode(), Bell())

    def ring(self, run: bytes) -> None:
        if (bell := self._bells.pop(run, None)) is not None:
            bell.quiet_until = self._heard_to
            bell.set()

    async def page(self, run: str, position: int) -> tuple[list[Record], int]:
        """Return a few of a run's records from this offset on, and the offset to go on from."""
        block, key = position // _BLOCK, run.encode()
        await self._hold(block, position)
        stop, size, found = min((block + 1) * _BLOCK, self.end), 0, list[Record]()
        query = (
            "SELECT offset, timestamp, value FROM records "
            "WHERE key = ? AND offset >= ? AND offset < ? ORDER BY offset"
        )
        with closing(self._db.execute(query, (key, position, stop))) as rows:
            for offset, timestamp, value in rows:
                found.append(PlainRecord(*self._partition, offset, timestamp, key, value, ()))
                if (size := size + len(value)) >= _PAGE_BYTES:
                    return found, offset + 1
        return found, stop

    def on_records(self, records: Sequence[Record]) -> None:
        for record in records:
            self._held_from.setdefault(record.offset // _BLOCK, record.offset)
            self._keep(record)
            self.end = max(self.end, record.offset + 1)
            self.ring(record.key or b"")
            self._heard_to = record.offset + 1
        self._heard_at = time.monotonic()
        self._moved.set()

    def on_loss(self) -> None:
        self.end = self._heard_to = 0
        self.losses += 1
        self._sizes.clear()
        self._held_from.clear()
        self._db.execute("DELETE FROM records")
        for run in list(self._bells):
            self.ring(run)

    async def close(self) -> None:
        self._closed = True
        self.on_loss()
        await self._reader.close()

    def check_open(self) -> None:
        if self._closed:
            raise ClientClosedError()

    def _has(self, block: int, position: int) -> bool:
        return position >= self._held_from.get(block, inf)

    async def _hold(self, block: int, position: int) -> None:
        if not self._has(block, position):
            async with self._lock:
                if not self._has(block, position):
                    await self._load(block)
        if block in self._sizes:
            self._sizes.move_to_end(block)

    async def _load(self, block: int) -> None:
        self.check_open()
        losses, self._loading = self.losses, block

        def keep(record: Record) -> None:
            if losses == self.losses:
                self._keep(record)

        try:
            offsets = range(block * _BLOCK, min((block + 1) * _BLOCK, self.end))
            await self._reader.read(self._partition, offsets, keep)
        finally:
            self._loading = None
        if losses == self.losses:
            self._held_from[block] = offsets.start

    def _keep(self, record: Record) -> None:
        if record.headers and ERASURE_HEADER in dict(record.headers):
            erase = "DELETE FROM records WHERE key = ? AND offset < ?"
            self._db.execute(erase, (record.key, record.offset))
        if record.value and not is_piece(record):
            row = record.offset, record.key, record.timestamp, record.value
            self._db.execute("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)", row)
            if (block := record.offset // _BLOCK) not in self._sizes:
                self._make_room()
            self._sizes[block] = self._sizes.get(block, 0) + len(record.value)

    def _make_room(self) -> None:
        in_use = self._loading, (self.end - 1) // _BLOCK
        excess = sum(self._sizes.values()) - _KEPT_BYTES
        for block in [block for block in self._sizes if block not in in_use]:
            if excess <= 0:
                return
            excess -= self._sizes.pop(block)
            self._held_from.pop(block, None)
            bounds = block * _BLOCK, (block + 1) * _BLOCK
            self._db.execute("DELETE FROM records WHERE offset >= ? AND offset < ?", bounds)
