"""Takes each request to `/mcp` to the part that answers it."""

from contextlib import suppress

from mcp import types
from mcp.server.streamable_http import check_accept_headers
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types.methods import validate_client_request
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Scope, Send

from calfkit_core.ids import new_id
from calfkit_server.errors import OUTAGES, Refusal, refusal_of
from calfkit_server.limits import MAX_BODY_BYTES
from calfkit_server.protocols.mcp import streams, tools
from calfkit_server.protocols.mcp.server import AgentServer, Exchange
from calfkit_server.protocols.mcp.sessions import Session
from calfkit_server.service.run import Run
from calfkit_server.web.bodies import replaying
from calfkit_server.web.guard import access_of
from calfkit_server.web.streams import EventStream, stay_open

_SESSION = "mcp-session-id"


async def answer(request: Request) -> Response:
    version = request.headers.get("mcp-protocol-version", types.DEFAULT_NEGOTIATED_VERSION)
    body, message = await request.body(), None
    with suppress(ValidationError):  # The SDK says what is wrong with it.
        message = types.jsonrpc_message_adapter.validate_json(body, by_name=False)
    asked = message if isinstance(message, types.JSONRPCRequest) else None
    try:
        if asked and asked.method in ("tools/call", "subscriptions/listen"):
            stay_open(request)
        if version not in HANDSHAKE_PROTOCOL_VERSIONS:
            return _FromSdk(request, body, may_stream=True)
        if asked and asked.method == "initialize":
            return _FromSdk(request, body, session=_new_session(request, asked))
        return await _in_session(request, version, message) or _FromSdk(request, body)
    except Exception as error:
        if (refusal := refusal_of(error)) is None:
            raise
        return _reply_to(refusal, asked)


def _new_session(request: Request, asked: types.JSONRPCRequest) -> str | None:
    try:
        offer = types.InitializeRequestParams.model_validate(asked.params)
    except ValidationError:
        return None
    return Session(new_id(), tools.takes_forms(offer.capabilities)).id_for(
        access_of(request).caller
    )


async def _in_session(
    request: Request, version: str, message: types.JSONRPCMessage | None
) -> Response | None:
    """Answer what the SDK could only from its own memory. Return `None` for the rest."""
    access = access_of(request)
    session = Session.read(request.headers.get(_SESSION), access.caller)
    if request.method == "GET":
        return await _open_stream(request, session, version)
    match message:
        case types.JSONRPCRequest(method="tools/call"):
            return await _call(request, session, version, message)
        case types.JSONRPCNotification(method="notifications/cancelled"):
            await streams.take_cancel(access, session, message.params)
        case types.JSONRPCResponse():
            await streams.take_answer(access, message)
        case _:
            return None
    return Response(status_code=202)


async def _open_stream(request: Request, session: Session, version: str) -> Response:
    access = access_of(request)
    _require_stream(request)
    if not (event_id := request.headers.get("last-event-id")):
        return EventStream(request, streams.list_changes(await tools.watch_tools(access)))
    place = streams.Place.read(event_id)
    run = await tools.own_run(access, place.run)
    return EventStream(request, streams.CallStream(run, place, session, version).frames())


async def _call(
    request: Request, session: Session, version: str, asked: types.JSONRPCRequest
) -> Response | None:
    try:
        validate_client_request(asked.method, version, asked.params)
        call = types.CallToolRequestParams.model_validate(asked.params, by_name=False)
    except ValidationError:
        return None
    _require_stream(request)
    try:
        run = await tools.start(access_of(request), call, session.prefix_of(asked.id))
    except Refusal as refusal:
        # To a client, a 404 means that its session is over.
        return _reply_to(refusal, asked, status=200 if refusal.status == 404 else None)
    if not isinstance(run, Run):
        return JSONResponse(streams.response_to(asked.id, run, version).model_dump(by_alias=True))
    token = (call.meta or {}).get("progress_token")
    place = streams.Place(run=run.id, request=asked.id, progress_token=token)
    return EventStream(request, streams.CallStream(run, place, session, version).frames())


def _require_stream(request: Request) -> None:
    if not check_accept_headers(request)[1]:
        raise Refusal(406, "not_acceptable", "Send `Accept: application/json, text/event-stream`.")
    stay_open(request)


def _reply_to(
    refusal: Refusal, asked: types.JSONRPCRequest | None, status: int | None = None
) -> Response:
    error = tools.error_of(refusal).error
    reply = types.JSONRPCError(jsonrpc="2.0", id=asked.id if asked else None, error=error)
    return JSONResponse(reply.model_dump(by_alias=True), status or refusal.status, refusal.headers)


class _FromSdk(Response):
    """Has the SDK answer. The guard has checked the site and the size."""

    def __init__(
        self, request: Request, body: bytes, *, may_stream: bool = False, session: str | None = None
    ) -> None:
        super().__init__()
        self._exchange = Exchange(access_of(request))
        self._asked = body
        self._may_stream = may_stream
        self._session = session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._complete(message)
            await send(message)

        manager = StreamableHTTPSessionManager(
            AgentServer(self._exchange),
            stateless=True,
            json_response=not self._may_stream,
            max_request_body_size=MAX_BODY_BYTES,
        )
        async with manager.run():
            await manager.handle_request(scope, replaying(self._asked, receive), write)
        # From 2026 a client cancels by leaving. A server that stops does not come this far.
        if self._exchange.unanswered:
            with suppress(Refusal, *OUTAGES):
                if isinstance(run := await self._exchange.unanswered, Run):
                    await run.cancel()

    def _complete(self, start: Message) -> None:
        headers = MutableHeaders(scope=start)
        if self._session and start["status"] == 200:
            headers[_SESSION] = self._session
        if (refusal := self._exchange.refusal) and refusal.status == 503:
            start["status"] = refusal.status
            headers.update(refusal.headers)
