"""Which records of one partition are finished."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple

from calfkit_worker.engine.entries import Position


class Attempts(NamedTuple):
    starts: int = 0
    crashes: int = 0
    """Starts that did not end in an orderly stop. One under way counts until it is finished."""


class OffsetTracker:
    """Records finish in any order. After a restore, only the unfinished ones are admitted."""

    def __init__(self, position: Position) -> None:
        restored = sorted((position.open or {}).items())
        self._open = {offset: Attempts(*counts) for offset, counts in restored}
        """Every unfinished offset that is known, in order."""
        self._awaited = list(reversed(self._open))
        """Those that were restored and are not yet read again, the lowest last."""
        self._restored = position.next
        self._being_read: set[int] = set()
        self._next = position.next
        """Nothing from here on was started or finished."""
        self._newest = position.newest or 0
        self._read = self.resume_at
        self.topic_id = position.topic_id

    @property
    def resume_at(self) -> int:
        """Everything before this offset is finished."""
        return min(next(iter(self._open), self._next), self._next)

    @property
    def is_rereading(self) -> bool:
        """Whether a record that an earlier owner left unfinished has yet to come again."""
        return bool(self._awaited or self._being_read)

    @contextmanager
    def reading(self, offset: int) -> Iterator[bool]:
        """Cover a record that takes time to read. Give whether an earlier owner had it."""
        if is_read_again := offset < self._restored:
            self._being_read.add(offset)
        try:
            yield is_read_again
        finally:
            self._being_read.discard(offset)

    def admit(self, offset: int, timestamp: int) -> bool:
        """Return whether a record that was just read is to be handled."""
        if offset < self._read:
            # The log is shorter than it was, so the reader went back to its start. Whatever is
            # newer than all that was read before is new, whichever offset it has.
            if timestamp <= self._newest:
                return False
            self._open, self._awaited, self._next = {}, [], offset
        self._read = offset + 1
        self._newest = max(self._newest, timestamp)
        self._give_up_before(offset)
        if self._awaited and self._awaited[-1] == offset:
            self._awaited.pop()
        if offset >= self._next:
            self._open[offset] = Attempts()
        return offset in self._open

    def skip_to(self, offset: int) -> None:
        """Whatever lies before this offset and has not been read never will be."""
        self._give_up_before(offset)
        self._read, self._next = max(self._read, offset), max(self._next, offset)

    def is_finished(self, offset: int) -> bool:
        return offset < self._next and offset not in self._open

    def attempts(self, offset: int) -> Attempts:
        return self._open.get(offset, Attempts())

    def start(self, offset: int) -> None:
        self._count(offset, 1, 1)

    def blame(self, offset: int) -> None:
        """Count a crash from now on against a record, though its step has not started."""
        self._count(offset, 0, 1)

    def forgive_crash(self, offset: int) -> None:
        """The attempt was stopped from outside, so the record is not to blame."""
        self._count(offset, 0, -1)

    def forget_crashes(self, offset: int) -> None:
        """The step is decided, so only this attempt can have died in sending it."""
        self._count(offset, 0, min(1 - self.attempts(offset).crashes, 0))

    def finish(self, offset: int) -> None:
        if self._open.pop(offset, None) is not None:
            self._next = max(self._next, offset + 1)

    def position(self) -> Position:
        behind = takewhile(lambda item: item[0] < self._next, self._open.items())
        return Position(
            next=self._next,
            open=dict(behind) or None,
            newest=self._newest or None,
            topic_id=self.topic_id,
        )

    def _give_up_before(self, offset: int) -> None:
        while self._awaited and self._awaited[-1] < offset:
            del self._open[self._awaited.pop()]

    def _count(self, offset: int, starts: int, crashes: int) -> None:
        if (before := self._open.get(offset)) is not None:
            self._open[offset] = Attempts(before.starts + starts, before.crashes + crashes)
            self._next = max(self._next, offset + 1)
