"""Spans that join up across processes. Without an OpenTelemetry SDK they do nothing."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from calfkit_core.exceptions import NodeFaultError

SpanKind = trace.SpanKind

_tracer = trace.get_tracer("calfkit")
_propagator = TraceContextTextMapPropagator()


@contextmanager
def span(
    name: str,
    attributes: Mapping[str, Any],
    *,
    parent: Mapping[str, str] | None = None,
    kind: trace.SpanKind = trace.SpanKind.INTERNAL,
) -> Iterator[trace.Span]:
    """Open a span. It records an error's type alone, since its message may quote a prompt."""
    if not parent and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        yield trace.INVALID_SPAN  # There is no SDK to record it, and no trace to pass on.
        return
    with _tracer.start_as_current_span(
        name,
        context=_propagator.extract(parent) if parent else None,
        kind=kind,
        attributes=attributes,
        record_exception=False,
        set_status_on_exception=False,
    ) as opened:
        try:
            yield opened
        except Exception as error:
            typed = isinstance(error, NodeFaultError) and error.report.error_type
            mark_failed(opened, typed or type(error).__name__)
            raise


def mark_failed(failed: trace.Span, error_type: str) -> None:
    failed.set_attribute("error.type", error_type)
    failed.set_status(trace.StatusCode.ERROR)


def current_trace() -> dict[str, str] | None:
    """Return what a message carries to make the current span its handler's parent."""
    carrier: dict[str, str] = {}
    _propagator.inject(carrier)
    return carrier or None


def trace_in(headers: Iterable[tuple[str, bytes | None]]) -> dict[str, str] | None:
    """Return the same for the span that wrote a record, if its headers name one properly."""
    given = {name.lower(): (value or b"").decode(errors="replace") for name, value in headers}
    carrier: dict[str, str] = {}
    _propagator.inject(carrier, _propagator.extract(given))
    return carrier or None
