"""Telling the inbox of a live client from one that a killed client has left behind."""

import asyncio

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import Transport
from calfkit_core.exceptions import CalfkitError, ForbiddenTopicError, MissingTopicsError
from calfkit_core.formats.rows import Lease
from calfkit_core.formats.topics import EPHEMERAL_INBOX, INBOX_LEASES
from calfkit_core.logs import get_logger
from calfkit_core.polling import poll

logger = get_logger("client")

RENEW_EVERY = 5.0
SILENT_FOR = 600.0
_MISSED_RENEWALS = 3


class Leases:
    """A table with a row for each unnamed inbox. An inbox that has none is never removed."""

    def __init__(self, transport: Transport, topics: Topics) -> None:
        self._transport = transport
        self._topics = topics
        self._table: Table[Lease] = Table(transport, INBOX_LEASES, Lease)
        self._has_topic = False
        self._is_forbidden = False

    async def renew(self, inbox: str) -> None:
        await self._write(inbox, Lease(at=self._transport.now()))

    async def give_up(self, inbox: str) -> None:
        await self._write(inbox, None)

    async def remove_abandoned(self, silent_for: float = SILENT_FOR) -> list[str]:
        """Delete the inboxes whose clients are silent, and return their names."""
        await self._table.sync()
        silent = {
            inbox: lease
            for inbox, lease in self._table.rows.items()
            if inbox.startswith(EPHEMERAL_INBOX) and self._transport.now() - lease.at >= silent_for
        }
        if not silent:
            return []
        # A lease also looks old by a clock that is wrong, and when the broker has just come back.
        await asyncio.sleep(_MISSED_RENEWALS * RENEW_EVERY)
        await self._table.sync()
        abandoned = [inbox for inbox in silent if self._table.rows.get(inbox) == silent[inbox]]
        existing = await self._transport.describe(abandoned)
        for inbox in existing:
            await self._transport.delete(inbox)
        kept = await self._still_there(list(existing))
        for inbox in abandoned:
            if inbox not in kept:
                await self.give_up(inbox)
        if kept:
            raise ForbiddenTopicError(kept, "They could not be deleted. Grant Delete on them.")
        return list(existing)

    async def close(self) -> None:
        await self._table.close()

    async def _still_there(self, inboxes: list[str]) -> list[str]:
        def are_gone(found: object) -> bool:
            return not found

        return list(await poll(lambda: self._transport.describe(inboxes), are_gone, times=50))

    async def _write(self, inbox: str, lease: Lease | None) -> None:
        """Never fails a client, whose ACLs may not cover the table."""
        if self._is_forbidden:
            return
        try:
            if not self._has_topic:
                self._is_forbidden = bool((await self._topics.create([INBOX_LEASES])).unauthorized)
                self._has_topic = not self._is_forbidden
            if self._has_topic:
                await self._table.put(inbox, lease)
        except CalfkitError as error:
            logger.debug("Cannot write the lease of %r: %s", inbox, error)
            self._is_forbidden = isinstance(error, ForbiddenTopicError)
            self._has_topic &= not isinstance(error, MissingTopicsError)
