"""Asks a model for one turn, whole or streamed."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from pydantic_ai import direct, exceptions
from pydantic_ai.messages import ModelMessage, ModelResponse, PartDeltaEvent, PartStartEvent
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.settings import merge_model_settings

from calfkit_core.events import TextChunk
from calfkit_core.values import whole_text
from calfkit_turns.cost import Bill, bill_for
from calfkit_turns.endings import Ending, ending_of
from calfkit_turns.reasoning import with_reasoning_apart
from calfkit_turns.stop_reasons import Stop
from calfkit_turns.storable import storable_response

_MAX_PAUSES = 10


class ModelTurn:
    """One answer of a model. A provider may pause it, so call `ask` while it `goes_on`."""

    def __init__(
        self,
        model: Model,
        messages: list[ModelMessage],
        settings: Any,
        parameters: ModelRequestParameters,
    ) -> None:
        self.model, self.messages = model, messages
        self.settings: dict[str, Any] = dict(merge_model_settings(model.settings, settings) or {})
        self.response = ModelResponse([])
        """All that the turn's requests have brought."""
        self.ending = Ending(Stop.PAUSED)
        self.bill = Bill()
        """What the last request used."""
        self._chunks: list[str] = []
        self._parameters = parameters
        # Our own span has the tokens, and pydantic-ai's would count them again.
        self._options: dict[str, Any] = {
            "model_settings": dict(settings) or None,
            "model_request_parameters": parameters,
            "instrument": False,
        }
        self._requests = 0

    @property
    def goes_on(self) -> bool:
        return self.ending.stop is Stop.PAUSED

    @property
    def streamed(self) -> str:
        return whole_text("".join(self._chunks))

    async def ask(self, *, stream: bool) -> AsyncGenerator[TextChunk, None]:
        """Make the next request. With `stream`, yield its text as that comes."""
        paused = [replace(self.response, state="suspended")] if self._requests else []
        # pydantic-ai applies a model's quirks for its own agents, but not in a direct call.
        messages = self.model.prepare_messages([*self.messages, *paused], self._parameters)
        if not stream:
            self._take(await direct.model_request(self.model, messages, **self._options))
            return
        async with (
            direct.model_request_stream(self.model, messages, **self._options) as events,
            aclosing(_answer_text(events)) as chunks,
        ):
            async for chunk in chunks:
                self._chunks.append(chunk.text)
                yield chunk
        self._take(_streamed_response(events))

    def _take(self, response: ModelResponse) -> None:
        self._requests += 1
        response = storable_response(response)
        self.ending, self.bill = ending_of(response), bill_for(response)
        if self.ending.stop is Stop.CUT_OFF:
            response = replace(response, finish_reason="length")  # Whatever the server called it.
        earlier = self.response
        parts = [*earlier.parts, *with_reasoning_apart(response).parts]
        usage = earlier.usage + response.usage if earlier.parts else response.usage
        self.response = replace(response, parts=parts, usage=usage)
        if self.goes_on and self.model.continuation_delay(response):
            raise ValueError("background=True is not supported. For slow answers, raise timeout=.")
        if self.goes_on and self._requests > _MAX_PAUSES:
            self.ending = Ending(Stop.CUT_OFF, "max_turn_requests")


async def _answer_text(events: StreamedResponse) -> AsyncGenerator[TextChunk, None]:
    """Commentary is kept back, since only the end of the turn shows whether an answer follows."""
    commentary: set[int] = set()
    async for event in events:
        if isinstance(event, PartStartEvent) and event.part.part_kind == "text":
            text, details = event.part.content, event.part.provider_details
        elif isinstance(event, PartDeltaEvent) and event.delta.part_delta_kind == "text":
            text, details = event.delta.content_delta, event.delta.provider_details
        else:
            continue
        if details and details.get("phase") == "commentary":
            commentary.add(event.index)
        if text and event.index not in commentary:
            yield TextChunk(text)


def _streamed_response(events: StreamedResponse) -> ModelResponse:
    """Return what a stream brought, with the ends that pydantic-ai takes for a whole answer."""
    response = events.get()
    details = response.provider_details or {}
    is_unexplained = not details.keys() & {"finish_reason", "refusal"}
    # Chat Completions has no last event of its own, but usage comes only at the end.
    broke_off = hasattr(events, "validate_chunks") and not response.usage.output_tokens
    broke_off &= response.finish_reason == "stop"
    if response.state == "incomplete" or (is_unexplained and broke_off):
        raise exceptions.ModelConnectionError(events.model_name, "The stream ended early.")
    if is_unexplained and type(events).__name__ == "OpenAIResponsesStreamedResponse":
        return replace(response, provider_details=details | {"finish_reason": "incomplete"})
    return response
