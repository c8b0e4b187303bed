"""Opens a conversation to each of its turns, reads it out, and erases it."""

from collections import defaultdict
from collections.abc import Collection, Coroutine
from contextlib import suppress
from functools import partial
from math import inf

from calfkit_core import limits
from calfkit_core.content.history import history_of
from calfkit_core.content.state import State
from calfkit_core.exceptions import TopicConfigError
from calfkit_core.faults import ErrorReport
from calfkit_core.formats import wire
from calfkit_core.formats.rows import Cancellation
from calfkit_core.formats.wire import CallMessage, ErasureMessage
from calfkit_core.ids import new_id
from calfkit_core.polling import poll
from calfkit_worker.engine import endings, turns
from calfkit_worker.engine.entries import TurnHead
from calfkit_worker.engine.frame import Frame, Past
from calfkit_worker.engine.states import Wait
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.scheduling.scheduler import KeyedLocks
from calfkit_worker.services import control
from calfkit_worker.services.outbox import REFUSED
from calfkit_worker.tasks import all_of, every, for_each
from calfkit_worker.waits.keys import Keys
from calfkit_worker.waits.waker import Waker

_AT_ONCE = 100
_LOOK_EVERY = 0.05


class ConversationKeeper:
    """Of one partition. `frame_locks` has the lock that each frame's inputs take."""

    def __init__(
        self, hosted: HostedNode, waker: Waker, keys: Keys, frame_locks: KeyedLocks
    ) -> None:
        self._node = hosted.node
        self._services = hosted.services
        self._now = hosted.services.transport.now
        self._waker = waker
        self._journal = waker.journal
        self._store = waker.journal.conversations
        self._keys = keys
        self._frame_locks = frame_locks
        self._tasks = waker.tasks

    def open(self) -> None:
        self._services.control.cancellations.listeners.append(self._on_row)
        if not self._node.is_leaf:
            interval = min(self._node.keep_conversations or inf, control.SWEEP_INTERVAL)
            self._tasks.start(self._sweep())
            self._tasks.start(every(interval, self._sweep))

    def close(self) -> None:
        self._services.control.cancellations.listeners.remove(self._on_row)

    async def intercept(self, delivery: Delivery) -> bool:
        """Answer a call that is to move no frame, and return whether this was one."""
        if not isinstance(call := delivery.message, CallMessage):
            return False
        if call.action == "read":
            await self._read(call)
            return True
        frame = self._journal.frames.get(call.frame_id) if call.attempt else None
        if not (frame and frame.is_resumed_by(call)):
            return False
        if self._readmit(frame, delivery.record.offset):
            return False
        report = endings.with_origin(
            endings.overtaken(), self._node.name, delivery.record.topic, call
        )
        reply = wire.reply_to(call, report=report, emitter_node_id=self._node.name)
        if call.reply_to:
            with suppress(*REFUSED):
                await self._services.outbox.send(call.reply_to, reply)
        return True

    async def open_turn(self, frame: Frame) -> ErrorReport | None:
        """The frame has its conversation's key, and may read it unless this gives a fault."""
        conversation, frame_id = frame.call.turn_of or "", frame.call.frame_id
        if self._has_expired(conversation):
            await self.erase(conversation, but_for=frame_id)
        await poll(lambda: self._is_settled(conversation), every=_LOOK_EVERY)
        if isinstance(past := self._past(conversation), ErrorReport):
            return past
        self._store.under_way[conversation] = frame_id
        return None

    async def close_turn(self, frame: Frame) -> None:
        """Tell the run index of a failed turn that this one has overtaken."""
        acted = self._store.last_to_act(frame.call.turn_of or "", 2)
        if acted[:1] == [frame.call.frame_id] and (failed := self._kept(acted[1:])):
            await self._services.indexer.give_up(failed.call.correlation_id)

    async def cancel_delayed(self, conversation: str, place: int) -> None:
        """A turn that was sent before an erase must not bring its prompt back after it."""
        frames, queued = self._journal.frames, self._journal.keys.frames_at(conversation)
        asleep = [frame_id for _, frame_id in frames.waiting_for(Wait.SLEEP, conversation)]

        async def has_gone(frame_id: str) -> bool:
            frame = frames.get(frame_id)
            if not (frame and frame.call.not_before and frame.place < place) or frame.has_ended:
                return True
            await self._waker.signal(frame.call.correlation_id, frame_id, cancel=True)
            return False

        await for_each({*asleep, *queued}, lambda each: poll(partial(has_gone, each), every=0.5))

    async def erase(self, conversation: str, but_for: str | None = None) -> None:
        """The caller holds the key. The turns go last, so that a crash leaves what to go on by."""
        heads = [head for head in self._store.heads(conversation) if head.frame_id != but_for]
        await self._tell_readers(heads)
        for head in heads:
            if head.is_kept:
                await self._drop_kept(head.frame_id)
        # A later turn may have ended meanwhile, in the queue. The next erase must find it.
        done = {but_for, *(head.frame_id for head in heads)}
        later = [head for head in self._store.heads(conversation) if head.frame_id not in done]
        await self._journal.erase(conversation, later)

    async def _read(self, call: CallMessage) -> None:
        """Answer at once, with the turns that have ended: one may wait for a person for days."""
        await self._journal.flush()  # An owner that has been replaced knows less than there is.
        conversation = call.conversation.id if call.conversation else ""
        is_gone = self._has_expired(conversation) and conversation not in self._store.under_way
        found: dict[str, object]
        if isinstance(past := Past() if is_gone else self._past(conversation), ErrorReport):
            found = {"report": past}
        else:
            found = {"state": State(message_history=history_of(past.messages))}
        reply = wire.reply_to(
            call, emitter_node_id=self._node.name, emitter_node_kind=wire.KEEPER, **found
        )
        await self._services.outbox.reply(self._node.name, call.reply_to, reply)

    def _readmit(self, frame: Frame, place: int) -> bool:
        """Put a failed turn back in its conversation's queue, if it can still go on.

        One that has acted must be the last. A later turn was told that it had failed, and may
        have made the same refund again.
        """
        call, queues = frame.call, self._journal.keys
        if not (conversation := call.turn_of):
            return True
        others = [i for i in queues.frames_at(conversation) if i != call.frame_id]
        if has_acted := turns.has_acted(self._node, frame):
            is_barred = bool(others) or not self._store.may_change(conversation, call.frame_id)
        else:
            is_barred = any(f and f.call.action for f in map(self._journal.frames.get, others))
        if is_barred or self._has_expired(conversation):
            return False
        queues.join(call.frame_id, call.correlation_id, conversation, place, holds=has_acted)
        return True

    def _past(self, conversation: str) -> Past | ErrorReport:
        try:
            return self._store.past(conversation)
        except TopicConfigError as error:
            return endings.unreadable(f"{error} Or erase the conversation.")

    def _has_expired(self, conversation: str) -> bool:
        kept_for = self._node.keep_conversations
        return (
            kept_for is not None and self._store.last_used(conversation) + kept_for <= self._now()
        )

    def _kept(self, frame_ids: list[str]) -> Frame | None:
        return next(
            (f for f in map(self._journal.frames.get, frame_ids) if f and f.kept_until), None
        )

    def _is_settled(self, conversation: str) -> bool:
        """A turn that missed its deadline may yet hear that a call took effect."""
        last = self._kept(self._store.last_to_act(conversation))
        if not (last and last.kept_until and last.sent):
            return True
        failed_at = last.kept_until - limits.FAILED_FRAME_MEMORY
        return not 0 <= self._now() - failed_at < limits.LATE_ANSWER_PATIENCE

    async def _tell_readers(self, heads: Collection[TurnHead]) -> None:
        """Kafka cannot remove these runs' records from other topics, so they are hidden."""
        now, tables = self._now(), self._services.control
        notes = {h.run: ErasureMessage(v=2, correlation_id=h.run, at=max(now, h.at)) for h in heads}
        by_inbox = defaultdict(list)
        for head in heads:
            for inbox in head.inboxes:
                by_inbox[inbox].append(notes[head.run])
            may_be_kept = head.has_peers and now - head.at < 2 * limits.FAILED_FRAME_MEMORY
            # A cancel drops those frames too, and must stay to stop the calls that are queued.
            if may_be_kept and head.run not in tables.cancellations.rows:
                row = Cancellation(v=2, at=now, erased=True)
                await tables.put(tables.cancellations, head.run, row)
        await for_each(notes.values(), self._services.indexer.erase)
        await for_each(by_inbox.items(), lambda each: self._tell_inbox(*each))

    async def _tell_inbox(self, inbox: str, notes: list[ErasureMessage]) -> None:
        def send(note: ErasureMessage) -> Coroutine[None, None, int]:
            key, headers = note.correlation_id.encode(), [(wire.ERASURE_HEADER, b"")]
            return self._services.outbox.send_bytes(inbox, key, note.encode(), None, headers)

        with suppress(*REFUSED):  # Then it is gone, or this worker never wrote to it.
            await for_each(notes, send)

    async def _drop_kept(self, frame_id: str) -> None:
        frames = self._journal.frames
        # After a crash, its caller may have yet to be told of the fault.
        await poll(lambda: frames.get(frame_id), lambda f: not (f and f.unsent), every=_LOOK_EVERY)
        async with self._frame_locks.of(frame_id):
            if (frame := frames.get(frame_id)) and frame.kept_until:
                self._journal.retire(frame, may_have_acted=True)

    def _on_row(self, run: str, row: Cancellation | None) -> None:
        if row and row.erased and not self._node.is_leaf:
            self._tasks.start(self._drop_frames_of(run))

    async def _drop_frames_of(self, run: str) -> None:
        """Drop what this node keeps of a turn of another's conversation."""
        frames = self._journal.frames
        calls = [frame.call for frame in map(frames.get, frames.of_run(run)) if frame]
        callees = [call.frame_id for call in calls if call.relays_to or not call.is_root]
        for frame_id in callees:
            await self._drop_kept(frame_id)
        if callees:
            self._journal.scrub()
            self._journal.flush_soon()

    async def _sweep(self) -> None:
        await self._journal.backlog.emptied.wait()
        rows = self._services.control.cancellations.rows
        for run in self._journal.frames.kept_runs() if rows else ():
            self._on_row(run, rows.get(run))
        queues, kept_for = self._journal.keys, self._node.keep_conversations
        while kept_for and (
            old := self._store.unused_since(
                self._now() - kept_for, _AT_ONCE, lambda each: not queues.frames_at(each)
            )
        ):
            await all_of(list(map(self._expire, old)))

    async def _expire(self, conversation: str) -> None:
        holder, queues = new_id(), self._journal.keys
        if self._has_expired(conversation) and not queues.frames_at(conversation):
            queues.join(holder, "", conversation, 0, holds=True)
            await self.erase(conversation)
            self._keys.leave(holder)
