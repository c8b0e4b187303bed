"""Who runs next: in order within a run, and up to `max_workers` runs at once."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager, suppress
from typing import Generic, TypeVar

from calfkit_worker.tasks import Tasks

_Job = TypeVar("_Job")
_LONGEST_QUARANTINE = 30.0


class RunQueues(Generic[_Job]):
    """One queue for each key that has work. A slow job holds up only its own."""

    def __init__(self, handle: Callable[[_Job], Awaitable[None]], tasks: Tasks) -> None:
        self._handle = handle
        self._tasks = tasks
        self._queues: dict[Hashable, deque[_Job]] = {}

    def submit(self, key: Hashable, job: _Job) -> None:
        if key in self._queues:
            self._queues[key].append(job)
        else:
            self._queues[key] = deque([job])
            self._tasks.start(self._work(key))

    async def _work(self, key: Hashable) -> None:
        queue = self._queues[key]
        while queue:
            await self._handle(queue.popleft())
        del self._queues[key]


class Pool:
    """A number of slots. Urgent waiters go first, so that runs end before more begin."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._taken = 0
        self._paused = False
        self._waiters: tuple[deque[asyncio.Future[None]], ...] = deque(), deque()
        self._idle = asyncio.Event()
        self._idle.set()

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
        if not self._taken:
            self._idle.set()

    def _grant(self) -> None:
        for queue in self._waiters:
            while queue and self._taken < self._size and not self._paused:
                if not (waiter := queue.popleft()).cancelled():
                    self._taken += 1
                    self._idle.clear()
                    waiter.set_result(None)


class Quarantine:
    """Gives a step's last attempt the process to itself, so that a crash can be laid at its door.

    Last attempts never overlap. Other steps are waited for, and held off, only for so long.
    """

    def __init__(self) -> None:
        self.running = Pool(2**62)
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._turn:
            self.running.pause()
            try:
                await self.running.until_idle(_LONGEST_QUARANTINE)
                loop = asyncio.get_running_loop()
                reopen = loop.call_later(_LONGEST_QUARANTINE, self.running.resume)
                try:
                    yield
                finally:
                    reopen.cancel()
            finally:
                self.running.resume()
