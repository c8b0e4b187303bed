"""`/a2a/{name}`. The SDK is an extra, and is slow to import, so the first request loads it."""

import asyncio
from functools import cache

from fastapi import APIRouter, Request, Response

from calfkit_core.optional import require
from calfkit_server.errors import Refusal
from calfkit_server.service.access import Access
from calfkit_server.web.guard import AccessDep

router = APIRouter(include_in_schema=False)


@router.get("/a2a/{name}/.well-known/agent-card.json")
async def get_card(access: AccessDep, name: str, request: Request) -> Response:
    await _prepare(access, name)
    from calfkit_server.protocols.a2a.card import card_reply

    return card_reply(await access.agent(name), request)


@router.post("/a2a/{name}")
@router.post("/a2a/{name}/")
async def call(access: AccessDep, name: str, request: Request) -> Response:
    await _prepare(access, name)
    from calfkit_server.protocols.a2a.rpc import answer

    return await answer(access, name, request)


async def _prepare(access: Access, name: str) -> None:
    access.require_agent(name)
    if not _load_sdk.cache_info().currsize:
        await asyncio.to_thread(_load_sdk)


@cache
def _load_sdk() -> None:
    try:
        require("a2a.server.routes", "A2A")
    except ModuleNotFoundError as error:
        raise Refusal(501, "not_installed", str(error)) from None
