"""Connections that are given up, and made again, when they go silent.

aiokafka keeps a silent connection over which it only asks for metadata, and never goes back to
the bootstrap servers. So the only sure cure is a new client.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

from aiokafka import errors

from calfkit_client.broker.alarm import Alarm
from calfkit_client.broker.kafka.closing import close_later, close_quickly
from calfkit_client.broker.kafka.options import KafkaOptions

ClientT = TypeVar("ClientT")
_T = TypeVar("_T")

RETRY_PAUSE = 0.2
_GRACE = 2.0
NO_ANSWER = (
    TimeoutError,
    errors.KafkaConnectionError,
    errors.KafkaTimeoutError,
    errors.NodeNotReadyError,
    errors.RequestTimedOutError,
)


async def key_error_as_timeout(request: Awaitable[_T]) -> _T:
    """aiokafka raises `KeyError` when two requests time out on one connection."""
    try:
        return await request
    except KeyError as error:
        raise errors.RequestTimedOutError() from error


class Link:
    """What the clients of one transport share: where to connect, and when to do so again."""

    def __init__(self, options: KafkaOptions) -> None:
        self.options = options
        self.timeout = 1.25 * options.request_timeout  # aiokafka gets to give its reason first.
        self.live_servers: list[str] = []
        """Preferred to the user's list, in which a frozen broker costs a whole timeout."""
        self.hangups = 0
        self.alarms: set[Alarm] = set()
        """Each ends a connection that keeps its own time."""
        self._deadlines: set[asyncio.Timeout] = set()

    def with_servers(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {"bootstrap_servers": self.live_servers or list(self.options.servers)}

    def hang_up(self) -> None:
        """Have every client connect again, and stop waiting for what it has asked."""
        self.hangups += 1
        soon = asyncio.get_running_loop().time() + _GRACE
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(min(soon, deadline.when() or soon))
        for alarm in self.alarms:
            alarm.bring_forward(_GRACE)

    @asynccontextmanager
    async def deadline(self, seconds: float | None = None) -> AsyncIterator[None]:
        """A timeout that `hang_up` brings forward."""
        async with asyncio.timeout(seconds or self.timeout) as deadline:
            self._deadlines.add(deadline)
            try:
                yield
            finally:
                self._deadlines.remove(deadline)


class Line(Generic[ClientT]):
    """One aiokafka client at a time, which connects when it is first needed."""

    def __init__(
        self,
        link: Link,
        new: Callable[[], ClientT],
        start: Callable[[ClientT], Awaitable[None]],
        stop: Callable[[ClientT], Coroutine[Any, Any, None]],
        is_open: Callable[[ClientT], bool] = lambda _: True,
    ) -> None:
        self.is_closed = False
        self._link = link
        self._new, self._start, self._stop, self._is_open = new, start, stop, is_open
        self._client: ClientT | None = None
        self._hangups = link.hangups
        self._connecting = asyncio.Lock()
        self._failed_at = -RETRY_PAUSE

    async def ask(self, request: Callable[[ClientT], Awaitable[_T]]) -> _T:
        """Make a request, and if there is no answer, make it once more with a new client."""
        async with asyncio.timeout(self._link.options.patience):
            with suppress(*NO_ANSWER):
                return await self._ask_once(request)
            return await self._ask_once(request)

    async def _ask_once(self, request: Callable[[ClientT], Awaitable[_T]]) -> _T:
        client = None
        try:
            async with self._link.deadline():
                client = await self.connect()
                return await key_error_as_timeout(request(client))
        except NO_ANSWER:
            self.drop(client)
            raise

    def current(self) -> ClientT | None:
        """Give the client, if there is one that can still be used, and drop any other."""
        is_stale, self._hangups = self._hangups != self._link.hangups, self._link.hangups
        if self._client is not None and (is_stale or not self._is_open(self._client)):
            self.drop(self._client)
        return self._client

    async def connect(self) -> ClientT:
        if (client := self.current()) is not None:
            return client
        async with self._connecting:
            if self._client is None:
                self._client = await self._open()
            return self._client

    def drop(self, client: ClientT | None) -> None:
        if client is not None and client is self._client:
            self._client = None
            close_later(self._stop(client))

    async def close(self) -> None:
        self.is_closed = True
        client, self._client = self._client, None
        if client is not None:
            await close_quickly(self._stop(client))

    async def _open(self) -> ClientT:
        self._check_open()
        if time.monotonic() - self._failed_at < RETRY_PAUSE:  # All who wait share one attempt.
            raise errors.KafkaConnectionError("no broker took a connection")
        client = self._new()
        try:
            await self._start(client)
            self._check_open()
        except BaseException as error:
            if isinstance(error, errors.KafkaConnectionError):
                self._failed_at = time.monotonic()
            close_later(self._stop(client))
            raise
        return client

    def _check_open(self) -> None:
        if self.is_closed:
            raise errors.KafkaConnectionError("the client is closed")
