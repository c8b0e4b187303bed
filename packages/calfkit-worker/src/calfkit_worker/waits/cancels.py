"""Brings a run's cancel to its frames, whether they wait or are in a step."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from calfkit_core.exceptions import TopicConfigError
from calfkit_worker.engine.states import Status
from calfkit_worker.services.control import RunControl
from calfkit_worker.waits.waker import Waker


@dataclass(eq=False)
class Interruption:
    """Cuts a step short at its deadline, or when its run is cancelled."""

    timeout: asyncio.Timeout
    cancelled: bool = field(default=False, init=False)


class Cancels:
    def __init__(self, waker: Waker, control: RunControl) -> None:
        self._waker = waker
        self._control = control
        self._steps: dict[str, list[Interruption]] = {}

    def is_cancelled(self, run: str) -> bool:
        row = self._control.cancellations.rows.get(run)
        return row is not None and not (row.erased or self._waker.node.only_observes)

    @contextmanager
    def interruptible(self, run: str, interruption: Interruption) -> Iterator[None]:
        self._steps.setdefault(run, []).append(interruption)
        try:
            yield
        finally:
            self._steps[run].remove(interruption)
            if not self._steps[run]:
                del self._steps[run]

    def on_row(self, run: str, row: object = None) -> None:
        if not self.is_cancelled(run):
            return
        for interruption in self._steps.get(run, ()):
            if not interruption.timeout.expired():
                interruption.cancelled = True
                interruption.timeout.reschedule(0)
        with suppress(TopicConfigError):  # It stays there, and fails the partition in its turn.
            self._waker.journal.backlog.take_run(run)
        frames = self._waker.journal.frames
        for frame in map(frames.get, frames.of_run(run)):
            if frame and frame.status is not Status.CANCELLING:
                self._waker.signal_soon(run, frame.call.frame_id, cancel=True)
        self.forget_if_ended(run)

    def forget_if_ended(self, run: str) -> None:
        if self.is_cancelled(run) and self._waker.journal.marks.has_ended(run):
            self._control.forget_cancel(run)

    def sweep(self) -> None:
        for run in list(self._control.cancellations.rows):
            self.on_row(run)
