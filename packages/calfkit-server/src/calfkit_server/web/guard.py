"""Stands before every route: checks the site, the login and the body, and answers refusals."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Annotated, TypeAlias

from fastapi import Depends
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from calfkit_server.callers import Caller
from calfkit_server.errors import Refusal, refusal_of
from calfkit_server.service.access import Access
from calfkit_server.service.hub import Hubs
from calfkit_server.web.allowances import Allowances, Holdings
from calfkit_server.web.bodies import read_body, replaying, within_limit
from calfkit_server.web.paths import path_in_app
from calfkit_server.web.replies import reply_to
from calfkit_server.web.sites import Sites

Authenticate: TypeAlias = Callable[[Request], Awaitable[Caller | None]]

_ACCESS = "calfkit.access"
_HOLDINGS = "calfkit.holdings"
_PUBLIC = ("/", "/openapi.json")
_PUBLIC_FOLDER = "/console/"
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def access_of(request: HTTPConnection) -> Access:
    access: Access = request.scope[_ACCESS]
    return access


def holdings_of(request: HTTPConnection) -> Holdings:
    holdings: Holdings = request.scope[_HOLDINGS]
    return holdings


async def _any_login(request: Request) -> Access:
    return access_of(request)


async def _operator(request: Request) -> Access:
    (access := access_of(request)).require_operator()
    return access


AccessDep: TypeAlias = Annotated[Access, Depends(_any_login)]
OperatorDep: TypeAlias = Annotated[Access, Depends(_operator)]


class Guard:
    """A route needs a login unless it is listed here as public."""

    def __init__(self, app: ASGIApp, hubs: Hubs, sites: Sites, authenticate: Authenticate) -> None:
        self._app = app
        self._hubs = hubs
        self._sites = sites
        self._allowances = Allowances()
        self._authenticate = authenticate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_answered = False

        async def answer(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                has_answered = True
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            with ExitStack() as stack:
                request = Request(scope, within_limit(receive))
                await self._app(scope, await self._admit(request, stack), answer)
        except ClientDisconnect:
            pass
        except Exception as error:
            if has_answered or (refusal := refusal_of(error)) is None:
                raise
            await reply_to(refusal, scope)(scope, receive, answer)
        return None

    async def _admit(self, request: Request, stack: ExitStack) -> Receive:
        self._sites.check(request)
        if _is_public(request):
            return request.receive
        caller = await self._caller_of(request)
        holdings = stack.enter_context(Holdings(self._allowances, caller.id))
        request.scope[_ACCESS] = Access(self._hubs.current(), caller)
        request.scope[_HOLDINGS] = holdings
        return replaying(await read_body(request, holdings.take_bytes), request.receive)

    async def _caller_of(self, request: Request) -> Caller:
        given: object = self._authenticate(request)
        caller = await given if inspect.isawaitable(given) else given
        if caller is None:
            message = "The login is missing or wrong. Send a token as `Authorization: Bearer ...`."
            raise Refusal(401, "unauthorized", message, {"WWW-Authenticate": "Bearer"})
        if not isinstance(caller, Caller):
            raise TypeError(
                f"authenticate must give a Caller or None, not {type(caller).__name__}."
            )
        return caller


def _is_public(request: Request) -> bool:
    path = path_in_app(request.scope)
    is_listed = path in _PUBLIC or path.startswith(_PUBLIC_FOLDER)
    return is_listed and request.method in ("GET", "HEAD")
