"""Lets the SDK speak JSON-RPC, and sends what it says as the server's own replies."""

from collections.abc import AsyncGenerator, AsyncIterable
from typing import Any

from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response

from calfkit_server.protocols.a2a.handler import Handler
from calfkit_server.service.access import Access
from calfkit_server.web.streams import EventStream, sse, unless_gone


async def answer(access: Access, agent: str, request: Request) -> Response:
    handler = Handler(access, agent, request)
    dispatcher = JsonRpcDispatcher(handler, enable_v0_3_compat=True)
    await request.body()  # From here on, all that can arrive is word that the client has left.
    reply = await unless_gone(request, dispatcher.handle_requests(request))
    if isinstance(reply, EventSourceResponse):
        return EventStream(request, _framed(reply.body_iterator))
    if handler.refusal:
        reply.status_code = handler.refusal.status
        reply.headers.update(handler.refusal.headers)
    return reply


async def _framed(events: AsyncIterable[Any]) -> AsyncGenerator[str, None]:
    async for event in events:
        yield sse(event["data"], event=event.get("event"))
