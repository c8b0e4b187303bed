"""Which frame holds each key, and which wait for it, in the order in which their calls came."""

import sqlite3
from typing import NamedTuple

_SCHEMA = """
CREATE TABLE key_queues (frame PRIMARY KEY, run, key, waits, place) WITHOUT ROWID;
CREATE INDEX key_queues_in_order ON key_queues (key, waits, place);
CREATE INDEX key_queues_waiting ON key_queues (key) WHERE waits;
"""
_JOIN = "INSERT OR IGNORE INTO key_queues VALUES (?, ?, ?, ?, ?)"
_MOST_ALONE = 256


class _Member(NamedTuple):
    frame_id: str
    run: str
    key: str
    waits: bool
    place: int


class First(NamedTuple):
    """The frame that holds a key, or is next to."""

    frame_id: str
    run: str
    waits: bool


class KeyQueues:
    """Most frames have their key to themselves until they leave, and never reach the file."""

    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        self._alone: dict[str, _Member] = {}
        self._keys_of_alone: set[str] = set()
        self._stored = 0
        scratch.executescript(_SCHEMA)

    def join(self, frame_id: str, run: str, key: str, place: int, *, holds: bool = False) -> None:
        if frame_id in self._alone:
            return
        if key in self._keys_of_alone or len(self._alone) >= _MOST_ALONE:
            self._store_alone()
        member = _Member(frame_id, run, key, not holds, place)
        query = "SELECT 1 FROM key_queues WHERE key = ? OR frame = ? LIMIT 1"
        if self._stored and self._db.execute(query, [key, frame_id]).fetchone():
            self._stored += self._db.execute(_JOIN, member).rowcount
        else:
            self._alone[frame_id] = member
            self._keys_of_alone.add(key)

    def take(self, frame_id: str) -> bool:
        """Take the key if it is this frame's turn. One that is in no queue needs none."""
        if member := self._alone.get(frame_id):
            self._alone[frame_id] = member._replace(waits=False)
        elif (first := self.first_beside(frame_id)) and first.frame_id != frame_id:
            return False
        else:
            self._db.execute("UPDATE key_queues SET waits = 0 WHERE frame = ?", [frame_id])
        return True

    def first_beside(self, frame_id: str) -> First | None:
        """Return the first in the queue that this frame is in."""
        if member := self._alone.get(frame_id):
            return First(frame_id, member.run, member.waits)
        key = self._key_of(frame_id)
        return None if key is None else self._first(key)

    def leave(self, frame_id: str) -> First | None:
        """Return the frame whose turn it now is, if any."""
        if member := self._alone.pop(frame_id, None):
            self._keys_of_alone.remove(member.key)
            return None
        if (key := self._key_of(frame_id)) is None:
            return None
        self._db.execute("DELETE FROM key_queues WHERE frame = ?", [frame_id])
        self._stored -= 1
        first = self._first(key)
        return first if first and first.waits else None

    def frames_at(self, key: str) -> list[str]:
        """List the frames that hold this key or wait for it."""
        self._store_alone()
        query = "SELECT frame FROM key_queues WHERE key = ?"
        return [frame_id for (frame_id,) in self._db.execute(query, [key])]

    def has_company(self, frame_id: str) -> bool:
        """Whether another frame is in this one's queue."""
        query = "SELECT 1 FROM key_queues WHERE key = ? AND frame != ? LIMIT 1"
        return bool(self._db.execute(query, [self._key_of(frame_id), frame_id]).fetchone())

    def next_in_turn(self) -> list[First]:
        """List the frames that wait for a key which nobody holds."""
        self._store_alone()
        query = "SELECT DISTINCT key FROM key_queues INDEXED BY key_queues_waiting WHERE waits"
        keys = self._db.execute(query).fetchall()
        return [first for (key,) in keys if (first := self._first(key)) and first.waits]

    def _store_alone(self) -> None:
        self._db.executemany(_JOIN, self._alone.values())
        self._stored += len(self._alone)
        self._alone, self._keys_of_alone = {}, set()

    def _key_of(self, frame_id: str) -> str | None:
        row = self._db.execute("SELECT key FROM key_queues WHERE frame = ?", [frame_id]).fetchone()
        return row[0] if row else None

    def _first(self, key: str) -> First | None:
        query = "SELECT frame, run, waits FROM key_queues WHERE key = ? ORDER BY waits, place"
        row = self._db.execute(f"{query} LIMIT 1", [key]).fetchone()
        return First(*row) if row else None
