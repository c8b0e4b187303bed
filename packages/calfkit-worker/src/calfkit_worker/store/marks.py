"""What remains of closed frames, by which a repeated call is recognised."""

import sqlite3
from math import inf
from typing import NamedTuple

from calfkit_worker.contract.node import Node
from calfkit_worker.engine.entries import Closed
from calfkit_worker.store.chunks import Keys

_DAY = 24 * 3600


class Windows(NamedTuple):
    """For how many seconds a closed frame is remembered."""

    usual: float = _DAY
    not_repeat_safe: float = 7 * _DAY
    handed_off: float = 90 * _DAY
    """Its caller still waits, and sends the call again once retention may have removed it."""
    repeat_safe_leaf: float = 3600
    """Such calls are many, and each mark slows a restore. The `latest` get the usual time."""
    latest: int = 2_000
    slack: float = 10
    """Old marks are looked for only this often."""


WINDOWS = Windows()

_FORGOTTEN_AT_ONCE = 1_000
_SCHEMA = """
CREATE TABLE marks (serial INTEGER PRIMARY KEY, frame, ended_run, at, until, keys, value);
CREATE INDEX marks_by_frame ON marks (frame);
CREATE INDEX marks_by_run ON marks (ended_run) WHERE ended_run IS NOT NULL;
CREATE INDEX marks_by_age ON marks (until);
"""


class Marks:
    def __init__(self, scratch: sqlite3.Connection, node: Node) -> None:
        self._db = scratch
        self._node = node
        self._serial = 0
        self._caught_up_at = -inf
        scratch.executescript(_SCHEMA)

    def add(self, mark: Closed, keys: Keys, value: bytes) -> None:
        self._serial += 1
        until = mark.at + self._window(mark)
        row = self._serial, mark.frame_id, mark.run, mark.at, until, b" ".join(keys), value
        self._db.execute("INSERT INTO marks VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def get(self, frame_id: str) -> Closed | None:
        query = "SELECT value FROM marks WHERE frame = ? ORDER BY serial DESC"
        row = self._db.execute(query, [frame_id]).fetchone()
        return Closed.model_validate_json(row[0]) if row else None

    def has_ended(self, run: str) -> bool:
        """Whether the run ended with a frame of this partition."""
        return bool(self._db.execute("SELECT 1 FROM marks WHERE ended_run = ?", [run]).fetchone())

    def forget_old(self, now: float) -> Keys:
        """Forget some whose time is up, and return the records that held them."""
        if 0 <= now - self._caught_up_at < WINDOWS.slack:
            return []
        old = self._db.execute(
            "SELECT serial, keys FROM marks INDEXED BY marks_by_age "
            "WHERE until < ? AND (serial <= ? OR at < ?) LIMIT ?",
            [now, self._serial - WINDOWS.latest, now - WINDOWS.usual, _FORGOTTEN_AT_ONCE],
        ).fetchall()
        if len(old) < _FORGOTTEN_AT_ONCE:
            self._caught_up_at = now
        self._db.executemany("DELETE FROM marks WHERE serial = ?", [row[:1] for row in old])
        return [key for _, keys in old for key in keys.split()]

    def _window(self, mark: Closed) -> float:
        if mark.handed_off and not mark.inbox:
            return WINDOWS.handed_off
        if mark.once or not self._node.repeat_safe:
            return WINDOWS.not_repeat_safe
        return WINDOWS.repeat_safe_leaf if self._node.is_leaf else WINDOWS.usual
