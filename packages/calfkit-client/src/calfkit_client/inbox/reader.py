"""The topic that a client's runs report to."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from itertools import filterfalse
from typing import Protocol
from weakref import WeakSet, WeakValueDictionary

from calfkit_client.broker.pieces import is_piece, size_of, whole
from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.room import Room
from calfkit_client.broker.transport import (
    Jump,
    Reader,
    Record,
    TopicInfo,
    TopicPartition,
    Transport,
    missing_codec,
)
from calfkit_client.inbox.archive import Archive
from calfkit_client.inbox.broadcast import Broadcast
from calfkit_client.inbox.feed import Arrival, Feed
from calfkit_core.exceptions import (
    CalfkitError,
    ClientClosedError,
    MeshUnavailableError,
    MissingTopicsError,
)
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.pieces import is_head
from calfkit_core.formats.wire import DuplicateMessage

_DIFFERS = (
    "This correlation_id was used before, with another prompt, history or deps, so nothing was "
    "started. Give each run an id of its own. To follow the first run, use client.attach()."
)
_INBOX_GONE = (
    "This run was started before, by a client whose inbox is gone. To get the result on a retry, "
    "give every client the same inbox_topic."
)
_RESULT_GONE = (
    "This run has ended, but its result is no longer in the inbox, and it is not run again. "
    "Check the inbox's retention, and that nothing deletes the topic."
)


class Tap(Protocol):
    """Hears every record of an inbox as it comes, undecoded."""

    def on_records(self, records: Sequence[Record]) -> None: ...

    def on_loss(self) -> None:
        """Records were missed, and offsets may begin again."""


class Inbox:
    """One reader, which passes each record to its run's feeds and to the broadcast.

    It also reads another client's inbox, for as long as a retry waits for a run that reports there.
    """

    def __init__(
        self, transport: Transport, topics: Topics, topic: str, on_loss: Callable[[], None]
    ) -> None:
        self.topic = topic
        self.broadcast = Broadcast()
        self.taps: list[Tap] = []
        self.whole_since = 0.0
        """When it was last made, or lost records unread. Earlier runs may have reported in vain."""
        self._transport = transport
        self._topics = topics
        self._on_loss = on_loss
        self._archive = Archive(transport)
        # Weak, so that a run whose handle was dropped costs nothing here.
        self._feeds: WeakValueDictionary[bytes, WeakSet[Feed]] = WeakValueDictionary()
        self._guests: dict[str, WeakSet[Feed]] = {}
        self._followed: dict[str, int] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._behind: dict[tuple[str, bytes | None], deque[Record]] = {}
        """The records of a run that wait while a large one of it is fetched."""
        self._room, self._retry = Room(), BrokerRetry()
        self._reader: Reader | None = None
        self._looking = asyncio.Lock()
        self._is_deleted = False
        self._is_halted = False
        self._closed = False

    @property
    def is_open(self) -> bool:
        return self.topic in self._followed

    async def open(self) -> None:
        """Return once whatever is written to the inbox from now on will be read."""
        if self._closed or self._is_deleted or not self.is_open:
            async with self._looking:
                if self._closed or self._is_deleted or not self.is_open:
                    await self._look()

    def check_readable(self) -> None:
        """Raise if nobody who waited for this inbox would hear anything."""
        if self._is_halted:
            raise missing_codec(self.topic)

    async def check(self) -> None:
        """Keep up with topics that were deleted or given partitions."""
        async with self._looking:
            await self._look()

    async def close(self) -> None:
        self._closed = True
        for feed in [feed for feeds in self._feeds.values() for feed in feeds]:
            feed.abort()
        self.broadcast.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        async with self._looking:
            reader, self._reader = self._reader, None
        await asyncio.gather(self._archive.close(), *([reader.close()] if reader else []))

    def feed(self, correlation_id: str, start_id: str | None = None) -> Feed:
        feeds_of_run = self._feeds.setdefault(correlation_id.encode(), WeakSet())
        return Feed(correlation_id, start_id, feeds_of_run)

    async def stored(self, topic: str, correlation_id: str) -> list[Record]:
        """Return what an inbox holds of a run. Raises `MissingTopicsError` if there is none."""
        if self._closed:
            raise ClientClosedError()
        await self._transport.start()
        return await self._archive.read(topic, correlation_id)

    def catch_up(self, feed: Feed, repeat: DuplicateMessage | None = None) -> None:
        """Fill a feed with what its run has reported already."""
        feed.hold()
        self._start(self._catch_up(feed, repeat))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _catch_up(self, feed: Feed, repeat: DuplicateMessage | None) -> None:
        topic = repeat.inbox if repeat else self.topic
        try:
            repeats = await self._fill(feed, topic)
            if repeat is None:
                for answer in repeats:
                    self._on_repeat(feed, answer)
            elif repeat.ended:
                is_retry = feed.start_id != feed.own_start_id
                kind = FaultTypes.RUN_DUPLICATE if is_retry else FaultTypes.DELIVERY_FAILED
                feed.fail(kind, _RESULT_GONE)
            elif not feed.ended:
                await self._join(feed, repeat)
        except MissingTopicsError:
            if topic != self.topic:
                feed.fail(FaultTypes.RUN_DUPLICATE, _INBOX_GONE)
        except CalfkitError as error:
            feed.abort(error)
        except TimeoutError:
            problem = f"The records of the inbox {topic!r} did not come. Check that this user may"
            feed.abort(MeshUnavailableError(f"{problem} read it, and attach to the run again."))
        finally:
            feed.release()

    async def _fill(self, feed: Feed, topic: str) -> list[DuplicateMessage]:
        """Give a feed its run's steps and reply, and return the answers to repeated starts."""
        records = await self._archive.read(topic, feed.correlation_id)
        arrivals = list(filter(None, map(Arrival.of, records)))
        reports = [each for each in arrivals if not isinstance(each.message, DuplicateMessage)]
        starts = dict.fromkeys(filter(None, (message.start_id for _, message in reports)))
        feed.start_id = feed.start_id or next(reversed(starts), None)
        for arrival in reports:
            feed.add(arrival)
        return [message for _, message in arrivals if isinstance(message, DuplicateMessage)]

    async def _join(self, feed: Feed, repeat: DuplicateMessage) -> None:
        """Wait for a run that is under way."""
        if repeat.inbox != self.topic:
            async with self._looking:
                self._guests.setdefault(repeat.inbox, WeakSet()).add(feed)
                await self._look()
            await self._fill(feed, repeat.inbox)
        # A result that is sure to come ends by the first start's deadline, not by the retry's.
        if feed.start_id != feed.own_start_id and (repeat.ended is False or not feed.is_empty):
            feed.expires_at = None

    async def _look(self) -> None:
        if self._closed:
            raise ClientClosedError()
        await self._transport.start()
        self._is_deleted = False
        found = await self._transport.describe([self.topic, *self._guests])
        if is_new := self.topic not in found:
            await self._topics.require([self.topic])
            found |= await self._transport.describe([self.topic])
            self._forget(self.topic)
            self._note_loss()
        for topic, guests in list(self._guests.items()):
            for feed in guests if topic not in found else ():
                feed.fail(FaultTypes.RUN_DUPLICATE, _INBOX_GONE)
            if all(feed.ended for feed in guests):
                del self._guests[topic]
                self._forget(topic)
        self._archive.keep_only([*([] if is_new else [self.topic]), *self._guests])
        for topic in self.topic, *self._guests:
            await self._follow(topic, found.get(topic), is_new=is_new and topic == self.topic)

    async def _follow(self, topic: str, info: TopicInfo | None, *, is_new: bool) -> None:
        """Read a topic from its end, and a partition that is newer than this reader whole."""
        if info is None:
            raise MissingTopicsError([topic], "It was deleted as soon as it was made. Try again.")
        known = self._followed.get(topic, 0)
        added = [TopicPartition(topic, number) for number in range(known, info.partitions)]
        starts = {
            p: 0 if known or is_new else (await self._transport.offsets(p)).stop for p in added
        }
        self._reader = self._reader or self._transport.reader(self._on_records, None, self._on_jump)
        for partition, offset in starts.items():
            self._reader.follow(partition, offset, info.id)
        for number in range(info.partitions, known):
            self._reader.drop(TopicPartition(topic, number))
        self._followed[topic] = info.partitions

    def _forget(self, topic: str) -> None:
        for number in range(self._followed.pop(topic, 0)):
            if self._reader:
                self._reader.drop(TopicPartition(topic, number))

    def _on_jump(self, partition: TopicPartition, jump: Jump) -> None:
        if jump.cause == "empty":
            return
        if jump.cause == "halted":
            self._on_halt(partition.topic)
            return
        if partition.topic == self.topic:
            self._is_deleted |= jump.cause == "deleted"
            self._note_loss()
        elif jump.cause in ("deleted", "remade"):
            for feed in self._guests.get(partition.topic, ()):
                feed.fail(FaultTypes.RUN_DUPLICATE, _INBOX_GONE)
        self._archive.keep_only(self._followed.keys() - {partition.topic})
        self._on_loss()

    def _on_halt(self, topic: str) -> None:
        feeds = list(self._guests.get(topic, ()))
        if topic == self.topic:
            self._is_halted = True
            self.broadcast.close(missing_codec(topic))
            feeds = [feed for feeds_of_run in self._feeds.values() for feed in feeds_of_run]
        for feed in feeds:
            if feed.has_handle:
                feed.abort(missing_codec(topic))

    def _note_loss(self) -> None:
        self.whole_since = self._transport.now()
        for tap in self.taps:
            tap.on_loss()

    def _on_records(self, partition: TopicPartition, records: Sequence[Record]) -> None:
        for tap in self.taps if partition.topic == self.topic else ():
            tap.on_records(records)
        for record in filterfalse(is_piece, records):
            lane = record.topic, record.key
            if lane in self._behind:
                self._behind[lane].append(record)
            elif is_head(record.value):
                self._behind[lane] = deque([record])
                for feed in (feeds := self._feeds_for(record)):
                    feed.hold()  # A result that has come is not late while it is fetched.
                self._start(self._pass_on_large(lane, feeds))
            else:
                self._pass_on(record)

    async def _pass_on_large(self, lane: tuple[str, bytes | None], held: list[Feed]) -> None:
        records = self._behind[lane]
        try:
            while records:
                record = records.popleft()
                waiting = [feed for feed in self._feeds_for(record) if not feed.ended]
                for feed in waiting:
                    feed.is_heard |= not feed.has_handle
                if not is_head(record.value):
                    self._pass_on(record)
                elif self._is_watched(record) or any(feed.has_handle for feed in waiting):
                    async with self._room.taken(size_of(record)):
                        self._pass_on(await self._retry(partial(whole, self._transport, record)))
        finally:
            del self._behind[lane]
            for feed in held:
                feed.release()

    def _feeds_for(self, record: Record) -> list[Feed]:
        is_own, guests = record.topic == self.topic, self._guests.get(record.topic, ())
        return [feed for feed in self._feeds.get(record.key or b"", ()) if is_own or feed in guests]

    def _is_watched(self, record: Record) -> bool:
        return record.topic == self.topic and bool(self.broadcast.subscriptions)

    def _pass_on(self, record: Record) -> None:
        feeds = [f for f in self._feeds_for(record) if f.has_handle or not f.is_heard]
        is_watched = self._is_watched(record)
        if not (feeds or is_watched) or not (arrival := Arrival.of(record)):
            return
        for feed in feeds:
            if isinstance(arrival.message, DuplicateMessage):
                self._on_repeat(feed, arrival.message)
            else:
                feed.add_live(arrival)
        if is_watched:
            self.broadcast.offer(arrival.message, len(record.value or b""))

    def _on_repeat(self, feed: Feed, repeat: DuplicateMessage) -> None:
        if feed.ended or repeat.start_id is None or repeat.start_id != feed.own_start_id:
            return
        feed.is_heard = True
        if repeat.differs:
            feed.fail(FaultTypes.RUN_DUPLICATE, _DIFFERS)
        # A start that is read twice is answered as a repeat of itself.
        elif feed.has_handle and (repeat.first_start_id != feed.start_id or repeat.ended):
            feed.start_id = repeat.first_start_id
            self.catch_up(feed, repeat)
