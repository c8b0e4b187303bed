"""Fires the timers of a partition's frames, in the order in which they fall due."""

import asyncio
from collections.abc import Callable
from math import inf

from calfkit_worker.engine.frame import THROTTLED, Frame
from calfkit_worker.engine.states import Wait
from calfkit_worker.engine.timers import timers_of
from calfkit_worker.services import control
from calfkit_worker.steps.retries import Throttle
from calfkit_worker.waits.waker import Waker

_AT_ONCE = 200


class Timers:
    def __init__(
        self, waker: Waker, throttle: Throttle, expire_approval: Callable[[str], None]
    ) -> None:
        self._waker = waker
        self._frames = waker.journal.frames
        self._throttle = throttle
        self._expire_approval = expire_approval
        self._sleeps_until = inf
        self._is_overtaken = asyncio.Event()
        self._woken: dict[str, float] = {}
        """The retries that have yet to take their step, each with when to signal it again."""

    def review(self, frame: Frame | None = None) -> None:
        """The due time of this frame, or of any, may have changed."""
        if (
            frame is None
            or self._woken.pop(frame.call.frame_id, None) is not None
            or any(timer.at < self._sleeps_until for timer in timers_of(frame))
        ):
            self._is_overtaken.set()

    def review_restored(self) -> None:
        """Frames have been replayed, and some may be waiting for a busy provider."""
        if self._frames.waiting_for(Wait.TIME, THROTTLED):
            self._throttle.suspect()
        self.review()

    async def run(self) -> None:
        self.review_restored()
        self._throttle.listeners.append(self.review)
        try:
            while True:
                await self._sleep_until(min(self._fire_due(), self._fire_retries()))
        finally:
            self._throttle.listeners.remove(self.review)

    def _fire_due(self) -> float:
        """Fire some, and return when to look again."""
        for _ in range(_AT_ONCE):
            frame_id, due = self._frames.next_due("due")
            if due > self._waker.now() or not (frame := self._frames.get(frame_id)):
                break
            self._fire(frame)
        return due

    def _fire_retries(self) -> float:
        for _ in range(_AT_ONCE):
            (frame_id, due), now = self._frames.next_due("retry"), self._waker.now()
            if due > now:
                break
            # No more than can run, or each pause would journal the whole backlog's wait again.
            if len(self._woken) >= self._throttle.slots:
                oldest, again_at = next(iter(self._woken.items()))
                if again_at > now:
                    return again_at
                del self._woken[oldest]
            if until := self._throttle.holds_until(frame_id, now):
                return until
            self._woken[frame_id] = now + control.SWEEP_INTERVAL
            self._frames.set_due(frame_id, "retry", self._woken[frame_id])
            if frame := self._frames.get(frame_id):
                self._waker.signal_soon(frame.call.correlation_id, frame_id)
        return due

    async def _sleep_until(self, due: float) -> None:
        self._sleeps_until = due
        self._is_overtaken.clear()
        await self._waker.sleep_until(due, self._is_overtaken)

    def _fire(self, frame: Frame) -> None:
        now, timers = self._waker.now(), [t for t in timers_of(frame) if not t.is_retry]
        due = [timer for timer in timers if timer.at <= now]
        for timer in due:
            if timer.approval_id and not frame.unsent:  # Its request must be listed first.
                self._expire_approval(timer.approval_id)
        if frame.unsent or any(not timer.approval_id for timer in due):
            self._waker.signal_soon(frame.call.correlation_id, frame.call.frame_id)
        later = [timer.at for timer in timers if timer.at > now]
        if due or frame.unsent:
            later.append(now + control.SWEEP_INTERVAL)  # In case the signal is lost.
        self._frames.set_due(frame.call.frame_id, "due", min(later, default=None))
