"""What has arrived so far for one run."""

import asyncio
from collections.abc import AsyncIterator
from weakref import WeakSet

from calfkit_core.exceptions import ClientClosedError
from calfkit_core.faults import ErrorReport, FaultTypes
from calfkit_core.formats.run_events import StepEvent
from calfkit_core.formats.wire import EventMessage, ReplyMessage, WireMessage


class Feed:
    """A run's step events and its reply. The first reply stands; a repeat of it is dropped.

    Runs can share a correlation id, so it follows one `start_id`: if none is given, the first seen.
    """

    def __init__(
        self, correlation_id: str, start_id: str | None, feeds_of_run: "WeakSet[Feed]"
    ) -> None:
        self.correlation_id = correlation_id
        self.start_id = start_id
        self.reply: ReplyMessage | None = None
        self.held: list[tuple[int, WireMessage]] | None = None
        """While earlier records are being read, those that arrive live wait here."""
        self._expiry: asyncio.TimerHandle | None = None
        self._joined = False
        self._feeds_of_run = (
            feeds_of_run  # The inbox holds this set only for as long as a feed does.
        )
        feeds_of_run.add(self)
        self._events: list[StepEvent] = []
        self._offsets: set[int] = set()
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    @property
    def ended(self) -> bool:
        return self.reply is not None or self._error is not None

    @property
    def is_empty(self) -> bool:
        return not self._offsets

    def join(self, start_id: str | None) -> None:
        """Follow an earlier start of the run, whose deadline is the one that counts."""
        self.start_id, self._joined = start_id, True
        self._stop_clock()

    def expire_after(self, seconds: float) -> None:
        if not (self.ended or self._joined):
            message = "No worker reported on the run by its deadline."
            self._expiry = asyncio.get_running_loop().call_later(
                seconds, self.fail, FaultTypes.DEADLINE_EXCEEDED, message
            )

    def add(self, offset: int, message: WireMessage) -> None:
        if self.ended or offset in self._offsets:
            return
        self.start_id = self.start_id or message.start_id
        if message.start_id not in (None, self.start_id):
            return
        self._offsets.add(offset)
        if isinstance(message, EventMessage):
            self._events.append(message.event)
        elif isinstance(message, ReplyMessage):
            self.reply = message
            self._stop_clock()
        self._changed.set()

    def fail(self, error_type: str, message: str) -> None:
        """End the run, for this client, with a fault that no worker is there to send."""
        report = ErrorReport(error_type=error_type, message=message)
        self.add(-1, ReplyMessage(correlation_id=self.correlation_id, report=report))

    def abort(self, error: Exception | None = None) -> None:
        self._error = error or ClientClosedError(self.correlation_id)
        self._stop_clock()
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

    def _stop_clock(self) -> None:
        if self._expiry:
            self._expiry.cancel()

    async def _next_change(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()
