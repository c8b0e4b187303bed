"""Backends that ask a model for one turn, and leave its tool calls for the caller to run."""

from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from typing import Any, Self

from pydantic_ai import exceptions
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.tools import ToolDefinition

from calfkit_core.content import transcript
from calfkit_core.content.history import History, encode_message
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
    Usage,
)
from calfkit_core.exceptions import BackendTransportError
from calfkit_core.limits import check_tool_name
from calfkit_core.redaction import redact
from calfkit_providers.guarded_model import GuardedModel
from calfkit_providers.model_clients import (
    AnthropicModelClient,
    OllamaModelClient,
    OpenAIModelClient,
)
from calfkit_turns.cost import Bill, itemise
from calfkit_turns.endings import MODEL_ERRORS, ending_of
from calfkit_turns.events import closing_events
from calfkit_turns.members import secrets_of
from calfkit_turns.stop_reasons import Stop
from calfkit_turns.turn import ModelTurn

_BROKEN_CONNECTIONS = (exceptions.ModelConnectionError, exceptions.ModelRequestTimeout)


class ModelBackend:
    """Any pydantic-ai `Model`, or its `"provider:name"`, as a backend.

    It keeps no conversation, so any number of turns may run at once.
    """

    def __init__(self, model: Model | str) -> None:
        self._model = infer_model(model)
        self._opened = AsyncExitStack()

    @property
    def model(self) -> Model:
        """The model that it asks. A `BackendAgent` looks its prices up."""
        return self._model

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
        messages = list(History(_portable(chat.messages)))
        turn = ModelTurn(self._model, messages, self._settings(chat.options), parameters)
        bill, secrets = Bill(), secrets_of(self._model, turn.settings)
        try:
            while turn.goes_on:
                async with aclosing(turn.ask(stream=True)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                bill += turn.bill
            ending = list(_closing_events(turn, bill.usage, secrets))
        except MODEL_ERRORS as error:
            end = TurnEnd(turn.streamed, "error", usage=bill.usage)
            ending = [self._failure(error, secrets), end]
        itemise(bill)
        for event in ending:
            yield event

    def _failure(self, error: Exception, secrets: list[str]) -> ErrorEvent:
        ending = ending_of(error)
        while isinstance(error, exceptions.FallbackExceptionGroup):
            error = error.exceptions[-1]
        cause = redact(str(error), secrets)
        # pydantic-ai counts an HTTP 408 as a connection error, though the server did answer.
        answered = isinstance(error, exceptions.ModelHTTPError)
        if isinstance(error, _BROKEN_CONNECTIONS) and not answered:
            server = redact(str(self._model.base_url or "its server"), secrets)
            raise BackendTransportError(
                f"{self!r} got no whole answer from {server}. Check that it is up, or allow it "
                f"more time. The cause: {cause}"
            ) from error
        return ending.as_event(cause)

    def _settings(self, options: dict[str, Any]) -> Mapping[str, Any]:
        inner = getattr(self._model, "wrapped", None)
        return inner.check_settings(options) if isinstance(inner, GuardedModel) else options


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
    """Fix what one provider says and another refuses: blank text, and odd or repeated call ids."""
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


def _closing_events(
    turn: ModelTurn, usage: Usage | None, secrets: list[str]
) -> Iterator[BackendEvent]:
    """A call whose arguments cannot be read must not be run, so it is an error and not a call."""
    response, ending = encode_message(turn.response), turn.ending
    parts = []
    for part in response["parts"]:
        try:
            if part["part_kind"] == "tool-call":
                transcript.arguments_of(part)
                # They may look whole, since some providers close an object that was cut short.
                if ending.stop is Stop.CUT_OFF and part is response["parts"][-1]:
                    raise ValueError("they were cut off at the token limit")
            parts.append(part)
        except ValueError as error:
            yield ErrorEvent(
                f"The model called {part['tool_name']!r} with unreadable arguments: {error}",
                {"tool": part["tool_name"], "arguments": part["args"], "retryable": True},
            )
    if ending.stop in (Stop.REFUSED, Stop.OVERFLOWED, Stop.FAILED):
        yield ending.as_event(redact(ending.explain(), secrets))
    yield from closing_events({**response, "parts": parts}, ending, usage, turn.streamed)
