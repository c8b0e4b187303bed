"""The records of a log that is being read, joined into values without holding them in memory."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from calfkit_core.scratch import at_once

Keys: TypeAlias = list[bytes]
"""The records that hold one value. A key is `<epoch>.<append>.<place>.<chunk>.<chunks>`."""

_KEY = re.compile(rb"\.".join([rb"(0|[1-9]\d{0,17})"] * 5))
_SCHEMA = """
CREATE TABLE chunks (epoch, append, place, count, number, value);
CREATE UNIQUE INDEX chunks_in_order ON chunks (epoch, append, place, count, number);
"""
_OF_NAME = "epoch = ? AND append = ? AND place = ?"
_REMOVE = f"DELETE FROM chunks WHERE {_OF_NAME} AND count = ? AND number = ?"
_RECENT_BYTES = 512 * 1024
_BYTES_OF_A_KEY = 100


class Name(NamedTuple):
    epoch: int
    append: int
    place: int

    @property
    def is_seal(self) -> bool:
        return self.append == self.place == 0


def key_of(name: Name, number: int, count: int) -> bytes:
    return b"%d.%d.%d.%d.%d" % (*name, number, count)


def name_in(key: bytes) -> Name | None:
    numbers = _numbers(key)
    return Name(*numbers[:3]) if numbers else None


class Chunks:
    """Most records are removed soon after they were written, and those never reach the file."""

    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        self._others: dict[bytes, None] = {}
        """Keys that are no chunk's, such as those of claims."""
        self._recent: dict[bytes, bytes | None] = {}
        self._recent_bytes = 0
        scratch.executescript(_SCHEMA)

    def put(self, key: bytes, value: bytes | None) -> None:
        """Add a record, or remove it with `None`."""
        self._recent[key] = value
        self._recent_bytes += _BYTES_OF_A_KEY + len(value or b"")
        if self._recent_bytes > _RECENT_BYTES:
            self._store_recent()

    def seals(self) -> Iterator[Name]:
        return self._whole("append = 0 AND place = 0")

    def last_names(self, is_wanted: Callable[[Name], bool]) -> list[Name]:
        """Name the last whole value that is wanted of each epoch, the oldest epoch first."""
        self._store_recent()
        epochs = self._db.execute("SELECT DISTINCT epoch FROM chunks ORDER BY epoch").fetchall()
        last = (next(filter(is_wanted, self._whole("epoch = ?", *e)), None) for e in epochs)
        return [name for name in last if name]

    def value(self, name: Name) -> tuple[Keys, bytes]:
        query = f"SELECT count, number, value FROM chunks WHERE {_OF_NAME} ORDER BY count, number"
        rows = self._db.execute(query, name).fetchall()
        keys = [key_of(name, number, count) for count, number, _ in rows]
        return keys, b"".join(value for _, _, value in rows)

    def drain(
        self, is_wanted: Callable[[Name], bool], on_unwanted: Callable[[Keys], None]
    ) -> Iterator[tuple[Keys, bytes]]:
        """Give the whole values that are wanted, in order, and the keys of all else."""
        self._store_recent()
        on_unwanted(list(self._others))
        rows = self._db.execute("SELECT * FROM chunks ORDER BY epoch, append, place, count, number")
        for (epoch, append, place, count), group in groupby(rows, itemgetter(0, 1, 2, 3)):
            name, keys, chunks = Name(epoch, append, place), [], []
            for row in group:
                keys.append(key_of(name, row[4], count))
                chunks.append(row[5])
            if len(chunks) == count and is_wanted(name):
                yield keys, b"".join(chunks)
            else:
                on_unwanted(keys)
        self._db.execute("DELETE FROM chunks")

    def _whole(self, where: str, *parameters: int) -> Iterator[Name]:
        """Name the values that have all their chunks, the one that was added last first."""
        self._store_recent()
        whole = self._db.execute(
            f"SELECT epoch, append, place FROM chunks WHERE {where} "
            "GROUP BY epoch, append, place, count HAVING count(*) = count "
            "ORDER BY epoch DESC, append DESC, place DESC, count DESC",
            parameters,
        )
        return map(Name._make, whole)

    def _store_recent(self) -> None:
        added, removed = [], []
        for key, value in self._recent.items():
            match _numbers(key), value:
                case (), None:
                    self._others.pop(key, None)
                case (), _:
                    self._others[key] = None
                case numbers, None:
                    removed.append(numbers)
                case numbers, _:
                    added.append((*numbers, value))
        self._recent, self._recent_bytes = {}, 0
        with at_once(self._db):
            self._db.executemany(_REMOVE, removed)
            self._db.executemany("REPLACE INTO chunks VALUES (?, ?, ?, ?, ?, ?)", added)


def _numbers(key: bytes) -> tuple[int, ...]:
    if not (found := _KEY.fullmatch(key)):
        return ()
    epoch, append, place, number, count = map(int, found.groups())
    return epoch, append, place, count, number
