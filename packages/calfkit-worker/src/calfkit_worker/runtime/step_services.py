"""The runtime, as a node's body sees it."""

import asyncio
from collections.abc import Mapping

from calfkit_core.events import Allow, BackendEvent, Deny, PermissionRequest
from calfkit_core.formats.rows import ApprovalRow, Heartbeat
from calfkit_core.formats.run_events import ProgressEvent, StepEvent
from calfkit_core.formats.wire import CallMessage, EventMessage
from calfkit_worker.contract.context import step_event
from calfkit_worker.engine.outputs import waiter
from calfkit_worker.runtime.hosted_node import HostedNode
from calfkit_worker.waits.approvals import Approvals

_EVENT_WAIT = 0.025


class PartitionServices:
    def __init__(self, hosted: HostedNode, partition: int, approvals: Approvals) -> None:
        self.resources = hosted.resources
        self.hosted = hosted.opened
        self._node = hosted.node
        self._services = hosted.services
        self._partition = partition
        self._approvals = approvals
        self._events: list[tuple[str, EventMessage]] = []
        self._due: asyncio.TimerHandle | None = None

    def now(self) -> float:
        return self._services.transport.now()

    def emit(self, call: CallMessage, event: StepEvent, *, may_wait: bool = False) -> None:
        if call.inbox:
            message = EventMessage(
                correlation_id=call.correlation_id, start_id=call.start_id, event=event
            )
            self._events.append((call.inbox, message))
            if not may_wait:
                self.send_events()
            elif self._due is None:
                self._due = asyncio.get_running_loop().call_later(_EVENT_WAIT, self.send_events)

    def send_events(self) -> None:
        """Send those that wait, which nothing that a later step sends may overtake."""
        if self._due:
            self._due.cancel()
        events, self._events, self._due = self._events, [], None
        for inbox, message in events:
            self._services.outbox.notify(inbox, message)

    def emit_progress(self, call: CallMessage, event: BackendEvent) -> None:
        if call.progress:
            self.emit(call, step_event(ProgressEvent, self._node.name, call, event=event))

    def token_secret(self) -> str:
        return self._services.control.token_secret()

    async def live(self, kind: str) -> Mapping[str, Heartbeat]:
        return await self._services.presence.live(kind)

    async def ask(
        self, call: CallMessage, request: PermissionRequest, timeout: float | None
    ) -> Allow | Deny:
        row = ApprovalRow(
            correlation_id=call.correlation_id,
            agent=self._node.name,
            request=request,
            waiter=waiter(self._node, self._partition, call, None),
            requested_at=self.now(),
            expires=timeout and self.now() + timeout,
        )
        # The caller hears of it once it is listed, so that it can be resolved.
        return await self._approvals.ask(row, lambda: self.emit_progress(call, request))
