"""How long a reader's fetches wait for news."""

import time
from collections.abc import Iterable

from calfkit_client.broker.transport import TopicPartition

_IDLE_AFTER = 3.0
_LONGEST_WAIT_MS = 4000


class FetchWait:
    """It varies only with `idle_ms`, which is for a broker that polls its log.

    There a short wait is quick but dear, and delivers nothing once listing the log takes longer
    than the wait. So it is short while records flow, long when idle, and doubles when starved.
    """

    def __init__(self, busy_ms: int, idle_ms: int | None) -> None:
        self._busy_ms = busy_ms
        self._idle_ms = idle_ms
        self._last_record = time.monotonic()
        self._behind_since: dict[TopicPartition, float] = {}

    @property
    def ms(self) -> int:
        if self._idle_ms and time.monotonic() - self._last_record > _IDLE_AFTER:
            return max(self._idle_ms, self._busy_ms)
        return self._busy_ms

    def note_records(self, partition: TopicPartition) -> None:
        self._last_record = time.monotonic()
        self._behind_since.pop(partition, None)

    def note_behind(self, partitions: Iterable[TopicPartition], wait_ms: int) -> None:
        """Wait longer if any partition, however busy the others, has had news for some fetches."""
        if self._idle_ms is None:
            return
        now = time.monotonic()
        self._behind_since = {p: self._behind_since.get(p, now) for p in partitions}
        if now - min(self._behind_since.values(), default=now) > 0.1 + 3 * wait_ms / 1000:
            self._busy_ms = min(2 * self._busy_ms, _LONGEST_WAIT_MS)
            self._behind_since = {}
