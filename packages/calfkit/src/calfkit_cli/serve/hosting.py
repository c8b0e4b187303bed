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
from starlette.types import ASGIApp

from calfkit_cli.output.problems import Problem, checking_input
from calfkit_client.client import Client
from calfkit_server.app import create_app
from calfkit_server.callers import Caller
from calfkit_server.limits import MAX_OPEN_STREAMS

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


class _Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=5
        )
        super().__init__(config)
        self._on_ready = on_ready

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        with suppress(SystemExit):  # That is how some releases end a failed start.
            await super().startup(sockets)
        if not self.started:
            raise Problem("The app failed as it started.")
        self._on_ready()

    def stop(self) -> None:
        """Streams may last for days, and their clients can go on at any other server."""
        grace, self.should_exit = 0 if self.should_exit else _GRACE, True
        asyncio.get_running_loop().call_later(grace, self._hang_up)

    def _hang_up(self) -> None:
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
