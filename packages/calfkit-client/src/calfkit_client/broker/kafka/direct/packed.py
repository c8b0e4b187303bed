"""aiokafka's requests to write and to fetch, with a quicker codec for the newest version of each.

aiokafka makes several calls for each field, which came to a tenth of a tool's CPU.
"""

from collections.abc import Callable, Sequence
from io import BytesIO
from struct import Struct
from typing import Any, Self

from aiokafka.protocol import fetch, produce

_SHORT, _INT = Struct(">h"), Struct(">i")
_WRITE, _TO_WRITE, _WRITTEN = Struct(">hhi"), Struct(">ii"), Struct(">ihqqq")
_FETCH, _TO_FETCH = Struct(">iiiibii"), Struct(">iiqqi")
_SESSION, _FETCHED = Struct(">ihi"), Struct(">ihqqqi")
_ABORTED, _RECORDS = Struct(">qq"), Struct(">ii")
_NO_TRANSACTION = -1


class _Written(produce.ProduceResponse_v7):  # type: ignore[misc]
    @classmethod
    def decode(cls, data: BytesIO) -> Self:
        return cls(_read_topics(data, lambda: _read(_WRITTEN, data)), *_read(_INT, data))


class _Write(produce.ProduceRequest_v7):  # type: ignore[misc]
    RESPONSE_TYPE = _Written

    def encode(self) -> bytes:
        head = _WRITE.pack(_NO_TRANSACTION, self.required_acks, self.timeout)
        topics = _topics(
            self.topics, lambda number, batch: _TO_WRITE.pack(number, len(batch)) + batch
        )
        return b"".join([head, *topics])


class _Fetched(fetch.FetchResponse_v11):  # type: ignore[misc]
    @classmethod
    def decode(cls, data: BytesIO) -> Self:
        def partition() -> tuple[Any, ...]:
            *numbers, count = _read(_FETCHED, data)
            aborted = None if count < 0 else [_read(_ABORTED, data) for _ in range(count)]
            replica, size = _read(_RECORDS, data)
            return *numbers, aborted, replica, None if size < 0 else _read_bytes(size, data)

        return cls(*_read(_SESSION, data), _read_topics(data, partition))


class _Fetch(fetch.FetchRequest_v11):  # type: ignore[misc]
    RESPONSE_TYPE = _Fetched

    def encode(self) -> bytes:
        limits = self.max_wait_time, self.min_bytes, self.max_bytes, self.isolation_level
        head = _FETCH.pack(self.replica_id, *limits, self.session_id, self.session_epoch)
        none_forgotten = _INT.pack(0)
        topics = _topics(self.topics, _TO_FETCH.pack)
        return b"".join([head, *topics, none_forgotten, _text(self.rack_id)])


class ProduceRequest(produce.ProduceRequest):  # type: ignore[misc]
    def __init__(self, acks: int, timeout_ms: int, topics: Sequence[Any]) -> None:
        super().__init__(None, acks, timeout_ms, topics)

    def build(self, version: Any) -> Any:
        return super().build(_Write if version is produce.ProduceRequest_v7 else version)


class FetchRequest(fetch.FetchRequest):  # type: ignore[misc]
    def build(self, version: Any) -> Any:
        return super().build(_Fetch if version is fetch.FetchRequest_v11 else version)


def _text(text: str) -> bytes:
    data = text.encode()
    return _SHORT.pack(len(data)) + data


def _topics(topics: Sequence[Any], partition: Callable[..., bytes]) -> list[bytes]:
    pieces = [_INT.pack(len(topics))]
    for name, partitions in topics:
        pieces += _text(name), _INT.pack(len(partitions))
        pieces += [partition(*fields) for fields in partitions]
    return pieces


def _read(fields: Struct, data: BytesIO) -> tuple[Any, ...]:
    return fields.unpack(data.read(fields.size))


def _read_bytes(size: int, data: BytesIO) -> bytes:
    if len(found := data.read(size)) != size:
        raise ValueError("The broker's answer is cut short.")
    return found


def _read_topics(data: BytesIO, partition: Callable[[], Any]) -> list[tuple[str, list[Any]]]:
    topics = []
    for _ in range(*_read(_INT, data)):
        name = data.read(*_read(_SHORT, data)).decode()
        topics.append((name, [partition() for _ in range(*_read(_INT, data))]))
    return topics
