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
    scratch.execute(f"PRAGMA cache_size = -{cache_kib}")
    return scratch


@contextmanager
def at_once(scratch: sqlite3.Connection) -> Iterator[None]:
    """Spare each of many writes a commit of its own. With no journal, nothing is ever undone."""
    scratch.execute("SAVEPOINT at_once")
    try:
        yield
    finally:
        if scratch.in_transaction:  # A full disk ends it.
            scratch.execute("RELEASE at_once")


def write_out(scratch: sqlite3.Connection) -> None:
    """Bring the file up to date, so that it has nothing that was deleted, and cut the cache back.

    SQLite writes out a nameless database only at a commit that finds its cache largely dirty. If
    that commit changed nothing, the dirty pages are lost. So a cache must never shrink but here.
    """
    scratch.executescript(
        f"PRAGMA cache_size = 1; PRAGMA user_version = 1; PRAGMA cache_size = -{_CACHE_KIB}"
    )
