"""When a body that failed runs again, and when one may not run yet."""

from collections.abc import Callable
from math import inf

from calfkit_core.faults import ErrorReport, render_fault_for_model
from calfkit_core.ids import derive_id
from calfkit_core.retry import Retry, delay_after
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.entries import Retrying
from calfkit_worker.engine.frame import Frame

_PROBE_PATIENCE = 10.0
_LONGEST_PAUSE = 10.0
_REASON_CHARS = 200
_HELD_BACK = "The provider is turning requests away, so this one waits for it."


class Throttle:
    """Holds back a node's steps once one was turned away, but for one probe at a time.

    So a backlog does not stampede a provider. `listeners` hear of each change.
    """

    def __init__(self, slots: int) -> None:
        self.slots = slots
        self.listeners: list[Callable[[], None]] = []
        self.passed_at = -inf
        self._failures = 0
        self._failed_at = -inf
        self._until = -inf
        self._probe: str | None = None

    def holds_until(self, frame_id: str, now: float) -> float | None:
        """Return `None` if the frame may go on, which can make it the probe."""
        if not self._failures or frame_id == self._probe:
            return None
        if now < self._until:
            return self._until
        self._probe, self._until = frame_id, now + _PROBE_PATIENCE
        return None

    @property
    def is_probing(self) -> bool:
        return self._probe is not None

    def suspect(self) -> None:
        """An earlier owner was turned away, so begin with a probe."""
        self._failures = self._failures or 1

    def turned_away(self, policy: Retry, began: float, now: float, asked: float) -> None:
        if began >= self._failed_at:  # Requests that were in flight together count once.
            self._failures, self._failed_at, self._probe = self._failures + 1, now, None
            self._until = now + min(delay_after(policy, self._failures), _LONGEST_PAUSE)
        self._until = max(self._until, now + asked)
        self._tell()

    def passed(self, began: float) -> None:
        self.passed_at = max(self.passed_at, began)
        if self._failures and began >= self._failed_at:
            self._failures, self._until, self._probe = 0, -inf, None
            self._tell()

    def _tell(self) -> None:
        for listener in self.listeners:
            listener()


class Try:
    """One try of a frame's body."""

    def __init__(
        self, node: Node, frame: Frame, throttle: Throttle, now: Callable[[], float]
    ) -> None:
        self._node = node
        self._frame = frame
        self._throttle = throttle
        self._now = now
        self._began = now()
        self._failures = frame.retry.attempt if frame.retry else 0
        self._queued_for = _time_queued(frame.retry, throttle, self._began)

    def held_back(self) -> Retrying | None:
        policy, now, throttle = self._node.retry, self._now(), self._throttle
        if policy is None or now >= (last := self._last_try(policy, now)):
            return None
        if (until := throttle.holds_until(self._frame.call.frame_id, now)) is None:
            return None
        return Retrying(
            attempt=self._failures,
            since=now,
            due=now if throttle.is_probing else min(until, last),
            last_try=None if last == inf else last,
            reason=_HELD_BACK,
            throttled=True,
        )

    def succeeded(self) -> None:
        self._throttle.passed(self._began)

    def failed(self, error: BaseException) -> Retrying | None:
        """Return the wait before the next try, unless the failure is to stand."""
        node, now, failures = self._node, self._now(), self._failures + 1
        if (policy := node.retry) is None:
            return None
        report = node.report_of(error)
        may_pass, asked = node.may_pass(error, report), _retry_after(report)
        if throttled := may_pass and node.is_throttled(report):
            self._throttle.turned_away(policy, self._began, now, asked)
        else:
            self._throttle.passed(self._began)
        last = self._last_try(policy, now)
        if not may_pass or failures >= (policy.attempts or inf) or now + asked >= last:
            return None
        # From the frame's id, so that frames spread out and a replay needs no dice.
        jitter = int(derive_id(self._frame.call.frame_id, failures)[:4], 16) / 0x10000
        delay = max(delay_after(policy, failures) * (1 - jitter / 2), asked)
        return Retrying(
            attempt=failures,
            since=now,
            due=min(now + delay, last),
            last_try=None if last == inf else last,
            reason=render_fault_for_model(report)[:_REASON_CHARS],
            throttled=throttled or None,
        )

    def _last_try(self, policy: Retry, now: float) -> float:
        if earlier := self._frame.retry:
            return (earlier.last_try or inf) + self._queued_for
        return now + (policy.give_up_after or inf)


def _time_queued(wait: Retrying | None, throttle: Throttle, now: float) -> float:
    """The time behind others that were being served, which is no reason to give up."""
    if wait is None:
        return 0
    since = wait.since if wait.reason == _HELD_BACK else wait.due
    return now - since if throttle.passed_at > since else 0


def _retry_after(report: ErrorReport) -> float:
    asked = report.details.get("retry_after")
    return max(asked, 0) if isinstance(asked, int | float) else 0
