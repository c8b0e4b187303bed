"""A live table, on ktables."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict
from itertools import count

from aiokafka.errors import UnknownTopicOrPartitionError
from ktables import KafkaConnectionConfig, KafkaTable

from calfkit_client.broker.kafka.closing import close_quickly
from calfkit_client.broker.kafka.errors import table_behind
from calfkit_client.broker.kafka.options import KafkaOptions
from calfkit_client.broker.transport import KTableReaderTuning, OnRow
from calfkit_core.exceptions import CalfkitError
from calfkit_core.logs import get_logger

logger = get_logger("kafka")

_CHECK_INTERVAL = 2.0
_CHECKS_PER_SYNC = 15


class KafkaWatch:
    def __init__(
        self,
        options: KafkaOptions,
        topic: str,
        on_row: OnRow,
        tuning: KTableReaderTuning,
        timeout: float,
        latest_offset: Callable[[], Awaitable[int]],
    ) -> None:
        common = options.admin()
        connection = KafkaConnectionConfig(
            ",".join(common.pop("bootstrap_servers")), common, consumer_opts=options.fetch_sizes()
        )
        self._new_table: Callable[[], KafkaTable[bytes]] = lambda: KafkaTable(
            connection=connection,
            topic=topic,
            value_decoder=bytes,
            catchup_timeout=timeout,
            ensure_topic=False,
            on_policy_mismatch="ignore",
            on_set=self._deliver,
            on_delete=lambda key: self._deliver(key, None),
            **{name: value for name, value in asdict(tuning).items() if value is not None},
        )
        self._table = self._new_table()
        self._timeout = timeout
        self._latest_offset = latest_offset
        self._on_row = on_row
        self._read_to = 0  # The table has read at least this far: each row is one offset or more.
        self._keys: set[str] = set()
        self._is_stalled = False
        self._news = asyncio.Event()
        self._syncing = asyncio.Lock()
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        latest = await self._latest_offset()
        await self._catch_up(self._table)
        self._read_to = max(self._read_to, latest)
        self._supervisor = asyncio.create_task(self._replace_when_dead())

    async def sync(self) -> None:
        # A barrier waits out the table's own fetch, so it is kept for when counting rows falls
        # short, as it does across a compacted gap or a record that ktables skipped.
        counted, latest = self._read_to, await self._latest_offset()
        if counted > latest:
            self._read_to = 0  # Its consumer has gone back to the start, and counted rows twice.
        with suppress(TimeoutError):
            async with asyncio.timeout(0.25):
                while self._read_to < latest:
                    self._news.clear()
                    await self._news.wait()
        if self._read_to < latest:
            async with self._syncing:
                if self._read_to < latest:
                    if self._is_stalled or not await self._table.barrier(self._timeout):
                        self._is_stalled = True
                        raise table_behind(self._table.topic, self._timeout)
                    self._read_to = max(self._read_to, latest)

    async def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
        await close_quickly(self._table.stop())

    def _deliver(self, key: str, value: bytes | None) -> None:
        self._read_to += 1
        self._news.set()
        if value is None:
            self._keys.discard(key)
        else:
            self._keys.add(key)
        self._on_row(key, value)

    async def _catch_up(self, table: KafkaTable[bytes]) -> None:
        self._read_to = 0
        deadline = time.monotonic() + self._timeout
        while not table.started:
            try:
                await table.start()
            except RuntimeError as error:  # As every error of aiokafka's is.
                is_new = isinstance(error, UnknownTopicOrPartitionError)
                if not is_new or time.monotonic() > deadline:
                    raise table_behind(table.topic, self._timeout) from error
                await asyncio.sleep(0.1)  # Not every broker has heard of a new topic yet.
        if not table.is_caught_up:
            await close_quickly(table.stop())
            raise table_behind(self._table.topic, self._timeout)

    async def _replace_when_dead(self) -> None:
        # A ktables reader that meets an error stays frozen for good, and it cannot tell when
        # aiokafka has stopped fetching for it.
        for check in count(1):
            await asyncio.sleep(_CHECK_INTERVAL)
            if check % _CHECKS_PER_SYNC == 0:
                with suppress(CalfkitError):
                    await self.sync()
            if self._table.failure or self._is_stalled:
                self._is_stalled = True
                await close_quickly(self._table.stop())
                table = self._new_table()
                try:
                    await self._catch_up(table)
                except Exception as error:
                    logger.warning("Cannot read %r, and will keep trying: %r", table.topic, error)
                    continue
                self._table, self._is_stalled = table, False
                for key in self._keys.difference(table):  # Compaction has removed its tombstone.
                    self._keys.remove(key)
                    self._on_row(key, None)
