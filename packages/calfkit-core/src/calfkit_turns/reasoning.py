"""Takes reasoning out of an answer, where a server left it in."""

import re
from dataclasses import replace
from urllib.parse import urlsplit

from pydantic_ai.messages import ModelResponse, TextPart, ThinkingPart

_MAKERS = ("api.openai.com", "api.anthropic.com")
_OPENING, _CLOSING = "<think>", "</think>"
# Inside a string of JSON, or as a word of a sentence, the tag is only being spoken of.
_JSON = re.compile(r"""\s*(\{\s*"|\[\s*["{\[])""")
_BEFORE_A_MENTION = (" ", '"', "'", "(")


def with_reasoning_apart(response: ModelResponse) -> ModelResponse:
    """Some chat templates put the opening tag in the prompt, so only the closing one comes back."""
    first = response.parts[0] if response.parts else None
    if not isinstance(first, TextPart) or urlsplit(response.provider_url or "").hostname in _MAKERS:
        return response
    thought, tag, answer = first.content.partition(_CLOSING)
    if not tag or _is_mention(thought, answer):
        return response
    thinking = ThinkingPart(
        thought.strip().removeprefix(_OPENING), id="content", provider_name=response.provider_name
    )
    text = [replace(first, content=answer.lstrip())] if answer.strip() else []
    return replace(response, parts=[thinking, *text, *response.parts[1:]])


def _is_mention(before: str, after: str) -> bool:
    if _OPENING in before.lstrip()[1:]:
        return True
    if before.endswith("\n") or not before:
        return before.count("```") % 2 == 1
    in_a_sentence = before.endswith(_BEFORE_A_MENTION) and not after.startswith("\n")
    return in_a_sentence or before.count("`") % 2 == 1 or bool(_JSON.match(before))
