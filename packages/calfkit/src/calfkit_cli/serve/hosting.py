"""Runs an app on uvicorn until Ctrl-C or SIGTERM."""

import asyncio
import hmac
import resource
import signal
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from calfkit_cli.output.problems import Problem, checking_input
from calfkit_client.client import Client
from calfkit_core.polling import poll
from calfkit_server.app import create_app
from calfkit_server.callers import Caller
from calfkit_server.limits import MAX_OPEN_STREAMS
from calfkit_server.web.streams import client_gone

_OPERATOR = Caller("operator", operator=True)
_GRACE = 1.0
_SPARE_FILES = 4096


def operators_app(
    client: Client, token: str, hosts: Sequence[str] = (), origins: Sequence[str] = ()
) -> ASGIApp:
    """Make the app whose one login is an operator with this token."""

    async def authenticate(request: Request) -> Caller | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(), token.encode())
        return _OPERATOR if is_right and scheme.lower() == "bearer" else None

    with checking_input():
        return create_app(
            client, authenticate=authenticate, allowed_hosts=hosts, allowed_origins=origins
        )


class _Requests:
    """Lets the requests that are open be cancelled, with no error in the log."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open: set[asyncio.Timeout] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        limit = asyncio.timeout(None)
        try:
            async with limit:
                self._open.add(limit)
                await self._app(scope, receive, send)
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            self._open.discard(limit)
        return await client_gone(receive) if limit.expired() else None

    async def cancel(self) -> None:
        for limit in self._open:
            limit.reschedule(0)
        await poll(lambda: not self._open, every=0.01, times=200)


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, on_ready: Callable[[], None]) -> None:
        self._requests, self._on_ready = _Requests(app), on_ready
        super().__init__(
            uvicorn.Config(
                self._requests,
                log_config=None,
                access_log=False,
                ws="none",
                timeout_graceful_shutdown=5,
            )
        )

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        with suppress(SystemExit):  # That is how some releases end a failed start.
            await super().startup(sockets)
        if not self.started:
            raise Problem("The app failed as it started.")
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        hanging_up = asyncio.create_task(self._hang_up())
        try:
            await super().shutdown(sockets)
        finally:
            hanging_up.cancel()

    def stop(self) -> None:
        self.should_exit = True

    async def _hang_up(self) -> None:
        """Streams may last for days, and their clients can go on at any other server."""
        await asyncio.sleep(_GRACE)
        # Cancel first: to MCP, a connection that drops is the client's wish to stop its run.
        await self._requests.cancel()
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def host(app: ASGIApp, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    _allow_many_files()
    server, loop = _Server(app, on_ready), asyncio.get_running_loop()
    for number in signal.SIGINT, signal.SIGTERM:
        loop.add_signal_handler(number, server.stop)
    try:
        await server.serve([listener])
    finally:
        for number in signal.SIGINT, signal.SIGTERM:
            loop.remove_signal_handler(number)


def _allow_many_files() -> None:
    """Each open stream is one, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_STREAMS + _SPARE_FILES
    wanted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
