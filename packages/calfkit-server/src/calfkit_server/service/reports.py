"""Reads what one run has reported, from its first step to its reply."""

import asyncio
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from calfkit_client.broker.pieces import whole
from calfkit_client.inbox.feed import Arrival
from calfkit_client.index.contents import Contents
from calfkit_client.index.history import FrameHistory, RunHistory
from calfkit_client.index.run_info import RunStatus
from calfkit_client.index.search import RunFilter
from calfkit_core.content.parts import ContentPart, text_of
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.rows import Receipt
from calfkit_core.formats.run_events import StepEvent
from calfkit_core.formats.run_rows import RunRow
from calfkit_core.formats.wire import (
    DuplicateMessage,
    ErasureMessage,
    EventMessage,
    ReplyMessage,
    WireMessage,
)
from calfkit_core.limits import CLOCK_SKEW, MAX_EXCERPT_CHARS
from calfkit_server.errors import OUTAGES
from calfkit_server.service.hub import Hub
from calfkit_server.service.spool import Bell
from calfkit_server.service.views import ANSWER_GONE

_LOOK_EVERY = 1.0
_REPLY_LAG = 2.0
"""A run's last row and its reply are sent together, and either may land first."""
_LATEST_REPLY = 120.0
_QUIET = 5.0
_FAULTED: tuple[RunStatus, ...] = ("failed", "cancelled")
_LOOKALIKES = 100
"""Other runs' ids may begin with a run's."""
_LAST = 10**17


class Report(NamedTuple):
    """A step, the reply, or `None` to say that all so far has been given."""

    said: StepEvent | ReplyMessage | None
    timestamp: int = 0
    offset: int = 0


@dataclass
class Trail:
    """Where to find a run's reports."""

    run: str
    since: float
    agent: str
    conversation: str | None
    attempt: int = 0
    """Replies to earlier attempts are not the end."""
    start_id: str | None = None
    history: RunHistory | None = None
    """As it stood when the run was looked up, unless a start or a resume is newer."""
    position: tuple[int, int] | None = None
    """The spool's count of losses, and an offset before which the run has no record."""

    @classmethod
    def of(cls, history: RunHistory) -> "Trail":
        start, last = history.start, history.last
        where = last.correlation_id, start.at, start.agent, start.conversation
        return cls(*where, last.attempt or 0, history=history)

    @classmethod
    def sent(cls, run: str, receipt: Receipt, since: float) -> "Trail":
        attempt = receipt.attempt or 0
        return cls(run, since, receipt.agent, receipt.conversation, attempt, receipt.start_id)

    @property
    def has_ended(self) -> bool:
        return bool(self.history and self.history.last.end)

    def is_ended_by(self, history: RunHistory) -> bool:
        return bool(history.last.end) and (history.last.attempt or 0) >= self.attempt


async def reports(hub: Hub, trail: Trail) -> AsyncGenerator[Report, None]:
    """Follow the servers' inbox, and go by the index where that cannot give the reply."""
    history = trail.history
    if history and history.is_erased:
        yield Report(_fault(trail.run, FaultTypes.RUN_ERASED))
        return
    is_elsewhere = history is not None and history.last.inbox != hub.connection.inbox.topic
    if not is_elsewhere:
        async with aclosing(_from_inbox(hub, trail)) as found:
            async for report in found:
                yield report
    async with aclosing(_from_index(hub, trail, with_steps=is_elsewhere)) as found:
        async for report in found:
            yield report


async def reply_of(hub: Hub, history: RunHistory) -> ReplyMessage:
    """Find the reply of a run that has ended. An answer that is gone is `ANSWER_GONE`."""
    last = history.last
    is_here = last.inbox == hub.connection.inbox.topic and not history.is_erased
    since = last.timing.latest - _REPLY_LAG
    if is_here and (reply := await reply_so_far(hub, Trail.of(history), since)):
        return reply
    async with aclosing(_contents(hub, history)) as contents:
        result = await contents.answer(history)
    if last.end and last.end.error_type and not isinstance(result, ErrorReport):
        result = ErrorReport(error_type=last.end.error_type, message=last.end.error_message or "")
    elif result is None or (isinstance(result, list) and _is_cut_short(result)):
        erased = history.is_erased
        result = ErrorReport(error_type=FaultTypes.RUN_ERASED if erased else ANSWER_GONE)
    return ReplyMessage(
        correlation_id=last.correlation_id,
        emitter_node_id=last.node,
        parts=result if isinstance(result, list) else [],
        report=result if isinstance(result, ErrorReport) else None,
        spent=history.spent(),
    )


async def reply_so_far(hub: Hub, trail: Trail, since: float) -> ReplyMessage | None:
    """Return the reply if the servers' inbox has it, or says that the index does."""
    async with aclosing(_from_inbox(hub, trail, since)) as found:
        async for report in found:
            if isinstance(report.said, ReplyMessage):
                return report.said
            if report.said is None and not trail.has_ended:
                return None
    if trail.history is None and (history := await hub.history(trail.run, trail.agent)):
        return await reply_of(hub, history) if trail.is_ended_by(history) else None
    return None


async def _from_inbox(
    hub: Hub, trail: Trail, since: float | None = None
) -> AsyncGenerator[Report, None]:
    """Ends without a reply once it is clear that none will be found here."""
    spool = hub.spool
    losses, position = trail.position or (None, 0)
    if losses is None:
        position = await spool.offset_at(trail.since - CLOCK_SKEW if since is None else since)
        losses = spool.losses
    stop = None
    if trail.history and (end := trail.history.last).end:
        latest = end.timing.latest + _LATEST_REPLY
        stop = await spool.offset_at(latest) if latest < hub.connection.transport.now() else None
    while losses == spool.losses and (stop is None or position < stop):
        if position < spool.end:
            records, position = await spool.page(trail.run, position)
            for record in records if losses == spool.losses else ():
                arrival = Arrival.of(await whole(hub.connection.transport, record))
                if arrival and _is_beyond_reach(arrival.message, trail, record.topic):
                    return
                if arrival and (said := _said_in(arrival.message, trail)):
                    yield Report(said, record.timestamp, record.offset)
            if not records:
                await asyncio.sleep(0)  # A long way back must not hold up other requests.
            continue
        bell = spool.bell(trail.run)
        yield Report(None)
        if not await _more_comes(hub, trail, bell):
            return
        position = max(position, bell.quiet_until)


async def _more_comes(hub: Hub, trail: Trail, bell: Bell) -> bool:
    """Wait for news of a run. There is none from a worker that may not write the inbox."""
    has_ended = trail.has_ended
    while not bell.is_set():
        # At random, so that streams which began together each get a turn to look.
        patience = _REPLY_LAG if has_ended else _QUIET * random.uniform(1, 2)
        try:
            async with asyncio.timeout(patience):
                await bell.wait()
        except TimeoutError:
            if has_ended:
                return False
            has_ended = hub.take_turn_to_look() and await _has_faulted(hub, trail)
    return True


async def _has_faulted(hub: Hub, trail: Trail) -> bool:
    """A run whose reply was refused has. Such ends are little to read, unlike a run's steps."""
    since = trail.since - CLOCK_SKEW
    with suppress(*OUTAGES):
        for status in _FAULTED:
            wanted = RunFilter(
                agent=trail.agent, status=status, since=since, id_prefixes=(trail.run,)
            )
            for history in await hub.find(wanted, _LOOKALIKES, called=False):
                if history.last.correlation_id == trail.run and trail.is_ended_by(history):
                    return True
    return False


def _is_beyond_reach(message: WireMessage, trail: Trail, inbox: str) -> bool:
    """Whether a worker says that it had this run before, and has reported it somewhere else."""
    if not isinstance(message, DuplicateMessage) or message.start_id != trail.start_id:
        return False
    return not message.differs and (bool(message.ended) or message.inbox != inbox)


def _said_in(message: WireMessage, trail: Trail) -> StepEvent | ReplyMessage | None:
    match message:
        case EventMessage():
            return message.event
        case ReplyMessage() if (message.attempt or 0) >= trail.attempt:
            return message
        case DuplicateMessage(differs=True) if message.start_id == trail.start_id:
            return _fault(trail.run, FaultTypes.RUN_DUPLICATE)
        case ErasureMessage(only_steps=None | False):
            return _fault(trail.run, FaultTypes.RUN_ERASED)
    return None


async def _from_index(hub: Hub, trail: Trail, *, with_steps: bool) -> AsyncGenerator[Report, None]:
    told, rows_seen = 0, 0
    while True:
        hub.spool.check_open()
        with suppress(*OUTAGES):
            history = await hub.history(trail.run, trail.agent)
            rows = [row for frame in history.frames for row in rows_of(frame)] if history else []
            if history and with_steps and len(rows) != rows_seen:
                async with aclosing(_contents(hub, history)) as contents:
                    steps = await contents.events(rows)
                for number, (at, step) in enumerate(steps[told:], told):
                    yield Report(step, _ms(at), number)
                told, rows_seen = max(told, len(steps)), len(rows)
            if history and trail.is_ended_by(history):
                yield Report(await reply_of(hub, history), _ms(history.last.timing.latest), _LAST)
        yield Report(None)
        await asyncio.sleep(_LOOK_EVERY)


def _is_cut_short(parts: list[ContentPart]) -> bool:
    """Of a very large answer, only the start is kept outside the inbox."""
    return len(text := text_of(parts)) == MAX_EXCERPT_CHARS and text.endswith("…")


def rows_of(frame: FrameHistory) -> list[RunRow]:
    callees = (callee for call in frame.calls.values() for callee in call.frames)
    return [*frame.rows, *(row for callee in callees for row in rows_of(callee))]


def _contents(hub: Hub, history: RunHistory) -> Contents:
    run = history.last.correlation_id
    return Contents(hub.connection.transport, run, is_erased=history.is_erased)


def _fault(run: str, error_type: str) -> ReplyMessage:
    return ReplyMessage(correlation_id=run, report=ErrorReport(error_type=error_type))


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
