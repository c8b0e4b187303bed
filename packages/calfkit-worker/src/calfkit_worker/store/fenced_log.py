"""One partition of a compacted topic, as a set of values that only one process can change.

A new owner appends a claim, whose offset is its epoch. A writer knows which offset it must get
next, so it finds out from its own append that someone else has written, and looks before it treats
that append as done.

An owner's first value is a seal, which says how much of each older epoch it took over. Replay goes
by the newest seal, and so ignores whatever a stale owner added. It never goes by a record's place:
a producer's retry can land at any time, and compaction then keeps only that copy.

No key is given two values, so a stale record never replaces a valid one. A tombstone cannot be
fenced, so one is written only after whatever makes it right is confirmed.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from pydantic import ValidationError

from calfkit_client.broker.ranges import read_range
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import Record, TopicPartition, Transport
from calfkit_core.content.parts import adapter_for, explain
from calfkit_core.exceptions import TopicConfigError
from calfkit_core.formats.pieces import PIECE_BYTES
from calfkit_core.ids import new_id
from calfkit_worker.config import FanoutConfig
from calfkit_worker.engine.entries import Seal
from calfkit_worker.store.chunks import Chunks, Keys, Name, key_of, name_in

_CLAIM = b"claim."
_BYTES_AT_ONCE = 4 * 1024 * 1024

_Records: TypeAlias = Sequence[tuple[bytes, bytes | memoryview | None]]


class FencedError(Exception):
    """Another process has claimed the partition. `group` is its consumer group, if known."""

    def __init__(self, group: str | None = None) -> None:
        self.group = group


class FencedLog:
    def __init__(
        self,
        transport: Transport,
        partition: TopicPartition,
        config: FanoutConfig,
        retry: BrokerRetry,
    ) -> None:
        self._transport = transport
        self._partition = partition
        self._config = config
        self._retry = retry
        self._chunk_bytes = min(PIECE_BYTES, transport.max_message_bytes // 2)
        self._epoch = 0
        self._taken_over: dict[int, tuple[int, int]] = {}
        self._expected = 0
        """The offset of the next record, if nobody else has written."""
        self._appends = 0
        self._added: list[tuple[bytes, memoryview]] = []
        self._superseded: Keys = []
        """To be removed once `_added` is confirmed."""
        self._garbage: Keys = []
        """To be removed by the next append, in this order."""

    @property
    def has_garbage(self) -> bool:
        return bool(self._garbage)

    async def claim(self, group: str, scratch: sqlite3.Connection) -> Iterator[tuple[Keys, bytes]]:
        """Become the one writer, and give every value. It holds from the next `append` on."""
        claim = [(_CLAIM + new_id().encode(), group.encode())]
        found = Chunks(scratch)

        def see(record: Record) -> None:
            key = record.key or b""
            if key != claim[0][0]:
                if self._expected:
                    _yield_to_claim(record)
                found.put(key, record.value)

        # Until a claim directly follows what was read, compaction may have moved a value past it.
        while (offset := (await self._write(claim))[0]) != self._expected:
            unread = range(self._expected, offset + 1)
            await self._read(unread, see, self._config.catchup_timeout)
            self._expected = offset + 1
        self._epoch, self._expected = offset, offset + 1
        return self._take_over(found)

    def _take_over(self, found: Chunks) -> Iterator[tuple[Keys, bytes]]:
        counts = _rule_of_newest_seal(found, self._epoch)
        last = {name.epoch: (name.append, name.place) for name in found.last_names(counts)}
        self._taken_over = last
        self.add(Seal(last=last).encode())
        return found.drain(counts, self.supersede)

    def add(self, value: bytes) -> Keys:
        """Put a value in the next append."""
        size, view = self._chunk_bytes, memoryview(value)
        chunks = [view[start : start + size] for start in range(0, len(value), size)]
        name = Name(self._epoch, self._appends, len(self._added))
        keys = [key_of(name, number, len(chunks)) for number in range(len(chunks))]
        self._added += zip(keys, chunks, strict=True)
        return keys

    def supersede(self, keys: Iterable[bytes]) -> None:
        """Remove these, once everything that was added so far is confirmed."""
        self._superseded += keys

    def expire(self, keys: Iterable[bytes]) -> None:
        """Remove these, ahead of anything that is added from now on."""
        self._garbage += keys

    async def append(self) -> None:
        """Write what was added, and return once it is sure to count. Call it one at a time."""
        records: _Records = [*((key, None) for key in self._garbage), *self._added]
        superseded = self._superseded
        self._added, self._superseded, self._garbage = [], [], []
        self._appends += 1
        if records:
            offsets = await self._write(records)
            await self._check(offsets)
            self._expected = offsets[-1] + 1
        self._garbage += superseded

    async def _write(self, records: _Records) -> list[int]:
        offsets: list[int] = []
        for some in _copied_in_groups(records):
            written = await self._retry(partial(self._transport.append, self._partition, some))
            if written[0] < (offsets[-1] if offsets else self._expected):
                raise FencedError()  # The log was cut short, and may have lost the claim.
            offsets += written
        return offsets

    async def _check(self, offsets: list[int]) -> None:
        span = range(self._expected, offsets[-1] + 1)
        if len(span) == len(offsets):
            return
        unexplained = set(span).difference(offsets)

        def see(record: Record) -> None:
            _yield_to_claim(record)
            unexplained.discard(record.offset)
            if record.key and record.value is not None and self._is_stale(record.key):
                self._garbage.append(record.key)  # It counts for nothing, but may hold text.

        await self._read(span, see, self._config.barrier_timeout)
        if unexplained:
            raise FencedError()  # Compaction has removed something, which may have been a claim.

    def _is_stale(self, key: bytes) -> bool:
        if (name := name_in(key)) is None or name.epoch >= self._epoch:
            return False
        return name[1:] > self._taken_over.get(name.epoch, (0, 0))

    async def _read(self, offsets: range, see: Callable[[Record], None], timeout: float) -> None:
        tuning = self._config.reader_tuning
        await read_range(
            self._transport, self._partition, offsets, see, patience=timeout, tuning=tuning
        )


def decode(keys: Keys, value: bytes, kind: Any) -> Any:
    try:
        return adapter_for(kind).validate_json(value)
    except ValidationError as error:
        raise unreadable(keys, explain(error)) from None


def unreadable(keys: Keys, reason: str) -> TopicConfigError:
    return TopicConfigError(
        f"The journal record {keys[0].decode()} cannot be read ({reason}). If a newer Calfkit "
        "wrote it, upgrade this worker."
    )


def _copied_in_groups(records: _Records) -> Iterator[list[tuple[bytes, bytes | None]]]:
    """A large value is not to be in memory a second time, as its chunks."""
    group: list[tuple[bytes, bytes | None]] = []
    size = 0
    for key, value in records:
        if size >= _BYTES_AT_ONCE:
            yield group
            group, size = [], 0
        group.append((key, None if value is None else bytes(value)))
        size += len(value or b"")
    yield group


def _yield_to_claim(record: Record) -> None:
    if record.key and record.key.startswith(_CLAIM) and record.value is not None:
        raise FencedError(record.value.decode(errors="replace"))


def _rule_of_newest_seal(found: Chunks, epoch: int) -> Callable[[Name], bool]:
    """Count what the newest owner before this epoch took over or wrote, less the seals."""
    newest = max((name for name in found.seals() if name.epoch < epoch), default=None)
    if newest is None:
        return lambda name: False
    last = decode(*found.value(newest), Seal).last
    return lambda name: (
        not name.is_seal
        and (name.epoch == newest.epoch or name[1:] <= last.get(name.epoch, (0, 0)))
    )
