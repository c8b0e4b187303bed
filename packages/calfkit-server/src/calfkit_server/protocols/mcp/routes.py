"""The route `/mcp`. It speaks JSON-RPC, so `/openapi.json` leaves it out."""

import asyncio
from functools import cache
from importlib import import_module
from types import ModuleType

from fastapi import APIRouter, Request, Response

router = APIRouter(include_in_schema=False)


@router.api_route("/mcp", methods=["GET", "POST"])
@router.api_route("/mcp/", methods=["GET", "POST"])
async def serve_mcp(request: Request) -> Response:
    # The SDK takes a second to import, which neither a start-up nor other requests should wait for.
    endpoint = (
        _endpoint() if _endpoint.cache_info().currsize else await asyncio.to_thread(_endpoint)
    )
    response: Response = await endpoint.answer(request)
    return response


@cache
def _endpoint() -> ModuleType:
    return import_module("calfkit_server.protocols.mcp.endpoint")
