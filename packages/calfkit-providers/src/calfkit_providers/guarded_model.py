"""What a model client does around each request."""

from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings, merge_model_settings

from calfkit_providers.endpoints import Endpoint
from calfkit_turns.members import SDK_RETRIES


class GuardedModel(WrapperModel):
    """Keeps the environment's secrets from other servers, and puts errors in our own words."""

    def __init__(
        self,
        model: Model,
        endpoint: Endpoint,
        check_settings: Callable[[Mapping[str, Any]], ModelSettings],
    ) -> None:
        super().__init__(model)
        self._endpoint = endpoint
        self.check_settings = check_settings
        # For a request that sets max_retries, pydantic-ai copies the SDK's client, which costs a
        # third as much as the request. So the client is set up for agents, which retry themselves.
        self.client.max_retries = 0

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        with self._in_our_words():
            settings = self._completed(model_settings)
            return await super().request(messages, settings, model_request_parameters)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        with self._in_our_words():
            async with super().request_stream(
                messages, self._completed(model_settings), model_request_parameters, run_context
            ) as stream:
                yield stream

    def _completed(self, settings: ModelSettings | None) -> ModelSettings:
        merged = merge_model_settings(self.settings, settings) or {}
        completed: ModelSettings = {**(settings or {})}
        if "max_retries" not in merged:
            completed["max_retries"] = SDK_RETRIES
        elif merged["max_retries"] == 0 and "max_retries" not in (self.settings or {}):
            del completed["max_retries"]
        if overrides := self._endpoint.header_overrides():
            completed["extra_headers"] = overrides | merged.get("extra_headers", {})
        return completed

    @contextmanager
    def _in_our_words(self) -> Iterator[None]:
        try:
            yield
        except exceptions.ModelAPIError as error:
            # pydantic-ai's advice names its own classes, which the user never typed.
            error.message = error.message.replace(
                "`OpenAIResponsesModel`", "`OpenAIResponsesModelClient`"
            )
            if isinstance(error, exceptions.ModelHTTPError) and error.status_code in (401, 403):
                error.message = f"{self._endpoint.advice_on_key()} {error.message}"
            raise
