"""Calls that wait for a person.

Requests and decisions share one partition, so every reader agrees which decision came first, and
a client can tell whether its own did even while no worker is running.
"""

from typing import Any

from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import Transport
from calfkit_core.events import Allow, Deny, PermissionRequest
from calfkit_core.formats import topics
from calfkit_core.formats.rows import ApprovalRow, ApprovalsRow, DecisionRow
from calfkit_core.formats.wire import Decision
from calfkit_core.ids import new_id


class ApprovalTable(Table[ApprovalRow | DecisionRow]):
    """The table, with the keys of each approval's decisions in the order of the log."""

    def __init__(self, transport: Transport, timeout: float = 30) -> None:
        super().__init__(transport, topics.APPROVALS, ApprovalsRow, timeout=timeout)
        self.decision_keys: dict[str, list[str]] = {}
        self.listeners.append(self._index)

    def requests(self) -> list[ApprovalRow]:
        return [row for row in self.rows.values() if isinstance(row, ApprovalRow)]

    def request(self, approval_id: str) -> ApprovalRow | None:
        row = self.rows.get(approval_id)
        return row if isinstance(row, ApprovalRow) else None

    def has_expired(self, row: ApprovalRow) -> bool:
        return row.expires is not None and row.expires <= self._transport.now()

    def decision(self, approval_id: str) -> Decision | None:
        keys = self.decision_keys.get(approval_id)
        row = self.rows[keys[0]] if keys else None
        return row.decision if isinstance(row, DecisionRow) else None

    async def put(self, key: str, row: ApprovalRow | DecisionRow | None) -> None:
        """Write a row. A request that does not fit in a message is denied: nobody could read it."""
        from aiokafka.errors import MessageSizeTooLargeError  # It is slow to import.

        try:
            await super().put(key, row)
        except MessageSizeTooLargeError:
            if not isinstance(row, ApprovalRow):
                raise
            unlisted = {"request": PermissionRequest(key, ""), "expires": 0}
            await super().put(key, row.model_copy(update=unlisted))
            await self.propose(key, Deny("Its arguments are too large to show for approval."))

    async def propose(self, approval_id: str, verdict: Allow | Deny, **facts: Any) -> bool:
        """Add a decision. Return whether it found the request there, and no decision before it."""
        key = f"{approval_id}/{new_id()}"
        decision = Decision.of(verdict, at=self._transport.now(), **facts)
        proposal = DecisionRow(v=decision.version, approval_id=approval_id, decision=decision)
        won: list[bool] = []

        def watch(seen: str, row: ApprovalRow | DecisionRow | None) -> None:
            if seen == key and row is not None:
                won.append(approval_id in self.keys and self.decision_keys[approval_id][0] == key)

        self.listeners.append(watch)
        try:
            await self.put(key, proposal)
            await self.sync()
        finally:
            self.listeners.remove(watch)
        if won and not won[0]:
            await self.put(key, None)
        return not won or won[0]  # Unseen: a worker acted on it, and it was compacted away.

    def _index(self, key: str, row: ApprovalRow | DecisionRow | None) -> None:
        approval_id, is_decision, _ = key.partition("/")
        if not is_decision:
            return
        keys = self.decision_keys.setdefault(approval_id, [])
        if row is not None and key not in keys:
            keys.append(key)
        elif row is None and key in keys:
            keys.remove(key)
        if not keys:
            del self.decision_keys[approval_id]
