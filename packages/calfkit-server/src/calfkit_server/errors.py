"""Why a request is refused, before any protocol has put it in its own form."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from aiokafka.errors import MessageSizeTooLargeError

from calfkit_core.exceptions import (
    ClientClosedError,
    InvalidTokenError,
    MeshUnavailableError,
    MissingTopicsError,
    NodeFaultError,
    RunNotResumableError,
    StateElidedError,
    TopicConfigError,
)
from calfkit_core.logs import get_logger
from calfkit_core.values import whole_text

logger = get_logger("server")

OUTAGES = (
    MeshUnavailableError,
    ClientClosedError,
    MissingTopicsError,
    TopicConfigError,
    TimeoutError,
)


class Refusal(Exception):
    """Its message is fit for any caller to read. Only a 429 or a 503 is worth a retry."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = whole_text(message)
        self.headers = dict(headers or {})


def not_found(what: str, name: str) -> Refusal:
    """It is the same for what is someone else's, so that nobody learns what others have."""
    return Refusal(404, "not_found", f"There is no {what} {name!r:.220} for this login.")


def refusal_of(error: BaseException) -> Refusal | None:
    """Return what to tell a caller of an error, unless it is a fault of the server's own."""
    match error:
        case Refusal():
            return error
        case RunNotResumableError():
            return Refusal(409, "not_resumable", f"The run cannot be resumed. {error.reason}")
        case InvalidTokenError():
            return Refusal(404, "unknown_token", str(error))
        case NodeFaultError():
            return Refusal(424, "agent_failed", f"The agent failed: {error.report.error_type}.")
        case StateElidedError():
            return Refusal(424, "too_large", "The conversation is too large to be read at once.")
        case MessageSizeTooLargeError():
            return Refusal(413, "too_large", "It is too large for the broker. Send less.")
    if not isinstance(error, OUTAGES):
        return None
    # The error names brokers and topics, which are not a caller's business.
    logger.warning("Cannot use the broker. %s", str(error) or "It did not answer in time.")
    message = "The server cannot use its broker. Try again."
    return Refusal(503, "broker_unavailable", message, {"Retry-After": "2"})


def refusal_for(error: Exception) -> Refusal:
    """For where every error must be told. A fault of the server's own goes only to the log."""
    if refusal := refusal_of(error):
        return refusal
    logger.error("A request failed.", exc_info=error)
    return Refusal(500, "internal", "The server failed. Its log says why.")


@contextmanager
def not_to_be_repeated(run: str) -> Iterator[None]:
    """Covers the wait for a run that was started with no id. A 503 would start another."""
    try:
        yield
    except OUTAGES:
        raise Refusal(
            424,
            "wait_interrupted",
            f"The run goes on as {run!r}, but this server can no longer follow it. Do not start "
            "it again: ask for it by that id.",
        ) from None


@contextmanager
def checking_input() -> Iterator[None]:
    """Within this, the library's errors about a value are the caller's to fix."""
    try:
        yield
    except InvalidTokenError:
        raise
    except (ValueError, TypeError) as error:
        raise Refusal(422, "invalid", str(error)) from None
