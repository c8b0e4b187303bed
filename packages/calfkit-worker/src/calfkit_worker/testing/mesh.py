"""A mesh inside one test."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import Any

from calfkit_client.broker.provisioning import ProvisioningConfig
from calfkit_client.client import Client
from calfkit_core.formats.topics import NodeTopics
from calfkit_core.logs import get_logger
from calfkit_worker.contract.node import node_of
from calfkit_worker.nodes.definition import BaseNodeDef
from calfkit_worker.testing.broker import MemoryBroker
from calfkit_worker.testing.transport import MemoryTransport
from calfkit_worker.worker import Worker

logger = get_logger("testing")


class MemoryMesh:
    """Serves nodes with the real worker on a broker in memory, and gives a `Client` of it.

    More can be deployed later with `Worker(client, ...)`. Other keyword arguments are the
    client's: `inbox_topic`, `deps_factory` and `firehose_buffer_size`.
    """

    def __init__(
        self,
        *nodes: BaseNodeDef,
        max_workers: int = 32,
        max_message_bytes: int | None = None,
        **client_options: Any,
    ) -> None:
        transport = MemoryTransport(MemoryBroker(), max_message_bytes)
        provisioning = ProvisioningConfig(enabled=True)
        self._client = Client(transport, provisioning=provisioning, **client_options)
        self._worker = Worker(self._client, nodes, max_workers)
        self._stack = AsyncExitStack()
        _warn_of_absent_tools(nodes)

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
                logger.warning(message, agent.name, tool.group.partition(".")[2])
