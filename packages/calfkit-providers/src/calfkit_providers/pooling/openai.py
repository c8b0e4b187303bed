"""The providers that use OpenAI's SDK."""

from pydantic_ai.providers.ollama import OllamaProvider
from pydantic_ai.providers.openai import OpenAIProvider

from calfkit_providers.pooling.provider import Pooled


class PooledOpenAIProvider(Pooled, OpenAIProvider):
    pass


class PooledOllamaProvider(Pooled, OllamaProvider):
    pass
