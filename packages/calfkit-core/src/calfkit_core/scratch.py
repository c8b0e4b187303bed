"""Where a process keeps what it has read of a topic, to search it. The topic is the truth."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_CACHE_KIB = 256
"""The system caches the file too, so more would save little, and take many runs to fill."""


def open_scratch(cache_kib: int = _CACHE_KIB) -> sqlite3.Connection:
    """Open an empty database whose file has no name, so that nothing in it outlives its owner."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # No folder can be written, as in a read-only container.
        path = ":memory:"
    else:
        path = ""
    scratch = sqlite3.connect(path, isolation_level=None)
    scratch.executescript("PRAGMA journal_mode = OFF; PRAGMA secure_delete = ON")
    limit_cache(scratch, cache_kib)
    return scratch


def limit_cache(scratch: sqlite3.Connection, kib: int = _CACHE_KIB) -> None:
    scratch.execute(f"PRAGMA cache_size = -{kib}")


@contextmanager
def at_once(scratch: sqlite3.Connection) -> Iterator[None]:
    """Spare each of many writes a commit of its own. With no journal, nothing is ever undone."""
    scratch.execute("SAVEPOINT at_once")
    try:
        yield
    finally:
        if scratch.in_transaction:  # A full disk ends it.
            scratch.execute("RELEASE at_once")


def scrub(scratch: sqlite3.Connection) -> None:
    """Overwrite in the file what has been deleted.

    SQLite writes out a nameless database only at a commit that finds its cache largely dirty.
    """
    scratch.executescript("PRAGMA cache_size = 1; PRAGMA user_version = 1")
    limit_cache(scratch)
