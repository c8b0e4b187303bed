"""Fires the timers of a partition's frames, in the order in which they fall due."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from math import inf

from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.timers import timers_of
from calfkit_worker.services import control
from calfkit_worker.waits.waker import Waker

_AT_ONCE = 200


class Timers:
    def __init__(self, waker: Waker, expire_approval: Callable[[str], None]) -> None:
        self._waker = waker
        self._frames = waker.journal.frames
        self._expire_approval = expire_approval
        self._sleeps_until = inf
        self._is_overtaken = asyncio.Event()

    def review(self) -> None:
        """Some frame's due time may have changed."""
        if (first := self._frames.next_due()) and first[1] < self._sleeps_until:
            self._is_overtaken.set()

    async def run(self) -> None:
        while True:
            for _ in range(_AT_ONCE):
                frame_id, due = self._frames.next_due() or ("", inf)
                if due > self._waker.now() or not (frame := self._frames.get(frame_id)):
                    break
                self._fire(frame)
            await self._sleep_until(due)

    async def _sleep_until(self, due: float) -> None:
        self._sleeps_until = due
        self._is_overtaken.clear()
        # The wall clock may jump, as when a machine wakes, and the loop's own clock does not.
        seconds = min(max(due - self._waker.now(), 0) + 0.001, control.SWEEP_INTERVAL)
        with suppress(TimeoutError):
            async with asyncio.timeout(None if due == inf else seconds):
                await self._is_overtaken.wait()

    def _fire(self, frame: Frame) -> None:
        now, timers = self._waker.now(), timers_of(frame)
        due = [timer for timer in timers if timer.at <= now]
        for timer in due:
            if timer.approval_id:
                self._expire_approval(timer.approval_id)
        if frame.unsent or any(not timer.approval_id for timer in due):
            self._waker.signal_soon(frame.call.correlation_id, frame.call.frame_id)
        later = [timer.at for timer in timers if timer.at > now]
        if due or frame.unsent:
            later.append(now + control.SWEEP_INTERVAL)  # In case the signal is lost.
        self._frames.set_due(frame.call.frame_id, min(later, default=None))
