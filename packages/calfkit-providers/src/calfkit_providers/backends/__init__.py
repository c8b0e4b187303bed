"""Models and coding agents behind one interface."""

from calfkit_providers.backends.coding_agents import (
    AcpBackend,
    ClaudeCodeBackend,
    CodexBackend,
    KiroBackend,
)
from calfkit_providers.backends.models import (
    AnthropicBackend,
    ModelBackend,
    OllamaBackend,
    OpenAIBackend,
)

__all__ = [
    "AcpBackend",
    "AnthropicBackend",
    "ClaudeCodeBackend",
    "CodexBackend",
    "KiroBackend",
    "ModelBackend",
    "OllamaBackend",
    "OpenAIBackend",
]
