"""A mesh inside one test."""

import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from typing import Any

from calfkit_client.broker.provisioning import ProvisioningConfig
from calfkit_client.client import Client
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.limits import check_delay
from calfkit_core.logs import get_logger
from calfkit_worker.contract.node import node_of
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport
from calfkit_worker.worker import Worker

logger = get_logger("testing")


class MemoryMesh:
    """Serves nodes with the real worker on a broker in memory, and gives a `Client` of it.

    More can be deployed later with `Worker(client, ...)`. Its clock starts at `now`, if given.
    Other keyword arguments are the client's: `inbox_topic`, `deps_factory` and
    `firehose_buffer_size`.
    """

    def __init__(
        self,
        *nodes: BaseNodeDef,
        max_workers: int = 32,
        max_message_bytes: int | None = None,
        now: datetime | None = None,
        **client_options: Any,
    ) -> None:
        if now is not None and not (isinstance(now, datetime) and now.tzinfo):
            raise ValueError(f"now is a datetime with a time zone, not {now!r:.80}.")
        ahead = now.timestamp() - time.time() if now else 0
        self._broker = MemoryBroker(lambda: time.time() + ahead)
        transport = MemoryTransport(self._broker, max_message_bytes)
        provisioning = ProvisioningConfig(enabled=True)
        self._client = Client(transport, provisioning=provisioning, **client_options)
        self._worker = Worker(self._client, nodes, max_workers)
        self._stack = AsyncExitStack()
        _warn_of_absent_tools(nodes)

    @property
    def now(self) -> datetime:
        """The time by the mesh's clock."""
        return datetime.fromtimestamp(self._broker.now(), UTC)

    async def advance(self, seconds: float, *, patience: float = 1.0) -> None:
        """Move the mesh's clock forward. Return once all that fell due has happened, in order.

        Before each move, steps that are running get about `patience` real seconds to finish.
        """
        await self._broker.clock.advance(
            check_delay("seconds", seconds), check_delay("patience", patience)
        )

    async def __aenter__(self) -> Client:
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._client)
            await stack.enter_async_context(self._worker)
            self._stack = stack.pop_all()
        return self._client

    async def __aexit__(self, *exc_info: object) -> None:
        await self._stack.aclose()


def _warn_of_absent_tools(nodes: Sequence[BaseNodeDef]) -> None:
    # Such a call waits for its worker, which in a test looks like a hang.
    served = {node_of(node).topics for node in nodes}
    for agent in map(node_of, nodes):
        for topic in agent.topic_names():
            if (tool := NodeTopics.containing(topic)) and tool not in served:
                message = "%r may call %r, which this mesh does not serve. Pass it to MemoryMesh."
                logger.warning(message, agent.name, tool.name)
