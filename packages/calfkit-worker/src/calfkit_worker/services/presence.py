"""A worker's heartbeats in the directory, and its view of everyone else's."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.transport import Transport
from calfkit_client.control.directory import Directory
from calfkit_core.exceptions import CalfkitError
from calfkit_core.formats.rows import Heartbeat, ToolBinding
from calfkit_core.ids import new_id
from calfkit_core.logs import get_logger
from calfkit_worker.config import ControlPlaneConfig
from calfkit_worker.contract.node import Node
from calfkit_worker.tasks import Tasks, all_of

logger = get_logger("worker")


class Presence:
    """Lists this worker's nodes in the directory, and looks others up there."""

    def __init__(
        self, transport: Transport, config: ControlPlaneConfig, retry: BrokerRetry, worker: str
    ) -> None:
        self._directory = Directory(
            transport, config.reader_tuning, config.catchup_timeout, config.stale_after
        )
        self._transport = transport
        self._config = config
        self._retry = retry
        self._worker = worker
        self._replica = new_id()
        self._started = transport.now()
        self._listings: dict[Node, tuple[str, Sequence[ToolBinding] | None]] = {}
        self._changed = asyncio.Event()
        self._tasks = Tasks(lambda error: logger.error("Heartbeats have stopped: %r", error))

    def announce(self, node: Node, group: str, tools: Sequence[ToolBinding] | None) -> None:
        self._listings[node] = group, tools
        self._changed.set()

    async def open(self, nodes: Collection[Node]) -> None:
        tables = {self._directory.table_for(kind) for node in nodes for kind in node.discovers()}
        await all_of([table.sync() for table in sorted(tables, key=lambda table: table.topic)])

    async def live(self, kind: str) -> Mapping[str, Heartbeat]:
        await self._retry(self._directory.table_for(kind).sync)
        return self._directory.live(kind)

    async def appear(self) -> None:
        await self._beat()
        self._tasks.start(self._keep_beating())

    async def vanish(self) -> None:
        await self._tasks.cancel()
        self._listings = {node: (group, None) for node, (group, _) in self._listings.items()}
        with suppress(CalfkitError, TimeoutError):  # Then the heartbeats go stale instead.
            await asyncio.wait_for(self._beat(), 2)

    async def close(self) -> None:
        await self._directory.close()

    async def _keep_beating(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._config.heartbeat_interval):
                    await self._changed.wait()
            try:
                await self._retry(self._beat)
            except Exception as error:
                logger.warning("Cannot write a heartbeat: %r", error)

    async def _beat(self) -> None:
        self._changed.clear()
        await all_of([self._write(node) for node in self._listings])

    async def _write(self, node: Node) -> None:
        group, tools = self._listings[node]
        heartbeat = Heartbeat(
            name=node.name,
            kind=node.kind,
            description=node.definition.description,
            tools=list(tools or ()),
            worker=self._worker,
            group=group,
            started=self._started,
            last_seen=self._transport.now(),
            stale_after=self._config.stale_after or 3 * self._config.heartbeat_interval,
        )
        key = f"{node.kind}/{node.name}/{self._replica}"
        await self._directory.table_for(node.kind).put(key, None if tools is None else heartbeat)
