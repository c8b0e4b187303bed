"""The three model clients. Each is a pydantic-ai `Model` that imports its SDK when it is made."""

from typing import TYPE_CHECKING, Any

from pydantic_ai.models.wrapper import WrapperModel

from calfkit_providers.settings import checked_key, checked_name, checked_settings, checked_url

if TYPE_CHECKING:
    from pydantic_ai.providers.openai import OpenAIProvider

_OPENAI_URL = "https://api.openai.com/v1"
_ANTHROPIC_URL = "https://api.anthropic.com"


class _ModelClient(WrapperModel):
    def __repr__(self) -> str:
        # The inherited one shows the settings, and `extra_headers` may hold a key.
        return f"{type(self).__name__}({self.model_name!r})"


class OpenAIModelClient(_ModelClient):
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

        owner, known = type(self).__name__, OpenAIChatModelSettings.__annotations__
        super().__init__(
            OpenAIChatModel(
                checked_name(model_name),
                settings=checked_settings(settings, known, owner),
                provider=_openai(base_url, api_key, owner),
            )
        )


class OpenAIResponsesModelClient(_ModelClient):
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

        owner, known = type(self).__name__, OpenAIResponsesModelSettings.__annotations__
        super().__init__(
            OpenAIResponsesModel(
                checked_name(model_name),
                settings=checked_settings(settings, known, owner),
                provider=_openai(base_url, api_key, owner),
            )
        )


class AnthropicModelClient(_ModelClient):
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

        owner, known = type(self).__name__, AnthropicModelSettings.__annotations__
        # Anthropic's own form is an object; pydantic-ai's portable `thinking` is a level.
        if isinstance(settings.get("thinking"), dict):
            settings["anthropic_thinking"] = settings.pop("thinking")
        checked = checked_settings(settings, known, owner)
        url, key = _endpoint("ANTHROPIC", _ANTHROPIC_URL, base_url, api_key, owner)
        # The SDK adds /v1 itself, unlike OpenAI's.
        provider = AnthropicProvider(base_url=url.rstrip("/").removesuffix("/v1"), api_key=key)
        super().__init__(
            AnthropicModel(checked_name(model_name), settings=checked, provider=provider)
        )


def _openai(base_url: str | None, api_key: str | None, owner: str) -> "OpenAIProvider":
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIProvider(*_endpoint("OPENAI", _OPENAI_URL, base_url, api_key, owner))


def _endpoint(
    prefix: str, own_url: str, base_url: str | None, api_key: str | None, owner: str
) -> tuple[str, str]:
    url = checked_url(base_url, f"{prefix}_BASE_URL", own_url)
    key = checked_key(api_key, f"{prefix}_API_KEY")
    if key is None and url.startswith(own_url):
        raise ValueError(f"{owner} needs an API key. Set {prefix}_API_KEY, or pass api_key=.")
    # A local server may want no key, but the SDKs insist on sending one.
    return url, key or "api-key-not-set"
