"""Listing and settling the calls that wait for a person."""

from dataclasses import dataclass

from calfkit_client.connection import Connection
from calfkit_client.loops import Connections
from calfkit_core.events import Allow, Deny, PermissionRequest
from calfkit_core.exceptions import ApprovalNotPendingError
from calfkit_core.formats.rows import ApprovalRow

_MAX_DECISION_CHARS = 10_000


@dataclass(frozen=True, slots=True)
class PendingApproval:
    """A tool call that `agent` will make only if it is allowed."""

    id: str
    correlation_id: str
    agent: str
    request: PermissionRequest


class Approvals:
    """`client.approvals`: list and settle the calls that `Interactive()` has parked."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def resolve(self, approval_id: str, decision: Allow | Deny) -> None:
        """Settle an approval. Raises `ApprovalNotPendingError` unless this decision is first."""
        _check_decision(decision)
        connection = await self._caught_up()
        table = connection.approvals
        row = table.request(approval_id.strip().lower())
        if not (
            row and _is_open(connection, row) and await table.propose(row.request.id, decision)
        ):
            raise ApprovalNotPendingError(
                f"Approval {approval_id!r:.80} is not pending: it is unknown or already settled."
            )

    async def list(self) -> list[PendingApproval]:
        """Return every approval that waits for a decision, oldest first."""
        connection = await self._caught_up()
        return [
            PendingApproval(row.request.id, row.correlation_id, row.agent, row.request)
            for row in connection.approvals.requests()
            if _is_open(connection, row)
        ]

    async def _caught_up(self) -> Connection:
        connection = self._connections.current()
        await connection.cancellations.sync()
        await connection.approvals.sync()
        return connection


def _is_open(connection: Connection, row: ApprovalRow) -> bool:
    return (
        row.request.id not in connection.approvals.decision_keys
        and row.correlation_id not in connection.cancellations.rows
        and not connection.approvals.has_expired(row)
    )


def _check_decision(decision: object) -> None:
    """Refuse what no reader could act on, since writing it would look like success."""
    match decision:
        case Allow(str() | None as text, bool()) | Deny(str() | None as text):
            if len(text or "") > _MAX_DECISION_CHARS:
                raise ValueError(f"Shorten the decision to {_MAX_DECISION_CHARS} characters.")
        case _:
            raise TypeError(f"A decision is Allow() or Deny('why'), not {decision!r:.80}.")
