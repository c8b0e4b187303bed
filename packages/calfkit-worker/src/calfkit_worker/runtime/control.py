"""The tables that a worker reads and writes: the directory, cancellations and approvals."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from calfkit_client.approvals import ApprovalTable
from calfkit_client.directory import Directory
from calfkit_client.table import Table
from calfkit_client.transport import Transport
from calfkit_core import topics
from calfkit_core.exceptions import CalfkitError
from calfkit_core.ids import new_id
from calfkit_core.logs import get_logger
from calfkit_core.rows import Advert, Cancellation, ToolBinding
from calfkit_worker.config import ControlPlaneConfig
from calfkit_worker.engine.frame import CANCEL_MEMORY
from calfkit_worker.nodes.node import BaseNodeDef
from calfkit_worker.runtime.patience import Patience, Tasks, all_of

logger = get_logger("worker")

SWEEP_INTERVAL = 60.0
_CANCELS_FRESH_FOR = 0.25


class RunControl:
    """Cancellations and approvals, which always live on the cluster that the runs do."""

    def __init__(
        self, transport: Transport, config: ControlPlaneConfig, patiently: Patience
    ) -> None:
        self.cancellations: Table[Cancellation] = Table(
            transport, topics.CANCELLATIONS, Cancellation, None, config.catchup_timeout
        )
        self.approvals = ApprovalTable(transport)
        self._transport = transport
        self._patiently = patiently
        self._cancels_read_at = 0.0
        self._tasks = Tasks(lambda error: logger.warning("Cannot tidy a table: %r", error))

    async def open(self, nodes: Collection[BaseNodeDef]) -> None:
        tables: list[Table[Any]] = [self.cancellations]
        if any(node._kind == "agent" for node in nodes):
            tables.append(self.approvals)
        await all_of([table.sync() for table in tables])
        self._tasks.start(self._sweep())

    async def close(self) -> None:
        await self._tasks.cancel()
        await asyncio.gather(self.cancellations.close(), self.approvals.close())

    async def read_cancels(self, *, always: bool) -> None:
        """Catch up, since a worker that was cut off may hear of a call before its cancel."""
        now = self._transport.now()
        if always or now - self._cancels_read_at > _CANCELS_FRESH_FOR:
            await self._patiently(self.cancellations.sync)
            self._cancels_read_at = max(now, self._cancels_read_at)

    async def put(self, table: Table[Any], key: str, row: Any) -> None:
        await self._patiently(lambda: table.put(key, row))

    def forget_cancel(self, correlation_id: str) -> None:
        if correlation_id in self.cancellations.rows:
            self._tasks.start(self.put(self.cancellations, correlation_id, None))

    async def withdraw(self, approval_id: str) -> None:
        """Remove a request, and then its decisions: the other way round it would be open again."""
        await self.put(self.approvals, approval_id, None)
        self._tasks.start(self._forget_decisions(approval_id))

    def withdraw_soon(self, approval_id: str) -> None:
        self._tasks.start(self.withdraw(approval_id))

    async def _forget_decisions(self, approval_id: str) -> None:
        await self._patiently(self.approvals.sync)
        for key in list(self.approvals.decision_keys.get(approval_id, ())):
            await self.put(self.approvals, key, None)

    async def _sweep(self) -> None:
        """Remove the rows that no frame will: a cancel of no run, or a decision of no request."""
        orphans: set[str] = set()
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            for run, row in list(self.cancellations.rows.items()):
                if row.at + CANCEL_MEMORY < self._transport.now():
                    self.forget_cancel(run)
            earlier, orphans = orphans, self.approvals.decision_keys.keys() - self.approvals.rows
            for approval_id in sorted(earlier & orphans):
                self._tasks.start(self._forget_decisions(approval_id))


class Presence:
    """Lists this worker's nodes in the directory, and looks others up there."""

    def __init__(
        self, transport: Transport, config: ControlPlaneConfig, patiently: Patience, worker: str
    ) -> None:
        self._directory = Directory(
            transport, config.reader_tuning, config.catchup_timeout, config.stale_after
        )
        self._transport = transport
        self._config = config
        self._patiently = patiently
        self._worker = worker
        self._replica = new_id()
        self._started = transport.now()
        self._listings: dict[BaseNodeDef, tuple[str, Sequence[ToolBinding] | None]] = {}
        self._changed = asyncio.Event()
        self._tasks = Tasks(lambda error: logger.error("Heartbeats have stopped: %r", error))

    def announce(self, node: BaseNodeDef, group: str, tools: Sequence[ToolBinding] | None) -> None:
        self._listings[node] = group, tools
        self._changed.set()

    async def open(self, nodes: Collection[BaseNodeDef]) -> None:
        tables = {self._directory.table_for(kind) for node in nodes for kind in node._discovers()}
        await all_of([table.sync() for table in sorted(tables, key=lambda table: table.topic)])

    async def live(self, kind: str) -> Mapping[str, Advert]:
        await self._patiently(self._directory.table_for(kind).sync)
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
                await self._patiently(self._beat)
            except Exception as error:
                logger.warning("Cannot write a heartbeat: %r", error)

    async def _beat(self) -> None:
        self._changed.clear()
        await all_of([self._write(node) for node in self._listings])

    async def _write(self, node: BaseNodeDef) -> None:
        group, tools = self._listings[node]
        advert = Advert(
            name=node.node_id,
            kind=node._kind,
            description=node.description,
            tools=list(tools or ()),
            worker=self._worker,
            group=group,
            started=self._started,
            last_seen=self._transport.now(),
            stale_after=self._config.stale_after or 3 * self._config.heartbeat_interval,
        )
        key = f"{node._kind}/{node.node_id}/{self._replica}"
        await self._directory.table_for(node._kind).put(key, None if tools is None else advert)
