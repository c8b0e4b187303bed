"""A client may be used in one event loop after another, or in several threads' loops at once."""

import asyncio
import os
import threading
from contextlib import suppress
from dataclasses import replace

from calfkit_client.broker.transport import Transport
from calfkit_client.connection import Connection, Settings, new_inbox
from calfkit_core.exceptions import ClientClosedError


class Connections:
    """Gives each event loop a connection of its own, which ends with it. They share the inbox."""

    def __init__(self, broker: Transport, settings: Settings) -> None:
        self._closed = False
        self._siblings: dict[str, Connections] = {}
        self._begin(broker, settings)

    def _begin(self, broker: Transport, settings: Settings) -> None:
        self._process = os.getpid()
        self._latest = Connection(broker, settings)
        self._is_latest_free = True
        self._open: dict[asyncio.AbstractEventLoop, tuple[Connection, asyncio.Task[None]]] = {}
        self._has_used_inbox = False
        self._lock = threading.Lock()

    @property
    def latest(self) -> Connection:
        """A connection to read the settings of, with or without a loop."""
        self._notice_fork()
        return self._latest

    def current(self) -> Connection:
        """Return the running loop's connection. Once they are closed, one that says so."""
        self._notice_fork()
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            return self._latest
        if found := self._open.get(loop):
            return found[0]
        with self._lock:
            if self._closed:
                return self._latest
            for ended in [other for other in self._open if other.is_closed()]:
                self._forget(ended)
            connection = self._take()
            self._open[loop] = connection, loop.create_task(self._close_with(loop, connection))
            return connection

    def sibling(self, inbox: str) -> "Connections":
        """Return connections like these, but with another inbox. They close with these."""
        if self._closed:
            raise ClientClosedError()
        if inbox not in self._siblings:
            settings = replace(self.latest.settings, named_inbox=inbox)
            self._siblings[inbox] = Connections(self.latest.broker.fork(), settings)
        return self._siblings[inbox]

    async def close(self) -> None:
        for sibling in self._siblings.values():
            await sibling.close()
        loop = asyncio.get_running_loop()
        self._notice_fork()
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._latest = self._open[loop][0] if loop in self._open else self._take()
            keepers = {each: keeper for each, (_, keeper) in self._open.items()}
            for each in keepers:
                self._forget(each)
        is_its_own = self._has_used_inbox and not self._latest.settings.named_inbox
        try:
            await self._latest.close(delete_inbox=is_its_own)
        finally:
            for each, keeper in keepers.items():
                with suppress(RuntimeError):  # That loop is closed.
                    each.call_soon_threadsafe(keeper.cancel)
        if loop in keepers:
            await asyncio.wait([keepers[loop]])

    def _notice_fork(self) -> None:
        """Forked processes must not share an inbox that the first of them to close deletes."""
        if self._process != os.getpid() and not self._closed:
            settings = replace(self._latest.settings, own_inbox=new_inbox())
            self._begin(self._latest.broker.fork(), settings)

    def _take(self) -> Connection:
        if not self._is_latest_free:
            self._latest = Connection(self._latest.broker.fork(), self._latest.settings)
        self._is_latest_free = False
        return self._latest

    def _forget(self, loop: asyncio.AbstractEventLoop) -> None:
        if found := self._open.pop(loop, None):
            self._has_used_inbox |= found[0].has_used_inbox

    async def _close_with(self, loop: asyncio.AbstractEventLoop, connection: Connection) -> None:
        try:
            await loop.create_future()  # `asyncio.run` cancels every task as it ends.
        except asyncio.CancelledError:
            with self._lock:
                self._forget(loop)
            await connection.close()
            raise
