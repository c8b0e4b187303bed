"""Bounds the records of one partition that wait in memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from calfkit_client.broker.transport import Reader, Record, TopicPartition

BUFFER_BYTES = 16 * 1024 * 1024


class Buffer:
    """Counts records, and pauses their topic when they are many."""

    def __init__(self, reader: Reader, topic: TopicPartition, size: int) -> None:
        self.records = 0
        self.is_paused = False
        self._bytes = 0
        self._size = size
        self._reader = reader
        self._topic = topic

    def add(self, record: Record) -> None:
        self.records += 1
        self._bytes += len(record.value or b"")
        if not self.is_paused and (self.records >= self._size or self._bytes >= BUFFER_BYTES):
            self.is_paused = True
            self._reader.pause(self._topic)

    def remove(self, record: Record) -> None:
        self.records -= 1
        self._bytes -= len(record.value or b"")
        self._resume_if_half_empty()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Cover a record that waits for something which may lie behind it in the topic."""
        self._size += 2  # So that half of it grows by one.
        self._resume_if_half_empty()
        try:
            yield
        finally:
            self._size -= 2

    def _resume_if_half_empty(self) -> None:
        if self.is_paused and self.records <= self._size // 2 and self._bytes <= BUFFER_BYTES // 2:
            self.is_paused = False
            self._reader.resume(self._topic)
