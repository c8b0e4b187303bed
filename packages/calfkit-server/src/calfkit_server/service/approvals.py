"""The calls that wait for a person, found by run, and who decided those that no longer wait."""

import asyncio
import json
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import Field

from calfkit_client.connection import Connection
from calfkit_client.control.approvals import is_open
from calfkit_core.formats.rows import ApprovalRow, DecisionRow
from calfkit_core.formats.wire import LAST_MOMENT, Decision
from calfkit_core.ids import derive_id
from calfkit_server.callers import Scope
from calfkit_server.errors import Refusal
from calfkit_server.limits import BROKER_PATIENCE
from calfkit_server.service.views import Approval, View

_REMEMBERED_DECISIONS = 10_000


class Settled(View):
    """The decision that came first."""

    approval: str
    decision: Literal["allow", "deny"]
    by: str | None
    at: datetime | None
    reason: str | None
    is_edited: bool
    args_digest: str = Field(default="", exclude=True)
    """Of the arguments as they were edited, or else as they were shown."""

    @classmethod
    def of(cls, approval_id: str, decision: Decision, shown: object = None) -> "Settled":
        return cls(
            approval=approval_id,
            decision="allow" if decision.allow and not decision.deny else "deny",
            by=decision.by,
            at=_time(decision.at),
            reason=decision.deny.reason if decision.deny else None,
            is_edited=decision.args is not None,
            args_digest=_digest_of(shown if decision.args is None else decision.args),
        )

    def has_args(self, args: dict[str, Any]) -> bool:
        return self.args_digest == _digest_of(args)


class AlreadySettled(Refusal):
    def __init__(self, first: Settled) -> None:
        verb = "allowed" if first.decision == "allow" else "denied"
        who = f" by {first.by}" if first.by else ""
        super().__init__(409, "already_decided", f"This call has already been {verb}{who}.")
        self.first = first


class ApprovalBoard:
    """Follows the table. A worker removes a decision as it acts, so recent ones are kept here."""

    def __init__(self, connection: Connection, ring: Callable[[bytes], None]) -> None:
        self.settled: dict[str, Settled] = {}
        self._connection = connection
        self._ring = ring
        self._runs: dict[str, str] = {}
        self._by_run: dict[str, dict[str, ApprovalRow]] = {}
        connection.approvals.listeners.append(self._hear)
        for key, row in connection.approvals.rows.items():
            self._hear(key, row)

    async def sync(self) -> None:
        async with asyncio.timeout(BROKER_PATIENCE):
            await asyncio.gather(
                self._connection.cancellations.sync(), self._connection.approvals.sync()
            )

    async def follow(self) -> None:
        """Return once changes will be heard of. Only the first call waits for the broker."""
        if not self._connection.approvals.is_followed:
            await self.sync()

    def pending(self, run: str | None = None) -> list[ApprovalRow]:
        """Return those of one run or of all, oldest first."""
        table = self._connection.approvals
        rows = table.requests() if run is None else self._by_run.get(run, {}).values()
        return [row for row in rows if is_open(self._connection, row)]

    def _hear(self, key: str, row: ApprovalRow | DecisionRow | None) -> None:
        approval_id = key.partition("/")[0]
        if isinstance(row, ApprovalRow):
            self._runs[key] = row.correlation_id
            self._by_run.setdefault(row.correlation_id, {})[key] = row
            if key not in self._connection.approvals.decision_keys:
                self.settled.pop(key, None)  # A resumed run asks again.
        elif isinstance(row, DecisionRow) and approval_id in self._runs:
            shown = self._by_run[self._runs[approval_id]][approval_id].request.detail.get("args")
            self.settled.setdefault(approval_id, Settled.of(approval_id, row.decision, shown))
            if len(self.settled) > _REMEMBERED_DECISIONS:
                del self.settled[next(iter(self.settled))]
        if (run := self._runs.get(approval_id)) is None:
            return
        if row is None and key == approval_id:
            del self._runs[key], self._by_run[run][key]
            if not self._by_run[run]:
                del self._by_run[run]
        self._ring(run.encode())


def view_of(row: ApprovalRow, scope: Scope) -> Approval:
    detail: dict[str, Any] = dict(row.request.detail)
    args, call_id = detail.pop("args", None), detail.pop("tool_call_id", None)
    return Approval(
        id=row.request.id,
        run=scope.shown(row.correlation_id),
        agent=row.agent,
        tool=row.request.tool,
        args=args,
        tool_call_id=None if call_id is None else str(call_id),
        detail=detail,
        is_editable=row.waiter.call_id is not None,
        requested_at=_time(row.requested_at),
        expires_at=_time(row.expires),
    )


def _digest_of(args: object) -> str:
    return derive_id(json.dumps(args, sort_keys=True))


def _time(at: float | None) -> datetime | None:
    return None if at is None else datetime.fromtimestamp(min(at, LAST_MOMENT), UTC)
