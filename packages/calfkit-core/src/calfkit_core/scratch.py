"""Where a process keeps what it has read of a topic, to search it. The topic is the truth."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_PAGE_CACHE_KIB = 1024


def open_scratch() -> sqlite3.Connection:
    """Open an empty database whose file has no name, so that nothing in it outlives its owner."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:  # No folder can be written, as in a read-only container.
        path = ":memory:"
    else:
        path = ""
    scratch = sqlite3.connect(path, isolation_level=None)
    scratch.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_PAGE_CACHE_KIB}")
    scratch.execute("PRAGMA secure_delete = ON")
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


def scrub(scratch: sqlite3.Connection) -> None:
    """Overwrite in the file what has been deleted.

    SQLite writes out a nameless database only at a commit that finds its cache largely dirty.
    """
    scratch.executescript(
        f"PRAGMA cache_size = 1; PRAGMA user_version = 1; PRAGMA cache_size = -{_PAGE_CACHE_KIB}"
    )
