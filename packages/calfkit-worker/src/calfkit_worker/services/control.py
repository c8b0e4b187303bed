"""The tables through which people steer runs: cancellations, approvals and tokens' keys."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from calfkit_client.broker.retry import BrokerRetry
from calfkit_client.broker.table import Table
from calfkit_client.connection import Connection
from calfkit_core.exceptions import NodeFaultError
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.rows import ApprovalRow
from calfkit_worker.contract.node import Node
from calfkit_worker.engine.frame import CANCEL_MEMORY
from calfkit_worker.health import Harm, Problems, cause_of, names_of
from calfkit_worker.services.outbox import REFUSED, remaking
from calfkit_worker.tasks import Tasks, all_of, for_each

SWEEP_INTERVAL = 60.0
_CANCELS_FRESH_FOR = 0.25


class RunControl:
    """Cancellations and approvals, which always live on the cluster that the runs do."""

    def __init__(self, connection: Connection, retry: BrokerRetry, problems: Problems) -> None:
        self.cancellations = connection.cancellations
        self.approvals = connection.approvals
        self._token_keys = connection.token_keys
        self._why_no_key = ""
        self._namespace = connection.namespace
        self._transport = connection.transport
        self._topics = connection.topics
        self._retry = retry
        self._cancels_read_at = 0.0
        self._refreshing = asyncio.Lock()
        self._problems = problems
        self._names = ""
        self.requests: dict[tuple[str, int | None], dict[str, float | None]] = {}
        """When each request of this worker's nodes expires, by return topic and partition."""
        self._tasks = Tasks(self._report)

    async def open(self, nodes: Collection[Node]) -> None:
        self._names, self._loop = names_of(nodes), asyncio.get_running_loop()
        tables: list[Table[Any]] = [self.cancellations]
        if any(node.converses for node in nodes):
            tables.append(self.approvals)
        own = {node.topics.returns for node in nodes}
        self.approvals.listeners.append(partial(self._keep_only_id, own))
        reads = [table.sync() for table in tables]
        if any(node.may_defer for node in nodes):
            tables.append(self._token_keys)
            reads.append(self._find_token_key())
        await all_of(reads)
        for table in tables:
            table.wipe_listeners.append(partial(self._write_back_soon, table))
        self._tasks.start(self._sweep())

    async def close(self) -> None:
        await self._tasks.cancel()

    @property
    def are_cancels_stale(self) -> bool:
        return self._transport.now() - self._cancels_read_at > _CANCELS_FRESH_FOR

    async def read_cancels(self) -> None:
        """Catch up, since a worker that was cut off may hear of a call before its cancel."""
        began = self._transport.now()
        await self._retry(self.cancellations.sync)
        self._cancels_read_at = max(began, self._cancels_read_at)

    async def refresh_cancels(self) -> None:
        """Like `read_cancels`, but a reading that began a moment ago will do."""
        stale_before = self._transport.now() - _CANCELS_FRESH_FOR
        async with self._refreshing:
            if self._cancels_read_at < stale_before:
                await self.read_cancels()

    def token_secret(self) -> str:
        if secret := self._token_keys.secret:
            return secret
        # A tool that is not async asks from its own thread.
        self._loop.call_soon_threadsafe(lambda: self._tasks.start(self._find_token_key()))
        message = (
            "There is no key to sign a completion token with. The tool's worker needs Read and "
            f"Write on {self._namespace.topic(self._token_keys.topic)!r}. {self._why_no_key}"
        )
        raise NodeFaultError(
            ErrorReport(error_type=FaultTypes.DELIVERY_FAILED, message=message, retryable=True)
        )

    async def put(self, table: Table[Any], key: str, row: Any) -> None:
        await self._retry(lambda: remaking(self._topics, table.topic, lambda: table.put(key, row)))
        self._problems.clear(self)

    def forget_cancel(self, correlation_id: str) -> None:
        if correlation_id in self.cancellations.rows:
            self._tasks.start(self.put(self.cancellations, correlation_id, None))

    async def withdraw(self, approval_id: str, *, is_final: bool) -> None:
        """Remove a request, and then its decisions: the other way round it would be open again.

        If `is_final`, no resume will make this request anew, and its decisions are left for a
        sweep: a producer's retry can bring the request back, and it must not be decided twice.
        """
        await self.put(self.approvals, approval_id, None)
        if not is_final:
            self._tasks.start(self._forget_decisions([approval_id]))

    def withdraw_soon(self, approval_id: str) -> None:
        self._tasks.start(self.withdraw(approval_id, is_final=True))

    async def _find_token_key(self) -> None:
        """Most tools never ask for a token, so a worker that may not have the key serves on."""
        try:
            await self._token_keys.open_for_signing()
        except REFUSED as error:
            self._why_no_key = str(error)

    def _keep_only_id(self, own: set[str], key: str, row: object) -> None:
        """A worker needs no more of a request, since the frame that waits has the rest."""
        if isinstance(row, ApprovalRow):
            del self.approvals.rows[key]
            if row.waiter.topic in own:
                place = row.waiter.topic, row.waiter.partition
                self.requests.setdefault(place, {})[key] = row.expires
        elif row is None:
            for listed in self.requests.values():
                listed.pop(key, None)

    def _report(self, error: BaseException) -> None:
        sentence = f"The worker of {self._names} cannot write to a table. {cause_of(error)}"
        self._problems.report(self, Harm.NONE, sentence)

    def _write_back_soon(self, table: Table[Any], lost: dict[str, Any]) -> None:
        """A deleted table must not let a cancelled run go on, or undo a person's decision."""

        async def write_back() -> None:
            for key, row in lost.items():  # In order, since the first decision wins.
                await self.put(table, key, row)

        self._tasks.start(write_back())

    async def _forget_decisions(self, approval_ids: list[str]) -> None:
        await self._retry(self.approvals.sync)
        keys = [key for i in approval_ids for key in self.approvals.decision_keys.get(i, ())]
        await for_each(keys, lambda key: self.put(self.approvals, key, None))

    async def _sweep(self) -> None:
        """Remove the rows that no frame will: a cancel of no run, or a decision of no request."""
        orphans: set[str] = set()
        while True:
            with suppress(TimeoutError):
                async with self._transport.clock.timeout(SWEEP_INTERVAL, "routine"):
                    await asyncio.Event().wait()
            for run, row in list(self.cancellations.rows.items()):
                if row.at + CANCEL_MEMORY < self._transport.now():
                    self.forget_cancel(run)
            earlier, orphans = orphans, self.approvals.decision_keys.keys() - self.approvals.keys
            if settled := sorted(earlier & orphans):
                self._tasks.start(self._forget_decisions(settled))
