"""The topic that a client's runs report to."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakSet, WeakValueDictionary

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.transport import (
    Reader,
    Record,
    TopicPartition,
    Transport,
    partition_of,
    read_range,
)
from calfkit_client.inbox.event_stream import EventStream
from calfkit_client.inbox.feed import Feed
from calfkit_client.runs.results import terminal_of
from calfkit_core.exceptions import CalfkitError, ClientClosedError, MissingTopicsError
from calfkit_core.faults import FaultTypes
from calfkit_core.formats import wire
from calfkit_core.formats.topics import EPHEMERAL_INBOX
from calfkit_core.formats.wire import DuplicateMessage, EventMessage, ReplyMessage, WireMessage
from calfkit_core.ids import new_id
from calfkit_core.logs import get_logger

logger = get_logger("client")

_REMEMBERED_REPLIES = 4096


class Inbox:
    """Reads the inbox, and passes each record to its run's feed and to every event stream."""

    def __init__(self, transport: Transport, topics: Topics, topic: str | None) -> None:
        self.topic = topic or EPHEMERAL_INBOX + new_id()
        self.streams: WeakSet[EventStream] = WeakSet()
        self._ephemeral = topic is None
        self._transport = transport
        self._topics = topics
        # Weak, so that a run whose handle was dropped costs nothing here.
        self._feeds: WeakValueDictionary[bytes, WeakSet[Feed]] = WeakValueDictionary()
        self._replies_seen: dict[tuple[str | None, ...], None] = {}
        self._replays: set[asyncio.Task[None]] = set()
        self._reader: Reader | None = None
        self._opening = asyncio.Lock()
        self._closed = False

    async def open(self) -> None:
        async with self._opening:
            if self._closed:
                raise ClientClosedError()
            if self._reader:
                return
            await self._transport.start()
            await self._topics.require([self.topic])
            starts = {TopicPartition(self.topic, 0): 0}
            if not self._ephemeral:
                for partition in await self._partitions(self.topic):
                    starts[partition] = (await self._transport.offsets(partition)).stop
            self._reader = self._transport.reader(self._on_records)
            for partition, offset in starts.items():
                self._reader.follow(partition, offset)

    async def close(self) -> None:
        async with self._opening:
            self._closed = True
            for feed in [feed for feeds in self._feeds.values() for feed in feeds]:
                feed.abort()
            for stream in list(self.streams):
                stream._close()
            for replay in self._replays:
                replay.cancel()
            await asyncio.gather(*self._replays, return_exceptions=True)
            reader, self._reader = self._reader, None
        if reader:
            await reader.close()
            if self._ephemeral:
                with suppress(CalfkitError, TimeoutError):
                    await asyncio.wait_for(self._transport.delete(self.topic), 3)

    def feed(self, correlation_id: str, start_id: str | None = None) -> Feed:
        feeds_of_run = self._feeds.setdefault(correlation_id.encode(), WeakSet())
        return Feed(correlation_id, start_id, feeds_of_run)

    def replay(self, feed: Feed, topic: str) -> None:
        """Fill a feed with what `topic` holds for its run already."""
        if feed.held is None:
            feed.held = []
            task = asyncio.create_task(self._replay(feed, topic))
            self._replays.add(task)
            task.add_done_callback(self._replays.discard)

    async def _replay(self, feed: Feed, topic: str) -> None:
        try:
            position = await self._read_into(feed, topic, 0)
            while topic != self.topic and not feed.ended:
                await asyncio.sleep(0.5)  # Nothing else here reads another client's inbox.
                position = await self._read_into(feed, topic, position)
        except MissingTopicsError:
            feed.fail(
                FaultTypes.RUN_DUPLICATE,
                f"Run {feed.correlation_id!r} was started before, by a client whose inbox is "
                "gone. To get the result on a retry, give every client the same inbox_topic.",
            )
        except (CalfkitError, TimeoutError) as error:
            feed.abort(error)
        finally:
            held, feed.held = feed.held or [], None
            for offset, message in held:
                feed.add(offset, message)

    async def _read_into(self, feed: Feed, topic: str, position: int) -> int:
        """Give a feed its run's records from `position` on, and return where they ended."""
        key = feed.correlation_id.encode()
        found: list[tuple[int, WireMessage]] = []

        def on_record(record: Record) -> None:
            message = _decode(record) if record.key == key else None
            if isinstance(message, EventMessage | ReplyMessage):
                found.append((record.offset, message))

        if not (partitions := await self._partitions(topic)):
            raise MissingTopicsError([topic])
        partition = partitions[partition_of(key, len(partitions))]
        stored = await self._transport.offsets(partition)
        unread = range(max(position, stored.start), stored.stop)
        await read_range(self._transport, partition, unread, on_record)
        starts = dict.fromkeys(message.start_id for _, message in found if message.start_id)
        feed.start_id = feed.start_id or next(reversed(starts), None)
        for offset, message in found:
            feed.add(offset, message)
        return stored.stop

    async def _partitions(self, topic: str) -> list[TopicPartition]:
        found = (await self._transport.describe([topic])).get(topic)
        return [TopicPartition(topic, number) for number in range(found.partitions if found else 0)]

    def _on_records(self, _: TopicPartition, records: Sequence[Record]) -> None:
        for record in records:
            feeds = list(self._feeds.get(record.key or b"", ()))
            if not (feeds or self.streams) or not (message := _decode(record)):
                continue
            for feed in feeds:
                self._deliver(feed, record.offset, message)
            if self.streams:
                self._broadcast(message)

    def _deliver(self, feed: Feed, offset: int, message: WireMessage) -> None:
        if isinstance(message, DuplicateMessage):
            # A worker that restarts may take a start for a duplicate of itself.
            if message.start_id == feed.start_id != message.first_start_id:
                feed.join(message.first_start_id)
                self.replay(feed, message.inbox)
        elif feed.held is not None:
            feed.held.append((offset, message))
        else:
            feed.add(offset, message)

    def _broadcast(self, message: WireMessage) -> None:
        if isinstance(message, EventMessage):
            for stream in self.streams:
                stream._offer(message.event)
        elif isinstance(message, ReplyMessage):
            # A worker that restarts may send a reply again.
            identity = message.correlation_id, message.start_id, message.call_id
            if identity in self._replies_seen:
                return
            self._replies_seen[identity] = None
            if len(self._replies_seen) > _REMEMBERED_REPLIES:
                del self._replies_seen[next(iter(self._replies_seen))]
            for stream in self.streams:
                stream._offer(terminal_of(message))


def _decode(record: Record) -> WireMessage | None:
    try:
        return wire.decode(record.value)
    except ValueError as error:
        logger.warning("Cannot read offset %d of %r: %r", record.offset, record.topic, str(error))
        return wire.unreadable_reply(record.value, str(error))
