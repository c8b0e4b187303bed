"""When a frame must be woken. Like its outputs, this follows from the frame alone."""

from typing import NamedTuple

from calfkit_worker.engine.frame import Frame


class Timer(NamedTuple):
    at: float
    approval_id: str | None = None
    """The approval that expires then. Without one, the frame is to be told the time."""


def timers_of(frame: Frame) -> list[Timer]:
    if frame.has_ended:
        return []
    times = {frame.waits_until, *(terms.deadline for terms in frame.sent.values())}
    timers = [Timer(at) for at in times if at]
    timers += [Timer(p.expires, p.request.id) for p in frame.parked.values() if p.expires]
    return timers
