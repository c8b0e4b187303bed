"""Copies a node's public topics into its private input, which the journal protects."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial

from calfkit_client.broker.transport import Jump, Membership, Record, TopicPartition
from calfkit_core.exceptions import CalfkitError
from calfkit_core.formats.topics import forwarding_group
from calfkit_core.polling import poll
from calfkit_worker.health import Harm, Problems, cause_of
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.tasks import Tasks, all_of, every
from calfkit_worker.triggers.bookmarks import Bookmarks
from calfkit_worker.triggers.copier import Copier
from calfkit_worker.triggers.growth import until_forwarded
from calfkit_worker.triggers.homes import Homes
from calfkit_worker.triggers.places import Places

_SLICE = 64
_SAVE_INTERVAL = 1.0
_LAST_SAVE = 2.0
_RETRY_PAUSE = 2.0


class Forwarder:
    """Each partition has a task of its own, so one that is stuck holds up no other."""

    def __init__(
        self, hosted: HostedNode, load: Callable[[], int], bookmarks: Bookmarks, problems: Problems
    ) -> None:
        self.hosted = hosted
        self._node = hosted.node
        self._load = load
        self._problems = problems
        self._transport = hosted.services.transport
        self.group = forwarding_group(hosted.group, self._node.name)
        self.is_hopeless = False
        self._places = Places(self._transport, bookmarks, self._node, self.group)
        homes = Homes(self._transport, bookmarks, self._node)
        self._copier = Copier(self._node, hosted.services.outbox, hosted.services.namespace, homes)
        self._reader = self._transport.reader(self._on_news, on_jump=self._on_news)
        self._membership: Membership | None = None
        self._queues: dict[TopicPartition, asyncio.Queue[Sequence[Record] | Jump]] = {}
        self._work = f"Reading the topics of {self._node.name!r}"
        self._tasks = Tasks(self._give_up)
        self._unfixed: set[TopicPartition] = set()
        self._fixed = asyncio.Event()

    def positions(self) -> dict[TopicPartition, int]:
        return {partition: place.offset for partition, place in self._places.reached.items()}

    async def start(self, *, from_start: bool) -> None:
        """Return once it is fixed where reading starts, so that nothing written later is missed."""
        await self._places.begin(from_start=from_start)
        await self.join()
        await self._fixed.wait()

    async def join(self) -> None:
        await self._transport.join(self.group, self._node.public_topics, self)

    async def step_aside(self) -> None:
        await self.before_rebalance()
        if membership := self._membership:
            await membership.leave()
            self._membership = None
        await self.before_rebalance()  # The group may have dealt again meanwhile.

    async def close(self) -> None:
        await asyncio.gather(self.step_aside(), self._reader.close())

    async def before_rebalance(self) -> None:
        for partition in self._queues:
            self._reader.drop(partition)
        self._queues = {}
        await self._tasks.cancel()
        if membership := self._membership:
            # Unsaved, the last records are forwarded again, and the node drops them.
            with suppress(CalfkitError, TimeoutError):
                async with asyncio.timeout(_LAST_SAVE):
                    await self._save(membership)
        self._places.release()

    async def assigned(self, membership: Membership, partitions: list[TopicPartition]) -> None:
        await self.before_rebalance()
        self._membership, self.is_hopeless = membership, False
        self._problems.clear(self._work)
        self._unfixed = set(partitions)
        for partition in partitions:
            self._queues[partition] = asyncio.Queue()
            self._tasks.start(self._forward(membership, partition))
        self._tasks.start(every(_SAVE_INTERVAL, partial(self._save, membership)))
        if not partitions:
            self._fixed.set()

    def _on_news(self, partition: TopicPartition, news: Sequence[Record] | Jump) -> None:
        if queue := self._queues.get(partition):
            queue.put_nowait(news)
            if queue.qsize() > 1:
                self._reader.pause(partition)

    async def _forward(self, membership: Membership, partition: TopicPartition) -> None:
        queue, places = self._queues[partition], self._places
        if self._node.ordered:
            await self._with_retries(partition, partial(self._follow_older, membership, partition))
        await self._with_retries(partition, partial(places.take_up, membership, partition))
        await poll(partial(places.commit, membership, partition), every=0.2)
        place = places.reached[partition]
        self._reader.follow(partition, place.offset, place.topic_id)
        self._note_fixed(partition)
        while True:
            news = await queue.get()
            if isinstance(news, Jump):
                await self._with_retries(
                    partition, partial(self._copier.report_loss, partition, news)
                )
                places.move(partition, news.offset, news.topic_id)
            else:
                for start in range(0, len(news), _SLICE):
                    await self._copy(partition, some := news[start : start + _SLICE])
                    places.move(partition, some[-1].offset + 1)
                    await places.commit(membership, partition)
            if queue.empty():
                self._reader.resume(partition)

    async def _follow_older(self, membership: Membership, partition: TopicPartition) -> None:
        if older := await self._places.older_than(membership, partition):
            self._note_fixed(partition)  # It will be read from its start, however late.
            await until_forwarded(self._transport, self.group, older)

    def _note_fixed(self, partition: TopicPartition) -> None:
        self._unfixed.discard(partition)
        if not self._unfixed:
            self._fixed.set()

    async def _copy(self, partition: TopicPartition, records: Sequence[Record]) -> None:
        async def in_order(same_key: list[Record]) -> None:
            for record in same_key:
                await self._with_retries(partition, partial(self._copier.copy, record))

        await poll(lambda: self._load() < self.hosted.buffer_size, every=0.05)
        by_key: dict[Hashable, list[Record]] = {}
        for record in records:
            by_key.setdefault(record.key or record.offset, []).append(record)
        await all_of([in_order(same_key) for same_key in by_key.values()])

    async def _with_retries(
        self, partition: TopicPartition, work: Callable[[], Awaitable[None]]
    ) -> None:
        """Nothing is skipped for a refusal: the partition waits until someone has acted."""
        key, has_failed = (self, partition), False
        try:
            while True:
                try:
                    return await self.hosted.services.retry(work)
                except CalfkitError as error:
                    what = f"{self._node.name!r} cannot take records from {partition.topic!r}"
                    self._problems.report(key, Harm.NOT_READY, f"{what}. {cause_of(error)}")
                has_failed = True
                await asyncio.sleep(_RETRY_PAUSE)
        finally:
            if has_failed:
                self._problems.clear(key)

    async def _save(self, membership: Membership) -> None:
        await all_of([self._places.save(membership, p) for p in self._places.reached])

    def _give_up(self, error: BaseException) -> None:
        self._problems.on_death(self._work)(error)
        self.is_hopeless = True
        self._fixed.set()
