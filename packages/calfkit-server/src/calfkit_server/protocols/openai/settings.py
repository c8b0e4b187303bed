"""The fields of a request that are meant for a model, which an agent configures for itself."""

from collections.abc import Mapping
from typing import Any

from calfkit_server.protocols.openai.errors import Unsupported

_HINTS = {
    *("frequency_penalty", "presence_penalty", "seed", "temperature", "top_p"),
    *("parallel_tool_calls", "prediction", "reasoning_effort", "service_tier", "verbosity"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("metadata", "safety_identifier", "user"),
}
"""Chat interfaces send these unasked, and no reply is wrong without them."""

_OWN_TOOLS = "An agent calls its own tools, and cannot call yours."
_OWN_LIMIT = "An agent has its own limit on tokens."
_NO_TOKENS = "An agent does not show its tokens."
_TEXT_ONLY = "An agent answers in text."

_PROMISES: dict[str, tuple[str, list[Any]]] = {
    "tools": (_OWN_TOOLS, [[]]),
    "functions": (_OWN_TOOLS, [[]]),
    "tool_choice": (_OWN_TOOLS, ["auto", "none"]),
    "function_call": (_OWN_TOOLS, ["auto", "none"]),
    "web_search_options": (_OWN_TOOLS, []),
    "max_tokens": (_OWN_LIMIT, []),
    "max_completion_tokens": (_OWN_LIMIT, []),
    "logprobs": (_NO_TOKENS, [False]),
    "top_logprobs": (_NO_TOKENS, [0]),
    "logit_bias": (_NO_TOKENS, [{}]),
    "audio": (_TEXT_ONLY, []),
    "modalities": (_TEXT_ONLY, [["text"]]),
    "n": ("A run gives one answer.", [1]),
    "stop": ("An agent's answer is not cut short.", [[]]),
    "response_format": (
        "An agent has its own output type, and gives a typed output as JSON unasked.",
        [{"type": "text"}],
    ),
    "store": ("Completions are not stored. Runs are listed at /api/runs.", [False]),
    "moderation": ("An agent has its own gates.", []),
}
"""Why each cannot be kept, and the values with which it asks for nothing."""


def unused_of(settings: Mapping[str, Any]) -> list[str]:
    """Refuse what a reply could not live up to, and name the hints that will not be followed."""
    given = {name: value for name, value in settings.items() if value is not None}
    for name in sorted(given.keys() - _HINTS):
        why, harmless = _PROMISES.get(name, ("This server does not know it.", []))
        if given[name] not in harmless:
            raise Unsupported(name, f"{why} Leave it out.")
    return sorted(given.keys() & _HINTS)
