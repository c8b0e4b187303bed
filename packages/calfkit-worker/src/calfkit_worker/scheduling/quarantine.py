"""Finds out which step harms its process, by killing it or by blocking its event loop."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from calfkit_core.logs import get_logger
from calfkit_worker.scheduling.scheduler import Pool

logger = get_logger("worker")

_LONGEST_QUARANTINE = 30.0
_CROWD = 4
_SLOW_AFTER = 0.5
_TICK = 0.5
_BLOCKED_AFTER = 3.0


class Quarantine:
    """Gives a step's last attempt the process to itself, so that a crash is known to be its own.

    Last attempts never overlap. Other steps are waited for, and held off, only for so long.
    """

    def __init__(self) -> None:
        self.stalls = StallWatch()
        self._running = Pool(2**62)
        self._lock = asyncio.Lock()
        self._suspects = 0
        self._sharing = 0

    @asynccontextmanager
    async def among_others(self) -> AsyncIterator[None]:
        await self._running.acquire(urgent=False)
        try:
            yield
        finally:
            self._running.release()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        async with self._lock, self._others_held_off():
            yield

    @asynccontextmanager
    async def alone_unless_slow(
        self, forgive: Callable[[], Awaitable[None]]
    ) -> AsyncIterator[None]:
        """A crowd of slow steps runs together after all, and that try is counted against none.

        Otherwise two kills from outside would make a whole backlog run one at a time.
        """

        async def share(after: float = 0) -> None:
            await asyncio.sleep(after)
            if not after or self._suspects + 1 >= _CROWD:
                await forgive()
                held.enter_context(self._shared())
                await isolation.aclose()

        async with AsyncExitStack() as held:
            isolation = await held.enter_async_context(AsyncExitStack())
            self._suspects += 1
            try:
                await isolation.enter_async_context(self._lock)
            finally:
                self._suspects -= 1
            if self._sharing:
                await share()
            else:
                await isolation.enter_async_context(self._others_held_off())
                held.callback(asyncio.create_task(share(after=_SLOW_AFTER)).cancel)
            yield

    @asynccontextmanager
    async def _others_held_off(self) -> AsyncIterator[None]:
        self._running.pause()
        try:
            await self._running.until_idle(_LONGEST_QUARANTINE)
            reopen = asyncio.get_running_loop().call_later(
                _LONGEST_QUARANTINE, self._running.resume
            )
            try:
                yield
            finally:
                reopen.cancel()
        finally:
            self._running.resume()

    @contextmanager
    def _shared(self) -> Iterator[None]:
        self._sharing += 1
        try:
            with self._running.finishing():
                yield
        finally:
            self._sharing -= 1


class StallWatch:
    """A blocked loop sends no heartbeats, so to the other replicas it looks like a death."""

    def __init__(self) -> None:
        self._running: Counter[str] = Counter()
        self._tick: asyncio.TimerHandle | None = None
        self._seen_at = 0.0

    @contextmanager
    def during_step(self, node: str) -> Iterator[None]:
        if not self._running:
            self._seen_at = asyncio.get_running_loop().time()
        self._running[node] += 1
        if self._tick is None:
            self._on_tick()
        try:
            yield
        finally:
            self._look()
            self._running -= Counter([node])

    def _on_tick(self) -> None:
        self._tick = None
        if self._running:
            self._look()
            self._tick = asyncio.get_running_loop().call_later(_TICK, self._on_tick)

    def _look(self) -> None:
        now = asyncio.get_running_loop().time()
        blocked_for, self._seen_at = now - self._seen_at, now
        if blocked_for > _BLOCKED_AFTER:
            logger.warning(
                "The event loop was blocked for %.0f s, during a step of %s. Past the session "
                "timeout, the worker counts as dead. Put blocking code in a plain `def`, which "
                "runs in a thread.",
                blocked_for,
                " or ".join(map(repr, self._running)),
            )
