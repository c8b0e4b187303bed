"""What an inbox tells those who watch every run."""

import asyncio
from collections import deque
from weakref import WeakSet

from calfkit_core.formats.wire import EventMessage, ReplyMessage, WireMessage

_REMEMBERED_REPLIES = 4096


class Subscription:
    """The newest messages that one watcher has yet to take."""

    def __init__(self, size: int, terminal_only: bool) -> None:
        self.dropped = 0
        self.is_closed = False
        self._terminal_only = terminal_only
        self._buffer: deque[EventMessage | ReplyMessage] = deque(maxlen=size)
        self._changed = asyncio.Event()

    def offer(self, message: EventMessage | ReplyMessage) -> None:
        if not self._terminal_only or isinstance(message, ReplyMessage):
            self.dropped += len(self._buffer) == self._buffer.maxlen
            self._buffer.append(message)
            self._changed.set()

    async def take(self) -> EventMessage | ReplyMessage | None:
        """Wait for the next message. There is none once it is closed and empty."""
        while not (self._buffer or self.is_closed):
            self._changed.clear()
            await self._changed.wait()
        return self._buffer.popleft() if self._buffer else None

    def close(self) -> None:
        self.is_closed = True
        self._changed.set()


class Broadcast:
    """Gives each subscription every step, and each ending once."""

    def __init__(self) -> None:
        self.subscriptions: WeakSet[Subscription] = WeakSet()
        self._endings: dict[tuple[str | None, ...], None] = {}

    def offer(self, message: WireMessage) -> None:
        if isinstance(message, EventMessage) or (
            isinstance(message, ReplyMessage) and self._is_news(message)
        ):
            for subscription in self.subscriptions:
                subscription.offer(message)

    def close(self) -> None:
        for subscription in self.subscriptions:
            subscription.close()

    def _is_news(self, reply: ReplyMessage) -> bool:
        """A worker that restarts may send a reply again. Agents that share a topic each reply."""
        ending = reply.correlation_id, reply.start_id, reply.call_id, reply.emitter_node_id
        if ending in self._endings:
            return False
        self._endings[ending] = None
        if len(self._endings) > _REMEMBERED_REPLIES:
            del self._endings[next(iter(self._endings))]
        return True
