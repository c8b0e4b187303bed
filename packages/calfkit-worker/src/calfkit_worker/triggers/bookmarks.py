"""How far each node has read the topics that it subscribes to.

A group's offsets say the same, but Kafka forgets them after a week without members, and they do
not tell a topic from one that was deleted and made anew under its name.
"""

from typing import TypeAlias

from calfkit_client.broker.provisioning import Topics
from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import TopicPartition, Transport
from calfkit_core.exceptions import MissingTopicsError, TopicConfigError
from calfkit_core.formats.rows import Bookmark, Spread
from calfkit_core.formats.topics import BOOKMARKS
from calfkit_worker.contract.node import Node
from calfkit_worker.health import Harm, Problems, names_of
from calfkit_worker.services.outbox import remaking

_REFUSED = (MissingTopicsError, TopicConfigError)
_Row: TypeAlias = Bookmark | Spread


class Bookmarks:
    """A worker that may not use the table says so, and goes by its groups' offsets alone."""

    def __init__(
        self, transport: Transport, topics: Topics, problems: Problems, timeout: float
    ) -> None:
        self._table: Table[_Row] = Table(transport, BOOKMARKS, _Row, timeout=timeout)
        self._topics = topics
        self._problems = problems
        self._nodes: list[Node] = []
        self._is_allowed = True
        self._written: dict[str, _Row] = {}
        self._table.wipe_listeners.append(lambda lost: self._written.clear())

    async def open(self, nodes: list[Node]) -> None:
        self._nodes = nodes
        try:
            await self._topics.require([BOOKMARKS])
        except _REFUSED as error:
            self._do_without(error)

    async def close(self) -> None:
        await self._table.close()

    async def sync(self) -> None:
        try:
            if self._is_allowed:
                await self._table.sync()
        except _REFUSED as error:
            self._do_without(error)

    def get(self, node: Node, partition: TopicPartition) -> Bookmark | None:
        row = self._table.rows.get(_key(node, partition))
        return row if isinstance(row, Bookmark) else None

    def spread(self, node: Node) -> int | None:
        """How many of the node's own partitions take its keyed records."""
        row = self._table.rows.get(node.topics.group)
        return row.partitions if isinstance(row, Spread) else None

    async def put(self, node: Node, partition: TopicPartition, bookmark: Bookmark) -> None:
        await self._put(_key(node, partition), bookmark)

    async def put_spread(self, node: Node, partitions: int) -> None:
        await self._put(node.topics.group, Spread(partitions=partitions))

    async def _put(self, key: str, row: _Row) -> None:
        if self._is_allowed and self._written.get(key) != row:
            try:
                await remaking(self._topics, BOOKMARKS, lambda: self._table.put(key, row))
            except _REFUSED as error:
                self._do_without(error)
            self._written[key] = row

    def _do_without(self, error: Exception) -> None:
        self._is_allowed = False
        self._problems.report(
            BOOKMARKS,
            Harm.NONE,
            f"If Kafka forgets the offsets of {names_of(self._nodes)}, subscribed records will be "
            f"skipped. Allow Read and Write on {BOOKMARKS!r}, then restart. {error}",
        )


def _key(node: Node, partition: TopicPartition) -> str:
    # Not the consumer group, so that a node keeps its place when it is given another.
    return f"{node.topics.group}/{partition.topic}/{partition.partition}"
