"""Every event on an inbox, for whoever keeps up."""

from typing import Self

from calfkit_client.inbox.broadcast import Broadcast, Subscription
from calfkit_client.loops import Connections
from calfkit_client.runs.results import terminal_of
from calfkit_core.formats.run_events import ProgressEvent, RunEvent
from calfkit_core.formats.wire import EventMessage


class EventStream:
    """The events of all runs that report to this client's inbox, from the moment it is entered.

    When the reader falls behind, the oldest events are dropped and counted in `dropped`.
    """

    def __init__(self, connections: Connections, size: int, terminal_only: bool) -> None:
        self._connections = connections
        self._subscription = Subscription(size, terminal_only)
        self._broadcast: Broadcast | None = None

    @property
    def dropped(self) -> int:
        return self._subscription.dropped

    async def __aenter__(self) -> Self:
        if not (self._broadcast or self._subscription.is_closed):
            connection = self._connections.current()
            await connection.open_inbox()
            connection.inbox.check_readable()
            self._broadcast = connection.inbox.broadcast
            self._broadcast.subscriptions.add(self._subscription)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._broadcast:
            self._broadcast.subscriptions.discard(self._subscription)
        self._subscription.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> RunEvent | ProgressEvent:
        await self.__aenter__()
        if (message := await self._subscription.take()) is None:
            raise StopAsyncIteration
        return message.event if isinstance(message, EventMessage) else terminal_of(message)
