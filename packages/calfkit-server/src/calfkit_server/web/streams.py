"""Requests that stay open: streams of events, and plain ones that wait for a run to end."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Mapping
from contextlib import aclosing
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from calfkit_server import limits
from calfkit_server.web.guard import holdings_of

_T = TypeVar("_T")


def stay_open(request: Request) -> None:
    """Count a request as a stream until it ends, or refuse it. Call it before a run is started."""
    holdings_of(request).take_stream()


async def unless_gone(request: Request, work: Awaitable[_T]) -> _T:
    """Wait for something. If the client leaves first, stop and raise `ClientDisconnect`."""
    tasks = (
        (working := asyncio.ensure_future(work)),
        asyncio.create_task(client_gone(request.receive)),
    )
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if working in done:
        return working.result()
    await asyncio.wait([working])
    raise ClientDisconnect


async def client_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def sse(data: str, *, event: str | None = None, id: str | None = None) -> str:
    """Frame an event whose `data` is one line, as JSON is."""
    fields = ("id", id), ("event", event), ("data", data)
    return "".join(f"{name}: {value}\n" for name, value in fields if value) + "\n"


class EventStream(Response):
    """Sends framed events as the client takes them, and now and then a comment."""

    media_type = "text/event-stream"

    def __init__(
        self,
        request: Request,
        events: AsyncGenerator[str, None],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        stay_open(request)
        self.status_code, self.background = 200, None
        self.init_headers({"X-Accel-Buffering": "no", **(headers or {})})
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await unless_gone(Request(scope, receive), self._send_all(send))
        await send({"type": "http.response.body"})

    async def _send_all(self, send: Send) -> None:
        turn = asyncio.Lock()

        async def write(text: str) -> None:
            async with turn:
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(limits.KEEP_ALIVE_EVERY)
                await write(":\n\n")

        pinging = asyncio.create_task(keep_alive())
        try:
            async with aclosing(self._events) as events:
                async for text in events:
                    await write(text)
        finally:
            pinging.cancel()
