"""The frames and offsets of one partition: in its log, and in a local copy that can be searched."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Annotated, TypeAlias

from pydantic import Field

from calfkit_client.broker.alarm import Alarm
from calfkit_core.exceptions import TopicConfigError
from calfkit_core.ids import new_id
from calfkit_core.limits import MAX_MESSAGE_DEPTH
from calfkit_core.scratch import at_once, open_scratch, write_out
from calfkit_worker.contract.node import Node
from calfkit_worker.engine import turns
from calfkit_worker.engine.entries import (
    SOURCE_TOPICS,
    Closed,
    Entry,
    EntryHead,
    Forgotten,
    Position,
    Progress,
    SourceTopic,
    Ticks,
    TurnHead,
)
from calfkit_worker.engine.frame import Frame
from calfkit_worker.engine.recovery import Outline, read_leniently
from calfkit_worker.store.backlog import Backlog
from calfkit_worker.store.chunks import Keys
from calfkit_worker.store.conversations import Conversations
from calfkit_worker.store.fenced_log import FencedLog, decode, unreadable
from calfkit_worker.store.frames import OpenFrames
from calfkit_worker.store.key_queues import KeyQueues
from calfkit_worker.store.marks import Marks
from calfkit_worker.store.offsets import OffsetTracker

_RESTORE_CACHE_KIB = 1024
_GARBAGE_DELAY = 1.0
_PROGRESS_DELAY = 0.25
_ROLL_DELAY = 15 * 60.0
"""Kafka compacts no open segment, and closes one only as it is written to."""
_BETWEEN_PAUSES = 500
"""Heartbeats must go on through a long restore."""
_MAX_ENTRY_DEPTH = MAX_MESSAGE_DEPTH + 10
"""An entry wraps what a message held, and the messages that it calls for wrap that again."""

_AnyHead: TypeAlias = Outline | Closed | TurnHead | Progress
_Head: TypeAlias = Annotated[_AnyHead, Field(discriminator="kind")]


class JournalClosedError(Exception):
    """The partition is no longer this process's, and what was written may not count."""


class UnrecordableError(Exception):
    """An entry would not read back, so nothing was written."""


class Journal:
    """Whatever is written while one append is in flight shares the next.

    Every append ends with the offsets as they then stand. So a record never counts as finished
    unless everything that was written for it is there too.
    """

    def __init__(self, log: FencedLog, node: Node, now: Callable[[], float]) -> None:
        self._scratch = open_scratch(_RESTORE_CACHE_KIB)
        self.backlog = Backlog(self._scratch, self._reopen_if_open)
        self.frames = OpenFrames(self._scratch, node, now, self.backlog.take_frame)
        self.marks = Marks(self._scratch, node)
        self.keys = KeyQueues(self._scratch)
        self.conversations = Conversations(self._scratch, log)
        self.offsets: dict[SourceTopic, OffsetTracker] = {}
        self.committable: dict[SourceTopic, int] = {}
        """The finished prefix of each topic, as far as the log has it."""
        self.ticks: Ticks | None = None
        """Written with the offsets, so each tick replaces the last."""
        self.forgotten: Forgotten | None = None
        self.has_lost_input = False
        """Set until the handoffs that may have gone with it have been looked for."""
        self.has_lost_replies = False
        """Set until each frame that waits for a callee has been told to call again."""
        self._log = log
        self._node = node
        self._now = now
        self._restored_at = now()
        self._first_offsets: dict[SourceTopic, OffsetTracker] = {}
        """As the restore found them."""
        self._progress_keys: Keys = []
        self._serial = 0
        self._waiters: list[asyncio.Future[None]] = []
        self._is_dirty = False
        self._has_work = asyncio.Event()
        self._progress_due = Alarm(self.flush_soon)
        self._idle = Alarm(self._has_work.set)
        self._has_open_segment = True
        self._is_closed = False

    async def restore(
        self,
        group: str,
        first_offset: Callable[[SourceTopic], Awaitable[int]],
        find_forgotten: Callable[[], Awaitable[Forgotten | None]] | None = None,
    ) -> None:
        """The two functions are asked only if the log has nothing of an earlier owner."""
        values = await self._log.claim(group, self._scratch)
        with at_once(self._scratch):
            progress = await self._take_in(values)
        if progress:
            self.forgotten = progress.forgotten
        elif find_forgotten:
            self.forgotten = await find_forgotten()
        self.ticks = progress.ticks if progress else None
        # A journal that replaces a lost one cannot tell what its input has lost.
        was_lost = self.forgotten and not self._node.is_leaf
        self.has_lost_input = bool(progress.has_lost_input if progress else was_lost)
        self.has_lost_replies = bool(progress and progress.has_lost_replies)
        for topic in SOURCE_TOPICS:
            position = getattr(progress, topic, None) or Position(next=await first_offset(topic))
            self.offsets[topic] = OffsetTracker(position)
            self._first_offsets[topic] = OffsetTracker(position)
        self.frames.index_entries()
        self._restored_at = self._now()
        with at_once(self._scratch):
            await self.backlog.take_urgent(self.offsets)
        write_out(self._scratch)
        await self._append()

    async def _take_in(self, values: Iterable[tuple[Keys, bytes]]) -> Progress | None:
        progress, outlines = None, []
        for count, (keys, value) in enumerate(values, 1):
            match _head_of(keys, value):
                case Outline() as entry:
                    self.frames.add_entry(entry.frame_id, entry.step, keys, value)
                    outlines.append(entry)
                case Closed() as mark:
                    self.marks.add(mark, keys, value)
                    if mark.erased:
                        self.conversations.remove(mark.erased)
                case TurnHead() as turn:
                    self.conversations.restore(turn, keys, value)
                case Progress() as found:
                    self._progress_keys += keys
                    if found.serial > self._serial:
                        progress, self._serial = found, found.serial
            if count % _BETWEEN_PAUSES == 0:
                self.backlog.add(outlines)
                outlines.clear()
                await asyncio.sleep(0)
        self.backlog.add(outlines)
        return progress

    def _reopen_if_open(self, frame_id: str) -> None:
        if self.frames.is_whole(frame_id) and not self._has_closed(frame_id):
            self._reopen(frame_id)
        else:
            self._log.supersede(self.frames.remove(frame_id))  # What is left of a closed one.

    def _has_closed(self, frame_id: str) -> bool:
        """A leaf's call opens a frame again for each resume, under the same id."""
        if (mark := self.marks.get(frame_id)) is None or not self._node.is_leaf:
            return mark is not None
        return (mark.attempt or 0) >= (self.frames.replay(frame_id).call.attempt or 0)

    def _reopen(self, frame_id: str) -> None:
        try:
            frame = self.frames.replay(frame_id)
        except ValueError as error:
            raise unreadable(self.frames.keys_of(frame_id), str(error)[:200]) from None
        topic, offset = frame.unsent.source if frame.unsent else ("input", 0)
        comes_again = not self._first_offsets[topic].is_finished(offset)
        if not (comes_again or (frame.has_ended and not frame.kept_until)):
            frame.unsent = None
        self.frames.add(frame, self._restored_at)
        if frame.unsent and not comes_again:
            self.frames.set_due(frame_id, "due", self._now())
        # The next record of a key waits until the ending of the last is out, even if it is a fault.
        is_done = frame.kept_until or (frame.call.is_ordered and frame.has_left_key)
        has_left = is_done and not (frame.call.is_ordered and frame.unsent)
        key = None if has_left or frame.sleep else self._node.key_of(frame.call)
        if key is not None:
            run = frame.call.correlation_id
            self.keys.join(frame_id, run, key, frame.place, holds=not frame.is_queued)
        if frame.call.turn_of:
            known = frame.kept_until and self.conversations.head(frame_id)
            if not (known and known.attempt == frame.call.attempt):
                self._note_turn(self.with_past(frame))

    def with_past(self, frame: Frame) -> Frame:
        if conversation := frame.call.turn_of:
            frame.past = partial(self.conversations.past, conversation, frame.call.frame_id)
        return frame

    def _note_turn(self, frame: Frame) -> None:
        """A turn follows from its frame's entries, so its reply need not wait for the log."""
        frame_id, under_way = frame.call.frame_id, self.conversations.under_way
        if not (conversation := frame.call.turn_of):
            return
        if frame.end and self.conversations.may_change(conversation, frame_id):
            self.conversations.add(turns.turn_of(self._node, frame, self._now()))
        if frame.inherited is not None and not frame.has_ended:
            under_way[conversation] = frame_id
        elif frame.has_ended and under_way.get(conversation) == frame_id:
            del under_way[conversation]

    async def write(self, frame: Frame, entry: Entry) -> None:
        """Apply an entry to its frame, once the log has it."""
        frame.status_after(entry)  # An unlisted move must never reach the log.
        try:
            value = entry.encode_checked(_MAX_ENTRY_DEPTH)
        except (ValueError, TypeError) as error:
            raise UnrecordableError(str(error)) from None
        keys = self._log.add(value)
        await self.flush()
        frame.apply(entry)
        self.frames.note_step(frame, entry.step, keys, value)
        self._note_turn(frame)

    def retire(self, frame: Frame, *, may_have_acted: bool) -> None:
        """Replace an ended frame's entries with a mark. Its outputs must have been acknowledged."""
        call, node = frame.call, self._node
        handed_off = bool(frame.end and frame.end.passes_on)
        # Amid a line of handoffs, a mark only points onward, and must outlast the first.
        answers_starts = call.is_root and not (handed_off and call.handoffs)
        start = call.model_dump(include={"inbox", "start_id", "digest"}) if answers_starts else {}
        ends_run = frame.ends_run(publishes=bool(node.publish_topic))
        mark = Closed(
            frame_id=call.frame_id,
            at=self._now(),
            run=call.correlation_id if ends_run else None,
            handed_off=handed_off or None,
            successor=frame.successor(node.topics.input) if call.is_root and call.inbox else None,
            once=not node.is_repeat_safe(call) or None,
            attempt=call.attempt,
            undone=(node.is_leaf and not may_have_acted) or None,
            **start,
        )
        value = mark.encode()
        self.marks.add(mark, self._log.add(value), value)
        self._log.supersede(self.frames.remove(call.frame_id))
        if call.turn_of:
            self.conversations.drop_replaced(call.turn_of, call.frame_id, self.frames.get)

    async def erase(self, conversation: str, spared: Iterable[TurnHead]) -> None:
        """A mark voids its turns, since a producer's retry can land after their tombstones."""
        mark = Closed(frame_id=new_id(), at=self._now(), erased=conversation)
        value = mark.encode()
        self.marks.add(mark, self._log.add(value), value)
        self.conversations.remove(conversation)
        for head in spared:
            self.conversations.add_without_text(head)
        self.scrub()
        await self.flush()
        await self.flush()  # Which has the tombstones.

    def scrub(self) -> None:
        """Leave nothing on the disk of what has been removed."""
        write_out(self._scratch)

    def flush_soon(self) -> None:
        self._is_dirty = True
        self._has_work.set()

    def flush_later(self) -> None:
        """Wait a moment for an append that is made anyway."""
        if not self._progress_due.is_set:
            self._progress_due.set(_PROGRESS_DELAY)

    async def flush(self) -> None:
        """Return once the log has everything so far, which also shows that this is its writer."""
        if self._is_closed:
            raise JournalClosedError
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self.flush_soon()
        await waiter

    async def run(self) -> None:
        """Do the writing. When this ends, whoever waits in `flush` gets `JournalClosedError`."""
        try:
            while True:
                await self._write_once()
        finally:
            self._fail_waiters()

    def close(self) -> None:
        self._fail_waiters()
        self._progress_due.close()
        self._idle.close()
        self._scratch.close()

    def _fail_waiters(self) -> None:
        self._is_closed = True
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_exception(JournalClosedError())

    async def _write_once(self) -> None:
        if (has_garbage := self._log.has_garbage) or self._has_open_segment:
            self._idle.set(_GARBAGE_DELAY if has_garbage else _ROLL_DELAY)
        await self._has_work.wait()
        self._has_work.clear()
        self._idle.clear()
        if has_garbage and not self._is_dirty:
            return await self._log.append()
        self._has_open_segment, self._is_dirty = self._is_dirty, False
        served = len(self._waiters)
        await self._append()
        for waiter in self._waiters[:served]:
            if not waiter.done():
                waiter.set_result(None)
        del self._waiters[:served]
        return None

    async def _append(self) -> None:
        self._progress_due.clear()
        self._serial += 1
        positions = {topic: tracker.position() for topic, tracker in self.offsets.items()}
        finished = {topic: tracker.resume_at for topic, tracker in self.offsets.items()}
        progress = Progress(
            serial=self._serial,
            input=positions["input"],
            returns=positions["returns"],
            ticks=self.ticks,
            forgotten=self.forgotten,
            has_lost_input=self.has_lost_input or None,
            has_lost_replies=self.has_lost_replies or None,
        )
        self._log.supersede(self._progress_keys)
        self._progress_keys = self._log.add(progress.encode())
        await self._log.append()
        self.committable = finished
        self._log.expire(self.marks.forget_old(self._now()))


def _head_of(keys: Keys, value: bytes) -> _AnyHead:
    try:
        head: _AnyHead = decode(keys, value, _Head)
    except TopicConfigError as refusal:
        try:
            return Outline(**dict(EntryHead.model_validate(read_leniently(value))))
        except ValueError:
            raise refusal from None
    return head
