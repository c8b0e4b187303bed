"""A live table on `KafkaReader`, for where a plain consumer stalls or skips rows."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from calfkit_client.broker.kafka.cluster import Cluster
from calfkit_client.broker.kafka.profile import BrokerProfile
from calfkit_client.broker.kafka.reading.reader import KafkaReader
from calfkit_client.broker.kafka.reading.watch import catch_up, end_of_table
from calfkit_client.broker.transport import (
    Jump,
    KTableReaderTuning,
    OnRow,
    Record,
    TopicPartition,
    missing_codec,
)
from calfkit_core.logs import get_logger

logger = get_logger("kafka")


class ReaderWatch:
    def __init__(
        self,
        cluster: Cluster,
        profile: BrokerProfile,
        topic: str,
        on_row: OnRow,
        on_wipe: Callable[[], None],
        tuning: KTableReaderTuning,
        timeout: float,
    ) -> None:
        self._cluster = cluster
        self._topic = topic
        self._on_row = on_row
        self._on_wipe = on_wipe
        self._timeout = timeout
        self._read_to = 0
        self._wipes = 0
        self._halted_at: int | None = None
        self._news = asyncio.Event()
        self._reader = KafkaReader(cluster, profile, tuning, self._deliver, self._jump)

    async def start(self) -> None:
        self._reader.follow(TopicPartition(self._topic, 0), 0)
        await self.sync()

    async def sync(self) -> None:
        wipes = None
        while wipes != self._wipes:
            wipes = self._wipes
            latest = await end_of_table(self._cluster, self._topic)
            self._reader.review()
            is_behind = partial(self._is_behind, latest, wipes)
            await catch_up(self._topic, is_behind, self._news, self._timeout)

    async def close(self) -> None:
        await self._reader.close()

    def _is_behind(self, latest: int, wipes: int) -> bool:
        is_behind = self._read_to < latest and wipes == self._wipes
        if is_behind and self._read_to == self._halted_at:
            raise missing_codec(self._topic)
        return is_behind

    def _deliver(self, _: TopicPartition, records: Sequence[Record]) -> None:
        for record in records:
            try:
                if record.key is not None:
                    self._on_row(record.key.decode(), record.value)
            except Exception:
                logger.exception("Skipping offset %d of %r.", record.offset, self._topic)
        self._read_to = records[-1].offset + 1
        self._news.set()

    def _jump(self, _: TopicPartition, jump: Jump) -> None:
        self._read_to = jump.offset
        self._halted_at = jump.offset if jump.cause == "halted" else None
        self._news.set()
        if jump.cause in ("deleted", "remade"):
            self._wipes += 1
            self._on_wipe()
