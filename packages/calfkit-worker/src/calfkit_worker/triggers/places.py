"""Decides where a node reads its subscribed topics from, and stores how far it has got."""

import asyncio

from calfkit_client.broker.transport import Membership, TopicPartition, Transport, describe_one
from calfkit_core.formats.rows import Bookmark
from calfkit_core.logs import get_logger
from calfkit_worker.contract.node import Node
from calfkit_worker.tasks import all_of
from calfkit_worker.triggers.bookmarks import Bookmarks

logger = get_logger("worker")


class Places:
    """A bookmark is written only after its offset is committed, so one that is ahead of the
    group shows that someone has moved the group back."""

    def __init__(self, transport: Transport, bookmarks: Bookmarks, node: Node, group: str) -> None:
        self.reached: dict[TopicPartition, Bookmark] = {}
        """For each partition that is being read. Everything before it has been forwarded."""
        self._transport = transport
        self._bookmarks = bookmarks
        self._node = node
        self._group = group
        self._committed: dict[TopicPartition, Bookmark] = {}
        self._remembered: dict[TopicPartition, Bookmark] = {}
        """Stands in for bookmarks that were lost, or may not be kept."""
        self._held: set[TopicPartition] = set()
        """Those that this worker has ever committed."""

    async def begin(self, *, from_start: bool) -> None:
        """Fix the start of each topic that the node has never read. Call it before joining."""
        for topic, info in (await self._transport.describe(self._node.public_topics)).items():
            first, *others = partitions = [TopicPartition(topic, n) for n in range(info.partitions)]
            spans = await asyncio.gather(*map(self._transport.offsets, partitions))
            await self._bookmarks.sync()
            if self._bookmarks.get(self._node, first):
                continue
            if (await self._transport.group(self._group, partitions)).offsets:
                continue
            for partition, span in zip(partitions, spans, strict=True):
                offset = span.start if from_start else span.stop
                self._remembered[partition] = Bookmark(offset=offset, topic_id=info.id)
            # The first partition's goes last, since other replicas take it to stand for all.
            await all_of([self._bookmark(partition) for partition in others])
            await self._bookmark(first)

    async def older_than(
        self, membership: Membership, partition: TopicPartition
    ) -> dict[TopicPartition, int]:
        """If this partition is an added one, give those that its keys were in, with places."""
        await self._bookmarks.sync()
        if self._known(partition) or await membership.committed(partition) is not None:
            return {}
        lower = [TopicPartition(partition.topic, number) for number in range(partition.partition)]
        return {each: bookmark.offset for each in lower if (bookmark := self._known(each))}

    async def take_up(self, membership: Membership, partition: TopicPartition) -> None:
        """Find where reading goes on. A partition that nothing is known of is new: read it all."""
        await self._bookmarks.sync()
        bookmark = self._known(partition)
        committed = await membership.committed(partition)
        if bookmark and not bookmark.topic_id and committed is None and partition in self._held:
            bookmark = None  # A group that has members loses an offset only with its topic.
        if bookmark and committed in (None, bookmark.offset):
            self.reached[partition] = bookmark
            return
        info = await describe_one(self._transport, partition.topic)
        topic_id = info.id if info else None
        place = self.reached[partition] = Bookmark(offset=committed or 0, topic_id=topic_id)
        if bookmark and bookmark.topic_id == place.topic_id and place.offset < bookmark.offset:
            logger.warning(
                "The group %r was rewound from offset %d to %d in partition %d of %r. %r skips "
                "the records that it still remembers having run, as repeats, so that nothing is "
                "done twice. To run those again, write them to the topic again.",
                *(self._group, bookmark.offset, place.offset, partition.partition, partition.topic),
                self._node.name,
            )

    def move(self, partition: TopicPartition, offset: int, topic_id: str | None = None) -> None:
        topic_id = topic_id or self.reached[partition].topic_id
        self.reached[partition] = Bookmark(offset=offset, topic_id=topic_id)

    async def commit(self, membership: Membership, partition: TopicPartition) -> bool:
        """Return whether the group has the place that was reached."""
        if (place := self.reached.get(partition)) is None:
            return False  # A rebalance has taken it meanwhile.
        if self._committed.get(partition) != place:
            if not await membership.commit({partition: place.offset}):
                return False
            self._committed[partition] = self._remembered[partition] = place
            self._held.add(partition)
        return True

    async def save(self, membership: Membership, partition: TopicPartition) -> None:
        await self.commit(membership, partition)
        if partition in self._committed:
            await self._bookmark(partition)

    def release(self) -> None:
        self.reached, self._committed = {}, {}

    def _known(self, partition: TopicPartition) -> Bookmark | None:
        return self._bookmarks.get(self._node, partition) or self._remembered.get(partition)

    async def _bookmark(self, partition: TopicPartition) -> None:
        await self._bookmarks.put(self._node, partition, self._remembered[partition])
