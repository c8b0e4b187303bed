"""The model clients. Each is a pydantic-ai `Model` that imports its SDK when it is made."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic_ai.models import Model
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from calfkit_providers.settings import checked_key, checked_name, checked_settings, checked_url

# A local server may want no key, but the SDKs insist on sending one.
_NO_KEY = "api-key-not-set"


class ModelClient(WrapperModel):
    """Checks its arguments, and wraps the pydantic-ai model that a subclass builds from them."""

    _variable_prefix: ClassVar[str]
    _usual_url: ClassVar[str]

    def __init__(
        self,
        model_name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        name, checked = checked_name(model_name), self._check_settings(settings)
        url = checked_url(base_url, f"{self._variable_prefix}_BASE_URL", self._usual_url)
        key = checked_key(api_key, variable := f"{self._variable_prefix}_API_KEY")
        if key is None and self._needs_key(url):
            raise ValueError(
                f"{type(self).__name__} needs an API key. Set {variable}, or pass api_key."
            )
        super().__init__(self._build(name, url, key or _NO_KEY, checked))

    def __repr__(self) -> str:
        # The inherited one shows the settings, and `extra_headers` may hold a key.
        return f"{type(self).__name__}({self.model_name!r})"

    def _check_settings(self, settings: Mapping[str, Any]) -> ModelSettings:
        """Return `settings` under pydantic-ai's names. An unknown one is a `TypeError`."""
        return checked_settings(settings, self._setting_names(), type(self).__name__)

    def _needs_key(self, url: str) -> bool:
        return url.startswith(self._usual_url)

    @abstractmethod
    def _setting_names(self) -> Collection[str]: ...

    @abstractmethod
    def _build(self, name: str, url: str, key: str, settings: ModelSettings) -> Model: ...


class OpenAIModelClient(ModelClient):
    """A model behind OpenAI's Chat Completions API, or any server that speaks it.

    `base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`. The other keywords
    are pydantic-ai's model settings, with or without their `openai_` prefix.
    """

    _variable_prefix = "OPENAI"
    _usual_url = "https://api.openai.com/v1"

    def _setting_names(self) -> Collection[str]:
        from pydantic_ai.models.openai import OpenAIChatModelSettings

        return OpenAIChatModelSettings.__annotations__

    def _build(self, name: str, url: str, key: str, settings: ModelSettings) -> Model:
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        return OpenAIChatModel(name, provider=OpenAIProvider(url, key), settings=settings)


class OpenAIResponsesModelClient(ModelClient):
    """A model behind OpenAI's Responses API. The arguments are those of `OpenAIModelClient`."""

    _variable_prefix = OpenAIModelClient._variable_prefix
    _usual_url = OpenAIModelClient._usual_url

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
        from pydantic_ai.providers.openai import OpenAIProvider

        return OpenAIResponsesModel(name, provider=OpenAIProvider(url, key), settings=settings)


class AnthropicModelClient(ModelClient):
    """A model behind Anthropic's Messages API.

    `base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`. The other
    keywords are pydantic-ai's model settings, with or without their `anthropic_` prefix.
    """

    _variable_prefix = "ANTHROPIC"
    _usual_url = "https://api.anthropic.com"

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
        from pydantic_ai.providers.anthropic import AnthropicProvider

        # This SDK adds /v1 itself, unlike OpenAI's.
        provider = AnthropicProvider(base_url=_without_version(url), api_key=key)
        return AnthropicModel(name, provider=provider, settings=settings)


class OllamaModelClient(OpenAIModelClient):
    """A model behind Ollama's Chat Completions endpoint."""

    _variable_prefix = "OLLAMA"
    _usual_url = "http://localhost:11434"

    def _needs_key(self, url: str) -> bool:
        return False

    def _build(self, name: str, url: str, key: str, settings: ModelSettings) -> Model:
        from pydantic_ai.models.ollama import OllamaModel
        from pydantic_ai.providers.ollama import OllamaProvider

        provider = OllamaProvider(f"{_without_version(url)}/v1", key)
        return OllamaModel(name, provider=provider, settings=settings)


def _without_version(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")
