"""Refusals as replies. Their form is also that of OpenAI's errors."""

from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from calfkit_server.errors import Refusal
from calfkit_server.service.views import View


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


def reply_to(refusal: Refusal) -> JSONResponse:
    return JSONResponse(error_of(refusal).model_dump(), refusal.status, refusal.headers)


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
    async def on_invalid(_: Request, error: RequestValidationError) -> JSONResponse:
        return reply_to(invalid(error))

    @app.exception_handler(HTTPException)
    async def on_http(_: Request, error: HTTPException) -> JSONResponse:
        code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "refused")
        return reply_to(Refusal(error.status_code, code, str(error.detail), error.headers))
