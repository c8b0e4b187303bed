"""Brings people's decisions to the frames that wait for them, and keeps their requests listed."""

import asyncio
from collections.abc import Callable

from calfkit_client.broker.retry import BrokerRetry
from calfkit_core.events import Allow, Deny
from calfkit_core.formats.rows import ApprovalRow, DecisionRow
from calfkit_worker.engine.outputs import approval_row
from calfkit_worker.engine.states import Wait
from calfkit_worker.services.control import RunControl
from calfkit_worker.tasks import for_each
from calfkit_worker.waits.waker import Waker

_TOO_LATE = Deny("Nobody approved it in time.")


class Approvals:
    def __init__(self, waker: Waker, control: RunControl, retry: BrokerRetry) -> None:
        self._waker = waker
        self._frames = waker.journal.frames
        self._control = control
        self._table = control.approvals
        self._retry = retry
        self._place = waker.node.topics.returns, waker.partition
        self._asking: dict[str, tuple[ApprovalRow, asyncio.Event]] = {}

    async def ask(self, row: ApprovalRow, on_listed: Callable[[], None]) -> Allow | Deny:
        """List a request and wait for its decision, for a step that cannot be parked."""
        approval_id, decided = row.request.id, asyncio.Event()
        self._asking[approval_id] = row, decided
        try:
            await self._control.put(self._table, approval_id, row)
            on_listed()
            try:
                seconds = row.expires and row.expires - self._waker.now()
                async with self._waker.clock.timeout(seconds, "wait"):
                    await decided.wait()
            except TimeoutError:
                await self._deny_as_late(approval_id)
            decision = self._table.decision(approval_id)
            if decision and decision.args is not None:
                return Deny("Its arguments were edited, which a coding agent cannot take.")
            return decision.verdict if decision else _TOO_LATE
        finally:
            del self._asking[approval_id]
            self._control.withdraw_soon(approval_id)

    def expire(self, approval_id: str) -> None:
        if not self._table.decision(approval_id):
            self._waker.tasks.start(self._deny_as_late(approval_id))

    def on_row(self, key: str, row: ApprovalRow | DecisionRow | None) -> None:
        if isinstance(row, ApprovalRow):
            if (row.waiter.topic, row.waiter.partition) == self._place:
                self._withdraw_if_unwanted(key)
        elif isinstance(row, DecisionRow) and row.approval_id in self._asking:
            self._asking[row.approval_id][1].set()
        elif isinstance(row, DecisionRow):
            self._pass_on_decision(row.approval_id)

    def sweep(self) -> None:
        awaited = self._frames.all_awaited(Wait.PERSON)
        listed = self._control.requests.get(self._place, {})
        for approval_id in sorted(listed.keys() - awaited):
            self._withdraw_if_unwanted(approval_id)
        for approval_id in sorted(awaited & self._table.decision_keys.keys()):
            self._pass_on_decision(approval_id)
        if unlisted := [i for i in awaited if i not in listed or self._is_outdated(i, listed[i])]:
            self._waker.tasks.start(for_each(sorted(unlisted), self._list))

    def on_wipe(self, lost: object) -> None:
        self._waker.tasks.start(for_each(list(self._asking), self._list))
        self.sweep()

    async def _deny_as_late(self, approval_id: str) -> None:
        # As a decision like any other, so that everyone agrees whether a person was first.
        await self._retry(lambda: self._table.propose(approval_id, _TOO_LATE))

    def _pass_on_decision(self, approval_id: str) -> None:
        if not (decision := self._table.decision(approval_id)):
            return
        said = {"v": decision.version, "approval_id": approval_id, "decision": decision}
        for run, frame_id in self._frames.waiting_for(Wait.PERSON, approval_id):
            if frame := self._frames.get(frame_id):
                self._waker.signal_soon(run, frame_id, attempt=frame.call.attempt, **said)

    async def _list(self, approval_id: str) -> None:
        if row := self._request(approval_id):
            await self._control.put(self._table, approval_id, row)

    def _request(self, approval_id: str) -> ApprovalRow | None:
        if approval_id in self._asking:
            return self._asking[approval_id][0]
        for _, frame_id in self._frames.waiting_for(Wait.PERSON, approval_id):
            if (frame := self._frames.get(frame_id)) and not frame.unsent:
                call_id = frame.approvals()[approval_id]
                return approval_row(self._waker.node, self._waker.partition, frame, call_id)
        return None

    def _is_outdated(self, approval_id: str, expires: float | None) -> bool:
        """A row from before a resume may land again, and hide the request by its old deadline."""
        if not expires or self._waker.now() < expires:
            return False
        wanted = self._request(approval_id)
        return wanted is not None and wanted.expires != expires

    def _withdraw_if_unwanted(self, approval_id: str) -> None:
        if not self._waker.journal.backlog.emptied.is_set():
            return  # Its frame may be there. A sweep comes afterwards.
        if not (approval_id in self._asking or self._frames.waiting_for(Wait.PERSON, approval_id)):
            self._waker.tasks.start(self._withdraw(approval_id))

    async def _withdraw(self, approval_id: str) -> None:
        await self._waker.journal.flush()  # A stale owner would take its successor's for unwanted.
        await self._control.withdraw(approval_id, is_final=False)
