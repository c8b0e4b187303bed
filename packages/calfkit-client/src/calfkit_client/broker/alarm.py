"""A callback whose time is moved far more often than it comes."""

import asyncio
from collections.abc import Callable
from math import inf


class Alarm:
    """To put it off or clear it costs no timer: one that fires too early is set again."""

    def __init__(self, ring: Callable[[], None]) -> None:
        self._ring = ring
        self._loop = asyncio.get_running_loop()
        self._at = self._fires_at = inf
        self._timer: asyncio.TimerHandle | None = None

    @property
    def is_set(self) -> bool:
        return self._at < inf

    def set(self, seconds: float) -> None:
        self._at = self._loop.time() + seconds
        if self._at < self._fires_at:
            self._start_timer()

    def bring_forward(self, seconds: float) -> None:
        """Ring within this time."""
        self.set(min(seconds, self._at - self._loop.time()))

    def clear(self) -> None:
        self._at = inf

    def close(self) -> None:
        """A timer would keep the callback's owner in memory."""
        self.clear()
        self._start_timer()

    def _start_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._fires_at = self._at
        self._timer = self._loop.call_at(self._at, self._fire) if self.is_set else None

    def _fire(self) -> None:
        if self._at <= self._fires_at:
            self.clear()
            self._ring()
        self._start_timer()
