"""Backends that ask a model for one turn, and leave its tool calls for the caller to run."""

from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, Self, cast

from pydantic_ai import exceptions
from pydantic_ai.direct import model_request_stream
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from calfkit_core.content import transcript, turns
from calfkit_core.content.history import History, encode_message
from calfkit_core.content.transcript import RawMessage
from calfkit_core.events import (
    BackendEvent,
    BackendRequest,
    ChatRequest,
    ErrorEvent,
    Message,
    TextRequest,
    ToolCallSpec,
    ToolSpec,
    TurnEnd,
)
from calfkit_core.exceptions import BackendTransportError
from calfkit_core.faults import FaultTypes, redact
from calfkit_core.limits import check_tool_name
from calfkit_providers.model_clients import (
    AnthropicModelClient,
    ModelClient,
    OllamaModelClient,
    OpenAIModelClient,
)

_BROKEN_CONNECTIONS = (exceptions.ModelConnectionError, exceptions.ModelRequestTimeout)
_PASSING_ERRORS = (
    exceptions.ModelEmptyResponseError,
    exceptions.ModelRateLimitError,
    exceptions.ModelTimeoutError,
    exceptions.ModelServerError,
    exceptions.ModelUnavailableError,
)
# Hiding a shorter "key", such as the placeholder "x", would only garble the message.
_MIN_SECRET_CHARS = 8


class ModelBackend:
    """Any pydantic-ai `Model`, or its `"provider:name"`, as a backend.

    It keeps no conversation, so any number of turns may run at once.
    """

    def __init__(self, model: Model | str) -> None:
        self._model = infer_model(model)
        self._opened = AsyncExitStack()

    async def start(self) -> None:
        await self._opened.enter_async_context(self._model)

    async def close(self) -> None:
        await self._opened.aclose()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._model.model_name!r})"

    def chat(
        self,
        messages: Iterable[Message],
        tools: Iterable[ToolSpec] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> AsyncGenerator[BackendEvent, None]:
        """Ask for the next turn of `messages`. `options` are model settings for this turn."""
        if isinstance(messages, str):
            raise TypeError("chat() takes a list of messages, such as [Message('user', text)].")
        return self.invoke(ChatRequest(tuple(messages), tuple(tools or ()), dict(options or {})))

    async def invoke(self, request: BackendRequest) -> AsyncGenerator[BackendEvent, None]:
        """Stream one turn. A refusal is an `ErrorEvent`; a failed connection raises."""
        chat = _as_chat(request)
        parameters = ModelRequestParameters(function_tools=list(map(_definition, chat.tools)))
        text: list[str] = []
        try:
            async with model_request_stream(
                self._model,
                # pydantic-ai applies a model's quirks for its own agents, but not in a direct call.
                self._model.prepare_messages(list(History(_portable(chat.messages))), parameters),
                model_settings=self._settings(chat.options),
                model_request_parameters=parameters,
            ) as stream:
                async for chunk in turns.text_chunks(stream):
                    text.append(chunk.text)
                    yield chunk
                response = stream.get()
            if response.state == "incomplete":
                raise exceptions.ModelConnectionError(stream.model_name, "The stream ended early.")
            ending = list(_closing_events(encode_message(response)))
        except exceptions.FallbackExceptionGroup as failures:
            ending = [self._failure(failures.exceptions[-1], chat), TurnEnd("".join(text), "error")]
        except (exceptions.ModelAPIError, exceptions.UnexpectedModelBehavior) as error:
            ending = [self._failure(error, chat), TurnEnd("".join(text), "error")]
        for event in ending:
            yield event

    def _failure(self, error: Exception, chat: ChatRequest) -> ErrorEvent:
        # Some servers quote the key that they refuse.
        sent = [*_keys_of(self._model), *chat.options.get("extra_headers", {}).values()]
        secrets = [key for key in sent if isinstance(key, str) and len(key) >= _MIN_SECRET_CHARS]
        cause = redact(str(error), secrets)
        # pydantic-ai counts an HTTP 408 as a connection error, though the server did answer.
        answered = isinstance(error, exceptions.ModelHTTPError)
        if isinstance(error, _BROKEN_CONNECTIONS) and not answered:
            server = redact(str(self._model.base_url or "its server"), secrets)
            raise BackendTransportError(
                f"{self!r} got no whole answer from {server}. Check that it is up, or allow it "
                f"more time. The cause: {cause}"
            ) from error
        return ErrorEvent(cause, _detail(error))

    def _settings(self, options: dict[str, Any]) -> ModelSettings:
        if isinstance(self._model, ModelClient):
            return self._model._check_settings(options)
        return cast(ModelSettings, options)


class OpenAIBackend(ModelBackend):
    """A model on any Chat Completions endpoint. The arguments are `OpenAIModelClient`'s."""

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key: str | None = None, **settings: Any
    ) -> None:
        super().__init__(OpenAIModelClient(name, base_url=base_url, api_key=api_key, **settings))


class AnthropicBackend(ModelBackend):
    """A model on Anthropic's Messages API. The arguments are `AnthropicModelClient`'s."""

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key: str | None = None, **settings: Any
    ) -> None:
        super().__init__(AnthropicModelClient(name, base_url=base_url, api_key=api_key, **settings))


class OllamaBackend(ModelBackend):
    """A model that Ollama serves, at `base_url`, `OLLAMA_BASE_URL` or its usual local port."""

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key: str | None = None, **settings: Any
    ) -> None:
        super().__init__(OllamaModelClient(name, base_url=base_url, api_key=api_key, **settings))


def _keys_of(model: Model) -> Iterator[object]:
    if isinstance(model, FallbackModel):
        for member in model.models:
            yield from _keys_of(member)
    yield getattr(model.provider and model.provider.client, "api_key", None)
    yield from (model.settings or {}).get("extra_headers", {}).values()


def _as_chat(request: BackendRequest) -> ChatRequest:
    match request:
        case TextRequest(text):
            return ChatRequest((Message("user", text),))
        case ChatRequest(messages) if messages:
            return request
        case ChatRequest():
            raise ValueError("A ChatRequest needs at least one message.")
    raise TypeError(f"invoke() takes a TextRequest or a ChatRequest, not {type(request).__name__}.")


def _portable(messages: Iterable[Message]) -> Iterator[Message]:
    """Mend what one provider says and another refuses: blank text, and odd or repeated call ids."""
    used: set[str] = set()
    renamed: defaultdict[str | None, deque[str]] = defaultdict(deque)

    def fresh(call: ToolCallSpec) -> ToolCallSpec:
        call_id = transcript.fresh_call_id(call.id, used)
        renamed[call.id].append(call_id)
        return replace(call, id=call_id)

    for message in History(messages).to_messages():
        if message.role == "assistant":
            text = message.content if message.content.strip() else ""
            if text or message.tool_calls:
                yield Message("assistant", text, tuple(map(fresh, message.tool_calls)))
        elif waiting := renamed[message.tool_call_id]:
            yield replace(message, tool_call_id=waiting.popleft())
        else:
            yield message


def _definition(tool: ToolSpec) -> ToolDefinition:
    return ToolDefinition(
        name=check_tool_name(tool.name),
        description=tool.description,
        parameters_json_schema={"type": "object", "properties": {}, **tool.schema},
    )


def _closing_events(response: RawMessage) -> Iterator[BackendEvent]:
    """A call whose arguments cannot be read must not be run, so it is an error and not a call."""
    parts = []
    for part in response["parts"]:
        try:
            if part["part_kind"] == "tool-call":
                transcript.arguments_of(part)
            parts.append(part)
        except ValueError as error:
            yield ErrorEvent(
                f"The model called {part['tool_name']!r} with unreadable arguments: {error}",
                {"tool": part["tool_name"], "arguments": part["args"], "retryable": True},
            )
    calls, end = turns.closing_events({**response, "parts": parts})
    yield from calls
    yield end


def _detail(error: Exception) -> dict[str, Any]:
    detail: dict[str, Any] = {"retryable": isinstance(error, _PASSING_ERRORS)}
    if isinstance(error, exceptions.ModelHTTPError):
        detail["status_code"] = error.status_code
    if isinstance(error, exceptions.ModelAPIError) and error.retry_after:
        detail["retry_after"] = error.retry_after
    if isinstance(error, exceptions.ModelContextWindowExceededError):
        detail["error_type"] = FaultTypes.MODEL_CONTEXT_WINDOW_EXCEEDED
    return detail
