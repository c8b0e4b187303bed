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

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        with self._in_our_words():
            settings = self._withholding(model_settings)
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
                messages, self._withholding(model_settings), model_request_parameters, run_context
            ) as stream:
                yield stream

    def _withholding(self, settings: ModelSettings | None) -> ModelSettings | None:
        if not (overrides := self._endpoint.header_overrides()):
            return settings
        given = (merge_model_settings(self.settings, settings) or {}).get("extra_headers", {})
        return merge_model_settings(settings, {"extra_headers": overrides | given})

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
