"""Refusals as replies. Their form is also that of OpenAI's errors."""

from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Scope

from calfkit_server.errors import Refusal
from calfkit_server.service.views import View
from calfkit_server.web.paths import path_in_app

_PARSE_ERROR, _INVALID_REQUEST, _INTERNAL_ERROR = -32700, -32600, -32603


class Problem(View):
    code: str
    message: str


class ErrorReply(View):
    error: Problem


REFUSALS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": ErrorReply, "description": "Refused. Only a 429 is worth a retry."},
    422: {"model": ErrorReply, "description": "A value is not valid."},
    503: {"model": ErrorReply, "description": "The broker cannot be used. Try again."},
}


def error_of(refusal: Refusal) -> ErrorReply:
    return ErrorReply(error=Problem(code=refusal.code, message=refusal.message))


def reply_to(refusal: Refusal, scope: Scope) -> JSONResponse:
    is_mcp = path_in_app(scope) in ("/mcp", "/mcp/")
    body = _as_json_rpc(refusal) if is_mcp else error_of(refusal).model_dump()
    return JSONResponse(body, refusal.status, refusal.headers)


def _as_json_rpc(refusal: Refusal) -> dict[str, Any]:
    """It has no id, as the request has not been read."""
    usual = _INTERNAL_ERROR if refusal.status in (429, 503) else _INVALID_REQUEST
    code = _PARSE_ERROR if refusal.code == "malformed" else usual
    error = {"code": code, "message": refusal.message, "data": {"code": refusal.code}}
    return {"jsonrpc": "2.0", "id": None, "error": error}


def invalid(error: RequestValidationError) -> Refusal:
    """It repeats none of the values, which may be secret or large."""
    problems = (
        f"{'.'.join(map(str, problem['loc'][1:] or problem['loc'])):.120}: {problem['msg']:.200}"
        for problem in error.errors()[:5]
    )
    return Refusal(422, "invalid", "; ".join(problems))


def answer_in_our_form(app: FastAPI) -> None:
    """Have FastAPI's own errors look like the rest."""

    @app.exception_handler(RequestValidationError)
    async def on_invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        return reply_to(invalid(error), request.scope)

    @app.exception_handler(HTTPException)
    async def on_http(request: Request, error: HTTPException) -> JSONResponse:
        code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "refused")
        refusal = Refusal(error.status_code, code, str(error.detail), error.headers)
        return reply_to(refusal, request.scope)
