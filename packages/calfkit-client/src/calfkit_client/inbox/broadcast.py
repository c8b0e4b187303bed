"""What an inbox tells those who watch every run."""

import asyncio
from collections import deque
from weakref import WeakSet

from calfkit_core.formats.wire import KEEPER, EventMessage, ReplyMessage, WireMessage
from calfkit_core.limits import MAX_ENCODED_BYTES

_REMEMBERED_REPLIES = 4096


class Subscription:
    """The newest messages that one watcher has yet to take."""

    def __init__(self, size: int, terminal_only: bool) -> None:
        self.dropped = 0
        self.is_closed = False
        self._terminal_only = terminal_only
        self._buffer: deque[tuple[EventMessage | ReplyMessage, int]] = deque()
        self._size = size
        self._bytes = 0
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    def offer(self, message: EventMessage | ReplyMessage, size: int) -> None:
        if not self._terminal_only or isinstance(message, ReplyMessage):
            self._bytes += size
            while self._buffer and (
                len(self._buffer) >= self._size or self._bytes > MAX_ENCODED_BYTES
            ):
                self.dropped += 1
                self._pop()
            self._buffer.append((message, size))
            self._changed.set()

    async def take(self) -> EventMessage | ReplyMessage | None:
        """Wait for the next message. There is none once it is closed and empty."""
        while not (self._buffer or self.is_closed):
            self._changed.clear()
            await self._changed.wait()
        if self._error and not self._buffer:
            raise self._error
        return self._pop() if self._buffer else None

    def close(self, error: Exception | None = None) -> None:
        self.is_closed, self._error = True, self._error or error
        self._changed.set()

    def _pop(self) -> EventMessage | ReplyMessage:
        message, size = self._buffer.popleft()
        self._bytes -= size
        return message


class Broadcast:
    """Gives each subscription every step, and each ending once."""

    def __init__(self) -> None:
        self.subscriptions: WeakSet[Subscription] = WeakSet()
        self._endings: dict[tuple[str | None, ...], None] = {}

    def offer(self, message: WireMessage, size: int = 0) -> None:
        if isinstance(message, EventMessage) or (
            isinstance(message, ReplyMessage)
            and message.emitter_node_kind != KEEPER
            and self._is_news(message)
        ):
            for subscription in self.subscriptions:
                subscription.offer(message, size)

    def close(self, error: Exception | None = None) -> None:
        for subscription in self.subscriptions:
            subscription.close(error)

    def _is_news(self, reply: ReplyMessage) -> bool:
        """A worker that restarts may send a reply again. Agents that share a topic each reply."""
        ending = reply.correlation_id, reply.start_id, reply.call_id, reply.emitter_node_id
        if ending in self._endings:
            return False
        self._endings[ending] = None
        if len(self._endings) > _REMEMBERED_REPLIES:
            del self._endings[next(iter(self._endings))]
        return True
