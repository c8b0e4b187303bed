"""The typed value that a failure becomes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Final

from pydantic import Field, field_validator

from calfkit_core.ids import new_id
from calfkit_core.values import Frozen

RESERVED_PREFIX = "calf."
_MAX_TEXT_CHARS = 2000
_MAX_CAUSE_DEPTH = 8
_MAX_ATTR_DEPTH = 6
_MAX_ATTR_ITEMS = 1000
_REDACTED = "[redacted]"
_SECRET_NAME = re.compile(
    r"header|authori[sz]ation|cookie|secret|passw|credential|api.?key|private.?key|token$", re.I
)
_SECRET_TEXT = re.compile(r"\bsk-[\w*-]{8,}|(?<=Bearer )[\w.~+/=-]{8,}|(?<=://)[^/\s@]{1,200}(?=@)")


class FaultTypes:
    """The `error_type` codes that Calfkit raises, and the `details` keys that it sets."""

    FAULT_GROUP: Final = "calf.fault_group"
    EXCEPTION: Final = "calf.exception"
    FANOUT_ABORTED: Final = "calf.fanout.aborted"
    MODEL_CONTEXT_WINDOW_EXCEEDED: Final = "calf.model.context_window_exceeded"
    DELIVERY_REJECTED: Final = "calf.delivery.rejected"
    DELIVERY_UNDECODABLE: Final = "calf.delivery.undecodable"
    DELIVERY_INTERRUPTED: Final = "calf.delivery.interrupted"
    DELIVERY_ABANDONED: Final = "calf.delivery.abandoned"
    DELIVERY_FAILED: Final = "calf.delivery.failed"
    SLOT_MATERIALIZATION_FAILED: Final = "calf.slot.materialization_failed"
    AGENT_SELF_RETRY_EXHAUSTED: Final = "calf.agent.self_retry_exhausted"
    BUDGET_EXCEEDED: Final = "calf.budget.exceeded"
    LIMIT_EXCEEDED: Final = "calf.limit.exceeded"
    GATE_ESCALATED: Final = "calf.gate.escalated"
    DEADLINE_EXCEEDED: Final = "calf.deadline.exceeded"
    RUN_CANCELLED: Final = "calf.run.cancelled"
    RUN_DUPLICATE: Final = "calf.run.duplicate"

    SEAM_ERRORS: Final = "calf.seam_errors"
    FANOUT_TOPOLOGY: Final = "calf.fanout_topology"
    ELIDED: Final = "calf.elided"


class FrameRef(Frozen):
    """One frame of a call chain, without its payload."""

    frame_id: str
    target_topic: str


class ExceptionInfo(Frozen):
    """An exception as data, so that a reader need not be able to import its class."""

    type: str
    module: str | None = None
    attrs: dict[str, Any] = Field(default_factory=dict)


class ErrorReport(Frozen):
    """A fault. Faults nest, so look for a type with `find()` rather than comparing the top one."""

    error_type: str
    message: str = ""
    retryable: bool = False
    details: dict[str, Any] = Field(default_factory=dict)
    causes: "list[ErrorReport]" = Field(default_factory=list)
    exception: ExceptionInfo | None = None
    frame_chain: list[FrameRef] = Field(default_factory=list)
    report_id: str = Field(default_factory=new_id)
    origin_node_id: str | None = None
    origin_frame_id: str | None = None

    @field_validator("message", mode="before")
    @classmethod
    def _clamp(cls, message: object) -> str:
        return _clamped(_text_of(message))

    def walk(self) -> "Iterator[ErrorReport]":
        """Yield this report and then its causes, depth first, each once."""
        seen: set[int] = set()
        stack = [self]
        while stack:
            report = stack.pop()
            if id(report) not in seen:
                seen.add(id(report))
                yield report
                stack.extend(reversed(report.causes))

    def find(self, error_type: str) -> "ErrorReport | None":
        """Return the first report of this type in `walk()` order."""
        return next((r for r in self.walk() if r.error_type == error_type), None)


def report_exception(error: BaseException, secrets: Sequence[str] = ()) -> ErrorReport:
    """Describe an uncaught exception and what caused it. This never raises."""
    return _Describer(secrets).report(error, ())


def with_details(report: ErrorReport, details: Mapping[str, Any]) -> ErrorReport:
    return report.model_copy(update={"details": {**report.details, **details}})


def stripped(report: ErrorReport) -> ErrorReport:
    """Keep what identifies a report that is too large to send."""
    update: dict[str, object] = {
        "message": report.message[:200],
        "details": {FaultTypes.ELIDED: True},
        "causes": [],
        "exception": None,
        "frame_chain": [],
    }
    return report.model_copy(update=update)


def redact(text: str, secrets: Sequence[str] = ()) -> str:
    """Hide the given secrets, and whatever looks like an API key or a URL's password."""
    for secret in secrets:
        text = text.replace(secret, _REDACTED)
    return _SECRET_TEXT.sub(_REDACTED, text)


class _Describer:
    """Copies an exception into JSON values, within a fixed allowance and without its secrets."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self._items_left = _MAX_ATTR_ITEMS

    def report(self, error: BaseException, path: tuple[BaseException, ...]) -> ErrorReport:
        path = (*path, error)
        causes = [error.__cause__] if error.__cause__ else []
        if isinstance(error, BaseExceptionGroup):
            causes += error.exceptions
        attrs = {name: value for name, value in vars(error).items() if name != "message"}
        return ErrorReport(
            error_type=FaultTypes.EXCEPTION,
            message=self._text(error),
            exception=ExceptionInfo(
                type=type(error).__name__,
                module=type(error).__module__,
                attrs=self._value(attrs, 0),
            ),
            causes=[
                self.report(cause, path)
                for cause in causes
                if len(path) < _MAX_CAUSE_DEPTH
                and not any(cause is earlier for earlier in path)
                and self._take()
            ],
        )

    def _take(self) -> bool:
        self._items_left -= 1
        return self._items_left >= 0

    def _text(self, value: object) -> str:
        return _clamped(redact(_text_of(value)[: 2 * _MAX_TEXT_CHARS], self._secrets))

    def _value(self, value: object, depth: int) -> Any:
        match value:
            case None | bool():
                return value
            case int() | float():
                return value if abs(value) < 2**63 else self._text(value)
            case dict() if depth < _MAX_ATTR_DEPTH:
                items = islice(value.items(), _MAX_ATTR_ITEMS)
                named = ((self._text(key), item) for key, item in items if self._take())
                return {
                    name: _REDACTED if _SECRET_NAME.search(name) else self._value(item, depth + 1)
                    for name, item in named
                }
            case list() | tuple() | set() | frozenset() if depth < _MAX_ATTR_DEPTH:
                members = islice(value, _MAX_ATTR_ITEMS)
                return [self._value(member, depth + 1) for member in members if self._take()]
            case str() | bytes():
                return self._text(value)
            case _ if type(value).__module__ in ("datetime", "decimal", "pathlib", "uuid"):
                return self._text(value)
        # Any other object's repr could hold a connection string or a request's headers.
        return f"<{type(value).__name__}>"


def _text_of(value: object) -> str:
    try:
        return str(value)
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _clamped(text: str) -> str:
    text = text[: _MAX_TEXT_CHARS + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= _MAX_TEXT_CHARS else text[: _MAX_TEXT_CHARS - 1] + "…"
