"""Reading and writing pydantic-ai's message JSON, without importing pydantic-ai."""

import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, TypeAlias

from pydantic_core import from_json

from calfkit_core.content.files import without_files
from calfkit_core.events import Message, ToolCallSpec
from calfkit_core.ids import derive_id
from calfkit_core.values import json_text, json_value

RawMessage: TypeAlias = dict[str, Any]
RawPart: TypeAlias = dict[str, Any]

CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
"""The tool call ids that every provider accepts."""

_AUTHOR = "calf.author"
_CORRECTION = "calf.correction"
_OUTPUT = "calf.output"


def author_of(message: RawMessage) -> str | None:
    """Who wrote a prompt, or which agent made a response or got a tool result."""
    author: str | None = (message.get("metadata") or {}).get(_AUTHOR)
    return author


def signed(message: RawMessage, author: str | None) -> RawMessage:
    if author is None:
        return message
    return {**message, "metadata": {**(message.get("metadata") or {}), _AUTHOR: author}}


def request(parts: list[RawPart], author: str | None = None) -> RawMessage:
    return signed({"kind": "request", "parts": parts}, author)


def prompt(content: str | list[Any], author: str | None = None) -> RawMessage:
    return request([{"part_kind": "user-prompt", "content": content, "timestamp": _now()}], author)


def correction(text: str) -> RawMessage:
    """Make a prompt in which an agent tells its own model to answer again."""
    return {**prompt(text), "metadata": {_CORRECTION: True}}


def is_correction(message: RawMessage) -> bool:
    return _CORRECTION in (message.get("metadata") or {})


def with_output(response: RawMessage, output: str) -> RawMessage:
    """Note what the caller got in place of a response's text. It is empty if that was no text."""
    return {**response, "metadata": {**(response.get("metadata") or {}), _OUTPUT: output}}


def output_in(response: RawMessage) -> str:
    """Return an answer's text as its caller got it."""
    return str((response.get("metadata") or {}).get(_OUTPUT, text_in(response)))


def answer(text: str, author: str | None, calls: Iterable[ToolCallSpec] = ()) -> RawMessage:
    parts: list[RawPart] = [{"part_kind": "text", "content": text}] if text else []
    parts += [
        {"part_kind": "tool-call", "tool_name": c.name, "args": c.args, "tool_call_id": c.id}
        for c in calls
    ]
    return signed({"kind": "response", "parts": parts, "timestamp": _now()}, author)


def tool_return(call_id: str, name: str, content: Any, outcome: str = "success") -> RawPart:
    return {
        "part_kind": "tool-return",
        "tool_name": name,
        "tool_call_id": call_id,
        "content": content,
        "outcome": outcome,
        "timestamp": _now(),
    }


def parts_of(message: RawMessage, kind: str) -> list[RawPart]:
    return [part for part in message["parts"] if part.get("part_kind") == kind]


def text_in(response: RawMessage) -> str:
    """Join a response's text, but for the commentary that came before an answer."""
    parts = parts_of(response, "text")
    answer = [p for p in parts if (p.get("provider_details") or {}).get("phase") != "commentary"]
    return "".join(part["content"] for part in answer or parts)


def arguments_of(call: RawPart) -> dict[str, Any]:
    """Parse a call's arguments. Raises `ValueError` unless they are a JSON object, or absent."""
    args = call.get("args")
    if isinstance(args, str):
        args = from_json(args, allow_inf_nan=False) if args.strip() else None
    if args is not None and not isinstance(args, dict):
        raise ValueError(f"expected an object, not {type(args).__name__}")
    parsed: dict[str, Any] = json_value(args or {}, "The object")
    return parsed


def fresh_call_id(given: str, used: set[str]) -> str:
    """Keep a call's id if it is usable and new, and otherwise make one up. Add it to `used`."""
    while given in used or not CALL_ID.fullmatch(given):
        given = f"call_{derive_id(given, len(used))}"
    used.add(given)
    return given


def from_message(message: Message, earlier: Iterable[RawMessage]) -> RawMessage:
    """Convert a neutral message. `earlier` runs backwards, to find the tool that a result is of."""
    match message.role:
        case "user":
            return prompt(message.content, message.name)
        case "system":
            return request([{"part_kind": "system-prompt", "content": message.content}])
        case "assistant":
            return answer(message.content, message.name, message.tool_calls)
        case "tool" if message.tool_call_id:
            names = (
                call["tool_name"]
                for raw in earlier
                for call in parts_of(raw, "tool-call")
                if call.get("tool_call_id") == message.tool_call_id
            )
            name = message.name or next(names, "tool")
            return request([tool_return(message.tool_call_id, name, message.content)])
    raise ValueError(
        f"A message has the role {message.role!r:.40}. Use 'system', 'user', 'assistant', or "
        "'tool' with a tool_call_id."
    )


def to_messages(raw: RawMessage) -> Iterator[Message]:
    """Convert to neutral messages, which hold text and calls but no reasoning or files."""
    if raw["kind"] == "response":
        calls = tuple(map(_call_spec, parts_of(raw, "tool-call")))
        yield Message("assistant", text_in(raw), calls, name=author_of(raw))
        return
    for part in raw["parts"]:
        content = part.get("content")
        match part.get("part_kind"):
            case "system-prompt":
                yield Message("system", json_text(content))
            case "user-prompt":
                pieces = content if isinstance(content, list) else [content]
                text = "\n".join(piece for piece in pieces if isinstance(piece, str))
                yield Message("user", text, name=author_of(raw))
            case "tool-return":
                text = json_text(without_files(content))
                yield Message("tool", text, (), part["tool_call_id"], part["tool_name"])


def _call_spec(call: RawPart) -> ToolCallSpec:
    try:
        args = arguments_of(call)
    except ValueError:
        args = {}
    return ToolCallSpec(call["tool_call_id"], call["tool_name"], args)


def _now() -> str:
    return datetime.now(UTC).isoformat()
