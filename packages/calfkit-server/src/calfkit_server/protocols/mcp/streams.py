"""The streams of the versions before 2026, and the answers and cancels that are sent beside them.

The SDK would keep these in a session in one process. Here each names its run, so a call outlives
the server that began it, and a balancer may send any request anywhere.
"""

import base64
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from typing import Any

from mcp import types
from mcp.types.methods import serialize_server_result
from mcp.types.version import is_version_at_least
from pydantic import BaseModel, ValidationError

from calfkit_core.ids import new_id
from calfkit_server.errors import Refusal, refusal_of
from calfkit_server.protocols.decisions import settle
from calfkit_server.protocols.mcp import tools
from calfkit_server.protocols.mcp.sessions import Session
from calfkit_server.service.access import Access
from calfkit_server.service.events import Completed, Failed, Running, Waiting
from calfkit_server.service.run import Run
from calfkit_server.service.views import Approval
from calfkit_server.web.streams import sse

_RECONNECT_MS = 2000


class Place(BaseModel):
    """How far a call's stream has come. It is each event's id."""

    run: str
    request: types.RequestId
    progress_token: types.ProgressToken | None
    after: str | None = None
    sent: int = 0

    @classmethod
    def read(cls, event_id: str) -> "Place":
        try:
            return cls.model_validate_json(base64.urlsafe_b64decode(event_id))
        except ValueError:
            raise Refusal(400, "invalid", "This Last-Event-ID is not this server's.") from None

    def next_id(self) -> str:
        self.sent += 1
        return base64.urlsafe_b64encode(self.model_dump_json().encode()).decode()


class CallStream:
    def __init__(self, run: Run, place: Place, session: Session, version: str) -> None:
        self._run = run
        self._place = place
        self._session = session
        self._version = version
        self._events = run.events(place.after)
        self._open_forms: dict[str, str] = {}
        """The id of the request for each approval."""

    async def frames(self) -> AsyncGenerator[str, None]:
        if not self._place.sent:
            # It gives the client an id to come back with. An earlier client would fail to parse it.
            if is_version_at_least(self._version, "2025-11-25"):
                yield f"id: {self._place.next_id()}\nretry: {_RECONNECT_MS}\ndata: \n\n"
            for frame in self._progress(tools.opening_of(self._run)):
                yield frame
        try:
            async with aclosing(self._events) as events:
                while not isinstance(event := await anext(events), Completed | Failed):
                    self._place.after = event.id
                    for frame in self._progress(tools.progress_of(event)):
                        yield frame
                    if isinstance(event, Waiting | Running) and self._session.takes_forms:
                        for frame in self._ask(event.approvals if event.type == "waiting" else []):
                            yield frame
        except Exception as error:
            if refusal_of(error) is None:
                raise
            return  # An error would end the call. As it is, the client comes back for the rest.
        for frame in self._ask([]):
            yield frame
        result = tools.result_of(event, self._run)
        yield self._frame(response_to(self._place.request, result, self._version))

    def _progress(self, message: str | None) -> Iterator[str]:
        if message and (token := self._place.progress_token) is not None:
            params = {"progressToken": token, "progress": self._place.sent + 1, "message": message}
            yield self._frame(_notification("notifications/progress", params))

    def _ask(self, approvals: list[Approval]) -> Iterator[str]:
        """Open a form for each of these, and withdraw the others."""
        for settled in self._open_forms.keys() - {approval.id for approval in approvals}:
            params = {"requestId": self._open_forms.pop(settled), "reason": "It has been decided."}
            yield self._frame(_notification("notifications/cancelled", params))
        for approval in approvals:
            if approval.id not in self._open_forms:
                request = self._open_forms[approval.id] = f"{new_id()}/{approval.id}/{self._run.id}"
                form = _json(tools.form_of(approval))
                yield self._frame(types.JSONRPCRequest(jsonrpc="2.0", id=request, **form))

    def _frame(self, message: types.JSONRPCMessage) -> str:
        return _framed(message, self._place.next_id())


def response_to(
    request: types.RequestId, result: types.CallToolResult, version: str
) -> types.JSONRPCResponse:
    fitted = serialize_server_result("tools/call", version, _json(result))
    return types.JSONRPCResponse(jsonrpc="2.0", id=request, result=fitted)


async def list_changes(changes: AsyncGenerator[None, None]) -> AsyncGenerator[str, None]:
    async for _ in changes:
        yield _framed(_notification("notifications/tools/list_changed"))


async def take_answer(access: Access, response: types.JSONRPCResponse) -> None:
    try:
        _, approval, run = str(response.id).split("/", 2)
        answer = types.ElicitResult.model_validate(response.result)
    except ValueError:
        raise Refusal(400, "invalid", "This answers no form of this server's.") from None
    try:
        if verdict := tools.verdict_of(answer):
            await settle(access, await access.run(run), approval, verdict)
    except Refusal as refusal:
        if refusal.status != 404:
            raise
        # To a client, a 404 means that its session is over.
        raise Refusal(409, refusal.code, refusal.message) from None


async def take_cancel(access: Access, session: Session, params: dict[str, Any] | None) -> None:
    """The protocol has a server pass over a cancel that it cannot read or place."""
    with suppress(ValidationError, Refusal):
        cancel = types.CancelledNotificationParams.model_validate(params or {})
        if (request := cancel.request_id) is not None:
            for run, _ in (await access.ids_starting(session.prefix_of(request)))[:1]:
                await (await access.run(run)).cancel()


def _notification(method: str, params: dict[str, Any] | None = None) -> types.JSONRPCNotification:
    return types.JSONRPCNotification(jsonrpc="2.0", method=method, params=params)


def _json(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def _framed(message: types.JSONRPCMessage, id: str | None = None) -> str:
    return sse(message.model_dump_json(by_alias=True, exclude_none=True), event="message", id=id)
