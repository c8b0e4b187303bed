"""The provider that uses Anthropic's SDK."""

from pydantic_ai.providers.anthropic import AnthropicProvider

from calfkit_providers.pooling.provider import Pooled


class PooledAnthropicProvider(Pooled, AnthropicProvider):
    pass
