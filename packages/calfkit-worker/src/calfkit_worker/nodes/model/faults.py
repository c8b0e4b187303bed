"""The faults that a failed request to a model becomes."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_ai import exceptions

from calfkit_core.faults import ErrorReport, FaultTypes, report_exception

# Hiding a shorter value, such as the placeholder key "x", would only garble the message.
_MIN_SECRET_CHARS = 6
_PASSING = (
    exceptions.ModelRateLimitError,
    exceptions.ModelUnavailableError,
    exceptions.ModelServerError,
    exceptions.ModelConnectionError,
    exceptions.ModelRequestTimeout,
)


def describe_failure(
    error: BaseException, model: object, settings: Mapping[str, Any]
) -> ErrorReport:
    """Report an agent's exception, without the key or headers that a server may have quoted."""
    sent = [*_credentials_of(model), *_headers_in(settings)]
    secrets = [s for s in sent if isinstance(s, str) and len(s) >= _MIN_SECRET_CHARS]
    report = report_exception(error, secrets)
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        return context_window_exceeded(report)
    return report.model_copy(update={"retryable": True}) if _may_pass(error) else report


def context_window_exceeded(cause: ErrorReport) -> ErrorReport:
    return ErrorReport(
        error_type=FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED,
        message="The conversation is too long for the model. Trim it in a before_node seam.",
        causes=[cause],
    )


def _credentials_of(model: object) -> Iterator[object]:
    for fallback in getattr(model, "models", ()):
        yield from _credentials_of(fallback)
    yield getattr(getattr(model, "client", None), "api_key", None)
    yield from _headers_in(getattr(model, "settings", None) or {})


def _headers_in(settings: Mapping[str, Any]) -> list[object]:
    headers = settings.get("extra_headers")
    return list(headers.values()) if isinstance(headers, Mapping) else []


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, exceptions.FallbackExceptionGroup):
        return any(map(_may_pass, error.exceptions))
    status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else 0
    passing = isinstance(error, _PASSING) or status in (408, 429) or status >= 500
    return passing and not isinstance(error, exceptions.ModelQuotaExceededError)
