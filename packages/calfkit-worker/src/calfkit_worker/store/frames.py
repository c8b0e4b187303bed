"""A partition's open frames, found by id, run, wait or due time. Only recent ones stay decoded."""

import sqlite3
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from math import inf
from typing import Any, Literal, TypeAlias

from calfkit_core.scratch import at_once
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.recovery import replay
from calfkit_worker.engine.states import Wait
from calfkit_worker.engine.timers import timers_of
from calfkit_worker.store.chunks import Keys

Queue: TypeAlias = Literal["due", "retry"]
"""Retries have a queue of their own, so that all can be put off without touching each."""
_Waits: TypeAlias = dict[tuple[Wait, str], float]
"""What a frame waits for, and since when."""

_DECODED_BYTES = 2 * 1024 * 1024
"""Of entries. The last frame that was used stays decoded, however large it is."""
_YOUNG_BYTES = 512 * 1024
_BOUND_BYTES = 1024 * 1024
"""SQLite copies a value that is bound to a statement, twice. A larger one goes in as a blob."""

_SCHEMA = """
CREATE TABLE entries (frame, step, keys, value);
CREATE TABLE frames (id PRIMARY KEY, run, unsent, due, retry) WITHOUT ROWID;
CREATE INDEX frames_by_run ON frames (run);
CREATE INDEX frames_by_due ON frames (due) WHERE due IS NOT NULL;
CREATE INDEX frames_by_retry ON frames (retry) WHERE retry IS NOT NULL;
CREATE TABLE waits (frame, kind, name, since, PRIMARY KEY (frame, kind, name)) WITHOUT ROWID;
CREATE INDEX waits_by_kind ON waits (kind, name, since);
"""
_ADD_FRAME = "INSERT INTO frames (run, unsent, due, retry, id) VALUES (?, ?, ?, ?, ?)"
_ADD_WAIT = "INSERT INTO waits VALUES (?, ?, ?, ?)"


@dataclass(slots=True)
class _Young:
    """A frame of which the file has nothing."""

    frame: Frame
    entries: list[tuple[int, Keys, bytes]] = field(default_factory=list)
    size: int = 0
    waits: _Waits = field(default_factory=dict)


class OpenFrames:
    """Most frames close soon, and never reach the file. A search first puts them there."""

    def __init__(
        self,
        scratch: sqlite3.Connection,
        node: Node,
        now: Callable[[], float],
        reopen: Callable[[str], None],
    ) -> None:
        self._count = 0
        self.waiting = Counter(dict.fromkeys(Wait, 0))
        """How many frames wait for each kind of thing."""
        self._db = scratch
        self._node = node
        self._now = now
        self._reopen = reopen
        self._decoded: OrderedDict[str, tuple[Frame, int]] = OrderedDict()
        self._decoded_bytes = 0
        self._young: dict[str, _Young] = {}
        self._young_bytes = 0
        self._stored_entries = 0
        scratch.executescript(_SCHEMA)

    @property
    def count(self) -> int:
        """Leaves out the frames that sleep, and the failed ones that are kept."""
        return self._count - self.waiting[Wait.SLEEP] - self.waiting[Wait.RESUME]

    def get(self, frame_id: str) -> Frame | None:
        if young := self._young.get(frame_id):
            return young.frame
        if frame_id in self._decoded:
            self._decoded.move_to_end(frame_id)
            return self._decoded[frame_id][0]
        self._reopen(frame_id)
        query = "SELECT unsent FROM frames WHERE id = ?"
        if not (unsent := self._stored_entries and self._column(query, frame_id)):
            return None
        frame = self.replay(frame_id)
        if not unsent[0]:
            frame.unsent = None
        self._keep_decoded(frame, 0)
        return frame

    def replay(self, frame_id: str) -> Frame:
        query = (
            "SELECT step, rowid, CASE WHEN length(value) <= ? THEN value END FROM entries "
            "WHERE frame = ? ORDER BY step, rowid"
        )
        # A leaf's resume writes its steps anew, and the later entry stands.
        latest = {row[0]: row for row in self._db.execute(query, [_BOUND_BYTES, frame_id])}
        values = (value or self._value_in(row) for _, row, value in latest.values())
        return replay(self._node, values)

    def add_entry(self, frame_id: str, step: int, keys: Keys, value: bytes) -> None:
        self._stored_entries += 1
        held_in = b" ".join(keys).decode()
        if len(value) <= _BOUND_BYTES:
            add = "INSERT INTO entries VALUES (?, ?, ?, ?)"
            self._db.execute(add, (frame_id, step, held_in, value))
        else:
            add = "INSERT INTO entries VALUES (?, ?, ?, zeroblob(?))"
            row = self._db.execute(add, (frame_id, step, held_in, len(value))).lastrowid
            with self._db.blobopen("entries", "value", row or 0) as blob:
                blob.write(value)

    def index_entries(self) -> None:
        """Do this after a restore has added them, which is much quicker than all through it."""
        self._db.execute("CREATE INDEX entries_by_frame ON entries (frame, step)")

    def is_whole(self, frame_id: str) -> bool:
        steps: set[int] = set(self._column("SELECT step FROM entries WHERE frame = ?", frame_id))
        return max(steps) + 1 == len(steps)

    def keys_of(self, frame_id: str) -> Keys:
        held = self._column("SELECT keys FROM entries WHERE frame = ? ORDER BY step", frame_id)
        return [key.encode() for keys in held for key in keys.split()]

    def note_step(self, frame: Frame, step: int, keys: Keys, value: bytes) -> None:
        """Keep the entry that has just been applied to a frame."""
        frame_id = frame.call.frame_id
        if step == 0:
            self._young[frame_id] = _Young(frame)
            self._count += 1
        if (young := self._young.get(frame_id)) is None:
            self.add_entry(frame_id, step, keys, value)
            self._update(frame, len(value))
            return
        waits = {wait: young.waits.get(wait) or self._now() for wait in frame.waits()}
        self._count_waits(young.waits, waits)
        young.entries.append((step, keys, value))
        young.waits = waits
        young.size += len(value)
        self._young_bytes += len(value)
        if self._young_bytes > _YOUNG_BYTES:
            self._store_young()

    def add(self, frame: Frame, since: float) -> None:
        """Index a frame that has been replayed for the first time."""
        waits = dict.fromkeys(frame.waits(), since)
        self._insert(frame, waits)
        self._count += 1
        self._count_waits((), waits)

    def mark_sent(self, frame: Frame) -> None:
        frame.unsent = None
        if frame.call.frame_id in self._young:
            return
        if frame.parked:
            self._update(frame, 0)  # An approval may have fallen due meanwhile.
            return
        self._db.execute("UPDATE frames SET unsent = 0 WHERE id = ?", [frame.call.frame_id])
        if frame.call.frame_id in self._decoded:
            self._keep_decoded(frame, 0)  # It may have been decoded a second time meanwhile.

    def remove(self, frame_id: str) -> Keys:
        """Forget a frame, and return the records that held it."""
        if young := self._young.pop(frame_id, None):
            self._count -= 1
            self._count_waits(young.waits, ())
            self._young_bytes -= young.size
            return [key for _, keys, _ in young.entries for key in keys]
        if held := self.keys_of(frame_id) if self._stored_entries else []:
            entries = self._db.execute("DELETE FROM entries WHERE frame = ?", [frame_id])
            self._stored_entries -= entries.rowcount
            self._count -= self._db.execute("DELETE FROM frames WHERE id = ?", [frame_id]).rowcount
            self._set_waits(frame_id, set())
            self._decoded_bytes -= self._decoded.pop(frame_id, (None, 0))[1]
        return held

    def ids(self) -> list[str]:
        return [frame_id for (frame_id,) in self._on_all("SELECT id FROM frames", [])]

    def of_run(self, run: str) -> list[str]:
        return [row[0] for row in self._on_all("SELECT id FROM frames WHERE run = ?", [run])]

    def waiting_for(
        self, kind: Wait, name: str, before: float = inf, not_before: float = -inf
    ) -> list[tuple[str, str]]:
        """Give the run and the id of each frame that began to wait for this between those times."""
        query = (
            "SELECT run, id FROM waits JOIN frames ON id = frame "
            "WHERE kind = ? AND name = ? AND since < ? AND since >= ?"
        )
        return self._on_all(query, [kind, name, before, not_before]).fetchall()

    def all_awaited(self, kind: Wait) -> set[str]:
        """Like `awaited`, but quicker where each name has few frames."""
        return {row[0] for row in self._on_all("SELECT name FROM waits WHERE kind = ?", [kind])}

    def kept_runs(self) -> list[str]:
        query = "SELECT DISTINCT run FROM waits JOIN frames ON id = frame WHERE kind = ?"
        return [run for (run,) in self._on_all(query, [Wait.RESUME])]

    def awaited(self, kind: Wait, before: float = inf) -> list[str]:
        """Name what has been waited for since before that time."""
        # From name to name along the index, since DISTINCT would pass by every frame.
        query = "SELECT name, since FROM waits WHERE kind = ? AND name > ? ORDER BY 1, 2 LIMIT 1"
        oldest = {"": inf}
        while row := self._on_all(query, [kind, next(reversed(oldest))]).fetchone():
            oldest[row[0]] = row[1]
        return [name for name, since in oldest.items() if since < before]

    def wait_anew(self, frame_id: str) -> None:
        self._on_all("UPDATE waits SET since = ? WHERE frame = ?", [self._now(), frame_id])

    def next_due(self, queue: Queue) -> tuple[str, float]:
        query = f"SELECT id, {queue} FROM frames WHERE {queue} IS NOT NULL ORDER BY {queue} LIMIT 1"
        first: tuple[str, float] | None = self._on_all(query, []).fetchone()
        return first or ("", inf)

    def set_due(self, frame_id: str, queue: Queue, due: float | None) -> None:
        self._on_all(f"UPDATE frames SET {queue} = ? WHERE id = ?", [due, frame_id])

    def set_unsent_due(self, due: float) -> None:
        """Make the frames whose outputs may not have been sent due by this time."""
        update = "UPDATE frames SET due = ? WHERE unsent AND (due IS NULL OR due > ?)"
        self._on_all(update, [due, due])

    def _on_all(self, statement: str, parameters: list[Any]) -> sqlite3.Cursor:
        """Run a statement that must see every frame, so the young ones are stored first."""
        if self._young:
            self._store_young()
        return self._db.execute(statement, parameters)

    def _store_young(self) -> None:
        all_young, self._young, self._young_bytes = self._young, {}, 0
        with at_once(self._db):
            for frame_id, young in all_young.items():
                for entry in young.entries:
                    self.add_entry(frame_id, *entry)
                self._insert(young.frame, young.waits)
                self._keep_decoded(young.frame, 0)

    def _insert(self, frame: Frame, waits: _Waits) -> None:
        self._db.execute(_ADD_FRAME, _row_of(frame))
        for (kind, name), since in waits.items():
            self._db.execute(_ADD_WAIT, (frame.call.frame_id, str(kind), name, since))

    def _update(self, frame: Frame, grown_by: int) -> None:
        update = "UPDATE frames SET run = ?, unsent = ?, due = ?, retry = ? WHERE id = ?"
        self._db.execute(update, _row_of(frame))
        self._set_waits(frame.call.frame_id, frame.waits())
        self._keep_decoded(frame, grown_by)

    def _set_waits(self, frame_id: str, waits: set[tuple[Wait, str]]) -> None:
        before = set(self._db.execute("SELECT kind, name FROM waits WHERE frame = ?", [frame_id]))
        for wait in before - waits:
            delete = "DELETE FROM waits WHERE frame = ? AND kind = ? AND name = ?"
            self._db.execute(delete, [frame_id, *wait])
        for wait in waits - before:
            self._db.execute(_ADD_WAIT, [frame_id, *wait, self._now()])
        self._count_waits(before, waits)

    def _count_waits(
        self, before: Iterable[tuple[Wait, str]], after: Iterable[tuple[Wait, str]]
    ) -> None:
        for kind in {kind for kind, _ in before}:
            self.waiting[kind] -= 1
        for kind in {kind for kind, _ in after}:
            self.waiting[kind] += 1

    def _keep_decoded(self, frame: Frame, grown_by: int) -> None:
        frame_id = frame.call.frame_id
        if known := self._decoded.pop(frame_id, None):
            self._decoded_bytes -= known[1]
            size = known[1] + grown_by
        else:
            [size] = self._column(
                "SELECT sum(length(value)) FROM entries WHERE frame = ?", frame_id
            )
        self._decoded[frame_id] = frame, size
        self._decoded_bytes += size
        while self._decoded_bytes > _DECODED_BYTES and len(self._decoded) > 1:
            self._decoded_bytes -= self._decoded.popitem(last=False)[1][1]

    def _value_in(self, row: int) -> bytes:
        with self._db.blobopen("entries", "value", row, readonly=True) as blob:
            return blob.read()

    def _column(self, query: str, *parameters: object) -> list[Any]:
        return [row[0] for row in self._db.execute(query, parameters)]


def _row_of(frame: Frame) -> tuple[str, int, float | None, float | None, str]:
    due = retry = None
    for timer in timers_of(frame):
        if timer.is_retry:
            retry = timer.at
        elif due is None or timer.at < due:
            due = timer.at
    return frame.call.correlation_id, int(bool(frame.unsent)), due, retry, frame.call.frame_id
