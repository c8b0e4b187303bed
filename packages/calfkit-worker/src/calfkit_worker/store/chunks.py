"""The records of a log that is being read, joined into values without holding them in memory."""

import re
import sqlite3
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple, TypeAlias

Keys: TypeAlias = list[bytes]
"""The records that hold one value. A key is `<epoch>.<append>.<place>.<chunk>.<chunks>`."""

_KEY = re.compile(rb"\.".join([rb"(0|[1-9]\d{0,17})"] * 5))
_SCHEMA = """
CREATE TABLE chunks (epoch, append, place, count, number, value);
CREATE UNIQUE INDEX chunks_in_order ON chunks (epoch, append, place, count, number);
"""
_OF_NAME = "epoch = ? AND append = ? AND place = ?"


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
    def __init__(self, scratch: sqlite3.Connection) -> None:
        self._db = scratch
        self._others: dict[bytes, None] = {}
        """Keys that are no chunk's, such as those of claims."""
        scratch.executescript(_SCHEMA)

    def add(self, key: bytes, value: bytes) -> None:
        if numbers := _numbers(key):
            self._db.execute("REPLACE INTO chunks VALUES (?, ?, ?, ?, ?, ?)", (*numbers, value))
        else:
            self._others[key] = None

    def remove(self, key: bytes) -> None:
        if numbers := _numbers(key):
            self._db.execute(
                f"DELETE FROM chunks WHERE {_OF_NAME} AND count = ? AND number = ?", numbers
            )
        else:
            self._others.pop(key, None)

    def names(self) -> Iterator[Name]:
        """Name the values that have all their chunks, in the order in which they were added."""
        whole = self._db.execute(
            "SELECT epoch, append, place FROM chunks GROUP BY epoch, append, place, count "
            "HAVING count(*) = count ORDER BY epoch, append, place"
        )
        return map(Name._make, whole)

    def value(self, name: Name) -> tuple[Keys, bytes]:
        query = f"SELECT count, number, value FROM chunks WHERE {_OF_NAME} ORDER BY count, number"
        rows = self._db.execute(query, name).fetchall()
        keys = [key_of(name, number, count) for count, number, _ in rows]
        return keys, b"".join(value for _, _, value in rows)

    def drain(
        self, is_wanted: Callable[[Name], bool], on_unwanted: Callable[[Keys], None]
    ) -> Iterator[tuple[Keys, bytes]]:
        """Give the whole values that are wanted, in order, and the keys of all else."""
        on_unwanted(list(self._others))
        rows = self._db.execute("SELECT * FROM chunks ORDER BY epoch, append, place, count, number")
        for (*place, count), group in groupby(rows, lambda row: row[:4]):
            name, chunks = Name(*place), list(group)
            keys = [key_of(name, chunk[4], count) for chunk in chunks]
            if len(chunks) == count and is_wanted(name):
                yield keys, b"".join(chunk[5] for chunk in chunks)
            else:
                on_unwanted(keys)
        self._db.execute("DELETE FROM chunks")


def _numbers(key: bytes) -> tuple[int, ...]:
    if not (found := _KEY.fullmatch(key)):
        return ()
    epoch, append, place, number, count = map(int, found.groups())
    return epoch, append, place, count, number
