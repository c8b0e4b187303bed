"""The frames and offsets of one partition, in memory and in its log."""

import asyncio
from collections import OrderedDict, defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from calfkit_worker.engine.entries import (
    Closed,
    Entry,
    JournalRecord,
    Position,
    Progress,
    SourceTopic,
)
from calfkit_worker.engine.frame import Frame
from calfkit_worker.store.fenced_log import FencedLog, Keys, decode
from calfkit_worker.store.offsets import OffsetTracker

INLETS: tuple[SourceTopic, SourceTopic] = ("input", "returns")

_GARBAGE_DELAY = 1.0
_PROGRESS_DELAY = 0.05


class DedupWindow(NamedTuple):
    """How long, and for how many frames of a partition, a repeated call is recognised."""

    seconds: float
    frames: int


WINDOW = DedupWindow(24 * 3600, 2_000)
WINDOW_IF_NOT_REPEAT_SAFE = DedupWindow(7 * 24 * 3600, 100_000)


class Mark(NamedTuple):
    at: float
    inbox: str | None
    start_id: str | None
    run: str | None
    handed_off: bool | None
    keys: Keys


class Journal:
    """Whatever is written while one append is in flight shares the next.

    Every append ends with the offsets as they then stand. So a record never counts as finished
    unless everything that was written for it is there too.
    """

    def __init__(self, log: FencedLog, window: DedupWindow, now: Callable[[], float]) -> None:
        self.frames: dict[str, Frame] = {}
        self.closed: OrderedDict[str, Mark] = OrderedDict()
        self.ended_runs: dict[str, str] = {}
        """The frame in `closed` with which each run ended."""
        self.offsets: dict[SourceTopic, OffsetTracker] = {}
        self.committable: dict[SourceTopic, int] = {}
        """The finished prefix of each topic, as far as the log has it."""
        self._log = log
        self._window = window
        self._now = now
        self._keys: dict[str, Keys] = defaultdict(list)
        self._progress_keys: Keys = []
        self._serial = 0
        self._waiters: list[asyncio.Future[None]] = []
        self._dirty = asyncio.Event()
        self._due: asyncio.TimerHandle | None = None

    async def restore(
        self, group: str, first_offset: Callable[[SourceTopic], Awaitable[int]]
    ) -> None:
        entries: dict[str, dict[int, Entry]] = defaultdict(dict)
        marks: list[tuple[Closed, Keys]] = []
        progress: Progress | None = None
        for count, (keys, value) in enumerate(await self._log.claim(group)):
            match decode(keys, value, JournalRecord):
                case Entry() as entry:
                    entries[entry.frame_id][entry.step] = entry
                    self._keys[entry.frame_id] += keys
                case Closed() as closed:
                    marks.append((closed, keys))
                case Progress() as found:
                    self._progress_keys += keys
                    if found.serial > self._serial:
                        progress, self._serial = found, found.serial
            if count % 500 == 499:
                await asyncio.sleep(0)  # Heartbeats must go on through a long restore.
        for inlet in INLETS:
            position = getattr(progress, inlet, None) or Position(next=await first_offset(inlet))
            self.offsets[inlet] = OffsetTracker(position)
        for closed, keys in sorted(marks, key=lambda mark: mark[0].at):
            self._remember(closed, keys)
        for frame_id, steps in entries.items():
            self._replay(frame_id, steps)
        await self._append()

    def _replay(self, frame_id: str, steps: dict[int, Entry]) -> None:
        call = steps[0].call if 0 in steps else None
        if call is None or frame_id in self.closed or max(steps) >= len(steps):
            self._log.supersede(self._keys.pop(frame_id))  # What is left of a closed frame.
            return
        frame = self.frames[frame_id] = Frame(call)
        for step in range(len(steps)):
            frame.apply(steps[step])
        inlet, offset = steps[len(steps) - 1].source
        if self.offsets[inlet].is_finished(offset):
            frame.unsent = None

    async def write(self, frame: Frame, entry: Entry) -> None:
        """Apply an entry to its frame, once the log has it."""
        self._keys[entry.frame_id] += self._log.add(entry.encode())
        await self.flush()
        frame.apply(entry)
        self.frames[entry.frame_id] = frame

    def close(self, frame: Frame, *, ends_run: bool) -> None:
        """Replace a frame's entries with a mark. Its outputs must have been acknowledged."""
        call = frame.call
        handed_off = bool(frame.end and frame.end.handoff)
        closed = Closed(
            frame_id=call.frame_id,
            at=self._now(),
            inbox=call.inbox if call.is_root else None,
            start_id=call.start_id if call.is_root else None,
            run=call.correlation_id if ends_run else None,
            handed_off=handed_off or None,
        )
        self.frames.pop(call.frame_id, None)
        self._remember(closed, self._log.add(closed.encode()))
        self._log.supersede(self._keys.pop(call.frame_id, ()))

    def flush_soon(self) -> None:
        self._dirty.set()

    def flush_later(self) -> None:
        """Wait a moment for an append that is made anyway."""
        if self._due is None:
            self._due = asyncio.get_running_loop().call_later(_PROGRESS_DELAY, self.flush_soon)

    async def flush(self) -> None:
        """Return once the log has everything so far, which also shows that this is its writer."""
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._dirty.set()
        await waiter

    async def run(self) -> None:
        """Do the writing. If this raises, nothing that waits in `flush` is ever let through."""
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_GARBAGE_DELAY if self._log.has_garbage else None):
                    await self._dirty.wait()
            if not self._dirty.is_set():
                await self._log.append()
                continue
            self._dirty.clear()
            waiters, self._waiters = self._waiters, []
            await self._append()
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)

    async def _append(self) -> None:
        if self._due:
            self._due.cancel()
            self._due = None
        self._serial += 1
        positions = {inlet: tracker.position() for inlet, tracker in self.offsets.items()}
        finished = {inlet: tracker.resume_at for inlet, tracker in self.offsets.items()}
        progress = Progress(
            serial=self._serial, input=positions["input"], returns=positions["returns"]
        )
        self._log.supersede(self._progress_keys)
        self._progress_keys = self._log.add(progress.encode())
        await self._log.append()
        self.committable = finished
        self._forget_old_marks()

    def _remember(self, closed: Closed, keys: Keys) -> None:
        if twin := self.closed.get(closed.frame_id):
            keys = twin.keys + keys
        self.closed[closed.frame_id] = Mark(
            closed.at, closed.inbox, closed.start_id, closed.run, closed.handed_off, keys
        )
        if closed.run:
            self.ended_runs[closed.run] = closed.frame_id

    def _forget_old_marks(self) -> None:
        oldest_kept = self._now() - self._window.seconds
        while self.closed:
            frame_id, mark = next(iter(self.closed.items()))
            if len(self.closed) <= self._window.frames and mark.at >= oldest_kept:
                return
            del self.closed[frame_id]
            if mark.run and self.ended_runs.get(mark.run) == frame_id:
                del self.ended_runs[mark.run]
            self._log.expire(mark.keys)
