"""Makes a model's response one that can be stored, and read back."""

import json
from dataclasses import replace
from typing import Any

from pydantic_ai.messages import BaseToolCallPart, ModelResponse

from calfkit_core.values import json_value, whole_text

_TOO_DEEP = "(arguments that are nested too deep to keep)"


def mended(response: ModelResponse) -> ModelResponse:
    """Half a character becomes U+FFFD, but in a call's arguments, which must not be guessed at.

    Arguments that JSON cannot hold are kept as text, which no call is ever made with.
    """
    parts = list(map(_part, response.parts))
    return replace(response, parts=parts, provider_details=_texts(response.provider_details))


def _part(part: Any) -> Any:
    changes = {
        name: _texts(value)
        for name in ("content", "tool_name", "tool_call_id", "provider_details")
        if (value := getattr(part, name, None))
    }
    if isinstance(part, BaseToolCallPart):
        changes["args"] = _arguments(part.args)
    return replace(part, **changes)


def _texts(value: Any) -> Any:
    match value:
        case str():
            return whole_text(value)
        case list():
            return list(map(_texts, value))
        case dict():
            return {key: _texts(item) for key, item in value.items()}
    return value


def _arguments(args: Any) -> Any:
    if isinstance(args, str):
        return args.encode(errors="backslashreplace").decode()  # Which is JSON's own escape.
    try:
        json_value(args)
    except ValueError:
        try:
            return json.dumps(args)
        except RecursionError:
            return _TOO_DEEP
    return args
