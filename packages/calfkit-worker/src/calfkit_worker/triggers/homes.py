"""Which partition of a node's input takes the records of each key."""

import asyncio

from calfkit_client.broker.transport import Transport, describe_one, partition_of
from calfkit_core.logs import get_logger
from calfkit_worker.contract.node import Node
from calfkit_worker.triggers.bookmarks import Bookmarks

logger = get_logger("worker")


class Homes:
    """Keys stay on the partitions that the node had when it was given the first.

    Going by the count of the day would give a record to an owner that lacks the earlier ones.
    """

    def __init__(self, transport: Transport, bookmarks: Bookmarks, node: Node) -> None:
        self._transport = transport
        self._bookmarks = bookmarks
        self._node = node
        self._count: int | None = None
        self._is_confirmed = False
        self._lock = asyncio.Lock()

    async def partition(self, key: bytes) -> int | None:
        async with self._lock:
            if not self._is_confirmed:
                await self._confirm()
        return self._count and partition_of(key, self._count)

    def doubt(self) -> None:
        """The input may have been made anew, and smaller."""
        self._is_confirmed = False

    async def _confirm(self) -> None:
        node = self._node
        if not (info := await describe_one(self._transport, node.topics.input)):
            self._count = None
            return
        await self._bookmarks.sync()
        recorded = self._bookmarks.spread(node)
        self._count = min(recorded or self._count or info.partitions, info.partitions)
        if self._count != recorded:
            await self._bookmarks.put_spread(node, self._count)
        if self._count < info.partitions:
            logger.warning(
                "To keep their order, %r takes keyed records on only %d of its %d partitions. To "
                "use them all, see 'Adding partitions' in the manual's page on triggers.",
                *(node.name, self._count, info.partitions),
            )
        self._is_confirmed = True
