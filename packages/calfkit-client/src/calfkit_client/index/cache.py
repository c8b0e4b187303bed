"""The rows of the index that have been read, in a form that can be searched."""

import sqlite3
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from math import inf
from typing import Any

from pydantic import ValidationError

from calfkit_client.broker.transport import Record
from calfkit_client.index.glance import MALFORMED, Figures, Glance, SeenCall, newest_start
from calfkit_client.index.history import RunHistory, histories_of
from calfkit_client.index.run_info import RunStatus, info_of
from calfkit_client.index.search import OPEN, Query
from calfkit_core.formats.run_rows import RunRow
from calfkit_core.formats.topics import RUNS
from calfkit_core.formats.wire import ERASURE_HEADER, LAST_MOMENT, ErasureMessage
from calfkit_core.logs import get_logger
from calfkit_core.scratch import at_once, open_scratch

logger = get_logger("client")

BATCH = 2000
"""How many rows are handled before the event loop gets a turn."""
_CACHE_KIB = 2048
_IN_SPAN = "rowid BETWEEN ?1 AND ?2"
_COMPLETED = b'"end":{"status":"completed"'

_FIGURES = "input_tokens, output_tokens, total_tokens, cost, is_unpriced"
_CHANGING = f"status, started, handoffs, step, ended, conversation, {_FIGURES}, value".split(", ")
_SCHEMA = f"""
CREATE TABLE runs (id, agent, frame, {", ".join(_CHANGING)});
CREATE UNIQUE INDEX runs_by_id ON runs (id, agent, frame);
CREATE INDEX runs_by_start ON runs (started, id, agent, status);
CREATE INDEX other_runs ON runs (status, started) WHERE status != 'completed';
CREATE INDEX turns ON runs (conversation, started) WHERE conversation IS NOT NULL;
CREATE TABLE erasures (run, only_steps, at, PRIMARY KEY (run, only_steps)) WITHOUT ROWID;
CREATE TABLE steps (run, value);
CREATE INDEX steps_by_run ON steps (run);
CREATE TABLE completions (run, value);
CREATE INDEX completions_by_run ON completions (run);
CREATE TABLE unparsed (newest_start, first_row, last_row);
CREATE INDEX unparsed_by_start ON unparsed (newest_start);
CREATE TABLE calls (minute, kind, node, topic, hands_off, count);
CREATE UNIQUE INDEX calls_by_minute ON calls (minute, kind, node, topic, hands_off);
"""
_KEEP_THE_LATEST = f"""
INSERT INTO runs VALUES (?, ?, ?{", ?" * len(_CHANGING)}) ON CONFLICT (id, agent, frame) DO UPDATE
SET {", ".join(f"{column} = excluded.{column}" for column in _CHANGING)}
WHERE (excluded.started, excluded.handoffs, excluded.step, excluded.ended)
    > (started, handoffs, step, ended)
"""
_COUNT_CALLS = """
INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?)
ON CONFLICT (minute, kind, node, topic, hands_off) DO UPDATE SET count = count + excluded.count
"""


class RowCache:
    """`runs` has each start's latest row. `steps` has all but those that complete a run.

    Completions and steps are most of what is read, and few of them are ever shown. So they get
    into `runs` only once a search could be changed by them. Till then their batch is `unparsed`.
    """

    def __init__(self) -> None:
        self._db: sqlite3.Connection = open_scratch(_CACHE_KIB)
        self._db.executescript(_SCHEMA)
        self._records: list[Record] = []
        self._rows_stored = 0
        self._open: dict[str, dict[tuple[str, str], RunStatus]] = {}
        """Whether an open run was running or waiting, until there is another row of it."""
        self._folded: dict[str, list[RunHistory]] = {}
        """The run that was last asked for, since a look-up asks several times."""
        self._has_warned = False

    def close(self) -> None:
        self._db.close()

    def clear(self) -> None:
        for table in "runs", "steps", "completions", "unparsed", "erasures", "calls":
            self._db.execute(f"DELETE FROM {table}")
        self._records, self._open, self._folded = [], {}, {}

    def add(self, record: Record) -> None:
        self._records.append(record)
        if len(self._records) >= BATCH:
            self.flush()

    def flush(self) -> None:
        records, self._records = self._records, []
        if not records:
            return
        first, self._rows_stored = self._rows_stored, self._rows_stored + len(records)
        ends, steps, completions, erasures = [], [], [], []
        for number, record in enumerate(records, first):
            run, value = (record.key or b"").decode(errors="replace"), record.value or b""
            self._open.pop(run, None)
            self._folded.pop(run, None)
            if record.topic == RUNS and _COMPLETED in value:
                completions.append((number, run, value))
            elif record.headers and ERASURE_HEADER in dict(record.headers):
                try:
                    note = ErasureMessage.model_validate_json(value)
                    erasures.append((note.correlation_id, bool(note.only_steps), note.at))
                except ValidationError:
                    self._warn()
            else:
                steps.append((number, run, value))
                ends += [value] if record.topic == RUNS else []
        batch = inf, first, self._rows_stored - 1  # Its newest start is looked for when needed.
        with at_once(self._db):
            self._keep(ends)
            for table, rows in ("steps", steps), ("completions", completions):
                insert = f"INSERT INTO {table} (rowid, run, value) VALUES (?, ?, ?)"
                self._db.executemany(insert, rows)
            self._db.execute("INSERT INTO unparsed VALUES (?, ?, ?)", batch)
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
        if run not in self._folded:
            rows = self._db.execute(query, {"id": run})
            self._folded = {run: self._fold(value for (value,) in rows)}
        return self._folded[run].copy()

    def prepare(self, query: Query, limit: int | None) -> Iterator[None]:
        """Parse the rows that could change the first `limit` matches. Yield after each batch."""
        if not (query.wanted.wants_completed or query.wanted.wants_open):
            # Every failure is in `runs` already, but a resume may have completed it since.
            where = f"run IN (SELECT id {query.source}) LIMIT {BATCH}"
            while self._parse_completions(where, query.parameters()) == BATCH:
                yield
            return
        select = "SELECT rowid, * FROM unparsed ORDER BY newest_start DESC LIMIT 1"
        parsed = 0
        while batch := self._db.execute(select).fetchone():
            number, newest, *span = batch
            if limit and newest == inf:
                self._find_newest_start(number, span)
            # To find the end of the answer costs more as `runs` grows, so it is done less often.
            elif limit and parsed.bit_count() <= 1 and newest < self.start_of_last(query, limit):
                return
            else:
                self._parse_steps(span)
                self._parse_completions(_IN_SPAN, span)
                self._db.execute("DELETE FROM unparsed WHERE rowid = ?", [number])
                parsed += 1
            yield

    def start_of_last(self, query: Query, limit: int) -> float:
        """Say when the last run of a full answer began, going by what is here so far, or else 0."""
        if query.wanted.wants_open:
            return 0
        select = f"SELECT started {query.source} LIMIT 1 OFFSET {limit - 1}"
        started: float = (self._db.execute(select, query.parameters()).fetchone() or [0])[0]
        return started

    def find(self, query: Query) -> Iterator[RunHistory]:
        """Give the runs that match, newest first. One that has ended has only its last row."""
        select = f"SELECT id, agent, frame, status, value {query.source}"
        with closing(self._db.execute(select, query.parameters())) as found:
            for run, agent, frame, status, value in found:
                if status != OPEN:
                    yield from self._fold([value])
                else:
                    yield from self._if_wanted(run, (agent, frame), query.wanted.status)

    def figures(self, query: Query) -> Generator[list[Figures], None, None]:
        """Give the figures of the runs that match, a batch at a time."""
        wanted, columns = query.wanted, f"started, status, ended, {_FIGURES}"
        columns += ", id, agent, frame" if wanted.wants_open else ""
        select = f"SELECT {columns} {query.source}"
        with closing(self._db.execute(select, query.parameters())) as found:
            # To fold an open run costs as much as to count many others.
            while rows := found.fetchmany(BATCH // 20 if wanted.wants_open else BATCH):
                if wanted.wants_open:
                    rows = [r[:-3] for r in rows if self._is(r[-3], r[-2:], wanted.status)]
                yield rows

    def calls(self, since: float) -> dict[SeenCall, int]:
        select = (
            "SELECT kind, node, topic, hands_off, sum(count) FROM calls WHERE minute >= ? "
            "GROUP BY kind, node, topic, hands_off"
        )
        return {SeenCall(*call): n for *call, n in self._db.execute(select, [since // 60])}

    def _find_newest_start(self, batch: int, span: list[int]) -> None:
        selects = (f"SELECT value FROM {t} WHERE {_IN_SPAN}" for t in ("steps", "completions"))
        values = (value for (value,) in self._db.execute(" UNION ALL ".join(selects), span))
        newest = min(newest_start(values), LAST_MOMENT)
        self._db.execute("UPDATE unparsed SET newest_start = ? WHERE rowid = ?", [newest, batch])

    def _parse_steps(self, span: list[int]) -> None:
        found = self._db.execute(f"SELECT value FROM steps WHERE {_IN_SPAN}", span)
        with at_once(self._db):
            glances = self._keep(value for (value,) in found)
            seen = Counter(call for glance in glances for call in glance.calls)
            self._db.executemany(_COUNT_CALLS, [(*call, times) for call, times in seen.items()])

    def _parse_completions(self, where: str, parameters: Any) -> int:
        select = f"SELECT rowid, value FROM completions WHERE {where}"
        found = self._db.execute(select, parameters).fetchall()
        with at_once(self._db):
            self._keep(value for _, value in found)
            self._db.executemany("DELETE FROM completions WHERE rowid = ?", [f[:1] for f in found])
        return len(found)

    def _keep(self, values: Iterable[bytes]) -> list[Glance]:
        glances: list[Glance] = []
        runs: list[tuple[Any, ...]] = []
        for value in values:
            try:
                glances.append(glance := Glance.at(value))
            except MALFORMED:
                self._warn()
            else:
                runs += [(*glance.run, value)] if glance.run else []
        self._db.executemany(_KEEP_THE_LATEST, runs)
        return glances

    def _is(self, run: str, start: tuple[str, str], wanted: RunStatus | None) -> bool:
        is_known = self._open.get(run, {}).get(start) == wanted
        return is_known or any(self._if_wanted(run, start, wanted))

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
        given_up = self.erased_at(rows[0].correlation_id, only_steps=True)
        found = histories_of(_wordless(r) if r.timing.began <= erased else r for r in rows)
        for run in found:
            began = run.frames[0].rows[0].timing.began
            run.is_erased, run.is_given_up = began <= erased, began <= given_up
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
