"""One partition of a node, from its claim until it is lost or given up."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from calfkit_client.broker.transport import Reader, Record, TopicPartition
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats import wire
from calfkit_core.formats.wire import CallMessage, DuplicateMessage, Envelope
from calfkit_core.logs import current_run
from calfkit_worker import telemetry
from calfkit_worker.engine.entries import SourceTopic
from calfkit_worker.engine.frame import Frame
from calfkit_worker.runtime import intake
from calfkit_worker.runtime.attempt import Attempt, Tenure
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.runtime.intake import Delivery
from calfkit_worker.runtime.scheduler import RunQueues
from calfkit_worker.runtime.step_services import PartitionServices
from calfkit_worker.runtime.timers import Timers
from calfkit_worker.services.outbox import REFUSED
from calfkit_worker.store.fenced_log import FencedLog
from calfkit_worker.store.journal import INLETS, WINDOW, WINDOW_IF_NOT_REPEAT_SAFE, Journal, Mark
from calfkit_worker.tasks import Tasks

_BUFFER_BYTES = 16 * 1024 * 1024
_LAST_FLUSH = 1.5


class Partition:
    def __init__(self, site: HostedNode, number: int, reader: Reader) -> None:
        services, topics = site.services, site.node.topics
        transport = services.transport
        log = FencedLog(
            transport, TopicPartition(topics.journal, number), services.fanout, services.retry
        )
        window = WINDOW if site.node.repeat_safe else WINDOW_IF_NOT_REPEAT_SAFE
        self.journal = Journal(log, window, transport.now)
        self.topics: dict[SourceTopic, TopicPartition] = {
            "input": TopicPartition(topics.input, number),
            "returns": TopicPartition(topics.returns, number),
        }
        self.is_serving = False
        self._site = site
        self._reader = reader
        self._failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._writer = Tasks(self._fail)
        self._tasks = Tasks(self._fail)
        self._lanes = RunQueues(self._handle, self._tasks)
        self._alarms = Timers(site, number, self.journal, self._tasks)
        for_steps = PartitionServices(site, number, self._alarms)
        self._tenure = Tenure(site, number, self.journal, self._alarms, for_steps)
        self._buffers = {inlet: _Buffer(site, reader, self.topics[inlet]) for inlet in INLETS}
        self._frames_counted = 0
        self._first_seen: dict[str, float] = {}

    @property
    def load(self) -> int:
        """How much is under way, leaving out what waits for a person."""
        working = sum(1 for frame in self.journal.frames.values() if not frame.parked)
        return working + self._buffers["input"].records

    def waiting(self) -> Counter[str]:
        """Count the open frames by what they wait for."""
        frames = self.journal.frames.values()
        return Counter("person" if f.parked else "callee" for f in frames if f.parked or f.sent)

    def awaited(self, before: float) -> set[str]:
        """List the topics of the calls that have had no answer since before this time."""
        frames = self.journal.frames.values()
        calls = {i: frame.batch[i].topic or "" for frame in frames for i in frame.sent}
        now = self._site.services.transport.now()
        self._first_seen = {i: self._first_seen.get(i, now) for i in calls}
        return {topic for i, topic in calls.items() if self._first_seen[i] <= before}

    def abandon(self, error: Exception) -> None:
        self._fail(error)

    async def serve(
        self,
        first_offset: Callable[[TopicPartition], Awaitable[int]],
        on_serving: Callable[[], None],
    ) -> None:
        """Serve until cancelled. If this raises, the partition can be claimed afresh."""
        await self.journal.restore(self._site.group, lambda inlet: first_offset(self.topics[inlet]))
        self._writer.start(self.journal.run())
        self._alarms.open()
        try:
            for inlet in INLETS:
                self._reader.follow(self.topics[inlet], self.journal.offsets[inlet].resume_at)
            self._count_frames(len(self.journal.frames))
            self.is_serving = True
            on_serving()
            raise await self._failure
        finally:
            await self._close()

    def receive(self, topic: str, records: Sequence[Record]) -> None:
        node = self._site.node
        inlet: SourceTopic = "input" if topic == node.topics.input else "returns"
        for record in records:
            if self.journal.offsets[inlet].admit(record.offset, record.timestamp):
                self._buffers[inlet].add(record)
                delivery = intake.read(node, inlet, record)
                message = delivery.message
                lane = message and (message.frame_id if node.parallel else message.correlation_id)
                self._lanes.submit(lane, delivery)

    async def _handle(self, delivery: Delivery) -> None:
        message = delivery.message
        current_run.set(message.correlation_id if message else None)
        if delivery.problem:
            await self._refuse(delivery, delivery.problem)
        if frame := await self._frame_for(delivery):
            await Attempt(self._tenure, delivery, frame).run()
            self._alarms.watch(frame)
            self._count_frames(len(self.journal.frames))
        self.journal.offsets[delivery.inlet].finish(delivery.record.offset)
        if self._site.node.is_leaf:
            self.journal.flush_soon()  # Nothing else keeps a crash from running it again.
        else:
            self.journal.flush_later()
        self._buffers[delivery.inlet].remove(delivery.record)

    async def _frame_for(self, delivery: Delivery) -> Frame | None:
        message = delivery.message
        if message is None:
            return None
        frame = self.journal.frames.get(message.frame_id or "")
        if frame and frame.call.correlation_id != message.correlation_id:
            return None  # It is in another lane, where a step of that frame may be running.
        if not isinstance(message, CallMessage):
            return frame
        first = frame.call if frame else self.journal.closed.get(message.frame_id)
        if first is None:
            return Frame(message)
        answer = _answer_to_repeat(self._site.node.name, message, first)
        if answer and message.reply_to:
            with suppress(*REFUSED):
                await self._site.services.outbox.send(message.reply_to, answer)
        return frame

    async def _refuse(self, delivery: Delivery, problem: ErrorReport) -> None:
        node, outbox, record = self._site.node, self._site.services.outbox, delivery.record
        report = problem.model_copy(update={"origin_node_id": node.name})
        await outbox.dead_letter(node.name, report, record, delivery.replay_to)
        found = wire.salvage(record.value)
        if found and found.reply_to and not node.only_observes:
            fault = wire.reply_to(found, report=report, emitter_node_id=node.name)
            await outbox.reply(node.name, found.reply_to, fault)

    def _count_frames(self, count: int) -> None:
        if change := count - self._frames_counted:
            self._frames_counted = count
            self._site.open_frames += change
            telemetry.open_frames.add(change, {"calfkit.node": self._site.node.name})

    def _fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    async def _close(self) -> None:
        self.is_serving = False
        for topic in self.topics.values():
            self._reader.drop(topic)
        self._alarms.close()
        self._count_frames(0)
        try:
            await self._tasks.cancel()
            if self._writer:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.journal.flush(), _LAST_FLUSH)
        finally:
            await self._writer.cancel()


def _answer_to_repeat(node: str, call: CallMessage, first: CallMessage | Mark) -> Envelope | None:
    if call.is_root and first.inbox and not call.handoffs:
        # A client has started the run again, and can find it in the first one's inbox.
        return DuplicateMessage(
            correlation_id=call.correlation_id,
            start_id=call.start_id,
            inbox=first.inbox,
            first_start_id=first.start_id,
        )
    if call.is_root or not isinstance(first, Mark) or first.handed_off:
        return None
    # The real reply is ahead of this one. So only a caller that has itself been repeated, after
    # its own dedup window, takes any notice, and it would otherwise wait for ever.
    report = ErrorReport(
        error_type=FaultTypes.RUN_DUPLICATE,
        message="This call was answered before, and is not run again.",
        origin_node_id=node,
    )
    return wire.reply_to(call, report=report, emitter_node_id=node)


class _Buffer:
    """Counts the records of one topic that wait in memory, and pauses it when they are many."""

    def __init__(self, site: HostedNode, reader: Reader, topic: TopicPartition) -> None:
        self.records = 0
        self._bytes = 0
        self._size = site.buffer_size
        self._reader = reader
        self._topic = topic
        self._paused = False

    def add(self, record: Record) -> None:
        self.records += 1
        self._bytes += len(record.value or b"")
        if not self._paused and (self.records >= self._size or self._bytes >= _BUFFER_BYTES):
            self._paused = True
            self._reader.pause(self._topic)

    def remove(self, record: Record) -> None:
        self.records -= 1
        self._bytes -= len(record.value or b"")
        if self._paused and self.records <= self._size // 2 and self._bytes <= _BUFFER_BYTES // 2:
            self._paused = False
            self._reader.resume(self._topic)
