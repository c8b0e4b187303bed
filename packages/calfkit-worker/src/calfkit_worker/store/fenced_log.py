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

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from pydantic import ValidationError

from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import Record, TopicPartition, Transport, read_range
from calfkit_core.content.parts import adapter_for, explain
from calfkit_core.exceptions import TopicConfigError
from calfkit_core.ids import new_id
from calfkit_worker.config import FanoutConfig
from calfkit_worker.engine.entries import Seal

Keys: TypeAlias = list[bytes]
"""The records that hold one value. A key is `<epoch>.<append>.<place>.<chunk>.<chunks>`."""

_CLAIM = b"claim."
_KEY = re.compile(rb"(\d+)\.(\d+)\.(\d+)\.(\d+)\.(\d+)")
_CHUNK_BYTES = 512 * 1024


class _Name(NamedTuple):
    epoch: int
    append: int
    place: int


_Values: TypeAlias = dict[_Name, tuple[Keys, bytes]]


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
        self._chunk_bytes = min(_CHUNK_BYTES, transport.max_message_bytes // 2)
        self._epoch = 0
        self._expected = 0
        """The offset of the next record, if nobody else has written."""
        self._appends = 0
        self._added: list[tuple[bytes, bytes | None]] = []
        self._superseded: Keys = []
        """To be removed once `_added` is confirmed."""
        self._garbage: Keys = []
        """To be removed by the next append, in this order."""

    @property
    def has_garbage(self) -> bool:
        return bool(self._garbage)

    async def claim(self, group: str) -> list[tuple[Keys, bytes]]:
        """Become the one writer, and return every value. It holds from the next `append` on."""
        claim = [(_CLAIM + new_id().encode(), group.encode())]
        found: dict[bytes, bytes] = {}

        def see(record: Record) -> None:
            key = record.key or b""
            if record.value is None:
                found.pop(key, None)
            elif key != claim[0][0]:
                if self._expected:
                    _yield_to_claim(record)
                found[key] = record.value

        # Until a claim directly follows what was read, compaction may have moved a value past it.
        while (offset := (await self._write(claim))[0]) != self._expected:
            unread = range(self._expected, offset + 1)
            await self._read(unread, see, self._config.catchup_timeout)
            self._expected = offset + 1
        self._epoch, self._expected = offset, offset + 1

        values = _sealed(_assembled(found), self._epoch)
        last = {name.epoch: (name.append, name.place) for name in values}
        self.add(Seal(last=last).encode())
        kept = {key for keys, _ in values.values() for key in keys}
        self.supersede(key for key in found if key not in kept)
        return list(values.values())

    def add(self, value: bytes) -> Keys:
        """Put a value in the next append."""
        size = self._chunk_bytes
        chunks = [value[start : start + size] for start in range(0, len(value), size)]
        name = b"%d.%d.%d" % (self._epoch, self._appends, len(self._added))
        keys = [b"%s.%d.%d" % (name, number, len(chunks)) for number in range(len(chunks))]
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
        records = [*((key, None) for key in self._garbage), *self._added]
        superseded = self._superseded
        self._added, self._superseded, self._garbage = [], [], []
        self._appends += 1
        if records:
            offsets = await self._write(records)
            await self._check(offsets)
            self._expected = offsets[-1] + 1
        self._garbage += superseded

    async def _write(self, records: Sequence[tuple[bytes, bytes | None]]) -> list[int]:
        offsets = await self._retry(lambda: self._transport.append(self._partition, records))
        if offsets[0] < self._expected:
            raise FencedError()  # The log was cut short, and may have lost the claim.
        return offsets

    async def _check(self, offsets: list[int]) -> None:
        span = range(self._expected, offsets[-1] + 1)
        if len(span) == len(offsets):
            return
        unexplained = set(span).difference(offsets)

        def see(record: Record) -> None:
            _yield_to_claim(record)
            unexplained.discard(record.offset)

        await self._read(span, see, self._config.barrier_timeout)
        if unexplained:
            raise FencedError()  # Compaction has removed something, which may have been a claim.

    async def _read(self, offsets: range, see: Callable[[Record], None], patience: float) -> None:
        tuning = self._config.reader_tuning
        await read_range(
            self._transport, self._partition, offsets, see, patience=patience, tuning=tuning
        )


def decode(keys: Keys, value: bytes, kind: Any) -> Any:
    try:
        return adapter_for(kind).validate_json(value)
    except ValidationError as error:
        raise TopicConfigError(
            f"The journal record {keys[0].decode()} cannot be read ({explain(error)}). If a newer "
            "Calfkit wrote it, upgrade this worker."
        ) from None


def _yield_to_claim(record: Record) -> None:
    if record.key and record.key.startswith(_CLAIM) and record.value is not None:
        raise FencedError(record.value.decode(errors="replace"))


def _assembled(records: dict[bytes, bytes]) -> _Values:
    """Return the values that have all their chunks, in the order in which they were added."""
    chunks: dict[tuple[int, ...], dict[int, bytes]] = defaultdict(dict)
    for key in records:
        if numbers := _KEY.fullmatch(key):
            *name, number, count = map(int, numbers.groups())
            chunks[*name, count][number] = key
    values = {}
    for (*name, count), by_number in sorted(chunks.items()):
        if len(keys := [by_number[number] for number in sorted(by_number)]) == count:
            values[_Name(*name)] = keys, b"".join(records[key] for key in keys)
    return values


def _sealed(values: _Values, epoch: int) -> _Values:
    """Return those that the newest owner before this epoch took over or wrote, less the seals."""
    seals = {name for name in values if name[1:] == (0, 0)}
    newest = max((name for name in seals if name.epoch < epoch), default=None)
    if newest is None:
        return {}
    last = decode(*values[newest], Seal).last
    return {
        name: value
        for name, value in values.items()
        if name not in seals
        and (name.epoch == newest.epoch or name[1:] <= last.get(name.epoch, (0, 0)))
    }
