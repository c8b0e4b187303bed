"""The rows of the index that have been read, in a form that can be searched."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from math import inf
from typing import Any

from pydantic import ValidationError
from pydantic_core import from_json

from calfkit_client.broker.transport import Record
from calfkit_client.index.history import RunHistory, histories_of
from calfkit_client.index.run_info import RunStatus, info_of
from calfkit_core.formats.run_rows import RunRow
from calfkit_core.formats.topics import RUNS
from calfkit_core.formats.wire import ERASURE_HEADER, ErasureMessage
from calfkit_core.logs import get_logger
from calfkit_core.scratch import open_scratch

logger = get_logger("client")

_BATCH = 5000
_PAGE_CACHE_KIB = 32 * 1024
_OPEN = "open"
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, OverflowError)
_COMPLETED = b'"end":{"status":"completed"'

_SCHEMA = f"""
PRAGMA cache_size = -{_PAGE_CACHE_KIB};
CREATE TABLE runs (id, agent, frame, status, started, handoffs, step, ended, value);
CREATE UNIQUE INDEX runs_by_id ON runs (id, agent, frame);
CREATE INDEX runs_by_start ON runs (started, status, agent);
CREATE INDEX other_runs ON runs (status, started) WHERE status != 'completed';
CREATE TABLE erasures (run, only_steps, at, PRIMARY KEY (run, only_steps)) WITHOUT ROWID;
CREATE TABLE steps (run, value);
CREATE INDEX steps_by_run ON steps (run);
CREATE TABLE completions (run, value);
CREATE INDEX completions_by_run ON completions (run);
"""
_KEEP_THE_LATEST = """
INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id, agent, frame) DO UPDATE
SET (status, started, handoffs, step, ended, value) = (
    excluded.status, excluded.started, excluded.handoffs, excluded.step, excluded.ended,
    excluded.value
)
WHERE (excluded.started, excluded.handoffs, excluded.step, excluded.ended)
    > (started, handoffs, step, ended)
"""


@dataclass(frozen=True, kw_only=True)
class Query:
    agent: str | None
    status: RunStatus | None
    since: float
    before: float
    limit: int

    @property
    def wants_open(self) -> bool:
        return self.status in ("running", "waiting")

    def parameters(self) -> dict[str, Any]:
        return vars(self) | ({"status": _OPEN} if self.wants_open else {})

    @property
    def wants_completed(self) -> bool:
        return self.status in (None, "completed")

    @property
    def source(self) -> str:
        """The SQL for the runs that match, but for telling running ones from waiting ones."""
        terms = ["started >= :since AND started < :before"]
        terms += ["status = :status"] if self.status else []
        terms += [] if self.wants_completed else ["status != 'completed'"]  # For `other_runs`.
        terms += ["agent = :agent"] if self.agent else []
        return f"FROM runs WHERE {' AND '.join(terms)} ORDER BY started DESC"


class RowCache:
    """`runs` has each start's latest row. `steps` has all but those that complete a run.

    Those are most of what a search for failures reads, so they wait in `completions`, unparsed,
    until a search could be changed by them.
    """

    def __init__(self) -> None:
        self._db: sqlite3.Connection = open_scratch()
        self._db.executescript(_SCHEMA)
        self._records: list[Record] = []
        self._open: dict[str, dict[tuple[str, str], RunStatus]] = {}
        """Whether an open run was running or waiting, until there is another row of it."""
        self._has_warned = False

    def close(self) -> None:
        self._db.close()

    def clear(self) -> None:
        for table in "runs", "steps", "completions", "erasures":
            self._db.execute(f"DELETE FROM {table}")
        self._records, self._open = [], {}

    def add(self, record: Record) -> None:
        self._records.append(record)
        if len(self._records) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        records, self._records = self._records, []
        runs, steps, completions, erasures = [], [], [], []
        for record in records:
            if record.topic == RUNS and _COMPLETED in (record.value or b""):
                completions.append(((record.key or b"").decode(errors="replace"), record.value))
                continue
            try:
                if record.headers and ERASURE_HEADER in dict(record.headers):
                    note = ErasureMessage.model_validate_json(record.value or b"")
                    erasures.append((note.correlation_id, bool(note.only_steps), note.at))
                    continue
                run, head = _head_of(record.value or b"")
            except _MALFORMED:
                self._warn()
                continue
            self._open.pop(run, None)
            if head:
                runs.append((run, *head, record.value))
            if not head or head[2] != "completed":
                steps.append((run, record.value))
        with self._db:
            self._db.execute("BEGIN")
            self._db.executemany(_KEEP_THE_LATEST, runs)
            self._db.executemany("INSERT INTO steps VALUES (?, ?)", steps)
            self._db.executemany("INSERT INTO completions VALUES (?, ?)", completions)
            self._db.executemany("REPLACE INTO erasures VALUES (?, ?, ?)", erasures)

    def erased_at(self, run: str, *, only_steps: bool = False) -> float:
        query = "SELECT at FROM erasures WHERE run = ? AND only_steps = ?"
        at: float = (self._db.execute(query, [run, only_steps]).fetchone() or [-inf])[0]
        return at

    def histories(self, run: str) -> list[RunHistory]:
        query = (
            "SELECT value FROM steps WHERE run = :id UNION SELECT value FROM runs WHERE id = :id "
            "UNION SELECT value FROM completions WHERE run = :id"
        )
        return self._fold(value for (value,) in self._db.execute(query, {"id": run}))

    def prepare(self, query: Query) -> bool:
        """Parse some of the completions that a search needs. Return whether that was the last."""
        needed = "" if query.wants_completed else f"WHERE run IN (SELECT id {query.source})"
        select = f"SELECT rowid, value FROM completions {needed} LIMIT {_BATCH}"
        found, runs = self._db.execute(select, query.parameters()).fetchall(), []
        for _, value in found:
            try:
                run, head = _head_of(value)
            except _MALFORMED:
                self._warn()
            else:
                runs += [(run, *head, value)] if head else []
                self._open.pop(run, None)
        with self._db:
            self._db.execute("BEGIN")
            self._db.executemany(_KEEP_THE_LATEST, runs)
            self._db.executemany("DELETE FROM completions WHERE rowid = ?", [f[:1] for f in found])
        return len(found) < _BATCH

    def start_of_last(self, query: Query) -> float | None:
        """Say when the last run of a full answer began, going by what is here so far."""
        select = f"SELECT started {query.source} LIMIT 1 OFFSET :limit - 1"
        found = (
            None if query.wants_open else self._db.execute(select, query.parameters()).fetchone()
        )
        return found[0] if found else None

    def find(self, query: Query) -> Iterator[RunHistory]:
        """Give the runs that match, newest first. One that has ended has only its last row."""
        select = f"SELECT id, agent, frame, status, value {query.source}"
        with closing(self._db.execute(select, query.parameters())) as found:
            for run, agent, frame, status, value in found:
                if status != _OPEN:
                    yield from self._fold([value])
                else:
                    yield from self._if_wanted(run, (agent, frame), query.status)

    def _if_wanted(
        self, run: str, start: tuple[str, str], wanted: RunStatus | None
    ) -> Iterator[RunHistory]:
        known = self._open.setdefault(run, {})
        if wanted and known.get(start, wanted) != wanted:
            return
        for history in self.histories(run):
            if (history.start.agent, history.start.frame_id) == start:
                known[start] = info_of(history).status
                if wanted in (None, known[start]):
                    yield history

    def _fold(self, values: Iterable[bytes]) -> list[RunHistory]:
        rows = []
        for value in values:
            try:
                rows.append(RunRow.model_validate_json(value))
            except ValidationError:
                self._warn()
        if not rows:
            return []
        # An id may be used again, so it goes by when each start's own steps were taken.
        erased = self.erased_at(rows[0].correlation_id)
        overtaken = self.erased_at(rows[0].correlation_id, only_steps=True)
        found = histories_of(_wordless(r) if r.timing.began <= erased else r for r in rows)
        for run in found:
            began = run.frames[0].rows[0].timing.began
            run.is_erased, run.is_overtaken = began <= erased, began <= overtaken
        return found

    def _warn(self) -> None:
        if not self._has_warned:
            logger.warning("Some rows of the run index cannot be read, and are left out.")
        self._has_warned = True


def _wordless(row: RunRow) -> RunRow:
    """An error's message may quote what was said."""
    end = row.end and row.end.model_copy(update={"error_message": None})
    pause = row.pause and row.pause.model_copy(update={"reason": ""})
    return row.model_copy(update={"end": end, "pause": pause})


def _head_of(value: bytes) -> tuple[str, tuple[Any, ...]]:
    """Read what a search needs. Most rows are never shown, and validating them costs far more."""
    row = from_json(value, allow_inf_nan=False)
    run = str(row["correlation_id"])
    if (start := row.get("start")) is None:
        return run, ()
    return run, (
        str(start["agent"]),
        str(start["frame_id"]),
        str(row["end"]["status"]) if "end" in row else _OPEN,
        float(start["at"]),
        float(row.get("handoffs", 0)),
        float(row["step"]),
        float(row["timing"].get("ended", 0)),
    )
