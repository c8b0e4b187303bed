"""Records for one partition, which land together or not at all."""

import asyncio
import time
from collections.abc import Sequence
from typing import TypeAlias

from aiokafka.record.default_records import DefaultRecordBatchBuilder

from calfkit_client.broker.kafka.writing.stamps import Stamp
from calfkit_client.broker.transport import Headers

NewRecord: TypeAlias = tuple[bytes | None, bytes | None, Headers]
"""A key, a value and headers."""

_FORMAT = 2
_ANY_SIZE = 2**31 - 1


def size_of(record: NewRecord) -> int:
    """The most that it takes, even in a batch of its own."""
    key, value, headers = record
    return int(DefaultRecordBatchBuilder.estimate_size_in_bytes(key, value, list(headers)))


class Batch:
    def __init__(self) -> None:
        self.opened_at = time.monotonic()
        self._size = 0
        self._is_sealed = False
        self._records: list[tuple[int, NewRecord]] = []
        self._waiters: list[tuple[int, asyncio.Future[int]]] = []

    @property
    def count(self) -> int:
        return len(self._records)

    def has_room(self, size: int, limit: int) -> bool:
        return not self._is_sealed and self._size + size <= limit

    def add(self, records: Sequence[NewRecord], size: int) -> "asyncio.Future[int]":
        """Give the offset that the first of them will get."""
        offset, now = asyncio.get_running_loop().create_future(), int(time.time() * 1000)
        self._waiters.append((self.count, offset))
        self._records += [(now, record) for record in records]
        self._size += size
        return offset

    def encode(self, codec: int, stamp: Stamp) -> bytes:
        """From now on it takes no more, so that a second try is the same as the first."""
        self._is_sealed = True
        builder = DefaultRecordBatchBuilder(_FORMAT, codec, False, *stamp, _ANY_SIZE)
        for place, (at, (key, value, headers)) in enumerate(self._records):
            builder.append(place, at, key, value, list(headers))
        data: bytes = builder.build()
        return data

    def land_at(self, first: int) -> None:
        for place, offset in self._waiters:
            if not offset.done():
                offset.set_result(first + place)

    def fail(self, error: Exception) -> None:
        for _, offset in self._waiters:
            if not offset.done():
                offset.set_exception(error)
