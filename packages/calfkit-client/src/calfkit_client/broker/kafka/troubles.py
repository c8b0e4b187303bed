"""What keeps a transport from making progress, and whether the fault lies with this process."""

import time
from collections.abc import Hashable
from typing import NamedTuple

from calfkit_client.broker.transport import Trouble


class _Note(NamedTuple):
    text: str
    is_silence: bool
    since: float
    renewed: float


class Troubles:
    """A part notes its trouble each time it meets it. One that nobody meets again is forgotten."""

    def __init__(self, request_timeout: float) -> None:
        self._stuck_after = request_timeout
        self._forget_after = max(3 * request_timeout, 15)
        self._notes: dict[Hashable, _Note] = {}
        self._outage: str | None = None
        self._whole_since: float | None = None

    def note(self, key: Hashable, text: str, *, is_silence: bool = False) -> bool:
        """Return whether this is news."""
        now, known = time.monotonic(), self._current().get(key)
        since = known.since if known and known.is_silence == is_silence else now
        self._notes[key] = _Note(text, is_silence, since, now)
        return known is None

    def clear(self, key: Hashable) -> None:
        self._notes.pop(key, None)

    def note_cluster(self, outage: str | None, *, is_whole: bool) -> None:
        if self._outage and not outage:
            self._notes.clear()  # Any that outlasts the outage will be met again.
        self._outage = outage
        self._whole_since = (self._whole_since or time.monotonic()) if is_whole else None

    def all(self) -> list[Trouble]:
        if self._outage:
            return [Trouble(self._outage, False)]
        return [Trouble(note.text, self._is_stuck(note)) for note in self._current().values()]

    def _current(self) -> dict[Hashable, _Note]:
        oldest = time.monotonic() - self._forget_after
        self._notes = {key: note for key, note in self._notes.items() if note.renewed > oldest}
        return self._notes

    def _is_stuck(self, note: _Note) -> bool:
        # It must have failed again, with new connections, while the cluster lacked nothing.
        if not note.is_silence or self._whole_since is None:
            return False
        return note.renewed - max(note.since, self._whole_since) >= self._stuck_after
