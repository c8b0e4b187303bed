"""The model clients. Each is a pydantic-ai `Model` that imports its SDK when it is made."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from calfkit_providers.settings import checked_key, checked_name, checked_settings, checked_url

if TYPE_CHECKING:
    from pydantic_ai.providers.openai import OpenAIProvider

_OPENAI_URL = "https://api.openai.com/v1"
_ANTHROPIC_URL = "https://api.anthropic.com"
_OLLAMA_URL = "http://localhost:11434"
# A local server may want no key, but the SDKs insist on sending one.
_NO_KEY = "api-key-not-set"


class ModelClient(WrapperModel):
    """A model that knows which settings its API has."""

    _setting_names: Collection[str]

    def check_settings(self, settings: Mapping[str, Any]) -> ModelSettings:
        return checked_settings(settings, self._setting_names, type(self).__name__)

    def __repr__(self) -> str:
        # The inherited one shows the settings, and `extra_headers` may hold a key.
        return f"{type(self).__name__}({self.model_name!r})"


class OpenAIModelClient(ModelClient):
    """A model behind OpenAI's Chat Completions API, or any server that speaks it.

    `base_url` and `api_key` default to `OPENAI_BASE_URL` and `OPENAI_API_KEY`. The other keywords
    are pydantic-ai's model settings, with or without their `openai_` prefix.
    """

    def __init__(
        self,
        model_name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIChatModelSettings

        self._setting_names = OpenAIChatModelSettings.__annotations__
        super().__init__(
            OpenAIChatModel(
                checked_name(model_name),
                settings=self.check_settings(settings),
                provider=_openai(base_url, api_key, self),
            )
        )


class OpenAIResponsesModelClient(ModelClient):
    """A model behind OpenAI's Responses API. The arguments are those of `OpenAIModelClient`."""

    def __init__(
        self,
        model_name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        from pydantic_ai.models.openai import OpenAIResponsesModel, OpenAIResponsesModelSettings

        self._setting_names = OpenAIResponsesModelSettings.__annotations__
        super().__init__(
            OpenAIResponsesModel(
                checked_name(model_name),
                settings=self.check_settings(settings),
                provider=_openai(base_url, api_key, self),
            )
        )


class AnthropicModelClient(ModelClient):
    """A model behind Anthropic's Messages API.

    `base_url` and `api_key` default to `ANTHROPIC_BASE_URL` and `ANTHROPIC_API_KEY`. The other
    keywords are pydantic-ai's model settings, with or without their `anthropic_` prefix.
    """

    def __init__(
        self,
        model_name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        from pydantic_ai.models.anthropic import AnthropicModel, AnthropicModelSettings
        from pydantic_ai.providers.anthropic import AnthropicProvider

        self._setting_names = AnthropicModelSettings.__annotations__
        checked = self.check_settings(settings)
        url, key = _endpoint("ANTHROPIC", _ANTHROPIC_URL, base_url, api_key, self)
        # The SDK adds /v1 itself, unlike OpenAI's.
        provider = AnthropicProvider(base_url=_without_version(url), api_key=key)
        super().__init__(
            AnthropicModel(checked_name(model_name), settings=checked, provider=provider)
        )

    def check_settings(self, settings: Mapping[str, Any]) -> ModelSettings:
        settings = dict(settings)
        # Anthropic's own form is an object; pydantic-ai's portable `thinking` is a level.
        if isinstance(settings.get("thinking"), dict):
            settings["anthropic_thinking"] = settings.pop("thinking")
        return super().check_settings(settings)


class OllamaModelClient(ModelClient):
    """A model behind Ollama's Chat Completions endpoint."""

    def __init__(
        self,
        model_name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        from pydantic_ai.models.ollama import OllamaModel
        from pydantic_ai.models.openai import OpenAIChatModelSettings
        from pydantic_ai.providers.ollama import OllamaProvider

        self._setting_names = OpenAIChatModelSettings.__annotations__
        checked = self.check_settings(settings)
        url = _without_version(checked_url(base_url, "OLLAMA_BASE_URL", _OLLAMA_URL))
        provider = OllamaProvider(f"{url}/v1", checked_key(api_key, "OLLAMA_API_KEY") or _NO_KEY)
        super().__init__(OllamaModel(checked_name(model_name), settings=checked, provider=provider))


def _without_version(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _openai(base_url: str | None, api_key: str | None, owner: ModelClient) -> "OpenAIProvider":
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIProvider(*_endpoint("OPENAI", _OPENAI_URL, base_url, api_key, owner))


def _endpoint(
    prefix: str, own_url: str, base_url: str | None, api_key: str | None, owner: ModelClient
) -> tuple[str, str]:
    url = checked_url(base_url, f"{prefix}_BASE_URL", own_url)
    key = checked_key(api_key, f"{prefix}_API_KEY")
    if key is None and url.startswith(own_url):
        raise ValueError(
            f"{type(owner).__name__} needs an API key. Set {prefix}_API_KEY, or pass api_key=."
        )
    return url, key or _NO_KEY
