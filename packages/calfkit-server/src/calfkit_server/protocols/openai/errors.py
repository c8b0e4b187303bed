"""Refusals and faults in OpenAI's form. Each says whether the SDK may send the request again."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import quote

from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from calfkit_core.faults import FaultTypes
from calfkit_server.errors import Refusal, refusal_of
from calfkit_server.service.events import Failed
from calfkit_server.web.replies import invalid

NO_RETRY = {"x-should-retry": "false"}

_CALLERS_FAULTS = {
    FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED: "context_length_exceeded",
    FaultTypes.MODEL_FILE_UNSUPPORTED: "unsupported_file",
}


class OpenAIProblem(BaseModel):
    message: str
    code: str
    type: str | None = None
    param: str | None = None


class OpenAIError(BaseModel):
    error: OpenAIProblem


class Unsupported(Refusal):
    def __init__(self, param: str, why: str) -> None:
        self.param = param[:120]
        super().__init__(400, "unsupported_parameter", f"{self.param!r} is not supported. {why}")


def naming(run: str) -> dict[str, str]:
    """The header that the SDK shows as `request_id`. It holds the run's id as a URL would."""
    return {"x-request-id": quote(run, safe="")}


def refusal_of_fault(failed: Failed, run: str) -> Refusal:
    """It is never a 5xx, which clients and gateways would try again as another run."""
    code = _CALLERS_FAULTS.get(failed.error.type)
    message = f"{failed.error.message} (Run {run})"
    return Refusal(400 if code else 424, code or failed.error.type, message, naming(run))


def error_of(refusal: Refusal) -> OpenAIError:
    kinds = {429: "rate_limit_error"} | dict.fromkeys((424, 500, 503), "server_error")
    problem = OpenAIProblem(
        message=refusal.message,
        code="model_not_found" if refusal.status == 404 else refusal.code,
        type=kinds.get(refusal.status, "invalid_request_error"),
        param=refusal.param if isinstance(refusal, Unsupported) else None,
    )
    return OpenAIError(error=problem)


class OpenAIRoute(APIRoute):
    """Answers a refusal as OpenAI would."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def answer(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                return _reply_to(invalid(error))
            except Exception as error:
                if (refusal := refusal_of(error)) is None:
                    raise
                return _reply_to(refusal)

        return answer


def _reply_to(refusal: Refusal) -> Response:
    status = 400 if refusal.status == 422 else refusal.status
    headers = refusal.headers if status in (429, 503) else refusal.headers | NO_RETRY
    return JSONResponse(error_of(refusal).model_dump(), status, headers)
