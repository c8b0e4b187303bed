"""Listing and settling the calls that wait for a person."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from calfkit_client.connection import Connection
from calfkit_client.loops import Connections
from calfkit_core.events import Allow, Deny, PermissionRequest
from calfkit_core.exceptions import ApprovalNotPendingError
from calfkit_core.formats.rows import ApprovalRow
from calfkit_core.limits import MAX_EDIT_BYTES, check_approver
from calfkit_core.values import exact_json, json_text, same_json

_MAX_DECISION_CHARS = 10_000


@dataclass(frozen=True, slots=True)
class PendingApproval:
    """A tool call that `agent` will make only if it is allowed."""

    id: str
    correlation_id: str
    agent: str
    request: PermissionRequest
    requested_at: datetime | None = None
    """`None` if a worker of an earlier release asked."""


class Approvals:
    """`client.approvals`: list and settle the calls that `Interactive()` has parked."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def resolve(
        self,
        approval_id: str,
        decision: Allow | Deny,
        *,
        by: str | None = None,
        args: Mapping[str, Any] | None = None,
    ) -> None:
        """Settle an approval. Raises `ApprovalNotPendingError` unless this decision is first.

        Args:
            by: Who decided. It is recorded with the time, and not checked.
            args: Allow the call with these arguments, in place of all that were shown. If they
                are not valid for the tool, it does not run. Either way the model is told.
        """
        if not isinstance(approval_id, str):
            raise TypeError(f"Give the approval's .id, not a {type(approval_id).__name__}.")
        _check_decision(decision)
        by = None if by is None else check_approver(by)
        edit = None if args is None else _checked_edit(self._connections.current(), decision, args)
        connection = await self._caught_up()
        table = connection.approvals
        row = table.request(approval_id.strip().lower())
        if not (
            row
            and is_open(connection, row)
            and await table.propose(row.request.id, decision, by=by, args=_edit_of(row, edit))
        ):
            raise ApprovalNotPendingError(
                f"Approval {approval_id!r:.80} is not pending: it is unknown or already settled."
            )

    async def list(self) -> list[PendingApproval]:
        """Return every approval that waits for a decision, oldest first."""
        connection = await self._caught_up()
        return [
            _pending(row) for row in connection.approvals.requests() if is_open(connection, row)
        ]

    async def _caught_up(self) -> Connection:
        connection = self._connections.current()
        await connection.cancellations.sync()
        await connection.approvals.sync()
        return connection


def _pending(row: ApprovalRow) -> PendingApproval:
    at = None if row.requested_at is None else datetime.fromtimestamp(row.requested_at, UTC)
    return PendingApproval(row.request.id, row.correlation_id, row.agent, row.request, at)


def is_open(connection: Connection, row: ApprovalRow) -> bool:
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


def _checked_edit(connection: Connection, decision: Allow | Deny, args: object) -> dict[str, Any]:
    if not isinstance(args, Mapping):
        raise TypeError(f"args is a dict of the tool's arguments, not {type(args).__name__}.")
    if isinstance(decision, Deny):
        raise ValueError("A call that is denied has no arguments to edit. Give args with Allow().")
    edit: dict[str, Any] = exact_json(args, "args")
    # The worker must be able to wrap it in a message of its own.
    most = min(MAX_EDIT_BYTES, connection.transport.max_message_bytes // 2)
    if (size := len(json_text(edit).encode())) > most:
        raise ValueError(f"The edited arguments are {size:,} bytes. Shorten them to {most:,}.")
    return edit


def _edit_of(row: ApprovalRow, args: dict[str, Any] | None) -> dict[str, Any] | None:
    if args is None or same_json(args, row.request.detail.get("args")):
        return None
    if row.waiter.call_id is None:
        raise ValueError(
            f"{row.agent!r} runs its own tools, so their arguments cannot be edited. Allow the "
            "call as it is, or deny it and say what to change."
        )
    return args
