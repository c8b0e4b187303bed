"""One partition of a node, from its claim until it is lost or given up."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum, auto

from calfkit_client.broker.pieces import is_piece
from calfkit_client.broker.transport import Jump, Reader, Record, TopicPartition
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.run_rows import EXCERPT_HEADER
from calfkit_core.formats.wire import CallMessage
from calfkit_core.logs import current_run
from calfkit_worker import telemetry
from calfkit_worker.engine.entries import SOURCE_TOPICS, Forgotten, Position, SourceTopic
from calfkit_worker.engine.states import Wait
from calfkit_worker.runtime.admission import admit, answer_question
from calfkit_worker.runtime.attempt import Attempt
from calfkit_worker.runtime.conversations import ConversationKeeper
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.runtime.large_inputs import LargeInputs
from calfkit_worker.runtime.parts import PartitionParts
from calfkit_worker.runtime.sender import Sender
from calfkit_worker.runtime.step_services import PartitionServices
from calfkit_worker.scheduling.buffer import Buffer
from calfkit_worker.scheduling.scheduler import KeyedLocks
from calfkit_worker.services.control import SWEEP_INTERVAL
from calfkit_worker.store.fenced_log import FencedError, FencedLog
from calfkit_worker.store.journal import Journal, JournalClosedError
from calfkit_worker.store.offsets import OffsetTracker
from calfkit_worker.streams.prompts import Prompter
from calfkit_worker.tasks import Tasks, every
from calfkit_worker.waits.lost_handoffs import LostHandoffs
from calfkit_worker.waits.waits import Waits
from calfkit_worker.waits.waker import Waker

_LAST_FLUSH = 1.5


class Phase(StrEnum):
    RESTORING = auto()
    SERVING = auto()
    DRAINING = auto()
    """It reads no more, and writes down how far it came. A fenced owner leaves this out."""
    CLOSED = auto()


class OwnedPartition:
    def __init__(self, hosted: HostedNode, number: int, reader: Reader) -> None:
        node, services = hosted.node, hosted.services
        transport, place = services.transport, TopicPartition(node.topics.journal, number)
        self.phase = Phase.RESTORING
        self.journal = Journal(
            FencedLog(transport, place, services.fanout, services.retry), node, transport.now
        )
        self.topics = {t: TopicPartition(getattr(node.topics, t), number) for t in SOURCE_TOPICS}
        self._hosted = hosted
        self._reader = reader
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._writer = Tasks(self.abandon)
        self._tasks = Tasks(self.abandon)
        self._buffers = {t: Buffer(reader, self.topics[t], hosted.buffer_size) for t in self.topics}
        self._frame_locks = KeyedLocks()
        self._attempts: dict[Attempt, None] = {}
        self._frames_counted = 0
        waker = Waker(
            node, number, self.journal, services.outbox, self._tasks, transport.now, transport.clock
        )
        self._waits = Waits(
            waker,
            transport,
            services.control,
            services.retry,
            services.namespace,
            hosted.throttle,
            self._is_held_up_by,
            self._buffers["input"],
        )
        self._lost_handoffs = LostHandoffs(
            waker, transport, services.retry, services.indexer, self._frame_locks.is_taken
        )
        self._large = LargeInputs(hosted, self.journal, self._waits.keys.sweep)
        for_steps = PartitionServices(hosted, number, self._waits.approvals)
        sender = Sender(hosted, number, for_steps, self._waits.lost_calls)
        self._conversations = ConversationKeeper(hosted, waker, self._waits.keys, self._frame_locks)
        prompter = Prompter(node, transport, services.retry, services.spreads)
        self._parts = PartitionParts(
            hosted,
            self.journal,
            self._waits,
            for_steps,
            sender,
            KeyedLocks(),
            self._conversations,
            prompter,
        )

    @property
    def is_serving(self) -> bool:
        return self.phase is Phase.SERVING

    @property
    def load(self) -> int:
        """How much is under way, leaving out what waits for a person."""
        frames = self.journal.frames
        return frames.count - frames.waiting[Wait.PERSON] + self._buffers["input"].records

    @property
    def held_back(self) -> int:
        """How much of the load waits for other work here or elsewhere, which may take days."""
        waiting = self.journal.frames.waiting
        return waiting[Wait.KEY] + waiting[Wait.HANDOFF] + self._waits.keys.in_memory

    def waiting(self) -> dict[str, int]:
        """Count the frames that wait for each kind of thing."""
        return {kind.value: count for kind, count in self.journal.frames.waiting.items()}

    def awaited(self, before: float) -> list[str]:
        """List the topics of the calls that have been unanswered since that time."""
        return self.journal.frames.awaited(Wait.CALLEE, before)

    def unanswered_calls(self) -> Iterator[CallMessage]:
        self.journal.backlog.take_all()
        frames = self.journal.frames
        for frame in map(frames.get, frames.ids()):
            if frame and (frame.unsent or not frame.end):
                yield frame.call

    async def serve(
        self,
        committed: Callable[[TopicPartition], Awaitable[int | None]],
        was_served_here: bool,
        on_serving: Callable[[], None],
        on_failure: Callable[[], Awaitable[None]],
    ) -> None:
        """Serve until cancelled. If this raises, the partition can be claimed afresh.

        `on_failure` comes once nothing runs any more, while the frames can still be read.
        """
        try:
            await self._restore(committed, was_served_here)
            self._open()
            on_serving()
            raise await self._failure
        finally:
            await self._close(on_failure)

    def abandon(self, error: BaseException) -> None:
        """Make `serve` raise this."""
        # A closed journal is only the echo of whatever ended its writer.
        if not self._failure.done() and not isinstance(error, JournalClosedError):
            self._failure.set_result(error)

    def receive(self, name: str, records: Sequence[Record]) -> None:
        topic = self._source_of(name)
        offsets = self.journal.offsets[topic]
        was_rereading = offsets.is_rereading
        for record in records:
            if not offsets.admit(record.offset, record.timestamp):
                continue
            if is_piece(record) or EXCERPT_HEADER in dict(record.headers):
                offsets.finish(record.offset)
                self.journal.flush_later()
            else:
                self._buffers[topic].add(record)
                self._tasks.start(self._take(topic, record, offsets))
        if was_rereading and not offsets.is_rereading:
            self._waits.keys.sweep()

    def jump(self, name: str, jump: Jump) -> None:
        topic, services = self._source_of(name), self._hosted.services
        offsets = self.journal.offsets[topic]
        if jump.cause in ("deleted", "halted"):
            return
        before = offsets.position()
        if jump.cause != "remade":
            offsets.skip_to(jump.offset)
        elif jump.topic_id is None or jump.topic_id != offsets.topic_id:
            fresh = Position(next=jump.offset, topic_id=jump.topic_id)
            self.journal.offsets[topic] = OffsetTracker(fresh)
        self.journal.flush_later()
        if jump.cause == "empty":
            return
        if jump.cause != "remade":
            report = _loss_of(self.topics[topic], jump)
            self._tasks.start(services.outbox.report_loss(self._hosted.node.name, report))
        self.journal.frames.set_unsent_due(services.transport.now())
        self._waits.timers.review()
        self._waits.keys.sweep()
        if topic == "returns":
            self._waits.lost_calls.resend_all_soon()
        else:
            self._lost_handoffs.search_soon(before)

    async def _restore(
        self, committed: Callable[[TopicPartition], Awaitable[int | None]], was_served_here: bool
    ) -> None:
        services, names = self._hosted.services, [each.topic for each in self.topics.values()]
        found = await services.retry(lambda: services.transport.describe(names))

        async def first_offset(topic: SourceTopic) -> int:
            return await committed(self.topics[topic]) or 0

        async def find_forgotten() -> Forgotten | None:
            # Only an owner that had a journal commits on the return topic.
            if not was_served_here and await committed(self.topics["returns"]) is None:
                return None
            calls, transport = self.topics["input"], services.transport
            stored = await services.retry(lambda: transport.offsets(calls))
            info = found.get(calls.topic)
            return Forgotten(
                at=transport.now(), end=stored.stop, topic_id=info.id if info else None
            )

        await self.journal.restore(self._hosted.group, first_offset, find_forgotten)
        for topic, offsets in self.journal.offsets.items():
            if info := found.get(self.topics[topic].topic):
                offsets.topic_id = offsets.topic_id or info.id

    def _open(self) -> None:
        self.phase = Phase.SERVING
        self._writer.start(self.journal.run())
        self._waits.open()
        self._conversations.open()
        self._lost_handoffs.open()
        self._tasks.start(every(SWEEP_INTERVAL, self._move_long_waits))
        self._count_frames(self.journal.frames.count)
        self._tasks.start(self._finish_restoring())
        self.journal.flush_later()  # The ids of its topics are to be in the log before any stop.
        for topic, offsets in self.journal.offsets.items():
            self._reader.follow(self.topics[topic], offsets.resume_at, offsets.topic_id)

    async def _finish_restoring(self) -> None:
        # A test's clock is not to be moved while timers are yet to be found.
        async with self._hosted.services.transport.clock.timeout(None, "work"):
            await self.journal.backlog.take_gradually()
        self._count_frames(self.journal.frames.count)

    async def _take(self, topic: SourceTopic, record: Record, offsets: OffsetTracker) -> None:
        async with self._large.delivery(topic, record, offsets) as delivery:
            await self._handle(delivery, offsets)
        self._buffers[topic].remove(record)
        self._waits.keys.make_way()

    async def _handle(self, delivery: Delivery, offsets: OffsetTracker) -> None:
        message, node = delivery.message, self._hosted.node
        current_run.set(message.correlation_id if message else None)
        if isinstance(message, CallMessage) and message.is_question:
            async with self._frame_locks.of(message.frame_id):
                pass  # It keeps its turn, but must not look like the handoff that it follows.
            await answer_question(self._hosted, self.journal, message)
        else:
            async with self._frame_locks.of(message and message.frame_id):
                await self._move_frame(delivery, offsets)
        offsets.finish(delivery.record.offset)
        if node.is_leaf:
            self.journal.flush_soon()  # Nothing else keeps a crash from running it again.
        else:
            self.journal.flush_later()

    async def _move_frame(self, delivery: Delivery, offsets: OffsetTracker) -> None:
        if await self._conversations.intercept(delivery):
            return
        if (frame := await admit(self._hosted, self.journal, delivery)) is None:
            return
        attempt = Attempt(self._parts, delivery, offsets, frame)
        self._attempts[attempt] = None
        try:
            await attempt.run()
        finally:
            del self._attempts[attempt]
        self._waits.after_input(frame, delivery.record.timestamp / 1000)
        self._count_frames(self.journal.frames.count)

    def _source_of(self, name: str) -> SourceTopic:
        return "input" if name == self.topics["input"].topic else "returns"

    def _is_held_up_by(self, waiters: int) -> bool:
        """Whether slots stand free only because this many calls, which wait, fill the buffer."""
        if self._large.calls_held:
            return True  # A large call that waited in memory would keep the room from the others.
        buffer, hosted = self._buffers["input"], self._hosted
        has_free_slots = buffer.records - waiters < hosted.services.max_workers
        return buffer.is_paused and has_free_slots and not hosted.open_frames.is_full

    async def _move_long_waits(self) -> None:
        if not self._hosted.open_frames.is_full:
            self._waits.keys.move_long_waits()

    def _count_frames(self, count: int) -> None:
        if change := count - self._frames_counted:
            self._frames_counted = count
            self._hosted.open_frames.add(change)
            telemetry.open_frames.add(change, {"calfkit.node": self._hosted.node.name})

    async def _close(self, on_failure: Callable[[], Awaitable[None]]) -> None:
        try:
            if self.is_serving:
                await self._drain()
                if self._failure.done() and not self._failure.cancelled():
                    await self._writer.cancel()
                    await on_failure()
        finally:
            self.phase = Phase.CLOSED
            self.journal.close()
            await self._writer.cancel()

    async def _drain(self) -> None:
        failure = self._failure
        is_fenced = (
            failure.done() and not failure.cancelled() and isinstance(failure.result(), FencedError)
        )
        self.phase = Phase.CLOSED if is_fenced else Phase.DRAINING
        for topic in self.topics.values():
            self._reader.drop(topic)
        self._waits.close()
        self._conversations.close()
        self._count_frames(0)
        if is_fenced:
            await self._writer.cancel()
        for attempt in self._attempts:
            attempt.cut_short()
        await self._tasks.cancel()
        self._parts.services.send_events()
        with suppress(TimeoutError, JournalClosedError):
            async with asyncio.timeout(_LAST_FLUSH):  # On 3.11, `wait_for` can swallow a cancel.
                await self.journal.flush()


def _loss_of(topic: TopicPartition, jump: Jump) -> ErrorReport:
    how = "were removed by retention" if jump.cause == "expired" else "could not be decoded"
    return ErrorReport(
        error_type=FaultTypes.DELIVERY_FAILED,
        message=(
            f"Offsets {jump.start} to {jump.offset - 1} of partition {topic.partition} of "
            f"{topic.topic!r} {how} before they were served. Callers that still wait send again."
        ),
    )
