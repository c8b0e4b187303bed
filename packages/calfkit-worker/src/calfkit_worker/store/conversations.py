"""The turns of a partition's conversations. Only those in recent use stay decoded."""

import sqlite3
from collections import OrderedDict
from collections.abc import Callable
from math import inf

from calfkit_core.content.history import Cell, cells_of
from calfkit_worker.engine.entries import Turn, TurnHead
from calfkit_worker.engine.frame import Past
from calfkit_worker.store.chunks import Keys
from calfkit_worker.store.fenced_log import FencedLog, decode

_DECODED_BYTES = 2 * 1024 * 1024
"""Of turns. The last conversation that was used stays decoded, however large it is."""
_MOST_DECODED = 32

_SCHEMA = """
CREATE TABLE turns (serial INTEGER PRIMARY KEY, conversation, frame UNIQUE, keep, keys, value);
CREATE INDEX turns_in_order ON turns (conversation, serial);
CREATE INDEX turns_with_text ON turns (conversation, serial) WHERE keep IS NOT NULL;
CREATE TABLE conversations (id PRIMARY KEY, at) WITHOUT ROWID;
CREATE INDEX conversations_by_age ON conversations (at);
"""
_NOTE_THE_TIME = """
INSERT INTO conversations VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET at = max(at, excluded.at)
"""


class Conversations:
    def __init__(self, scratch: sqlite3.Connection, log: FencedLog) -> None:
        self.under_way: dict[str, str] = {}
        """The frame that has read each conversation, which must not change until it has ended."""
        self._db = scratch
        self._log = log
        self._decoded: OrderedDict[str, dict[str, Turn]] = OrderedDict()
        self._sizes: dict[str, int] = {}
        self._decoded_bytes = 0
        scratch.executescript(_SCHEMA)

    def restore(self, turn: TurnHead, keys: Keys, value: bytes) -> None:
        """Take in a turn that the log has. It replaces any earlier one of its frame."""
        replaced = self._db.execute("SELECT keys FROM turns WHERE frame = ?", [turn.frame_id])
        self._log.supersede([key for (held,) in replaced for key in held.split()])
        row = turn.conversation, turn.frame_id, turn.keep, b" ".join(keys), value
        self._db.execute("REPLACE INTO turns VALUES (NULL, ?, ?, ?, ?, ?)", row)
        self._db.execute(_NOTE_THE_TIME, [turn.conversation, turn.at])

    def add(self, turn: Turn) -> None:
        if earlier := self.head(turn.frame_id):  # A resume may report to another inbox.
            turn = turn.model_copy(update={"inboxes": sorted({*earlier.inboxes, *turn.inboxes})})
        value = turn.encode()
        self.restore(turn, self._log.add(value), value)
        if (decoded := self._decoded.get(turn.conversation)) is not None:
            decoded.pop(turn.frame_id, None)
            if turn.keep is not None:
                decoded[turn.frame_id] = turn
                self._count(turn.conversation, len(value))

    def add_without_text(self, head: TurnHead) -> None:
        self.add(Turn.model_validate(dict(head) | {"keep": None}))

    def past(self, conversation: str, but_for: str | None = None) -> Past:
        messages: list[Cell] = []
        metadata = None
        for frame_id, turn in self._turns(conversation).items():
            if frame_id != but_for:
                messages[turn.keep :] = cells_of(turn.added) if turn.added else ()
                metadata = turn.extras.metadata if turn.extras else metadata
        return Past(messages, metadata)

    def head(self, frame_id: str) -> TurnHead | None:
        return next(iter(self._heads("frame = ?", frame_id)), None)

    def heads(self, conversation: str) -> list[TurnHead]:
        return self._heads("conversation = ? ORDER BY serial", conversation)

    def last_to_act(self, conversation: str, count: int = 1) -> list[str]:
        """Name the frames of the latest turns that changed the history, the last one first."""
        query = "SELECT frame FROM turns WHERE conversation = ? AND keep IS NOT NULL"
        rows = self._db.execute(f"{query} ORDER BY serial DESC LIMIT ?", [conversation, count])
        return [frame_id for (frame_id,) in rows]

    def may_change(self, conversation: str, frame_id: str) -> bool:
        """Whether no later turn has gone by what this frame's turn says."""
        query = "SELECT keep FROM turns WHERE frame = ?"
        if (self._db.execute(query, [frame_id]).fetchone() or [None])[0] is None:
            return True
        is_last = self.last_to_act(conversation) == [frame_id]
        return is_last and self.under_way.get(conversation, frame_id) == frame_id

    def last_used(self, conversation: str) -> float:
        query = "SELECT at FROM conversations WHERE id = ?"
        at: float = (self._db.execute(query, [conversation]).fetchone() or [inf])[0]
        return at

    def unused_since(self, time: float, limit: int, is_wanted: Callable[[str], bool]) -> list[str]:
        found: list[str] = []
        rows = self._db.execute("SELECT id FROM conversations WHERE at <= ? ORDER BY at", [time])
        while len(found) < limit and (row := rows.fetchone()):
            found += filter(is_wanted, row)
        rows.close()
        return found

    def drop_replaced(
        self, conversation: str, frame_id: str, is_open: Callable[[str], object]
    ) -> None:
        """Drop the text of the turns before this one, if it has kept none of their messages."""
        before = "(SELECT serial FROM turns WHERE frame = ? AND keep = 0)"
        where = f"conversation = ? AND keep IS NOT NULL AND serial < {before}"
        for head in self._heads(where, conversation, frame_id):
            if not is_open(head.frame_id):  # Which would then pass for one that did nothing.
                self.add_without_text(head)

    def remove(self, conversation: str) -> None:
        query = "SELECT keys FROM turns WHERE conversation = ?"
        held = self._db.execute(query, [conversation]).fetchall()
        self._log.supersede(key for (keys,) in held for key in keys.split())
        self._db.execute("DELETE FROM turns WHERE conversation = ?", [conversation])
        self._db.execute("DELETE FROM conversations WHERE id = ?", [conversation])
        self._forget(conversation)

    def _heads(self, where: str, *parameters: str) -> list[TurnHead]:
        rows = self._db.execute(f"SELECT value FROM turns WHERE {where}", parameters)
        return [TurnHead.model_validate_json(value) for (value,) in rows]

    def _turns(self, conversation: str) -> dict[str, Turn]:
        if conversation not in self._decoded:
            query = "SELECT keys, value FROM turns WHERE conversation = ? AND keep IS NOT NULL"
            rows = self._db.execute(f"{query} ORDER BY serial", [conversation]).fetchall()
            turns = [decode(keys.split(), value, Turn) for keys, value in rows]
            self._decoded[conversation] = {turn.frame_id: turn for turn in turns}
            self._count(conversation, sum(len(value) for _, value in rows))
        self._decoded.move_to_end(conversation)
        return self._decoded[conversation]

    def _count(self, conversation: str, size: int) -> None:
        self._sizes[conversation] = self._sizes.get(conversation, 0) + size
        self._decoded_bytes += size
        self._decoded.move_to_end(conversation)
        while len(self._decoded) > (1 if self._decoded_bytes > _DECODED_BYTES else _MOST_DECODED):
            self._forget(next(iter(self._decoded)))

    def _forget(self, conversation: str) -> None:
        self._decoded.pop(conversation, None)
        self._decoded_bytes -= self._sizes.pop(conversation, 0)
