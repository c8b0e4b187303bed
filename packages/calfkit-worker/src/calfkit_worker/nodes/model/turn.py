"""One request to a model."""

import time
from typing import Any

from pydantic_ai import direct, exceptions
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_core import to_json

from calfkit_client import tracing
from calfkit_core.content import transcript, turns
from calfkit_core.content.transcript import RawMessage
from calfkit_core.events import Usage
from calfkit_worker import telemetry
from calfkit_worker.nodes.model.progress import ProgressSender
from calfkit_worker.nodes.model.slimming import slim


async def take_turn(
    model: Model,
    messages: list[ModelMessage],
    settings: Any,
    parameters: ModelRequestParameters,
    progress: ProgressSender | None,
) -> RawMessage:
    """Ask the model. Its answer is streamed only for a `progress`, since that costs more."""
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": model.system,
        "gen_ai.request.model": model.model_name,
    }
    started = time.perf_counter()
    with tracing.span(f"chat {model.model_name}", attributes, kind=tracing.SpanKind.CLIENT) as span:
        try:
            response = slim(await _request(model, messages, settings, parameters, progress))
        except exceptions.ModelEmptyResponseError:
            response = transcript.answer("", None)
        telemetry.turn_duration.record(time.perf_counter() - started, attributes)
        usage = turns.usage_of(response) or Usage()
        for kind, count in ("input", usage.input_tokens), ("output", usage.output_tokens):
            if count is not None:
                span.set_attribute(f"gen_ai.usage.{kind}_tokens", count)
                telemetry.tokens.record(count, {**attributes, "gen_ai.token.type": kind})
        if span.is_recording() and telemetry.captures_content():
            span.set_attribute("gen_ai.input.messages", _content(list(map(slim, messages))))
            span.set_attribute("gen_ai.output.messages", _content([response]))
    return response


async def _request(
    model: Model,
    messages: list[ModelMessage],
    settings: Any,
    parameters: ModelRequestParameters,
    progress: ProgressSender | None,
) -> ModelResponse:
    # pydantic-ai applies a model's quirks for its own agents, but not in a direct call.
    messages = model.prepare_messages(messages, parameters)
    options = {"model_settings": settings, "model_request_parameters": parameters}
    if progress is None:
        return await direct.model_request(model, messages, **options)
    async with direct.model_request_stream(model, messages, **options) as stream:
        async for chunk in turns.text_chunks(stream):
            progress.send(chunk)
    if (response := stream.get()).state == "incomplete":
        raise exceptions.ModelConnectionError(model.model_name, "The stream ended early.")
    return response


def _content(messages: list[RawMessage]) -> str:
    """Write messages as OpenTelemetry's GenAI conventions have them."""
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
        written.append({"role": message.role, "parts": parts})
    return to_json(written).decode()
