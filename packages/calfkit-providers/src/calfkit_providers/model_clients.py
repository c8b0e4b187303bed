"""The model clients. Each is a pydantic-ai `Model` that imports its SDK when it is made."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from calfkit_providers.endpoints import ANTHROPIC, OLLAMA, OPENAI, Endpoint, Maker, without_version
from calfkit_providers.guarded_model import GuardedModel
from calfkit_providers.settings import checked_name, checked_settings


class ModelClient(WrapperModel):
    """Checks its arguments, and wraps the pydantic-ai model that a subclass builds from them."""

    _maker: ClassVar[Maker]

    def __init__(
        self,
        model_name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        name, checked = checked_name(model_name), self._check_settings(settings)
        endpoint = Endpoint(self._maker, base_url, api_key, type(self).__name__)
        model = self._build(name, endpoint.url, endpoint.key, checked)
        super().__init__(GuardedModel(model, endpoint, self._check_settings))

    def __repr__(self) -> str:
        # The inherited one shows the settings, and `extra_headers` may hold a key.
        return f"{type(self).__name__}({self.model_name!r})"

    def _check_settings(self, settings: Mapping[str, Any]) -> ModelSettings:
        """Return `settings` under pydantic-ai's names. An unknown one is a `TypeError`."""
        return checked_settings(settings, self._setting_names(), type(self).__name__)

    @abstractmethod
    def _setting_names(self) -> Collection[str]: ...

    @abstractmethod
    def _build(self, name: str, url: str, key: str, settings: ModelSettings) -> Model: ...


class OpenAIModelClient(ModelClient):
    """A model behind OpenAI's Chat Completions API, or any server that speaks it.

    `base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`. The other keywords
    are pydantic-ai's model settings, with or without their `openai_` prefix.
    """

    _maker = OPENAI

    def _setting_names(self) -> Collection[str]:
        from pydantic_ai.models.openai import OpenAIChatModelSettings

        return OpenAIChatModelSettings.__annotations__

    def _build(self, name: str, url: str, key: str, settings: ModelSettings) -> Model:
        from calfkit_providers.chat_completions import ChatModel
        from calfkit_providers.pooling.openai import PooledOpenAIProvider

        return ChatModel(name, provider=PooledOpenAIProvider(url, key), settings=settings)


class OpenAIResponsesModelClient(ModelClient):
    """A model behind OpenAI's Responses API. The arguments are those of `OpenAIModelClient`."""

    _maker = OPENAI

    def _check_settings(self, settings: Mapping[str, Any]) -> ModelSettings:
        checked = super()._check_settings(settings)
        # Only pydantic-ai's own agent polls for such an answer. Ours would find it empty.
        if checked.get("openai_background"):
            raise ValueError("background=True is not supported. For slow answers, raise timeout=.")
        return checked

    def _setting_names(self) -> Collection[str]:
        from pydantic_ai.models.openai import OpenAIResponsesModelSettings

        return OpenAIResponsesModelSettings.__annotations__

    def _build(self, name: str, url: str, key: str, settings: ModelSettings) -> Model:
        from pydantic_ai.models.openai import OpenAIResponsesModel

        from calfkit_providers.pooling.openai import PooledOpenAIProvider

        return OpenAIResponsesModel(
            name, provider=PooledOpenAIProvider(url, key), settings=settings
        )


class AnthropicModelClient(ModelClient):
    """A model behind Anthropic's Messages API.

    `base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`. The other
    keywords are pydantic-ai's model settings, with or without their `anthropic_` prefix.
    """

    _maker = ANTHROPIC

    def _check_settings(self, settings: Mapping[str, Any]) -> ModelSettings:
        settings = dict(settings)
        # Anthropic's own form is an object; pydantic-ai's portable `thinking` is a level.
        if isinstance(settings.get("thinking"), dict):
            settings["anthropic_thinking"] = settings.pop("thinking")
        return super()._check_settings(settings)

    def _setting_names(self) -> Collection[str]:
        from pydantic_ai.models.anthropic import AnthropicModelSettings

        return AnthropicModelSettings.__annotations__

    def _build(self, name: str, url: str, key: str, settings: ModelSettings) -> Model:
        from pydantic_ai.models.anthropic import AnthropicModel

        from calfkit_providers.pooling.anthropic import PooledAnthropicProvider

        # This SDK adds /v1 itself, unlike OpenAI's.
        provider = PooledAnthropicProvider(base_url=without_version(url), api_key=key)
        return AnthropicModel(name, provider=provider, settings=settings)


class OllamaModelClient(OpenAIModelClient):
    """A model behind Ollama's Chat Completions endpoint."""

    _maker = OLLAMA

    def _build(self, name: str, url: str, key: str, settings: ModelSettings) -> Model:
        from calfkit_providers.chat_completions import OllamaChatModel
        from calfkit_providers.pooling.openai import PooledOllamaProvider

        provider = PooledOllamaProvider(f"{without_version(url)}/v1", key)
        return OllamaChatModel(name, provider=provider, settings=settings)
