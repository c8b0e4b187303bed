"""Wakes a partition's waiting frames for cancels, deadlines and people's decisions.

Each becomes a signal on the node's own return topic. So it takes its turn among the replies, and
a timeout that fell due while the worker was down does not beat an answer that came in time.
Nothing here is stored: it all follows from the frames and the tables.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from calfkit_core.events import Allow, Deny
from calfkit_core.formats.rows import ApprovalRow, Cancellation, DecisionRow
from calfkit_core.formats.wire import Address, SignalMessage
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.outputs import approval_row
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.services.control import SWEEP_INTERVAL
from calfkit_worker.store.journal import Journal
from calfkit_worker.tasks import Tasks

_TOO_LATE = Deny("Nobody approved it in time.")


@dataclass(slots=True)
class _Watch:
    timer: asyncio.TimerHandle | None = None
    raised: tuple[object, ...] = ()
    """What was signalled already, since the last sweep."""

    def is_new(self, cause: object) -> bool:
        if cause in self.raised:
            return False
        self.raised += (cause,)
        return True


@dataclass(eq=False)
class Interruption:
    """Cuts a step short at its deadline, or when its run is cancelled."""

    timeout: asyncio.Timeout
    cancelled: bool = field(default=False, init=False)


class Timers:
    def __init__(self, site: HostedNode, partition: int, journal: Journal, tasks: Tasks) -> None:
        self._site = site
        self._partition = partition
        self._journal = journal
        self._tasks = tasks
        self._control = site.services.control
        self._now = site.services.transport.now
        self._address = Address(topic=site.node.topics.returns, partition=partition)
        self._watches: dict[str, dict[str, _Watch]] = {}
        """By correlation id, and then by frame id."""
        self._steps: dict[str, list[Interruption]] = {}
        self._asking: dict[str, asyncio.Event] = {}

    def open(self) -> None:
        self._control.cancellations.listeners.append(self._on_cancellation)
        self._control.approvals.listeners.append(self._on_approval)
        self._tasks.start(self._sweep())

    def close(self) -> None:
        self._control.cancellations.listeners.remove(self._on_cancellation)
        self._control.approvals.listeners.remove(self._on_approval)
        for watches in self._watches.values():
            for watch in watches.values():
                if watch.timer:
                    watch.timer.cancel()

    def is_cancelled(self, correlation_id: str) -> bool:
        observer = self._site.node.only_observes  # It is told of cancelled runs too.
        return correlation_id in self._control.cancellations.rows and not observer

    @contextmanager
    def interruptible(self, run: str, interruption: Interruption) -> Iterator[None]:
        self._steps.setdefault(run, []).append(interruption)
        try:
            yield
        finally:
            self._steps[run].remove(interruption)
            if not self._steps[run]:
                del self._steps[run]

    def watch(self, frame: Frame) -> None:
        """Raise whatever is due for this frame, and set its timer for what is not yet."""
        run, frame_id = frame.call.correlation_id, frame.call.frame_id
        watch = self._watch_of(frame)
        if watch.timer:
            watch.timer.cancel()
        if frame_id not in self._journal.frames:
            del self._watches[run][frame_id]
            if not self._watches[run]:
                del self._watches[run]
            self._forget_if_ended(run)
            return
        now, later = self._now(), []
        if self.is_cancelled(run) and not frame.cancelled_at and watch.is_new("cancel"):
            self._signal(frame, cancel=True)
        if (wakes_at := frame.wakes_at()) and wakes_at > now:
            later.append(wakes_at)
        elif wakes_at and watch.is_new(wakes_at):
            self._signal(frame)
        for parked in frame.parked.values():
            approval_id = parked.request.id
            if decision := self._control.approvals.decision(approval_id):
                if watch.is_new(approval_id):
                    self._signal(frame, approval_id=approval_id, decision=decision)
            elif parked.expires and parked.expires > now:
                later.append(parked.expires)
            elif parked.expires and watch.is_new((approval_id, "expired")):
                self._tasks.start(self._time_out(approval_id))
        if later:
            delay = min(later) - now + 0.001
            watch.timer = asyncio.get_running_loop().call_later(delay, self.watch, frame)

    async def decision(self, row: ApprovalRow, on_listed: Callable[[], None]) -> Allow | Deny:
        """List a request and wait for its decision, for a step that cannot be parked."""
        approvals, approval_id = self._control.approvals, row.request.id
        decided = self._asking[approval_id] = asyncio.Event()
        try:
            await self._control.put(approvals, approval_id, row)
            on_listed()
            try:
                async with asyncio.timeout(row.expires and row.expires - self._now()):
                    await decided.wait()
            except TimeoutError:
                await self._time_out(approval_id)
            decision = approvals.decision(approval_id)
            return decision.verdict if decision else _TOO_LATE
        finally:
            del self._asking[approval_id]
            self._control.withdraw_soon(approval_id)

    def _watch_of(self, frame: Frame) -> _Watch:
        watches = self._watches.setdefault(frame.call.correlation_id, {})
        return watches.setdefault(frame.call.frame_id, _Watch())

    def _signal(self, frame: Frame, **fields: Any) -> None:
        call = frame.call
        signal = SignalMessage(
            correlation_id=call.correlation_id, frame_id=call.frame_id, at=self._now(), **fields
        )
        self._tasks.start(self._site.services.outbox.send(self._address, signal))

    async def _time_out(self, approval_id: str) -> None:
        # As a decision like any other, so that everyone agrees whether a person was first.
        approvals = self._control.approvals
        await self._site.services.retry(lambda: approvals.propose(approval_id, _TOO_LATE))

    def _on_cancellation(self, run: str, row: Cancellation | None) -> None:
        if not self.is_cancelled(run):
            return
        for interruption in self._steps.get(run, ()):
            if not interruption.timeout.expired():
                interruption.cancelled = True
                interruption.timeout.reschedule(0)
        for frame_id in list(self._watches.get(run, ())):
            if frame := self._journal.frames.get(frame_id):
                self.watch(frame)
        self._forget_if_ended(run)

    def _forget_if_ended(self, run: str) -> None:
        if run in self._journal.ended_runs and not self._site.node.only_observes:
            self._control.forget_cancel(run)

    def _on_approval(self, key: str, row: ApprovalRow | DecisionRow | None) -> None:
        if isinstance(row, ApprovalRow):
            self._check_request(row)
        elif isinstance(row, DecisionRow) and row.approval_id in self._asking:
            self._asking[row.approval_id].set()
        elif isinstance(row, DecisionRow):
            request = self._control.approvals.request(row.approval_id)
            if request and (frame := self._waiting_for(request)):
                self.watch(frame)

    def _is_mine(self, row: ApprovalRow) -> bool:
        return (row.waiter.topic, row.waiter.partition) == (self._address.topic, self._partition)

    def _waiting_for(self, row: ApprovalRow) -> Frame | None:
        frame = self._journal.frames.get(row.waiter.frame_id or "") if self._is_mine(row) else None
        parked = frame and frame.parked.get(row.waiter.call_id or "")
        return frame if parked and parked.request.id == row.request.id else None

    def _check_request(self, row: ApprovalRow) -> None:
        if self._is_mine(row) and row.request.id not in self._asking and not self._waiting_for(row):
            self._tasks.start(self._withdraw_unwanted(row.request.id))

    async def _withdraw_unwanted(self, approval_id: str) -> None:
        await self._journal.flush()  # A stale owner would take its successor's for unwanted.
        await self._control.withdraw(approval_id)

    async def _sweep(self) -> None:
        """Compare the frames with the tables, after a restore and in case a record was lost."""
        just_restored = True
        while True:
            for row in self._control.approvals.requests():
                self._check_request(row)
            for run in list(self._control.cancellations.rows):
                self._forget_if_ended(run)
            for frame in list(self._journal.frames.values()):
                if not frame.unsent:
                    self._check_waiting(frame)
                elif not just_restored:
                    # Its input was to come again, but retention may have removed it.
                    self._signal(frame)
            just_restored = False
            await asyncio.sleep(SWEEP_INTERVAL)

    def _check_waiting(self, frame: Frame) -> None:
        self._watch_of(frame).raised = ()
        self.watch(frame)
        approvals = self._control.approvals
        for call_id, parked in frame.parked.items():
            if parked.request.id not in approvals.rows:
                row = approval_row(self._site.node, self._partition, frame, call_id)
                self._tasks.start(self._control.put(approvals, parked.request.id, row))
