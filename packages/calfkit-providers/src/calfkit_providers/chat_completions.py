"""Chat Completions as other servers speak it, repaired through pydantic-ai's hooks."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar, cast

from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.chat_completion_chunk import ChoiceDelta, ChoiceDeltaToolCall
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import ModelRequestParameters, StreamedResponse
from pydantic_ai.models.ollama import OllamaModel
from pydantic_ai.models.openai import LenientChatCompletion, OpenAIChatModel, OpenAIStreamedResponse
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from calfkit_providers.endpoints import OPENAI

_T = TypeVar("_T")
_MOST_TOOLS = 1000
_REFUSES_THE_OLD_NAME = re.compile(r"\bmax_tokens\b.*\bmax_completion_tokens\b", re.S)


class ChatModel(OpenAIChatModel):
    _takes_both_limits = True

    @property
    def streamed_response_cls(self) -> type[OpenAIStreamedResponse]:
        return _RepairedStream

    def customize_request_parameters(
        self, model_request_parameters: ModelRequestParameters
    ) -> ModelRequestParameters:
        """pydantic-ai would fit every tool's schema to the model again, for each request."""
        given, fitted = model_request_parameters, self._fitted_tools
        if len(fitted) > _MOST_TOOLS:
            fitted.clear()
        new = [t for t in given.function_tools if t.name not in fitted or fitted[t.name][0] != t]
        done = super().customize_request_parameters(replace(given, function_tools=new))
        for tool, fitted_tool in zip(new, done.function_tools, strict=True):
            fitted[tool.name] = deepcopy(tool), fitted_tool
        return replace(done, function_tools=[fitted[t.name][1] for t in given.function_tools])

    @cached_property
    def _fitted_tools(self) -> dict[str, tuple[ToolDefinition, ToolDefinition]]:
        return {}

    def validate_completion(self, response: ChatCompletion) -> LenientChatCompletion:
        # A gateway that has already sent its 200 puts the status in the body.
        match getattr(response, "error", None):
            case {"code": int(status)} as error if 400 <= status < 600 and not response.choices:
                raise ModelHTTPError(status, self.model_name, error)
        for choice in response.choices or ():
            for call in getattr(choice.message, "tool_calls", None) or ():
                if function := getattr(call, "function", None):
                    function.arguments = _as_text(function.arguments) or ""
        return super().validate_completion(response)

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        send = super().request
        return await self._limited(
            model_settings, lambda settings: send(messages, settings, model_request_parameters)
        )

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        send = super().request_stream
        async with AsyncExitStack() as stack:
            yield await self._limited(
                model_settings,
                lambda settings: stack.enter_async_context(
                    send(messages, settings, model_request_parameters, run_context)
                ),
            )

    async def _limited(
        self, settings: ModelSettings | None, send: Callable[[ModelSettings | None], Awaitable[_T]]
    ) -> _T:
        """Send the token limit under its old name too, which is all that many servers read.

        Those that pass requests on to OpenAI refuse that name, and are then sent the new alone.
        """
        merged: dict[str, Any] = {**(self.settings or {}), **(settings or {})}
        if not (
            "max_tokens" in merged
            and self._takes_both_limits
            and self.profile.get("openai_chat_supports_max_completion_tokens", True)
            and not OPENAI.owns(self.base_url)
        ):
            return await send(settings)
        body = {"max_tokens": merged["max_tokens"], **(merged.get("extra_body") or {})}
        try:
            return await send(cast(ModelSettings, {**(settings or {}), "extra_body": body}))
        except ModelHTTPError as error:
            if error.status_code not in (400, 422) or not _REFUSES_THE_OLD_NAME.search(str(error)):
                raise
        answer = await send(settings)
        self._takes_both_limits = False
        return answer


class OllamaChatModel(ChatModel, OllamaModel):
    pass


class _RepairedStream(OpenAIStreamedResponse):
    async def validate_chunks(self) -> AsyncIterator[ChatCompletionChunk]:
        calls, usage, last, has_ended = _CallPlaces(), None, None, False
        async for last in super().validate_chunks():
            # Some servers give the running usage with each chunk, and pydantic-ai would add it up.
            has_ended |= bool(last.usage) and not last.choices
            usage, last.usage = last.usage or usage, None
            for choice in last.choices or ():
                has_ended |= bool(choice.finish_reason)
                choice.delta = choice.delta or ChoiceDelta()  # Or its finish_reason is lost.
                for call in choice.delta.tool_calls or ():
                    call.index = calls.place_of(call)
                    if call.function:
                        call.function.arguments = _as_text(call.function.arguments)
            yield last
        # Usage at the end is taken for a sign that the stream is whole.
        if last and usage and has_ended:
            yield last.model_copy(update={"choices": [], "usage": usage})


class _CallPlaces:
    """Tells streamed calls apart where a server gives them all one index, or none."""

    def __init__(self) -> None:
        self._places: dict[tuple[int | None, str | None], int] = {}
        self._open: dict[int | None, int] = {}

    def place_of(self, call: ChoiceDeltaToolCall) -> int:
        key = call.index, call.id
        # Some give each piece of one call a new id, so it takes a name to begin another.
        begins = call.id and call.function and call.function.name
        if key not in self._places and (begins or call.index not in self._open):
            self._places[key] = len(self._places)
        if key in self._places and (call.id or call.index not in self._open):
            self._open[call.index] = self._places[key]
        return self._open[call.index]


def _as_text(arguments: object) -> str | None:
    return arguments if isinstance(arguments, str | None) else json.dumps(arguments)
