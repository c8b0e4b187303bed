"""A live table, on ktables."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import asdict

from ktables import KafkaConnectionConfig, KafkaTable

from calfkit_client.kafka.closing import close_quickly
from calfkit_client.kafka.options import KafkaOptions
from calfkit_client.transport import KTableReaderTuning, OnRow
from calfkit_core.exceptions import MeshUnavailableError
from calfkit_core.logs import get_logger

logger = get_logger("kafka")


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
        self._new_table = lambda: KafkaTable(
            connection=connection,
            topic=topic,
            value_decoder=bytes,
            catchup_timeout=timeout,
            ensure_topic=False,
            on_policy_mismatch="ignore",
            on_set=on_row,
            on_delete=lambda key: on_row(key, None),
            **{name: value for name, value in asdict(tuning).items() if value is not None},
        )
        self._table = self._new_table()
        self._timeout = timeout
        self._latest_offset = latest_offset
        self._synced_at: int | None = None
        self._syncing = asyncio.Lock()
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        latest = await self._latest_offset()
        await self._catch_up(self._table)
        self._synced_at = latest
        self._supervisor = asyncio.create_task(self._replace_when_dead())

    async def sync(self) -> None:
        # A barrier waits behind the table's own fetch. This look is one quick round trip, and
        # usually shows that nothing was written since the last barrier.
        latest = await self._latest_offset()
        async with self._syncing:
            if latest != self._synced_at:
                if not await self._table.barrier(self._timeout):
                    raise self._behind()
                self._synced_at = latest

    async def close(self) -> None:
        if self._supervisor:
            self._supervisor.cancel()
        await close_quickly(self._table.stop())

    async def _catch_up(self, table: KafkaTable[bytes]) -> None:
        try:
            await table.start()
        except RuntimeError as error:
            raise self._behind() from error
        if not table.is_caught_up:
            await close_quickly(table.stop())
            raise self._behind()

    async def _replace_when_dead(self) -> None:
        # A ktables reader that meets an error stays frozen for good.
        while True:
            await asyncio.sleep(2)
            if self._table.failure:
                table = self._new_table()
                try:
                    await self._catch_up(table)
                except Exception as error:
                    logger.warning("Cannot read %r, and will keep trying: %r", table.topic, error)
                    continue
                dead, self._table = self._table, table
                await close_quickly(dead.stop())

    def _behind(self) -> MeshUnavailableError:
        return MeshUnavailableError(
            f"Could not read {self._table.topic!r} to its end within {self._timeout:g} s. Check "
            "that the broker is up and that this user may read the topic."
        )
