"""The typed value that a failure becomes."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any, Final
from uuid import UUID

from pydantic import Field, field_validator
from pydantic_core import to_json

from calfkit_core.ids import new_id
from calfkit_core.redaction import REDACTED, names_a_secret, redact
from calfkit_core.values import Frozen, check_message_depth

RESERVED_PREFIX = "calf."
MAX_ERROR_TYPE_CHARS = 200
_MAX_TEXT_CHARS = 2000
_MAX_CAUSE_DEPTH = 8
_MAX_CAUSES = 64
_MAX_ATTR_DEPTH = 6
_MAX_ATTR_ITEMS = 1000
_MAX_ATTR_CHARS = 32_000


class FaultTypes:
    """The `error_type` codes that Calfkit raises, and the `details` keys that it sets."""

    FAULT_GROUP: Final = "calf.fault_group"
    EXCEPTION: Final = "calf.exception"
    FANOUT_ABORTED: Final = "calf.fanout.aborted"
    MODEL_CONTEXT_WINDOW_EXCEEDED: Final = "calf.model.context_window_exceeded"
    MODEL_REFUSED: Final = "calf.model.refused"
    MODEL_OUTPUT_CUT_OFF: Final = "calf.model.output_cut_off"
    MODEL_FILE_UNSUPPORTED: Final = "calf.model.file_unsupported"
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
    RUN_ERASED: Final = "calf.run.erased"
    RUN_NOT_RESUMABLE: Final = "calf.run.not_resumable"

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


def render_fault_for_model(report: ErrorReport) -> str:
    """Return one line about a fault, without its details, attributes or causes."""
    words = [report.exception.type if report.exception else None, report.message]
    return ": ".join(filter(None, words)) or report.error_type


def with_details(report: ErrorReport, details: Mapping[str, Any]) -> ErrorReport:
    return report.model_copy(update={"details": {**report.details, **details}})


def caused_by(report: ErrorReport, cause: ErrorReport) -> ErrorReport:
    """Keep the fault that `report` takes the place of, unless it holds that one already."""
    if any(held.report_id == cause.report_id for held in report.walk()):
        return report
    return report.model_copy(update={"causes": [*report.causes, cause]})


def stripped(report: ErrorReport) -> ErrorReport:
    """Keep what identifies a report that is too large to send."""
    update: dict[str, object] = {
        "error_type": _clamped(report.error_type, MAX_ERROR_TYPE_CHARS),
        "message": _clamped(report.message, 200),
        "details": {FaultTypes.ELIDED: True},
        "causes": [],
        "exception": None,
        "frame_chain": [],
    }
    return report.model_copy(update=update)


def sendable(report: ErrorReport) -> ErrorReport:
    """Copy a report, which user code may have built or changed, into one that can be read back."""
    try:
        data = to_json(report, inf_nan_mode="strings")
        check_message_depth(b"[%b]" % data)  # A reply is one level more.
        return ErrorReport.model_validate_json(data)
    except (ValueError, TypeError):
        return stripped(report)


class _Describer:
    """Copies an exception into JSON values, within a fixed allowance and without its secrets."""

    def __init__(self, secrets: Sequence[str]) -> None:
        self._secrets = secrets
        self._causes_left = _MAX_CAUSES
        self._items_left = _MAX_ATTR_ITEMS
        self._chars_left = _MAX_ATTR_CHARS

    def report(self, error: BaseException, path: tuple[BaseException, ...]) -> ErrorReport:
        attrs, causes = _contents(error)
        if path and type(typed := attrs.get("report")) is ErrorReport:
            return typed  # A `NodeFaultError` that was wrapped keeps its type, for `find()`.
        path = (*path, error)
        return ErrorReport(
            error_type=FaultTypes.EXCEPTION,
            message=self._text(error),
            exception=ExceptionInfo(
                type=self._text(type(error).__name__),
                module=self._text(type(error).__module__),
                attrs=self._value(attrs, 0),
            ),
            causes=[
                self.report(cause, path)
                for cause in causes
                if len(path) < _MAX_CAUSE_DEPTH
                and not any(cause is earlier for earlier in path)
                and self._take_cause()
            ],
        )

    def _take_cause(self) -> bool:
        self._causes_left -= 1
        return self._causes_left >= 0

    def _take_item(self) -> bool:
        self._items_left -= 1
        return self._items_left >= 0 and self._chars_left > 0

    def _text(self, value: object) -> str:
        return _clamped(redact(_text_of(value)[: 2 * _MAX_TEXT_CHARS], self._secrets))

    def _counted(self, value: object) -> str:
        text = self._text(value)
        self._chars_left -= len(text)
        return text

    def _value(self, value: object, depth: int) -> Any:
        try:
            return self._copy(value, depth)
        except Exception:  # A subclass of a built-in type can raise from any of its methods.
            return self._counted(f"<{type(value).__name__}>")

    def _copy(self, value: object, depth: int) -> Any:
        match value:
            case None | bool():
                return value
            case int() if abs(value) < 2**63:
                return int(value)
            case float() if abs(value) < 2**63:
                return float(value)
            case dict() if depth < _MAX_ATTR_DEPTH:
                items = islice(value.items(), _MAX_ATTR_ITEMS)
                named = ((self._counted(key), item) for key, item in items if self._take_item())
                return {
                    name: REDACTED if names_a_secret(name) else self._value(item, depth + 1)
                    for name, item in named
                }
            case list() | tuple() | set() | frozenset() if depth < _MAX_ATTR_DEPTH:
                members = islice(value, _MAX_ATTR_ITEMS)
                return [self._value(member, depth + 1) for member in members if self._take_item()]
            case bytes():
                return self._counted(value[: 2 * _MAX_TEXT_CHARS])
            case str() | int() | float() | Decimal() | Enum() | PurePath() | UUID():
                return self._counted(value)
            case date() | time() | timedelta():
                return self._counted(value)
        # Any other object's repr could hold a connection string or a request's headers.
        return self._counted(f"<{type(value).__name__}>")


def _contents(error: BaseException) -> tuple[dict[str, Any], list[BaseException]]:
    """Return an exception's attributes and causes, as far as its class lets them be read."""
    try:
        members = error.exceptions[:_MAX_CAUSES] if isinstance(error, BaseExceptionGroup) else ()
        causes = [c for c in (error.__cause__, *members) if isinstance(c, BaseException)]
        return {name: value for name, value in vars(error).items() if name != "message"}, causes
    except Exception:
        return {}, []


def _text_of(value: object) -> str:
    try:
        return str.__str__(str(value))  # The outer call drops a subclass of `str`.
    except Exception:
        return f"<unprintable {type(value).__name__}>"


def _clamped(text: str, limit: int = _MAX_TEXT_CHARS) -> str:
    text = text[: limit + 1].encode(errors="backslashreplace").decode()
    return text if len(text) <= limit else text[: limit - 1] + "…"
