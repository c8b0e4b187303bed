"""Model clients."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_providers.model_clients import (
        AnthropicModelClient,
        OpenAIModelClient,
        OpenAIResponsesModelClient,
    )
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_providers.model_clients": (
                "AnthropicModelClient OpenAIModelClient OpenAIResponsesModelClient"
            ),
        },
    )

__all__ = ["AnthropicModelClient", "OpenAIModelClient", "OpenAIResponsesModelClient"]
