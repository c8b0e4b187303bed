"""Reads a fixed range of a partition's offsets."""

import asyncio
from collections.abc import Callable, Sequence

from calfkit_client.broker.transport import (
    Jump,
    KTableReaderTuning,
    Reader,
    Record,
    TopicPartition,
    Transport,
    missing_codec,
)
from calfkit_core.exceptions import MeshUnavailableError, TopicConfigError


class RangeReader:
    """Reads one range of offsets after another, with one reader."""

    def __init__(
        self, transport: Transport, patience: float = 30, tuning: KTableReaderTuning | None = None
    ) -> None:
        self._transport = transport
        self._patience = patience
        self._tuning = tuning
        self._reader: Reader | None = None
        self._news: asyncio.Queue[Sequence[Record] | Jump] = asyncio.Queue()

    async def read(
        self, partition: TopicPartition, offsets: range, on_record: Callable[[Record], None]
    ) -> None:
        """Raises `TimeoutError` if nothing comes for `patience` seconds."""
        if not offsets:
            return
        self._reader = self._reader or self._transport.reader(self._hear, self._tuning, self._hear)
        self._reader.follow(partition, position := offsets.start)
        try:
            while position < offsets.stop:
                async with asyncio.timeout(self._patience):
                    item = await self._news.get()
                if isinstance(item, Jump):
                    _check_nothing_is_missed(partition, item)
                    position = item.offset
                    continue
                for record in item:
                    if record.offset in offsets:
                        on_record(record)
                position = item[-1].offset + 1
        finally:
            self._reader.drop(partition)
            self._news = asyncio.Queue()

    async def close(self) -> None:
        if self._reader:
            await self._reader.close()

    def _hear(self, _: TopicPartition, item: Sequence[Record] | Jump) -> None:
        self._news.put_nowait(item)


async def read_range(
    transport: Transport,
    partition: TopicPartition,
    offsets: range,
    on_record: Callable[[Record], None],
    *,
    patience: float = 30,
    tuning: KTableReaderTuning | None = None,
) -> None:
    """Read these offsets. Raises `TimeoutError` if nothing comes for `patience` seconds."""
    reader = RangeReader(transport, patience, tuning)
    try:
        await reader.read(partition, offsets, on_record)
    finally:
        await reader.close()


def _check_nothing_is_missed(partition: TopicPartition, jump: Jump) -> None:
    where = f"Partition {partition.partition} of {partition.topic!r}"
    if jump.cause in ("deleted", "remade"):
        raise MeshUnavailableError(f"{where} was {jump.cause} while it was read. Try again.")
    if jump.cause == "halted":
        raise missing_codec(partition.topic)
    if jump.cause == "unreadable":
        raise TopicConfigError(f"{where} cannot be decoded at offset {jump.start}.")
