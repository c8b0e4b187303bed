"""What has arrived so far for one run."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, TypeAlias
from weakref import WeakSet

from calfkit_client.broker.transport import Record
from calfkit_core.exceptions import ClientClosedError
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats import wire
from calfkit_core.formats.run_events import StepEvent
from calfkit_core.formats.wire import ErasureMessage, EventMessage, ReplyMessage, WireMessage
from calfkit_core.logs import get_logger

logger = get_logger("client")

_DEADLINE_GRACE = 3.0
"""The agent reports a missed deadline itself, unless it is down."""

_Place: TypeAlias = tuple[str, int, int, int]


class Arrival(NamedTuple):
    """A message in an inbox. Its `place` has the time too, as a topic may be made anew."""

    place: _Place
    message: WireMessage

    @classmethod
    def of(cls, record: Record) -> "Arrival | None":
        message: WireMessage | None
        try:
            message = wire.decode(record.value)
        except ValueError as error:
            where = record.offset, record.topic
            logger.warning("Cannot read offset %d of %r: %r", *where, str(error))
            message = wire.unreadable_reply(record.value, str(error))
        place = record.topic, record.partition, record.offset, record.timestamp
        return cls(place, message) if message else None


class Feed:
    """A run's step events and its reply. The first reply stands; a repeat of it is dropped.

    Runs can share a correlation id, so it follows one `start_id`: if none is given, the first seen.
    """

    def __init__(
        self, correlation_id: str, start_id: str | None, feeds_of_run: "WeakSet[Feed]"
    ) -> None:
        self.correlation_id = correlation_id
        self.start_id = start_id
        self.own_start_id = start_id
        """The start that it was made for, which a retry gives up for the first."""
        self.conversation: str | None = None
        self.reply: ReplyMessage | None = None
        self.expires_at: float | None = None
        """By the event loop's clock. It takes no timer, so a feed that is dropped leaves none."""
        self.not_before = 0.0
        """The run sleeps until then, unless it fails."""
        self.is_heard = False
        """Whether a worker is known to have read the start."""
        self.on_fail: Callable[[ReplyMessage], None] | None = None
        """Stands in for the handle of a run that was only sent."""
        self._feeds_of_run = feeds_of_run  # Never read: it keeps the inbox's weak entry alive.
        feeds_of_run.add(self)
        self._events: list[StepEvent] = []
        self._places: set[_Place] = set()
        self._gives_up_at: float | None = None
        self._holds = 0
        self._held: list[Arrival] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self.reply is not None or self._error is not None

    @property
    def has_handle(self) -> bool:
        return self.on_fail is None

    @property
    def may_be_retry(self) -> bool:
        """Whether its caller chose the id. One that was made for it is that of its start too."""
        return self.own_start_id != self.correlation_id

    @property
    def is_empty(self) -> bool:
        return not self._places

    @property
    def _may_expire(self) -> bool:
        return self.expires_at is not None and not self._holds

    def hold(self) -> None:
        """Keep what arrives live waiting, while earlier records are read."""
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            held, self._held = self._held, []
            for arrival in held:
                self.add(arrival)
            self._changed.set()

    def add_live(self, arrival: Arrival) -> None:
        if self._holds:
            self._held.append(arrival)
        else:
            self.add(arrival)

    def add(self, arrival: Arrival) -> None:
        place, message = arrival
        if self.ended or place in self._places:
            return
        self.start_id = self.start_id or message.start_id
        if message.start_id not in (None, self.start_id):
            return
        self._places.add(place)
        self.is_heard = True
        if isinstance(message, EventMessage):
            self._events.append(message.event)
        elif isinstance(message, ReplyMessage):
            self.reply = message
        elif isinstance(message, ErasureMessage):
            self.fail(FaultTypes.RUN_ERASED, "The run's conversation has been erased.")
        self._changed.set()

    def fail(self, error_type: str, message: str) -> None:
        """End the run, for this client, with a fault that no worker is there to send."""
        if not self.ended:
            report = ErrorReport(error_type=error_type, message=message)
            self.reply = ReplyMessage(
                correlation_id=self.correlation_id, start_id=self.own_start_id, report=report
            )
            self._changed.set()
            if self.on_fail:
                self.on_fail(self.reply)

    def abort(self, error: Exception | None = None) -> None:
        self._error = self._error or error or ClientClosedError(self.correlation_id)
        self._changed.set()

    async def wait(self) -> ReplyMessage:
        while self.reply is None:
            await self._next_change()
        return self.reply

    async def events(self) -> AsyncIterator[StepEvent]:
        """Yield every step event from the first, until the run ends."""
        position = 0
        while position < len(self._events) or self.reply is None:
            if position < len(self._events):
                yield self._events[position]
                position += 1
            else:
                await self._next_change()

    async def _next_change(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        is_last_wait, until = self._gives_up_at is not None, self._gives_up_at or self.expires_at
        try:
            async with asyncio.timeout_at(until if self._may_expire else None):
                await self._changed.wait()
        except TimeoutError:
            if self._may_expire and is_last_wait:
                message = "No worker reported on the run by its deadline."
                self.fail(FaultTypes.DEADLINE_EXCEEDED, message)
            elif self._gives_up_at is None:
                # From now: if the loop has stood still, a result may be waiting to be read.
                self._gives_up_at = asyncio.get_running_loop().time() + _DEADLINE_GRACE
