"""When a frame must be woken. Like its outputs, this follows from the frame alone."""

from typing import NamedTuple

from calfkit_worker.engine.frame import Frame


class Timer(NamedTuple):
    at: float
    approval_id: str | None = None
    """The approval that expires then. Without one, the frame is to be told the time."""
    is_retry: bool = False
    """It may be put off while the node is throttled."""


def timers_of(frame: Frame) -> list[Timer]:
    if frame.has_ended:
        return [Timer(frame.kept_until)] if frame.kept_until else []
    wakes = frame.sleep and frame.sleep.until
    times = {frame.waits_until, wakes, *map(frame.timeout_of, frame.sent)}
    timers = [Timer(at) for at in times if at]
    if retry := frame.retry:
        timers += [Timer(retry.due, is_retry=True), *map(Timer, filter(None, [retry.last_try]))]
    timers += [Timer(p.expires, p.request.id) for p in frame.parked.values() if p.expires]
    return timers
