"""Makes a model's response one that can be stored, and read back."""

import json
from dataclasses import fields, replace
from typing import Any

from pydantic_ai.messages import BaseToolCallPart, ModelResponse

from calfkit_core.events import BackendEvent, Message, TextChunk, ToolCallSpec
from calfkit_core.limits import MAX_JSON_DEPTH
from calfkit_core.values import json_value, whole_text

_TOO_DEEP = "(nested too deep to keep)"


def storable_response(response: ModelResponse) -> ModelResponse:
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


def storable_event(event: BackendEvent) -> BackendEvent:
    """A chunk of text is left as it is, since the next may bring a character's other half."""
    return event if isinstance(event, TextChunk) else _fields(event)


def _fields(whole: Any) -> Any:
    return replace(whole, **{f.name: _texts(getattr(whole, f.name)) for f in fields(whole)})


def _texts(value: Any, levels: int = MAX_JSON_DEPTH) -> Any:
    match value:
        case str():
            return whole_text(value)
        case list() | tuple() | dict() if not levels:
            return _TOO_DEEP
        case list() | tuple():
            items = [_texts(item, levels - 1) for item in value]
            return items if isinstance(value, list) else tuple(items)
        case dict():
            return {_texts(key): _texts(item, levels - 1) for key, item in value.items()}
        case Message() | ToolCallSpec():
            return _fields(value)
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
