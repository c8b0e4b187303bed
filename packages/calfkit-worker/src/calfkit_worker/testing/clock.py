"""A clock that runs as the real one does, and can be moved forward."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from math import inf

from calfkit_client.broker.clock import Clock, Timed

_QUIET_TURNS = 60
"""Of the event loop. No message takes as many to get from one write to the next."""
_POLL = 0.002
_MARGIN = 0.005
"""A timer fires a moment after it is due."""


class MovableClock(Clock):
    def __init__(self, now: Callable[[], float]) -> None:
        self._now = now
        self._ahead = 0.0
        self._timeouts: dict[asyncio.Timeout, Timed] = {}
        self._blocked: set[asyncio.Timeout] = set()
        self._quiet_turns = 0

    def now(self) -> float:
        return self._now() + self._ahead

    def stir(self) -> None:
        """Something has happened, of which more may come."""
        self._quiet_turns = 0

    @asynccontextmanager
    async def timeout(self, seconds: float | None, of: Timed) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(seconds) as timeout:
            self._timeouts[timeout] = of
            try:
                yield timeout
            finally:
                del self._timeouts[timeout]
                self._blocked.discard(timeout)
                if of == "work":
                    self.stir()

    async def advance(self, seconds: float, patience: float) -> None:
        """Go from one due time to the next, and let all that each sets off come to rest."""
        await self._settle(patience)
        end = self.now() + seconds
        while self.now() + (soonest := self._until_next()) <= end + _MARGIN:
            await self._jump(soonest)
            await self._settle(patience)
        await self._jump(end - self.now())
        await self._settle(patience)

    def _until_next(self) -> float:
        pending = [t for t, of in self._timeouts.items() if of != "routine" and not t.expired()]
        times = [timeout.when() or inf for timeout in pending]
        return min(times, default=inf) - asyncio.get_running_loop().time()

    async def _jump(self, seconds: float) -> None:
        if seconds > 0:
            self._ahead += seconds
            earlier = dict(self._timeouts)
            # Heartbeats go first, or whatever wakes would find every node offline.
            self._bring_forward([t for t, of in earlier.items() if of == "routine"], seconds)
            await self._until_quiet()
            self._bring_forward([t for t, of in earlier.items() if of != "routine"], seconds)

    def _bring_forward(self, timeouts: list[asyncio.Timeout], seconds: float) -> None:
        for timeout in timeouts:
            if timeout in self._timeouts and not timeout.expired() and (when := timeout.when()):
                timeout.reschedule(when - seconds)

    async def _settle(self, patience: float) -> None:
        # Polls are counted, and not seconds, so that a loaded machine gets longer.
        for _ in range(round(patience / _POLL)):
            await self._until_quiet()
            if not self._running():
                return
            await asyncio.sleep(_POLL)
        await self._until_quiet()
        self._blocked |= self._running()

    def _running(self) -> set[asyncio.Timeout]:
        return {t for t, of in self._timeouts.items() if of == "work"} - self._blocked

    async def _until_quiet(self) -> None:
        self.stir()
        while self._quiet_turns < _QUIET_TURNS:
            self._quiet_turns += 1
            await asyncio.sleep(0)
