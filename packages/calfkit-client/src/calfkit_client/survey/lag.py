"""Counts the records that nodes have not finished."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Self, TypeVar

from aiokafka.errors import KafkaError

from calfkit_client.broker.transport import TopicInfo, TopicPartition, Transport
from calfkit_core.exceptions import CalfkitError
from calfkit_core.formats.namespace import Namespace
from calfkit_core.formats.topics import NodeTopics, forwarding_group

_AT_ONCE = 16
_PATIENCE = 15

_T = TypeVar("_T")
_Offsets = dict[TopicPartition, int]


class LagMeter:
    """It gives no count where this user may not know one."""

    def __init__(
        self, broker: Transport, namespace: Namespace, topics: Mapping[str, TopicInfo]
    ) -> None:
        self._broker = broker
        self._namespace = namespace
        self._topics = topics
        self._slots = asyncio.Semaphore(_AT_ONCE)

    @classmethod
    async def open(cls, broker: Transport, namespace: Namespace) -> Self:
        return cls(broker, namespace, await broker.describe(await broker.topics()))

    def nodes(self) -> list[NodeTopics]:
        """List the namespace's nodes that have ever been called or served."""
        found = {t: NodeTopics.containing(self._namespace.plain(t)) for t in self._topics}
        return [n for t, n in found.items() if n and t == self._namespace.topic(n.input)]

    async def lag(self, node: NodeTopics, group: str) -> int | None:
        async def measure() -> int:
            private = self._partitions(node.input, node.returns)
            done = await self._committed(self._namespace.group(group), private)
            # Nothing lists a node's public topics but the commits of the group that reads them.
            forwarder = self._namespace.group(forwarding_group(group, node.name))
            public = await self._committed(forwarder, None)
            return await self._beyond(dict.fromkeys(private, 0) | done | public)

        return await self._if_known(measure)

    async def backlogs(self, nodes: Iterable[NodeTopics]) -> dict[NodeTopics, int]:
        """Count the calls that wait for nodes which no worker serves."""
        counts: dict[NodeTopics, int] = {}
        uncommitted: list[NodeTopics] = []

        async def count(node: NodeTopics, done: _Offsets) -> None:
            inputs = self._partitions(node.input)
            counts[node] = await self._beyond({p: done.get(p, 0) for p in inputs})

        async def measure(node: NodeTopics) -> None:
            group = self._namespace.group(node.group)
            await count(node, done := await self._committed(group, self._partitions(node.input)))
            if counts[node] and not done and self._namespace.topic(node.journal) in self._topics:
                uncommitted.append(node)

        await asyncio.gather(*(self._if_known(partial(measure, node)) for node in nodes))
        # These may have been served under a `group_id`, which nothing records once they stop.
        if uncommitted:
            done = await self._furthest(self._partitions(*(node.input for node in uncommitted)))
            await asyncio.gather(*(self._if_known(partial(count, n, done)) for n in uncommitted))
        return counts

    async def _furthest(self, partitions: list[TopicPartition]) -> _Offsets:
        """Return the highest offset that any of the namespace's groups has for each."""
        prefix = self._namespace.group("")
        groups = [
            g for g in await self._if_known(self._broker.groups) or () if g.startswith(prefix)
        ]
        asked = (self._if_known(partial(self._committed, group, partitions)) for group in groups)
        commits = [offsets for offsets in await asyncio.gather(*asked) if offsets]
        return {p: max((offsets.get(p, 0) for offsets in commits), default=0) for p in partitions}

    async def _committed(self, group: str, partitions: list[TopicPartition] | None) -> _Offsets:
        offsets = (await self._broker.group(group, partitions)).offsets
        return {p: offset for p, offset in offsets.items() if p.topic in self._topics}

    async def _beyond(self, done: _Offsets) -> int:
        spans = await asyncio.gather(*map(self._broker.offsets, done))
        behind = zip(spans, done.values(), strict=True)
        return sum(len(range(max(span.start, offset), span.stop)) for span, offset in behind)

    async def _if_known(self, ask: Callable[[], Awaitable[_T]]) -> _T | None:
        try:
            async with self._slots, asyncio.timeout(_PATIENCE):
                return await ask()
        except (CalfkitError, KafkaError, TimeoutError):
            return None

    def _partitions(self, *plain: str) -> list[TopicPartition]:
        topics = [t for t in map(self._namespace.topic, plain) if t in self._topics]
        return [TopicPartition(t, n) for t in topics for n in range(self._topics[t].partitions)]
