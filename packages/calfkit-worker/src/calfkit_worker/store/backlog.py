"""The frames that a restore has found and not yet replayed, so that the partition can serve."""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping

from calfkit_core.scratch import at_once
from calfkit_worker.engine.entries import SourceTopic
from calfkit_worker.engine.recovery import Outline
from calfkit_worker.store.offsets import OffsetTracker

_BEFORE_SERVING = 500
_AT_ONCE = 50
_PAUSE = 0.001
"""Between two lots, a run that is being served takes many turns of the event loop, and not one."""

_SCHEMA = "CREATE TABLE backlog (frame, run, topic, position, is_urgent)"
_INDEXES = (
    "backlog_by_frame ON backlog (frame)",
    "backlog_by_run ON backlog (run, frame) WHERE run IS NOT NULL",
)
_ALL_IN_ORDER = """
SELECT frame, topic, position, is_urgent OR frame IN (SELECT frame FROM marks) FROM backlog
ORDER BY rowid
"""


class Backlog:
    """A frame leaves it when it is asked for, when its run has an input, or else in its turn.

    Searches by wait or by due time miss what is still here. So whoever needs to find every frame
    waits for `emptied`.
    """

    def __init__(self, scratch: sqlite3.Connection, reopen: Callable[[str], None]) -> None:
        self.emptied = asyncio.Event()
        self._db = scratch
        self._reopen = reopen
        self._reached: str | int = 0
        """Frames are taken by id, which is the order of most indexes. To SQLite, 0 comes first."""
        self._taken: set[str] = set()
        """Those beyond it that were taken out of turn."""
        scratch.execute(_SCHEMA)

    def add(self, entries: list[Outline]) -> None:
        rows = [(e.frame_id, e.run, *e.source, int(e.may_affect_other_runs)) for e in entries]
        self._db.executemany("INSERT INTO backlog VALUES (?, ?, ?, ?, ?)", rows)

    async def take_urgent(self, offsets: Mapping[SourceTopic, OffsetTracker]) -> None:
        """Take what cannot wait until the partition serves, and all of a short backlog.

        Serving forgets marks and moves offsets. After that, a closed frame could pass for an open
        one, and an entry's outputs for sent.
        """
        for index in _INDEXES:
            self._db.execute(f"CREATE INDEX {index}")
        entries = self._db.execute(_ALL_IN_ORDER)
        urgent = {
            i: None for i, topic, at, must in entries if must or not offsets[topic].is_finished(at)
        }
        for count, frame_id in enumerate(urgent, 1):
            self._take([frame_id])
            if count % _AT_ONCE == 0:
                await asyncio.sleep(0)
        self._take_next(_BEFORE_SERVING)

    async def take_gradually(self) -> None:
        while not self.emptied.is_set():
            await asyncio.sleep(_PAUSE)
            self._take_next(_AT_ONCE)

    def take_all(self) -> None:
        while not self.emptied.is_set():
            self._take_next(_AT_ONCE)

    def take_frame(self, frame_id: str) -> None:
        if not self.emptied.is_set():
            self._take(self._not_reached("AND frame = ?", frame_id))

    def take_run(self, run: str) -> None:
        """A run's calls to a tool share a key, whose queue must be whole before any takes it."""
        if not self.emptied.is_set():
            self._take(self._not_reached("AND run = ?", run))

    def _take(self, frame_ids: list[str]) -> None:
        for frame_id in frame_ids:
            if frame_id not in self._taken:
                self._reopen(frame_id)  # If this raises, the frame must not come to look unknown.
                self._taken.add(frame_id)

    def _take_next(self, count: int) -> None:
        frame_ids = self._not_reached("ORDER BY frame LIMIT ?", count + 1)
        with at_once(self._db):
            for frame_id in frame_ids[:count]:
                self._take([frame_id])
                self._taken.remove(frame_id)
                self._reached = frame_id
        if len(frame_ids) <= count:
            self._db.execute("DELETE FROM backlog")
            self.emptied.set()

    def _not_reached(self, which: str, parameter: object) -> list[str]:
        query = f"SELECT DISTINCT frame FROM backlog WHERE frame > ? {which}"
        return [frame_id for (frame_id,) in self._db.execute(query, [self._reached, parameter])]
