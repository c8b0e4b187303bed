"""Serves the calls that share a key one after another.

A call waits in memory, which costs nothing. Only when it has waited long, or such calls keep others
from being read, is it moved to the journal, as a frame that a signal wakes in its turn.
"""

import asyncio
from collections.abc import Callable

from calfkit_worker.engine.frame import Frame
from calfkit_worker.scheduling.buffer import Buffer
from calfkit_worker.store.key_queues import First
from calfkit_worker.waits.waker import Waker


class Keys:
    def __init__(self, waker: Waker, are_in_the_way: Callable[[int], bool], calls: Buffer) -> None:
        self._waker = waker
        self._calls = calls
        self._journal = waker.journal
        self._queues = waker.journal.keys
        self._are_in_the_way = are_in_the_way
        self._in_memory: dict[str, asyncio.Future[None]] = {}
        self._seen_waiting: set[str] = set()
        self._resuming: set[str] = set()
        """These stay in memory: the journal has them as failed."""

    @property
    def in_memory(self) -> int:
        return len(self._in_memory)

    def line_up(self, frame: Frame, place: int) -> bool:
        """Keep later calls with a frame's key behind it. Return whether it has a key."""
        call = frame.call
        if (key := self._waker.node.key_of(call)) is not None:
            self._queues.join(call.frame_id, call.correlation_id, key, place)
        return key is not None

    async def wait_for_turn(self, frame: Frame, place: int) -> bool:
        """Return whether a new frame has its key. If not, it is to wait in the journal."""
        call = frame.call
        if not self.line_up(frame, place) or self._queues.take(call.frame_id):
            return True
        if call.conversation:
            return False  # A turn may wait for days, which its record would not last.
        await self._wait_in_memory(call.frame_id)
        return self._queues.take(call.frame_id)

    async def wait_to_resume(self, frame: Frame) -> None:
        """A failed record has let its key go. It waits for the holder, ahead of all the rest."""
        call = frame.call
        if not (call.is_ordered and self.line_up(frame, frame.place)):
            return
        self._resuming.add(call.frame_id)
        # Its timer's signals would pile up behind this input. The resume's entry sets it anew.
        self._journal.frames.set_due(call.frame_id, "due", None)
        try:
            while not self._queues.take(call.frame_id):
                with self._calls.set_aside():  # The holder may call its own node.
                    await self._wait_in_memory(call.frame_id)
        finally:
            self._resuming.remove(call.frame_id)

    def take(self, frame: Frame) -> bool:
        """Give a frame that waits in the journal its key, if its turn has come."""
        # An earlier call may be among those that have yet to be read again.
        is_rereading = self._journal.offsets["input"].is_rereading
        return not is_rereading and self._queues.take(frame.call.frame_id)

    def take_on_waking(self, frame: Frame) -> bool:
        """Return whether a delayed frame has its key. If not, it is to wait in the journal."""
        return not self.line_up(frame, frame.place) or self.take(frame)

    def release(self, frame: Frame) -> None:
        if self._waker.node.key_of(frame.call) is not None:
            self.leave(frame.call.frame_id)

    def leave(self, holder: str) -> None:
        self._wake(self._queues.leave(holder))

    def wake_if_first(self, frame: Frame) -> None:
        first = self._queues.first_beside(frame.call.frame_id)
        if first and first.frame_id == frame.call.frame_id:
            self._wake(first)

    def make_way(self) -> None:
        if self._in_memory and self._are_in_the_way(len(self._in_memory)):
            self._move_to_journal(list(self._in_memory))

    def move_long_waits(self) -> None:
        """Retention could remove the record of a call that waits in memory for days."""
        self._move_to_journal([i for i in self._in_memory if i in self._seen_waiting])
        self._seen_waiting = set(self._in_memory)

    def sweep(self) -> None:
        for first in self._queues.next_in_turn():
            self._wake(first)

    async def _wait_in_memory(self, frame_id: str) -> None:
        woken = self._in_memory[frame_id] = asyncio.get_running_loop().create_future()
        self.make_way()
        try:
            await woken
        finally:
            self._in_memory.pop(frame_id, None)

    def _move_to_journal(self, frame_ids: list[str]) -> None:
        for frame_id in frame_ids:
            if frame_id not in self._resuming:
                self._wake_in_memory(frame_id)

    def _wake(self, first: First | None) -> None:
        if first and first.frame_id in self._in_memory:
            self._wake_in_memory(first.frame_id)
        elif first and (frame := self._journal.frames.get(first.frame_id)) and not frame.unsent:
            self._waker.signal_soon(first.run, first.frame_id)

    def _wake_in_memory(self, frame_id: str) -> None:
        if not (woken := self._in_memory.pop(frame_id)).done():
            woken.set_result(None)
