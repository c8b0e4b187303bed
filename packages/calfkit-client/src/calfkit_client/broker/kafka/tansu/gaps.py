"""Holds a reader back at an offset that may still be being written."""

import time

from calfkit_client.broker.transport import Record

_LONGEST_WRITE = 2.0


class Gaps:
    """The gaps of one partition, on a broker that may show a batch before the one ahead of it.

    Reading past such a gap loses a record. One that stays open was left by compaction or by a
    failed write, and so was any other that is as old: a replay waits once, not once per gap.
    """

    def __init__(self) -> None:
        self._final_below = 0
        self._final_at = 0.0
        self._waiting_below = 0

    def safe_prefix(self, position: int, records: list[Record], end: int) -> list[Record]:
        """Return the records before the first gap that may yet fill. `end` is the log's end."""
        now = time.monotonic()
        if now >= self._final_at:
            self._final_below = self._waiting_below
        for index, record in enumerate(records):
            if record.offset > max(position, self._final_below):
                if record.offset > self._waiting_below:
                    self._waiting_below = max(end, records[-1].offset)
                    self._final_at = now + _LONGEST_WRITE
                return records[:index]
            position = record.offset + 1
        return records
