"""Writes and reads values of any size up to the limit, on a broker that takes 1 MB in a record.

Pieces go to the partition of their head, so they have its ACLs and retention, and a crash leaves
only pieces that nothing names. A reader passes over them, and comes back for them once it has room.
So other records are not held up, and a position in a log never lies within a message.
"""

import hashlib
import io
import re
from typing import NoReturn

from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.transport import (
    Headers,
    KTableReaderTuning,
    PlainRecord,
    Record,
    TopicPartition,
    Transport,
    describe_existing,
    describe_one,
    partition_of,
)
from calfkit_core.exceptions import MeshUnavailableError, MissingTopicsError, TopicConfigError
from calfkit_core.formats import wire
from calfkit_core.formats.pieces import PIECE_BYTES, PIECE_HEADER, Head, Pieces, pieces_of
from calfkit_core.ids import new_id
from calfkit_core.limits import MAX_CONTENT_BYTES, MAX_ENCODED_BYTES

_ENVELOPE_BYTES = 64 * 1024
_BASE64_START = re.compile(rb'"data":"(?=[\w-]{256})')
_QUICK_TO_CLOSE = KTableReaderTuning(fetch_max_wait_ms=50)


def is_piece(record: Record) -> bool:
    return any(name == PIECE_HEADER for name, _ in record.headers)


def size_of(record: Record) -> int:
    """The size of a record's value once it is whole."""
    pieces = pieces_of(record.value)
    return pieces.size if pieces else len(record.value or b"")


async def send_value(
    transport: Transport,
    topic: str,
    key: bytes,
    value: bytes | None,
    *,
    partition: int | None = None,
    headers: Headers = (),
) -> int:
    """Like `Transport.send`, but in pieces if one record will not do."""
    if not transport.sends_pieces or value is None or len(value) <= PIECE_BYTES:
        return await transport.send(topic, key, value, partition=partition, headers=headers)
    if len(value) <= transport.max_message_bytes:
        from aiokafka.errors import MessageSizeTooLargeError  # It is slow to import.

        try:
            return await transport.send(topic, key, value, partition=partition, headers=headers)
        except MessageSizeTooLargeError:
            pass  # The topic takes less than those that we make.
    _check_size(value)
    if partition is None:
        partition = partition_of(key, (await describe_existing(transport, topic)).partitions)
    pieces = await _send_pieces(transport, TopicPartition(topic, partition), value)
    found = wire.salvage(value)
    head = Head(pieces=pieces, **(found.model_dump(exclude_none=True) if found else {}))
    return await transport.send(topic, key, head.encode(), partition=partition, headers=headers)


async def whole(transport: Transport, record: Record) -> Record:
    """Give a head the value that it stands for. If its pieces are gone, it stays a head."""
    if (pieces := pieces_of(record.value)) is None:
        return record
    try:
        value = await _read_pieces(transport, record, pieces)
    except (MissingTopicsError, TopicConfigError):
        return record
    except TimeoutError:
        problem = f"The pieces of a message in {record.topic!r} did not come. Try again."
        raise MeshUnavailableError(problem) from None
    where = record.topic, record.partition, record.offset, record.timestamp
    return PlainRecord(*where, record.key, value, record.headers) if value else record


def refuse_size(size: int) -> NoReturn:
    from aiokafka.errors import MessageSizeTooLargeError

    raise MessageSizeTooLargeError(
        f"A message of {size:,} bytes is too large. The limit is {MAX_CONTENT_BYTES // 2**20} MiB "
        "of text and files, history and deps included. Send less, or send where it is kept."
    )


def _check_size(value: bytes) -> None:
    """The limit is on what the user gave, so leave out what JSON and base64 have added."""
    size = len(value)
    if MAX_CONTENT_BYTES < size <= MAX_ENCODED_BYTES:
        starts = (found.end() for found in _BASE64_START.finditer(value))
        size -= sum(value.find(b'"', start) - start for start in starts) // 4
        if size > MAX_CONTENT_BYTES:
            size -= value.count(b"\\") - value.count(b"\\\\") + 4 * value.count(b"\\u00")
    if size > MAX_CONTENT_BYTES + _ENVELOPE_BYTES:
        refuse_size(size)


async def _send_pieces(transport: Transport, to: TopicPartition, value: bytes) -> Pieces:
    # Each has a key of its own, or compaction would keep only the head.
    name, digest, offsets = new_id(), hashlib.sha256(), list[int]()
    for number, start in enumerate(range(0, len(value), PIECE_BYTES)):
        digest.update(piece := value[start : start + PIECE_BYTES])
        key, headers = f"{PIECE_HEADER}.{name}.{number}".encode(), [(PIECE_HEADER, b"")]
        offsets.append(
            await transport.send(to.topic, key, piece, partition=to.partition, headers=headers)
        )
    return Pieces(offsets=offsets, size=len(value), sha256=digest.hexdigest())


async def _read_pieces(transport: Transport, head: Record, pieces: Pieces) -> bytes | None:
    partition = TopicPartition(head.topic, head.partition)
    if not await _exists(transport, partition):
        return None
    stored, wanted = await transport.offsets(partition), set(pieces.offsets)
    span = range(min(wanted), max(wanted) + 1)
    if span.start < stored.start or span.stop > min(stored.stop, head.offset):
        return None
    value, digest = io.BytesIO(), hashlib.sha256()

    def add(record: Record) -> None:
        if record.offset in wanted and is_piece(record) and value.tell() < pieces.size:
            value.write(record.value or b"")
            digest.update(record.value or b"")

    await read_range(transport, partition, span, add, tuning=_QUICK_TO_CLOSE)
    return value.getvalue() if digest.hexdigest() == pieces.sha256 else None


async def _exists(transport: Transport, partition: TopicPartition) -> bool:
    info = await describe_one(transport, partition.topic)
    return info is not None and partition.partition < info.partitions
