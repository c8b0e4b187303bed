"""The span and the metrics of one request to a model, by OpenTelemetry's GenAI conventions."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import metrics
from opentelemetry.trace import Span
from pydantic_ai.models import Model
from pydantic_ai.models.instrumented import InstrumentedModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_core import to_json

from calfkit_client import tracing
from calfkit_core.content import transcript
from calfkit_core.content.transcript import RawMessage
from calfkit_core.events import Usage
from calfkit_turns.members import client_of, members_of
from calfkit_turns.turn import ModelTurn
from calfkit_worker import telemetry
from calfkit_worker.nodes.model.slimming import slim

_SETTINGS = [
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "seed",
    "stop_sequences",
    "presence_penalty",
    "frequency_penalty",
]

_meter = metrics.get_meter("calfkit")
_tokens = _meter.create_histogram(
    "gen_ai.client.token.usage",
    "{token}",
    "Tokens of one turn.",
    explicit_bucket_boundaries_advisory=[4**n for n in range(14)],
)
_duration = _meter.create_histogram(
    "gen_ai.client.operation.duration",
    "s",
    "Time of one model turn.",
    explicit_bucket_boundaries_advisory=[2**n / 100 for n in range(14)],
)


@contextmanager
def traced(turn: ModelTurn) -> Iterator[None]:
    """Record the request that `turn` makes inside."""
    labels = _labels(turn)
    asked = {f"gen_ai.request.{n}": turn.settings[n] for n in _SETTINGS if n in turn.settings}
    name, started = f"chat {turn.model.model_name}", time.perf_counter()
    with tracing.span(name, labels | asked, kind=tracing.SpanKind.CLIENT) as span:
        try:
            yield
        except Exception as error:
            failed = labels | {"error.type": type(error).__name__}
            _duration.record(time.perf_counter() - started, failed)
            raise
        if turn.response.model_name:
            labels["gen_ai.response.model"] = turn.response.model_name
        usage = turn.bill.usage or Usage()
        for kind, count in ("input", usage.input_tokens), ("output", usage.output_tokens):
            if count is not None:
                _tokens.record(count, labels | {"gen_ai.token.type": kind})
        if turn.ending.retryable:
            labels["error.type"] = turn.ending.reason
            tracing.mark_failed(span, labels["error.type"])
        _duration.record(time.perf_counter() - started, labels)
        if span.is_recording():
            _describe(span, turn, usage)


def _labels(turn: ModelTurn) -> dict[str, Any]:
    labels: dict[str, Any] = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": turn.model.system,
        "gen_ai.request.model": turn.model.model_name,
    }
    if (server := urlsplit(turn.model.base_url or "")).hostname:
        port = server.port or (443 if server.scheme == "https" else 80)
        labels |= {"server.address": server.hostname, "server.port": port}
    return labels


def _describe(span: Span, turn: ModelTurn, usage: Usage) -> None:
    response = turn.response
    reason = response.finish_reason or turn.ending.reason or turn.ending.stop.value
    told: dict[str, Any] = {
        "gen_ai.response.model": response.model_name,
        "gen_ai.response.id": response.provider_response_id,
        "gen_ai.response.finish_reasons": [reason],
    }
    counts = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": turn.bill.cache_read_tokens,
        "gen_ai.usage.cache_creation.input_tokens": turn.bill.cache_write_tokens,
    }
    if not _is_traced_inside(turn.model, response.provider_name):
        told |= counts
    span.set_attributes({name: value for name, value in told.items() if value})
    if telemetry.captures_content():
        span.set_attribute("gen_ai.input.messages", _content(list(map(slim, turn.messages))))
        answer = _content([slim(response)], finish_reason=reason)
        span.set_attribute("gen_ai.output.messages", answer)


def _is_traced_inside(model: Model, provider: str | None) -> bool:
    """Whether a span under ours has the tokens. On both, they would be counted twice."""
    for member in members_of(model):
        options = getattr(client_of(member), "open_telemetry", None)  # Anthropic's SDK has them.
        if options and member.system == provider and options["traces"]["enabled"]:
            return True
    while isinstance(model, WrapperModel) and not isinstance(model, InstrumentedModel):
        model = model.wrapped
    return isinstance(model, InstrumentedModel)


def _content(messages: list[RawMessage], **more: str) -> str:
    written = []
    for message in (neutral for raw in messages for neutral in transcript.to_messages(raw)):
        parts: list[dict[str, Any]] = [
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.args}
            for call in message.tool_calls
        ]
        if message.role == "tool":
            answer = {"id": message.tool_call_id, "response": message.content}
            parts.append({"type": "tool_call_response", **answer})
        elif message.content:
            parts.insert(0, {"type": "text", "content": message.content})
        written.append({"role": message.role, "parts": parts, **more})
    return to_json(written).decode()
