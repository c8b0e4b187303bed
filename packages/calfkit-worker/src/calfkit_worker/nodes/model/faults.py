"""The faults that a model's turn can end in."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any

from pydantic_ai.exceptions import ModelConnectionError

from calfkit_core.faults import ErrorReport, FaultTypes, report_exception
from calfkit_core.redaction import redact
from calfkit_core.values import json_value
from calfkit_turns.endings import Ending, ending_of
from calfkit_turns.stop_reasons import Stop

_MOST_TOOLS_AT_OPENAI = 128
_TOO_MANY_TOOLS = (
    f"The request had over {_MOST_TOOLS_AT_OPENAI} tools, which is OpenAI's limit. Offer fewer, as "
    "with Toolbox(name, include=[...])."
)


class NoAnswerError(Exception):
    """A turn came to its end, and what it brought cannot be used.

    It is no `NodeFaultError`, so that `on_node_error` may recover from it. `text` is what came,
    unless a gate or a seam would have had to pass that.
    """

    # The report of an exception copies its `vars()`, and has its own place for these.
    __slots__ = ("ending", "facts")

    def __init__(self, ending: Ending, text: str | None, settings: Mapping[str, Any]) -> None:
        limit = settings.get("max_tokens") if ending.stop is Stop.CUT_OFF else None
        super().__init__(ending.explain(limit))
        self.ending = ending
        facts = {"text": text, "max_tokens": limit}
        self.facts = {name: fact for name, fact in facts.items() if fact is not None}


class FileUnsupportedError(Exception):
    """The model cannot take a file of the prompt. A provider's own refusal is its cause."""

    def __init__(self, media_types: Sequence[str]) -> None:
        self.media_types = list(dict.fromkeys(media_types))
        super().__init__(
            f"The model cannot take a file of this prompt ({', '.join(self.media_types)}). Send "
            "another type or a smaller file, or use another model."
        )


@contextmanager
def advice_on(tools: Sized) -> Iterator[None]:
    """Only a refusal shows that there are too many, since other providers take more."""
    try:
        yield
    except Exception as error:
        if len(tools) > _MOST_TOOLS_AT_OPENAI and ending_of(error).status_code == 400:
            error.add_note(_TOO_MANY_TOOLS)
        raise


def describe_failure(
    error: BaseException, secrets: Sequence[str] = (), ending: Ending | None = None
) -> ErrorReport:
    """Report an agent's exception. A retryable one has `retry_after`, if the provider gave it."""
    report = report_exception(error, secrets)
    if _TOO_MANY_TOOLS in getattr(error, "__notes__", ()):
        report = report.model_copy(update={"message": f"{_TOO_MANY_TOOLS} {report.message}"})
    if any(isinstance(each, ModelConnectionError) for each in (error, error.__cause__)):
        # An SDK says only "Connection error.", whether a port is shut or a certificate is bad.
        *_, first = report.walk()
        if first.message not in report.message:
            report = report.model_copy(update={"message": f"{report.message} {first.message}"})
    if isinstance(error, FileUnsupportedError):
        causes = [describe_failure(error.__cause__, secrets)] if error.__cause__ else []
        return ErrorReport(
            error_type=FaultTypes.MODEL_FILE_UNSUPPORTED,
            message=" ".join([str(error), *(cause.message for cause in causes)]),
            details={"media_types": error.media_types},
            causes=causes,
        )
    if isinstance(error, NoAnswerError):
        ending, facts, message, causes = error.ending, error.facts, report.message, []
    else:
        ending = ending or ending_of(error)
        facts, message, causes = {}, redact(ending.explain(), secrets), [report]
    said = {k: redact(v, secrets) if isinstance(v, str) else v for k, v in ending.details.items()}
    details = json_value(said | facts)
    if ending.fault_type is None:
        return report.model_copy(update={"retryable": ending.retryable, "details": details})
    return ErrorReport(
        error_type=ending.fault_type, message=message, details=details, causes=causes
    )
