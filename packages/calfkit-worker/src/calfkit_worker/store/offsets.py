"""Which records of one partition are finished."""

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
        self._next = position.next
        """Nothing from here on was started or finished."""
        self._newest = position.newest or 0
        self._read = self.resume_at

    @property
    def resume_at(self) -> int:
        """Everything before this offset is finished."""
        return min(next(iter(self._open), self._next), self._next)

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
        while self._awaited and self._awaited[-1] <= offset:
            if (awaited := self._awaited.pop()) < offset:
                del self._open[awaited]  # Retention has removed it.
        if offset >= self._next:
            self._open[offset] = Attempts()
        return offset in self._open

    def is_finished(self, offset: int) -> bool:
        return offset < self._next and offset not in self._open

    def attempts(self, offset: int) -> Attempts:
        return self._open.get(offset, Attempts())

    def start(self, offset: int) -> None:
        self._count(offset, 1, 1)

    def forgive_crash(self, offset: int) -> None:
        """The attempt was stopped from outside, so the record is not to blame."""
        self._count(offset, 0, -1)

    def finish(self, offset: int) -> None:
        if self._open.pop(offset, None) is not None:
            self._next = max(self._next, offset + 1)

    def position(self) -> Position:
        behind = takewhile(lambda item: item[0] < self._next, self._open.items())
        return Position(next=self._next, open=dict(behind) or None, newest=self._newest or None)

    def _count(self, offset: int, starts: int, crashes: int) -> None:
        if (before := self._open.get(offset)) is not None:
            self._open[offset] = Attempts(before.starts + starts, before.crashes + crashes)
            self._next = max(self._next, offset + 1)
