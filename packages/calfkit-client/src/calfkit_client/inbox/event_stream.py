"""Every event on an inbox, for whoever keeps up."""

import asyncio
from collections import deque
from typing import TYPE_CHECKING, Self

from calfkit_core.formats.run_events import ProgressEvent, RunCompleted, RunEvent, RunFailed

if TYPE_CHECKING:
    from calfkit_client.inbox.reader import Inbox


class EventStream:
    """The events of all runs that report to this client's inbox, from the moment it is entered.

    When the reader falls behind, the oldest events are dropped and counted in `dropped`.
    """

    def __init__(self, inbox: "Inbox", size: int, terminal_only: bool) -> None:
        self.dropped = 0
        self._inbox = inbox
        self._terminal_only = terminal_only
        self._buffer: deque[RunEvent | ProgressEvent] = deque(maxlen=size)
        self._changed = asyncio.Event()
        self._closed = False

    async def __aenter__(self) -> Self:
        if self not in self._inbox.streams:
            await self._inbox.open()
            self._inbox.streams.add(self)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RunEvent | ProgressEvent:
        while not self._buffer:
            if self._closed:
                raise StopAsyncIteration
            await self.__aenter__()
            self._changed.clear()
            await self._changed.wait()
        return self._buffer.popleft()

    def _offer(self, event: RunEvent | ProgressEvent) -> None:
        if not self._terminal_only or isinstance(event, RunCompleted | RunFailed):
            self.dropped += len(self._buffer) == self._buffer.maxlen
            self._buffer.append(event)
            self._changed.set()

    def _close(self) -> None:
        self._inbox.streams.discard(self)
        self._closed = True
        self._changed.set()
