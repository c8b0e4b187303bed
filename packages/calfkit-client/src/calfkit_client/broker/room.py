"""Keeps large messages from filling a process's memory."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from calfkit_core.limits import MAX_ENCODED_BYTES


class Room:
    """Bounds the bytes of the large messages that are held at once. They get it in turn."""

    def __init__(self) -> None:
        self._free = MAX_ENCODED_BYTES
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()

    def has(self, size: int) -> bool:
        return not self._waiting and size <= self._free

    @asynccontextmanager
    async def taken(self, size: int) -> AsyncIterator[None]:
        size, granted = min(size, MAX_ENCODED_BYTES), asyncio.get_running_loop().create_future()
        self._waiting.append((size, granted))
        self._grant()
        try:
            await granted
            yield
        finally:
            if granted.done() and not granted.cancelled():
                self._free += size
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            size, granted = self._waiting[0]
            if not granted.cancelled():
                if size > self._free:
                    return
                self._free -= size
                granted.set_result(None)
            self._waiting.popleft()
