"""Fires a schedule's ticks. Only the owner of its first partition does, so replicas add none."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from calfkit_client.ticks import next_tick
from calfkit_core.formats.namespace import Namespace
from calfkit_core.formats.wire import Address, CallMessage
from calfkit_core.logs import get_logger
from calfkit_worker.contract.timetable import Timetable
from calfkit_worker.engine.entries import Ticks
from calfkit_worker.engine.frame import Frame
from calfkit_worker.services import control
from calfkit_worker.waits.waker import Waker

logger = get_logger("worker")


class Ticker:
    def __init__(self, waker: Waker, timetable: Timetable, namespace: Namespace) -> None:
        self._waker = waker
        self._journal = waker.journal
        self._timetable = timetable
        self._namespace = namespace
        self._has_ended = asyncio.Event()

    async def run(self) -> None:
        rule, journal = self._timetable.rule, self._journal
        while True:
            self._has_ended.clear()
            ticks, now = journal.ticks, self._waker.now()
            if ticks is None or ticks.rule != rule:  # A new rule has missed nothing.
                after, firing = (max(now, ticks.after), ticks.firing) if ticks else (now, None)
                journal.ticks = Ticks(rule=rule, after=after, firing=firing)
                await journal.flush()
            elif ticks.firing is not None:
                await self._follow(self._call_at(ticks.firing))
            elif (due := next_tick(rule, ticks.after)) <= now:
                # Journal first: after a crash, the next owner must send this tick and no other.
                journal.ticks = Ticks(rule=rule, after=now, firing=due)
                await journal.flush()
            else:
                await self._waker.sleep_until(due, self._has_ended)

    def on_end(self, frame: Frame, at: float) -> None:
        """`at` is when its last input was written, which may have been during an outage."""
        ticks = self._journal.ticks
        if ticks and ticks.firing and self._run_at(ticks.firing) == frame.call.correlation_id:
            at = min(at, self._waker.now())
            if next_tick(ticks.rule, ticks.after) <= at:
                name, run = self._waker.node.name, frame.call.correlation_id
                logger.warning("%r has skipped the ticks during its run %r.", name, run)
            self._end(at)

    async def _follow(self, call: CallMessage) -> None:
        frame = self._journal.frames.get(call.frame_id)
        if frame.end if frame else self._journal.marks.get(call.frame_id):
            return self._end(0)
        if frame is None:  # Its node drops a repeat.
            address = Address(topic=self._waker.node.topics.input, partition=self._waker.partition)
            await self._waker.outbox.send(address, call)
        with suppress(TimeoutError):
            async with asyncio.timeout(control.SWEEP_INTERVAL):
                await self._has_ended.wait()
        return None

    def _end(self, at: float) -> None:
        if ticks := self._journal.ticks:
            self._journal.ticks = Ticks(rule=ticks.rule, after=max(ticks.after, at))
            self._journal.flush_soon()
            self._has_ended.set()

    def _run_at(self, due: float) -> str:
        moment = datetime.fromtimestamp(due, UTC).replace(tzinfo=None)
        text = moment.isoformat(timespec="milliseconds" if moment.microsecond else "seconds")
        return f"{self._waker.node.name}@{text}Z"

    def _call_at(self, due: float) -> CallMessage:
        run = self._run_at(due)
        return CallMessage(
            correlation_id=run,
            frame_id=self._namespace.derive_id("run", run),
            body=self._timetable.prompt,
            deps=self._timetable.deps,
        )
