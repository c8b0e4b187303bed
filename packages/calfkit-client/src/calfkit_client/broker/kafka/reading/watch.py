"""A live table, on ktables."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict

from aiokafka.errors import (
    CorruptRecordException,
    KafkaError,
    TopicAuthorizationFailedError,
    UnsupportedCodecError,
)
from ktables import KafkaConnectionConfig, KafkaTable

from calfkit_client.broker.kafka.closing import close_later, close_quickly
from calfkit_client.broker.kafka.cluster import LAST, LOOKS, Cluster
from calfkit_client.broker.kafka.errors import table_behind, translated
from calfkit_client.broker.place import Place
from calfkit_client.broker.transport import KTableReaderTuning, OnRow, TopicPartition, Watch
from calfkit_core.exceptions import CalfkitError, ForbiddenTopicError, MissingTopicsError
from calfkit_core.logs import get_logger
from calfkit_core.polling import try_until_it_works

logger = get_logger("kafka")

_CHECK_INTERVAL = 0.25
_PROOF_INTERVAL = 10.0


async def end_of_table(cluster: Cluster, topic: str) -> int:
    committed = cluster.link.options.reads_committed
    try:
        return await cluster.offset(TopicPartition(topic, 0), LAST, committed=committed)
    except ForbiddenTopicError:
        raise
    except MissingTopicsError:
        return 0


async def catch_up(
    topic: str, is_behind: Callable[[], bool], news: asyncio.Event, timeout: float
) -> None:
    try:
        async with asyncio.timeout(timeout):
            while is_behind():
                news.clear()
                await news.wait()
    except TimeoutError:
        raise table_behind(topic, timeout) from None


class KafkaWatch:
    """Replaces its table when that fails, falls behind, or reads a topic that is gone.

    A ktables reader that meets an error stays frozen for good, and it cannot tell when aiokafka
    has stopped fetching for it. Nor can it pass a batch that it cannot decode, so such a topic is
    left to the watch that `open_fallback` gives.
    """

    def __init__(
        self,
        cluster: Cluster,
        topic: str,
        on_row: OnRow,
        on_wipe: Callable[[], None],
        tuning: KTableReaderTuning,
        timeout: float,
        open_fallback: Callable[[], Awaitable[Watch]],
    ) -> None:
        self._cluster = cluster
        self._topic = topic
        self._on_row = on_row
        self._on_wipe = on_wipe
        self._tuning = {name: value for name, value in asdict(tuning).items() if value is not None}
        self._timeout = timeout
        self._open_fallback = open_fallback
        self._fallback: Watch | None = None
        self._table: KafkaTable[bytes] | None = None
        """The one whose rows are passed on."""
        self._hangups = 0
        self._rows: dict[str, bytes] = {}
        self._place = Place(0, None)
        """The table has read at least this far, since each row is one offset or more."""
        self._wanted = 0
        self._wipes = 0
        self._news = asyncio.Event()
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        self._cluster.watched[self] = lambda: [self._topic]
        await self._cluster.describe([self._topic], expected=True)
        self._notice_wipe()
        try:
            await try_until_it_works(
                lambda: self._open(is_first=True), _is_for_a_new_topic, times=LOOKS
            )
        except TopicAuthorizationFailedError:
            raise
        except KafkaError as error:
            raise table_behind(self._topic, self._timeout) from error
        self._supervisor = asyncio.create_task(self._supervise())

    async def sync(self) -> None:
        wipes = None
        while wipes != self._wipes and not self._fallback:
            wipes, counted = self._wipes, self._place.offset
            latest = await end_of_table(self._cluster, self._topic)
            if latest < counted:
                with translated(self._cluster.link.options):
                    await self._cluster.describe([self._topic])
            self._notice_wipe()
            if wipes == self._wipes:
                if latest < counted:  # Its consumer has gone back to the start, and counted twice.
                    self._place.offset = self._wanted = 0
                await self._reach(latest)
        if self._fallback:
            await self._fallback.sync()

    async def close(self) -> None:
        self._cluster.watched.pop(self, None)
        self._cluster.troubles.clear(self)
        if self._supervisor:
            self._supervisor.cancel()
        table, self._table = self._table, None
        if table is not None:
            await close_quickly(table.stop())
        if self._fallback:
            await self._fallback.close()

    async def _reach(self, offset: int) -> None:
        wipes, self._wanted = self._wipes, max(self._wanted, offset)

        def is_behind() -> bool:
            return self._place.offset < offset and wipes == self._wipes and not self._fallback

        await catch_up(self._topic, is_behind, self._news, self._timeout)

    async def _supervise(self) -> None:
        troubles, proved_at = self._cluster.troubles, time.monotonic()
        while not self._fallback:
            wanted, wipes = self._wanted, self._wipes
            await asyncio.sleep(_CHECK_INTERVAL)
            try:
                self._notice_wipe()
                if time.monotonic() - proved_at > _PROOF_INTERVAL:
                    proved_at = time.monotonic()
                    with suppress(CalfkitError):
                        latest = await end_of_table(self._cluster, self._topic)
                        self._wanted = max(self._wanted, latest)
                await self._repair(wanted if wipes == self._wipes else 0)
                troubles.clear(self)
            except Exception as error:
                self._drop_table()
                text = f"Cannot read {self._topic!r}, and will keep trying: {error!r}"
                if troubles.note(self, text):
                    logger.warning("%s", text)
                await asyncio.sleep(1)

    async def _repair(self, wanted: int) -> None:
        table, link, wipes = self._table, self._cluster.link, self._wipes
        if table is None or table.failure or self._hangups != link.hangups:
            self._drop_table()
            await self._open(is_first=False)
        elif self._place.offset < wanted:
            # A barrier waits out the table's own fetch, so it is kept for when counting rows falls
            # short, as it does across a compacted gap or a record that ktables skipped.
            async with link.deadline():
                is_reached = await table.barrier()
            if wipes == self._wipes:
                if not is_reached:
                    raise table_behind(self._topic, link.timeout)
                self._advance(wanted)

    async def _open(self, *, is_first: bool) -> None:
        """Read the topic from its start. A later table passes on only what has changed."""
        if self._place.is_deleted:
            return
        link, wipes = self._cluster.link, self._wipes
        latest = await end_of_table(self._cluster, self._topic)
        table, self._hangups = self._new_table(), link.hangups
        if is_first:
            self._table, self._place.offset = table, 0
        try:
            async with link.deadline(self._timeout):
                await table.start()
        except BaseException as error:
            close_later(table.stop())
            if isinstance(table.failure, TopicAuthorizationFailedError):
                raise table.failure from None
            if _is_undecodable(table.failure):
                self._table, self._fallback = None, await self._open_fallback()
                self._news.set()
                return
            if isinstance(error, Exception) and not isinstance(error, KafkaError):
                raise table_behind(self._topic, self._timeout) from error
            raise
        if wipes != self._wipes:
            close_later(table.stop())
            return
        self._table, rows = table, table.snapshot()
        for key in [key for key in self._rows if key not in rows]:
            self._pass_on(key, None)
        for key, value in rows.items():
            if self._rows.get(key) != value:
                self._pass_on(key, value)
        self._place.offset = table.stats.records_applied + table.stats.tombstones_applied
        self._advance(latest)

    def _new_table(self) -> KafkaTable[bytes]:
        def deliver(key: str, value: bytes | None = None) -> None:
            if table is self._table:
                self._advance(self._place.offset + 1)
                self._pass_on(key, value)

        link = self._cluster.link
        common = link.with_servers(link.options.admin())
        servers = ",".join(common.pop("bootstrap_servers"))
        own = link.options.fetch_sizes() | {
            "isolation_level": link.options.consumer()["isolation_level"]
        }
        table: KafkaTable[bytes] = KafkaTable(
            connection=KafkaConnectionConfig(servers, common, consumer_opts=own),
            topic=self._topic,
            value_decoder=bytes,
            catchup_timeout=2 * self._timeout,  # Ours ends first, and ends it.
            ensure_topic=False,
            on_policy_mismatch="ignore",
            on_set=deliver,
            on_delete=deliver,
            **self._tuning,
        )
        return table

    def _advance(self, offset: int) -> None:
        self._place.offset = max(self._place.offset, offset)
        self._news.set()

    def _pass_on(self, key: str, value: bytes | None) -> None:
        if value is None:
            self._rows.pop(key, None)
        else:
            self._rows[key] = value
        self._on_row(key, value)

    def _drop_table(self) -> None:
        table, self._table = self._table, None
        if table is not None:
            close_later(table.stop())

    def _notice_wipe(self) -> None:
        layout = self._cluster.layouts.get(self._topic)
        if layout is None and self._topic in self._cluster.forbidden:
            return
        if self._place.find(layout.info.id) if layout else self._place.find_gone():
            self._drop_table()
            self._rows, self._place.offset, self._wanted = {}, 0, 0
            self._wipes += 1
            self._news.set()
            self._on_wipe()


def _is_for_a_new_topic(error: Exception) -> bool:
    """Brokers hear of one at different times."""
    return isinstance(error, KafkaError) and bool(error.invalid_metadata)


def _is_undecodable(failure: BaseException | None) -> bool:
    # Each codec's library has errors of its own.
    is_foreign = failure is not None and not isinstance(failure, KafkaError | OSError)
    return is_foreign or isinstance(failure, CorruptRecordException | UnsupportedCodecError)
