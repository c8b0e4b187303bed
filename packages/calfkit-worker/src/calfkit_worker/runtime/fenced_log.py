"""One partition of a compacted topic, as a set of values that only one process can change.

A new owner appends a claim, whose offset is its epoch. Replay ignores a record of an older epoch
that comes after a claim. A writer knows which offset it must get next, so it finds out from its
own append that someone else has written, and looks before it treats that append as done.

Compaction is safe because no key is written twice: a stale record never replaces a valid one. A
tombstone cannot be fenced, so one is written only after whatever makes it right is confirmed.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from calfkit_client.transport import Record, TopicPartition, Transport, read_range
from calfkit_core.ids import new_id
from calfkit_worker.config import FanoutConfig
from calfkit_worker.runtime.patience import Patience

Keys: TypeAlias = list[bytes]
"""The records that hold one value. A key is `<epoch>.<append>.<value>.<chunk>.<chunks>`."""

_CLAIM = b"claim."
_CHUNK_BYTES = 512 * 1024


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
        patiently: Patience,
    ) -> None:
        self._transport = transport
        self._partition = partition
        self._config = config
        self._patiently = patiently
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
        """Become the one writer, and return every value. Some may be there twice."""
        claim = [(_CLAIM + new_id().encode(), group.encode())]
        [self._epoch] = await self._patiently(
            lambda: self._transport.append(self._partition, claim)
        )
        self._expected = self._epoch + 1
        replay = _Replay()
        if self._epoch:
            await self._read(range(self._epoch + 1), replay.see, self._config.catchup_timeout)
        replay.claims.pop(claim[0][0], None)
        values, fragments = replay.values()
        for place, (keys, value) in enumerate(values):
            # A producer's retry of its last append may yet land, under the same keys, after the
            # claim. Compaction would then keep only that copy, which replay ignores.
            if replay.is_in_a_last_append(keys[0]):
                values[place] = self.add(value), value
                self._superseded += keys
        # A claim goes last, since it is what marks the stale records before it as stale.
        self._superseded += [*fragments, *replay.stale, *replay.claims]
        return values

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
            offsets = await self._patiently(
                lambda: self._transport.append(self._partition, records)
            )
            await self._check(offsets)
            self._expected = offsets[-1] + 1
        self._garbage += superseded

    async def _check(self, offsets: list[int]) -> None:
        if offsets[0] < self._expected:
            raise FencedError()  # The log was cut short, and may have lost the claim.
        span = range(self._expected, offsets[-1] + 1)
        if len(span) == len(offsets):
            return
        unexplained = set(span).difference(offsets)

        def see(record: Record) -> None:
            if record.key and record.key.startswith(_CLAIM) and record.value is not None:
                raise FencedError(record.value.decode(errors="replace"))
            unexplained.discard(record.offset)

        await self._read(span, see, self._config.barrier_timeout)
        if unexplained:
            raise FencedError()  # Compaction has removed something, which may have been a claim.

    async def _read(self, offsets: range, see: Callable[[Record], None], patience: float) -> None:
        tuning = self._config.reader_tuning
        await read_range(
            self._transport, self._partition, offsets, see, patience=patience, tuning=tuning
        )


@dataclass
class _Replay:
    """Sorts the records of a log into valid ones, stale ones and claims."""

    valid: dict[bytes, bytes] = field(default_factory=dict)
    stale: dict[bytes, None] = field(default_factory=dict)
    claims: dict[bytes, None] = field(default_factory=dict)
    _epoch: int = 0
    _last_appends: dict[int, int] = field(default_factory=dict)

    def see(self, record: Record) -> None:
        key = record.key or b""
        if record.value is None:
            for kept in (self.valid, self.stale, self.claims):
                kept.pop(key, None)
        elif key.startswith(_CLAIM):
            self.claims[key], self._epoch = None, record.offset
        elif (numbers := _numbers(key)) and numbers[0] >= self._epoch:
            self.valid[key] = record.value
            epoch, append = numbers[:2]
            self._last_appends[epoch] = max(append, self._last_appends.get(epoch, 0))
        elif key not in self.valid:
            self.stale[key] = None

    def values(self) -> tuple[list[tuple[Keys, bytes]], Keys]:
        """Return the values that have all their chunks, and the keys of those that have not."""
        chunks: dict[bytes, Keys] = {}
        for key in self.valid:
            chunks.setdefault(key.rsplit(b".", 2)[0], []).append(key)
        whole, fragments = [], []
        for keys in chunks.values():
            if len(keys) == _numbers(keys[0])[4]:
                keys.sort(key=_numbers)
                whole.append((keys, b"".join(self.valid[key] for key in keys)))
            else:
                fragments += keys
        return whole, fragments

    def is_in_a_last_append(self, key: bytes) -> bool:
        epoch, append = _numbers(key)[:2]
        return self._last_appends[epoch] == append


def _numbers(key: bytes) -> list[int]:
    fields = key.split(b".")
    return list(map(int, fields)) if len(fields) == 5 and all(map(bytes.isdigit, fields)) else []
