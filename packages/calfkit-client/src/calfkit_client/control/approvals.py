"""Calls that wait for a person.

Requests and decisions share one partition, so every reader agrees which decision came first, and
a client can tell whether its own did even while no worker is running.
"""

from dataclasses import dataclass

from calfkit_client.broker.table import Table
from calfkit_client.broker.transport import Transport
from calfkit_core.events import Allow, Deny, PermissionRequest
from calfkit_core.exceptions import ApprovalNotPendingError
from calfkit_core.formats import topics
from calfkit_core.formats.rows import ApprovalRow, ApprovalsRow, Cancellation, DecisionRow
from calfkit_core.formats.wire import Decision
from calfkit_core.ids import new_id

_MAX_DECISION_CHARS = 10_000


@dataclass(frozen=True, slots=True)
class PendingApproval:
    """A tool call that `agent` will make only if it is allowed."""

    id: str
    correlation_id: str
    agent: str
    request: PermissionRequest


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

    async def propose(self, approval_id: str, verdict: Allow | Deny) -> bool:
        """Add a decision. Return whether it found the request there, and no decision before it."""
        key = f"{approval_id}/{new_id()}"
        won: list[bool] = []

        def watch(seen: str, row: ApprovalRow | DecisionRow | None) -> None:
            if seen == key and row is not None:
                won.append(approval_id in self.rows and self.decision_keys[approval_id][0] == key)

        self.listeners.append(watch)
        try:
            await self.put(key, DecisionRow(approval_id=approval_id, decision=Decision.of(verdict)))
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


class Approvals:
    """`client.approvals`: list and settle the calls that `Interactive()` has parked."""

    def __init__(self, table: ApprovalTable, cancellations: Table[Cancellation]) -> None:
        self._table = table
        self._cancellations = cancellations

    async def resolve(self, approval_id: str, decision: Allow | Deny) -> None:
        """Settle an approval. Raises `ApprovalNotPendingError` unless this decision is first."""
        _check_decision(decision)
        await self._sync()
        row = self._table.request(approval_id.strip().lower())
        if not (row and self._is_open(row) and await self._table.propose(row.request.id, decision)):
            raise ApprovalNotPendingError(
                f"Approval {approval_id!r:.80} is not pending: it is unknown or already settled."
            )

    async def list(self) -> list[PendingApproval]:
        """Return every approval that waits for a decision, oldest first."""
        await self._sync()
        return [
            PendingApproval(row.request.id, row.correlation_id, row.agent, row.request)
            for row in self._table.requests()
            if self._is_open(row)
        ]

    async def _sync(self) -> None:
        await self._cancellations.sync()
        await self._table.sync()

    def _is_open(self, row: ApprovalRow) -> bool:
        return (
            row.request.id not in self._table.decision_keys
            and row.correlation_id not in self._cancellations.rows
            and not self._table.has_expired(row)
        )


def _check_decision(decision: object) -> None:
    """Refuse what no reader could act on, since writing it would look like success."""
    match decision:
        case Allow(str() | None as text, bool()) | Deny(str() | None as text):
            if len(text or "") > _MAX_DECISION_CHARS:
                raise ValueError(f"Shorten the decision to {_MAX_DECISION_CHARS} characters.")
        case _:
            raise TypeError(f"A decision is Allow() or Deny('why'), not {decision!r:.80}.")
