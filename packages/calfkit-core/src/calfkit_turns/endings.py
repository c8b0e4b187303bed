"""Says how a model's turn ended, and whether the same request may go better later."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.messages import ModelResponse

from calfkit_core.events import ErrorEvent, TurnEnd
from calfkit_core.faults import FaultTypes
from calfkit_turns.stop_reasons import Stop, early_stop

MODEL_ERRORS = (
    exceptions.ModelAPIError,
    exceptions.UnexpectedModelBehavior,
    exceptions.FallbackExceptionGroup,
)

_FAULT_TYPES = {
    Stop.REFUSED: FaultTypes.MODEL_REFUSED,
    Stop.CUT_OFF: FaultTypes.MODEL_OUTPUT_CUT_OFF,
    Stop.OVERFLOWED: FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED,
}
_DETAILS = ("reason", "refusal", "retry_after", "status_code")
_PASSING = (
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
    exceptions.ModelServerError,
    exceptions.ModelConnectionError,
    exceptions.ModelRequestTimeout,
    exceptions.ModelEmptyResponseError,
    exceptions.ModelInvalidResponseError,
)
_LASTING = (exceptions.ModelQuotaExceededError, exceptions.ModelRequestRejectedError)
_PASSING_STATUSES = (408, 409, 429)
_REFUSING_CODE = re.compile(r"content_filter|_policy(_violation)?$")
_PASSING_CODE = re.compile(r"timeout|internal|server_error|api_error")
# What llama.cpp, LM Studio, vLLM, Ollama and gateways say, which pydantic-ai does not type.
_TOO_LONG = re.compile(
    r"exceed.{0,40}context.(size|window|length|limit)|context.(length|window).{0,20}exceeded"
    r"|maximum model length|(prompt|input) (is )?too long|with context length of only",
    re.I,
)


@dataclass(frozen=True, slots=True)
class Ending:
    """`reason` is the provider's own word for it, and `refusal` what it said in refusing."""

    stop: Stop
    reason: str | None = None
    refusal: str | None = None
    retryable: bool = False
    retry_after: float | None = None
    status_code: int | None = None

    @property
    def fault_type(self) -> str | None:
        return _FAULT_TYPES.get(self.stop)

    @property
    def details(self) -> dict[str, Any]:
        return {name: value for name in _DETAILS if (value := getattr(self, name)) is not None}

    def as_event(self, message: str) -> ErrorEvent:
        """Put it as a backend tells of it. `ending_of` reads it back."""
        typed = {"error_type": self.fault_type} if self.fault_type else {}
        return ErrorEvent(message, {"retryable": self.retryable, **self.details, **typed})

    def explain(self, max_tokens: int | None = None) -> str:
        why = f" ({self.reason!r})" if self.reason else ""
        match self.stop:
            case Stop.REFUSED:
                return f"The model refused{why}" + (f": {self.refusal}" if self.refusal else ".")
            case Stop.CUT_OFF if self.reason in ("max_turn_requests", "max_messages"):
                return f"The model was stopped at its limit of steps{why}. Ask for less at once."
            case Stop.CUT_OFF:
                limit = f"max_tokens={max_tokens}" if max_tokens else "the default max_tokens"
                return (
                    f"The answer was cut off{why} at the token limit, which is {limit}. "
                    "Raise max_tokens, or ask for less."
                )
            case Stop.OVERFLOWED:
                return "The conversation is too long for the model. Trim it in history_processors."
        return f"The turn stopped{why} before its answer was whole."


def ending_of(outcome: ModelResponse | TurnEnd | ErrorEvent | BaseException) -> Ending:
    """Judge a model's response, a backend's event, or what a request raised."""
    match outcome:
        case ModelResponse():
            return _of_response(outcome)
        case TurnEnd(stop_reason=reason, message=message):
            finished = Stop.CALLS if message and message.tool_calls else Stop.ANSWER
            return Ending(early_stop(reason) or finished, reason)
        case ErrorEvent(detail=detail):
            kinds = (
                stop for stop, kind in _FAULT_TYPES.items() if kind == detail.get("error_type")
            )
            told = {name: detail.get(name) for name in _DETAILS}
            return Ending(
                next(kinds, Stop.FAILED), retryable=detail.get("retryable") is True, **told
            )
        case exceptions.FallbackExceptionGroup():
            return _of_fallbacks(list(map(ending_of, outcome.exceptions)))
        case exceptions.ModelAPIError():
            return _of_error(outcome)
        case exceptions.ContentFilterError():
            return Ending(Stop.REFUSED, "content_filter")
        case exceptions.OutputTokenLimitExceeded():
            return Ending(Stop.CUT_OFF, "length")
    return Ending(Stop.FAILED)


def _of_response(response: ModelResponse) -> Ending:
    details = response.provider_details or {}
    # The provider's word comes first, since pydantic-ai merges some and drops those that are new.
    reasons = [details.get("finish_reason"), response.finish_reason]
    reason = next((str(word) for word in reasons if early_stop(word)), None)
    if response.state == "suspended":
        return Ending(Stop.PAUSED, reason)
    stop = Stop.REFUSED if details.get("refusal") else early_stop(reason)
    if stop is None and response.state != "complete":
        stop, reason = Stop.FAILED, response.state
    if stop is None:
        return Ending(Stop.CALLS if response.tool_calls else Stop.ANSWER)
    return Ending(stop, reason, details.get("refusal"), retryable=stop is Stop.FAILED)


def _of_fallbacks(endings: list[Ending]) -> Ending:
    """One model that may come back is enough. A fault of a kind takes all of them to agree."""
    if passing := [ending for ending in endings if ending.retryable]:
        return min(reversed(passing), key=lambda ending: ending.retry_after or math.inf)
    agreed = len({ending.stop for ending in endings}) == 1
    return endings[-1] if agreed else replace(endings[-1], stop=Stop.FAILED)


def _of_error(error: exceptions.ModelAPIError) -> Ending:
    status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else None
    failed = Ending(Stop.FAILED, retry_after=_wait_in(error), status_code=status)
    if _REFUSING_CODE.search(code := str(error.provider_error_code)):
        return replace(failed, stop=Stop.REFUSED, reason=code)
    if isinstance(error, exceptions.ModelContextWindowExceededError) or (
        status != 429 and _TOO_LONG.search(error.message[:2000])
    ):
        return replace(failed, stop=Stop.OVERFLOWED)
    return replace(failed, retryable=_may_pass(error, status))


def _may_pass(error: exceptions.ModelAPIError, status: int | None) -> bool:
    if isinstance(error, _LASTING):
        return False
    if status is not None and status >= 400:
        return status in _PASSING_STATUSES or status >= 500
    code = error.provider_error_code or error.provider_error_type
    # A server that fails half way, and blames nothing, had found the request good.
    return isinstance(error, _PASSING) or (
        bool(_PASSING_CODE.search(str(code))) if code else error.in_stream
    )


def _wait_in(error: exceptions.ModelAPIError) -> float | None:
    seconds = error.retry_after
    if seconds is None and isinstance(error, exceptions.ModelHTTPError):
        # The SDKs read a fraction of a second here, and pydantic-ai does not.
        with suppress(ValueError):
            seconds = float((error.headers or {}).get("retry-after", ""))
    return seconds if seconds is not None and 0 <= seconds < math.inf else None
