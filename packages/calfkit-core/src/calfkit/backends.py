"""Models and coding agents behind one interface."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_core.exceptions import BackendTransportError
    from calfkit_providers.backends import (
        AcpBackend,
        AnthropicBackend,
        ClaudeCodeBackend,
        CodexBackend,
        KiroBackend,
        ModelBackend,
        OllamaBackend,
        OpenAIBackend,
    )
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_core.exceptions": "BackendTransportError",
            "calfkit_providers.backends": (
                "AcpBackend AnthropicBackend ClaudeCodeBackend CodexBackend KiroBackend "
                "ModelBackend OllamaBackend OpenAIBackend"
            ),
        },
    )

__all__ = [
    "AcpBackend",
    "AnthropicBackend",
    "BackendTransportError",
    "ClaudeCodeBackend",
    "CodexBackend",
    "KiroBackend",
    "ModelBackend",
    "OllamaBackend",
    "OpenAIBackend",
]
