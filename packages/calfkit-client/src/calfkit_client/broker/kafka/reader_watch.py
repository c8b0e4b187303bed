"""A live table on `KafkaReader`, for a broker on which a plain consumer stalls or skips rows."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from calfkit_client.broker.kafka.errors import table_behind
from calfkit_client.broker.transport import OnRecords, OnRow, Reader, Record, TopicPartition
from calfkit_core.logs import get_logger

logger = get_logger("kafka")


class ReaderWatch:
    def __init__(
        self,
        new_reader: Callable[[OnRecords], Reader],
        topic: str,
        on_row: OnRow,
        timeout: float,
        latest_offset: Callable[[], Awaitable[int]],
    ) -> None:
        self._topic = topic
        self._on_row = on_row
        self._timeout = timeout
        self._latest_offset = latest_offset
        self._read_to = 0
        self._news = asyncio.Event()
        self._reader = new_reader(self._deliver)

    async def start(self) -> None:
        self._reader.follow(TopicPartition(self._topic, 0), 0)
        await self.sync()

    async def sync(self) -> None:
        latest = await self._latest_offset()
        try:
            async with asyncio.timeout(self._timeout):
                while self._read_to < latest:
                    self._news.clear()
                    await self._news.wait()
        except TimeoutError:
            raise table_behind(self._topic, self._timeout) from None

    async def close(self) -> None:
        await self._reader.close()

    def _deliver(self, _: TopicPartition, records: Sequence[Record]) -> None:
        for record in records:
            try:
                if record.key is not None:
                    self._on_row(record.key.decode(), record.value)
            except Exception:
                logger.exception("Skipping offset %d of %r.", record.offset, self._topic)
        self._read_to = records[-1].offset + 1
        self._news.set()
