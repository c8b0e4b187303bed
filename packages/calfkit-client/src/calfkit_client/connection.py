"""What a process holds open on a mesh. Everything that talks to one is given this."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from calfkit_client.broker.namespace import confined
from calfkit_client.broker.provisioning import ProvisioningConfig, Topics
from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import KTableReaderTuning, Transport
from calfkit_client.dispatch import Dispatcher
from calfkit_client.inbox.feed import Feed
from calfkit_client.inbox.leases import RENEW_EVERY, Leases
from calfkit_client.inbox.reader import Inbox
from calfkit_client.index.reader import RunIndex
from calfkit_client.tables.approvals import ApprovalTable
from calfkit_client.tables.directory import Directory
from calfkit_client.tables.spreads import Spreads
from calfkit_client.tables.token_keys import TokenKeys
from calfkit_core.exceptions import CalfkitError, ClientClosedError, MissingTopicsError
from calfkit_core.formats.namespace import Namespace
from calfkit_core.formats.rows import Cancellation
from calfkit_core.formats.topics import CANCELLATIONS, EPHEMERAL_INBOX
from calfkit_core.ids import new_id
from calfkit_core.logs import get_logger

logger = get_logger("client")

_TIME_TO_TIDY = 3.0


def new_inbox() -> str:
    return EPHEMERAL_INBOX + new_id()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that makes a connection, but for its broker."""

    namespace: Namespace = field(default_factory=Namespace)
    provisioning: ProvisioningConfig | None = None
    deps_factory: Callable[[], Mapping[str, Any]] | None = None
    named_inbox: str | None = None
    own_inbox: str = field(default_factory=new_inbox)
    directory_tuning: KTableReaderTuning | None = None
    stale_after: float | None = None
    catchup_timeout: float = 30


class Connection:
    """Owns the transport, the topics, the tables and the inbox. Each opens on first use.

    It belongs to one event loop. `transport` is confined to the namespace, and `broker` is not.
    """

    def __init__(self, broker: Transport, settings: Settings) -> None:
        timeout = settings.catchup_timeout
        self.broker = broker
        self.settings = settings
        self.namespace = settings.namespace
        self.transport = transport = confined(broker, settings.namespace)
        self.topics = Topics(transport, settings.provisioning)
        self.directory = Directory(
            transport, settings.directory_tuning, timeout, settings.stale_after, self.namespace.name
        )
        self.approvals = ApprovalTable(transport, timeout)
        self.cancellations: Table[Cancellation] = Table(
            transport, CANCELLATIONS, Cancellation, None, timeout
        )
        self.index = RunIndex(transport)
        self.token_keys = TokenKeys(transport, self.topics, timeout)
        self.leases = Leases(transport, self.topics)
        self._loss = asyncio.Event()
        inbox_topic = settings.named_inbox or settings.own_inbox
        self.inbox = Inbox(transport, self.topics, inbox_topic, self._loss.set)
        self.spreads = Spreads(transport, self.topics, timeout)
        self.dispatcher = Dispatcher(
            transport, self.namespace, self.topics, self.directory, self.inbox, self.spreads
        )
        self._upkeep: asyncio.Task[None] | None = None
        self._opening = asyncio.Lock()
        self._can_cancel = False
        self._closers: list[Callable[[], Awaitable[None]]] = []
        self._closed = False

    @property
    def has_used_inbox(self) -> bool:
        return self._upkeep is not None or self.inbox.is_open

    async def open_inbox(self) -> None:
        """Return once whatever is written to the inbox from now on will be read."""
        await self.inbox.open()
        if self._upkeep is None:
            async with self._opening:
                if self._upkeep is None:
                    await self._renew_lease()
                    self._check_open()
                    self._upkeep = asyncio.create_task(self._keep_up())
        self._check_open()

    async def take_over(self, feed: Feed, earlier: "Connection") -> Feed:
        """Go on following a run that another event loop's connection was following."""
        await self.open_inbox()
        taken = self.inbox.feed(feed.correlation_id, feed.own_start_id)
        taken.expires_at, taken.conversation = feed.expires_at, feed.conversation
        if start := earlier.dispatcher.watched.get(feed):
            self.dispatcher.watched[taken] = start
        self.inbox.catch_up(taken)
        return taken

    async def cancel(self, correlation_id: str) -> None:
        self._check_open()
        await self.transport.start()
        row = Cancellation(at=self.transport.now())
        if self._can_cancel:
            with suppress(MissingTopicsError):
                return await self.cancellations.put(correlation_id, row)
        await self.topics.require([CANCELLATIONS])
        self._can_cancel = True
        return await self.cancellations.put(correlation_id, row)

    def close_with(self, close: Callable[[], Awaitable[None]]) -> None:
        """Have something that was built on this connection closed before it."""
        self._closers.append(close)

    async def close(self, *, delete_inbox: bool = False) -> None:
        if self._closed:
            return
        self._closed = True
        if self._upkeep:
            self._upkeep.cancel()
        parts = self.inbox, self.directory, self.approvals, self.cancellations, self.leases
        try:
            await asyncio.gather(
                *(part.close() for part in parts),
                *(close() for close in self._closers),
                self.spreads.close(),
                self.token_keys.close(),
                self.index.close(),
            )
            if self._upkeep:
                await asyncio.wait([self._upkeep])
            if delete_inbox:
                with suppress(CalfkitError, TimeoutError):  # Then its lease runs out instead.
                    await asyncio.wait_for(self._delete_inbox(), _TIME_TO_TIDY)
        finally:
            await self.transport.close()

    def _check_open(self) -> None:
        if self._closed:
            raise ClientClosedError()

    async def _keep_up(self) -> None:
        trouble = ""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(RENEW_EVERY):
                    await self._loss.wait()
            self._loss.clear()
            try:
                await self._renew_lease()
                await self.inbox.check()
                await self.dispatcher.check()
                trouble = ""
            except Exception as error:
                if trouble != (trouble := type(error).__name__):
                    logger.warning("Cannot check the inbox, and will keep trying. %s", error)

    async def _renew_lease(self) -> None:
        if not self.settings.named_inbox:
            await self.leases.renew(self.inbox.topic)

    async def _delete_inbox(self) -> None:
        await self.transport.start()
        await self.transport.delete(self.inbox.topic)
        await self.leases.give_up(self.inbox.topic)
