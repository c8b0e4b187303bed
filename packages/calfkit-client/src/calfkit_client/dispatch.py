"""Hands starts to the broker, and sends again those that the broker may have lost."""

import asyncio
from collections import deque
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

from calfkit_client.broker.pieces import send_value
from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.transport import TopicInfo, TopicPartition, Transport, partition_of
from calfkit_client.inbox.feed import Feed
from calfkit_client.inbox.reader import Inbox
from calfkit_client.tables.directory import Directory
from calfkit_client.tables.spreads import Spreads
from calfkit_core.exceptions import MissingTopicsError
from calfkit_core.faults import FaultTypes
from calfkit_core.formats.namespace import Namespace
from calfkit_core.formats.wire import CONVERSATION_HEADER, ReplyMessage
from calfkit_core.logs import get_logger

logger = get_logger("client")

_MAX_UNHEARD = 4096
_MAX_UNHEARD_BYTES = 32 * 1024 * 1024
_SURELY_REMEMBERED = 12 * 3600.0
"""A worker knows a start for longer than this after its run has ended, and does not repeat it."""

_LOST = (
    "The run's messages were removed from the broker before its result came, so it is given up. "
    "It may have run. Check the topics' retention, and that nothing deletes them."
)


@dataclass
class SentStart:
    """A start, and where it was written."""

    value: bytes
    partition: TopicPartition
    offset: int
    topic_id: str | None
    checked_at: float
    """Whatever the inbox lost before then has been dealt with."""
    open_at: float
    """The run had not ended by then. One that is silent may have, if its reply was refused."""


class Dispatcher:
    """Watches a start while its handle waits. One with no handle, until a worker has read it."""

    def __init__(
        self,
        transport: Transport,
        namespace: Namespace,
        topics: Topics,
        directory: Directory,
        inbox: Inbox,
        spreads: Spreads,
    ) -> None:
        self.watched: WeakKeyDictionary[Feed, SentStart] = WeakKeyDictionary()
        self._transport = transport
        self._namespace = namespace
        self._topics = topics
        self._directory = directory
        self._inbox = inbox
        self._spreads = spreads
        self._order_locks: WeakValueDictionary[tuple[str, str], asyncio.Lock] = (
            WeakValueDictionary()
        )
        self._known: dict[str, TopicInfo] = {}
        self._unheard: deque[tuple[Feed, int]] = deque()
        self._unheard_bytes = 0

    def in_order(self, topic: str, conversation: str | None) -> AbstractAsyncContextManager[None]:
        """Keeps the order of turns that are sent at once."""
        if conversation is None:
            return nullcontext()
        return self._order_locks.setdefault((topic, conversation), asyncio.Lock())

    async def send(
        self, feed: Feed, topic: str, agent: str | None, value: bytes, partition: int | None = None
    ) -> None:
        if feed.has_handle:
            self._inbox.check_readable()
        if info := self._known.get(topic):
            try:
                return await self._send(feed, topic, info, value, partition)
            except MissingTopicsError:
                self._known.pop(topic, None)
        return await self._send(feed, topic, await self._find(topic, agent), value, partition)

    async def send_unfollowed(
        self, feed: Feed, topic: str, agent: str | None, value: bytes
    ) -> None:
        feed.on_fail = self._tell_watchers
        await self.send(feed, topic, agent, value)
        self._unheard.append((feed, len(value)))
        self._unheard_bytes += len(value)
        while self._unheard and (
            self._unheard[0][0].is_heard
            or len(self._unheard) > _MAX_UNHEARD
            or self._unheard_bytes > _MAX_UNHEARD_BYTES
        ):
            self._unheard_bytes -= self._unheard.popleft()[1]

    async def check(self) -> None:
        """Send again each start that was removed unread, or whose reply may have been."""
        self._unheard = deque((f, size) for f, size in self._unheard if not (f.is_heard or f.ended))
        self._unheard_bytes = sum(size for _, size in self._unheard)
        began, whole_since = self._transport.now(), self._inbox.whole_since
        watched = [(feed, start) for feed, start in self.watched.items() if not feed.ended]
        self.watched = WeakKeyDictionary(watched)
        topics = {*self._known, *(start.partition.topic for _, start in watched)}
        self._known = found = await self._transport.describe(sorted(topics)) if topics else {}
        spans: dict[TopicPartition, range] = {}
        for feed, start in watched:
            is_reply_in_doubt = feed.has_handle and start.checked_at < whole_since
            if is_reply_in_doubt or not feed.is_heard:
                stored = await self._stored(start, found.get(start.partition.topic), spans)
                await self._check(feed, start, stored, is_reply_in_doubt)
            else:
                start.open_at = began
            start.checked_at = max(start.checked_at, began)

    async def _stored(
        self, start: SentStart, info: TopicInfo | None, spans: dict[TopicPartition, range]
    ) -> range | None:
        """Return the offsets of the log that a start was written to, unless that log is gone."""
        partition = start.partition
        if info is None or info.id != start.topic_id or partition.partition >= info.partitions:
            return None
        if partition not in spans:
            spans[partition] = await self._transport.offsets(partition)
        return spans[partition] if start.offset < spans[partition].stop else None

    async def _check(
        self, feed: Feed, start: SentStart, stored: range | None, is_reply_in_doubt: bool
    ) -> None:
        if feed.ended or (stored and start.offset in stored and not is_reply_in_doubt):
            return
        topic, number = start.partition
        # With the inbox and the input both gone, the journal that drops a repeat may be gone too.
        is_all_gone = is_reply_in_doubt and stored is None
        if is_all_gone or self._transport.now() - start.open_at > _SURELY_REMEMBERED:
            feed.fail(FaultTypes.DELIVERY_FAILED, _LOST)
        elif info := self._known.get(topic):
            logger.warning("Sending run %r again, as it may have been lost.", feed.correlation_id)
            feed.is_heard = False
            # Only the owner of the same partition would know it for a repeat.
            await self._send(feed, topic, info, start.value, number)
            self.watched[feed].open_at = start.open_at

    async def _send(
        self, feed: Feed, topic: str, info: TopicInfo, value: bytes, number: int | None = None
    ) -> None:
        key, now = feed.correlation_id.encode(), self._transport.now()
        headers = [(CONVERSATION_HEADER, feed.conversation.encode())] if feed.conversation else []
        if feed.conversation:
            number = await self._spreads.partition(topic, feed.conversation, info.partitions)
        elif number is None and feed.may_be_retry:
            number = await self._spreads.of_run(topic, feed.correlation_id, info.partitions)
        elif number is None or number >= info.partitions:
            number = partition_of(key, info.partitions)
        offset = await send_value(
            self._transport, topic, key, value, partition=number, headers=headers
        )
        partition = TopicPartition(topic, number)
        open_at = max(now, feed.not_before)
        self.watched[feed] = SentStart(value, partition, offset, info.id, now, open_at)

    async def _find(self, topic: str, agent: str | None) -> TopicInfo:
        if topic not in (found := await self._transport.describe([topic])):
            await self._expect(topic, agent)
            found = await self._transport.describe([topic])
        if topic not in found:
            raise MissingTopicsError([topic])
        self._known[topic] = found[topic]
        return found[topic]

    async def _expect(self, topic: str, agent: str | None) -> None:
        hint = await self._directory.offline_hint(agent) if agent else ""
        try:
            await self._topics.expect([topic])
        except MissingTopicsError as error:
            named = map(self._namespace.topic, error.topics)
            raise MissingTopicsError(named, hint or error.hint) from None
        if hint:
            logger.warning("%s Its calls will wait for it.", hint)

    def _tell_watchers(self, fault: ReplyMessage) -> None:
        reason = fault.report and fault.report.message
        logger.warning("Run %r has failed. %s", fault.correlation_id, reason)
        self._inbox.broadcast.offer(fault)
