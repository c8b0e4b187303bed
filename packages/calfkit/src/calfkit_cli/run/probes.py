"""`--health-port`: answers `/live` and `/ready` from a thread, which a blocked loop cannot stop."""

import asyncio
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from calfkit_cli.output.problems import Problem
from calfkit_worker.health import Health

BLOCKED_AFTER = 5.0
_NOTE_EVERY = 0.25


class Pulse:
    """The worker's health, as its event loop last noted it. Only that loop may ask the worker."""

    def __init__(self, health: Callable[[], Health], names: list[str]) -> None:
        self._health = health
        self._names = ", ".join(map(repr, names))
        self.note()

    def note(self) -> None:
        self._last = time.monotonic(), self._health()

    async def keep_noting(self) -> None:
        while True:
            await asyncio.sleep(_NOTE_EVERY)
            self.note()

    def read(self) -> Health:
        at, health = self._last
        if (age := time.monotonic() - at) < BLOCKED_AFTER:
            return health
        blocked = (
            f"The event loop of the worker of {self._names} has been blocked for {age:.0f} s. "
            "Look for a blocking call in an async tool, a seam or a hook."
        )
        return Health(live=False, ready=False, problems=[blocked, *health.problems])


@contextmanager
def answering_probes(pulse: Pulse, host: str | None, port: int) -> Iterator[None]:
    try:
        server = _Server(host, port, partial(_Handler, pulse))
    except (OSError, UnicodeError) as error:
        raise Problem(
            f"Cannot answer probes on port {port} of {host or 'this machine'} ({error}). Choose "
            "another --health-port, or check --health-host."
        ) from error
    with server:
        threading.Thread(target=server.serve_forever, args=[_NOTE_EVERY], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str | None, port: int, handler: Callable[..., "_Handler"]) -> None:
        if ":" in host if host else socket.has_dualstack_ipv6():
            self.address_family = socket.AF_INET6
        super().__init__(((host or "").strip("[]"), port), handler)

    def server_bind(self) -> None:
        if self.address_family == socket.AF_INET6:  # A pod's address may be of either family.
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()


class _Handler(BaseHTTPRequestHandler):
    timeout = 5

    def __init__(self, pulse: Pulse, *connection: Any) -> None:
        self._pulse = pulse
        with suppress(ConnectionError):  # A prober may hang up once it has the status.
            super().__init__(*connection)

    def do_GET(self) -> None:
        health = self._pulse.read()
        probes = {"/live": health.live, "/ready": health.ready}
        passes = probes.get(self.path.partition("?")[0].rstrip("/"))
        if passes is None:
            self._answer(HTTPStatus.NOT_FOUND, {"error": "Ask for /live or /ready."})
        else:
            status = HTTPStatus.OK if passes else HTTPStatus.SERVICE_UNAVAILABLE
            self._answer(status, asdict(health))

    do_HEAD = do_GET

    def _answer(self, status: HTTPStatus, content: object) -> None:
        body = json.dumps(content).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """A line for each probe would bury the worker's own."""
