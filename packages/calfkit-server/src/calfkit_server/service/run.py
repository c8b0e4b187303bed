"""One run, in the hands of a caller who may see it."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Any, NamedTuple

from calfkit_core.formats.wire import ReplyMessage
from calfkit_core.limits import CLOCK_SKEW
from calfkit_server.errors import Refusal
from calfkit_server.limits import BROKER_PATIENCE
from calfkit_server.service.approvals import view_of
from calfkit_server.service.events import Completed, Ending, Event, Running, Waiting
from calfkit_server.service.hub import Hub
from calfkit_server.service.reports import Report, Trail, reply_of, reply_so_far, reports, rows_of
from calfkit_server.service.telling import Teller, ending_of
from calfkit_server.service.views import Approval, RunState, RunSummary, Viewer

_EVENT_ID = re.compile(r"(\d{1,18})-(\d{1,18})-(\d{1,4})", re.ASCII)
_BEGINNING = "0-0-0"


class _Place(NamedTuple):
    """An event: the time and offset of its record, and its number among that record's events."""

    timestamp: int
    offset: int
    number: int

    def is_before(self, report: Report, number: int) -> bool:
        # An inbox that was made anew has low offsets at later times.
        is_much_later = report.timestamp > self.timestamp + CLOCK_SKEW * 1000
        return is_much_later or (report.offset, number) > (self.offset, self.number)


class Run:
    """`id` and `conversation` are as this caller knows them."""

    def __init__(self, hub: Hub, viewer: Viewer, trail: Trail) -> None:
        self.correlation_id = trail.run
        self.id = viewer.scope.shown(trail.run)
        self.agent = trail.agent
        self.conversation = trail.conversation and viewer.scope.shown(trail.conversation)
        self._hub = hub
        self._viewer = viewer
        self._trail = trail

    @property
    def has_ended(self) -> bool:
        """By when it was looked up."""
        return self._trail.has_ended

    def accepted(self) -> RunState:
        """Say how it stands without asking the broker, which suits one that was just sent."""
        return RunState(**dict(self._summary()))

    def ended(self, ending: Ending) -> RunState:
        summary = self._summary()
        facts: dict[str, Any] = dict(summary) | {"usage": ending.usage, "waiting_for": []}
        facts["ended_at"] = summary.ended_at or max(self._now(), summary.started_at)
        if isinstance(ending, Completed):
            facts |= {"output": ending.output, "text": ending.text, "files": ending.files}
            facts |= {"status": "completed", "error": None}
        elif self.has_ended and summary.status == "completed":  # Its answer is gone.
            facts["error"] = ending.error
        else:
            facts |= {"status": ending.status, "error": ending.error}
        return RunState(**facts)

    async def state(self) -> RunState:
        """Say how it stood when it was looked up, with its answer if it had one."""
        hub, trail = self._hub, self._trail
        if trail.history is None:
            reply = await reply_so_far(hub, trail, trail.since)
        else:
            reply = await reply_of(hub, trail.history) if trail.history.last.end else None
        if reply:
            return self.ended(ending_of(reply, self._viewer))
        await hub.approvals.sync()
        return self.standing()

    def standing(self) -> RunState:
        """Give the state with no answer, and with the approvals that have been heard of."""
        # The later runs of a chain ask under the same id.
        if self.has_ended or (approvals := self._approvals()) is None:
            return self.accepted()
        return self.accepted().model_copy(update={"status": "waiting", "approvals": approvals})

    def has_asked_only(self, approval: Approval) -> bool:
        """Whether it is sure to have had no other. The index has none of a coding agent's."""
        if self._trail.history is None or not approval.is_editable:
            return False
        rows = (row for frame in self._trail.history.frames for row in rows_of(frame))
        return {id for row in rows for id in (row.parked or {}).values()} <= {approval.id}

    async def result(self) -> Ending:
        """Wait for the run to end, for however long it takes."""
        history = self._trail.history
        if history and history.last.end and not history.is_erased:
            return ending_of(await reply_of(self._hub, history), self._viewer)
        async with aclosing(reports(self._hub, self._trail)) as found:
            while not isinstance(reply := (await anext(found)).said, ReplyMessage):
                pass
        return ending_of(reply, self._viewer)

    async def cancel(self) -> None:
        history = self._trail.history
        if not (history and history.last.end and history.last.end.status != "failed"):
            async with asyncio.timeout(BROKER_PATIENCE):
                await self._hub.connection.cancel(self.correlation_id)

    def events(self, after: str | None = None) -> AsyncGenerator[Event, None]:
        """Give every event, or those after the one with this id. The ending is always given."""
        after = (after or "").strip() or _BEGINNING
        if not (found := _EVENT_ID.fullmatch(after)):
            raise Refusal(422, "invalid", f"{after!r:.80} is not the id of an event.")
        return self._events(after, _Place(*map(int, found.groups())))

    async def _events(self, last_id: str, left_off: _Place) -> AsyncGenerator[Event, None]:
        await self._hub.approvals.follow()
        teller, shown, is_caught_up = Teller(self._viewer), None, False
        async with aclosing(reports(self._hub, self._trail)) as found:
            async for report in found:
                if report.said is not None:
                    is_end = isinstance(report.said, ReplyMessage)
                    told = list(teller.tell(report.said))
                    for number, event in enumerate(told):
                        if left_off.is_before(report, number) or (is_end and event is told[-1]):
                            last_id = f"{report.timestamp}-{report.offset}-{number}"
                            yield event.model_copy(update={"id": last_id})
                    if is_end:
                        return
                elif (approvals := self._approvals()) == shown:
                    is_caught_up = False
                elif approvals is None:
                    shown = None
                    yield Running(id=last_id)
                elif is_caught_up:
                    shown, is_caught_up = approvals, False
                    yield Waiting(id=last_id, approvals=approvals)
                else:
                    # The steps that led to an approval travel apart from it, and are told first.
                    await self._hub.spool.catch_up(self.correlation_id)
                    is_caught_up = True

    def _approvals(self) -> list[Approval] | None:
        """`None` if it waits for nobody."""
        if not (rows := self._hub.approvals.pending(self.correlation_id)):
            return None
        return [view_of(row, self._viewer.scope) for row in rows if self._viewer.is_operator]

    def _summary(self) -> RunSummary:
        if history := self._trail.history:
            return self._viewer.summary(history)
        return RunSummary(
            id=self.id,
            correlation_id=self.correlation_id,
            agent=self.agent,
            conversation=self.conversation,
            status="running",
            started_at=datetime.fromtimestamp(self._trail.since, UTC),
        )

    def _now(self) -> datetime:
        return datetime.fromtimestamp(self._hub.connection.transport.now(), UTC)
