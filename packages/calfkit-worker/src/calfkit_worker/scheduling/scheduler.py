"""Who runs next: in order within a frame and a run, and up to `max_workers` steps at once."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from calfkit_core import limits


class KeyedLocks:
    """A lock for each key that is in use. Waiters get it in the order in which they came."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, asyncio.Lock] = {}
        self._users: Counter[Hashable] = Counter()

    def is_taken(self, key: Hashable) -> bool:
        return key in self._locks

    @asynccontextmanager
    async def of(self, key: Hashable) -> AsyncIterator[None]:
        self._users[key] += 1
        try:
            async with self._locks.setdefault(key, asyncio.Lock()):
                yield
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key], self._locks[key]


class Pool:
    """A number of slots. Urgent waiters go first, so that runs end before more begin."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = 0
        self._finishing = 0
        self._paused = False
        self._waiters: tuple[deque[asyncio.Future[None]], ...] = deque(), deque()
        self._idle = asyncio.Event()
        self._idle.set()

    @property
    def has_free_slot(self) -> bool:
        return self._taken < self._size

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._grant()

    async def until_idle(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._idle.wait()

    async def acquire(self, *, urgent: bool) -> None:
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[0 if urgent else 1].append(waiter)
        self._grant()
        try:
            await waiter
        except asyncio.CancelledError:
            if not waiter.cancelled():
                self.release()
            raise

    def release(self) -> None:
        self._taken -= 1
        self._grant()

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Keep the pool from counting as idle, for work that goes on after its slot is free."""
        self._finishing += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._finishing -= 1
            self._grant()

    def _grant(self) -> None:
        for queue in self._waiters:
            while queue and self._taken < self._size and not self._paused:
                if not (waiter := queue.popleft()).cancelled():
                    self._taken += 1
                    self._idle.clear()
                    waiter.set_result(None)
        if not (self._taken or self._finishing):
            self._idle.set()


class FrameCount:
    """How many frames one node has open in one worker."""

    def __init__(self) -> None:
        self._count = 0
        self._has_fallen = asyncio.Event()

    @property
    def is_full(self) -> bool:
        return self._count >= limits.MAX_OPEN_FRAMES

    def add(self, change: int) -> None:
        self._count += change
        if change < 0:
            self._has_fallen.set()

    @asynccontextmanager
    async def room_for_one(self) -> AsyncIterator[None]:
        while self.is_full:
            self._has_fallen.clear()
            await self._has_fallen.wait()
        self.add(1)
        try:
            yield
        finally:
            self.add(-1)
