"""What a tool returned, without the protocol around it."""

import base64
from collections.abc import Iterator
from typing import Any

from mcp import types
from pydantic_core import from_json

from calfkit_core.content.files import plain_type
from calfkit_core.content.parts import (
    ContentPart,
    DataPart,
    FilePart,
    TextPart,
    retry_text_part,
    text_of,
)
from calfkit_core.values import json_text
from calfkit_mcp.redaction import Secrets


def parts_of(result: types.CallToolResult, secrets: Secrets) -> list[ContentPart]:
    parts = [part for block in result.content for part in _parts(block)]
    if result.structured_content is not None:
        parts = _with_data(parts, result.structured_content)
    if len(parts) > 1:  # Providers refuse a blank block.
        parts = [part for part in parts if not isinstance(part, TextPart) or part.text.strip()]
    if not result.is_error:
        return parts or [TextPart("")]
    said = secrets.hide(text_of([part for part in parts if not isinstance(part, FilePart)]))
    files = [part for part in parts if isinstance(part, FilePart)]
    return [retry_text_part(said.strip() or "The tool failed, and gave no reason."), *files]


def _parts(block: types.ContentBlock) -> Iterator[ContentPart]:
    match block:
        case types.TextContent():
            yield TextPart(block.text)
        case types.ImageContent() | types.AudioContent():
            yield _file(block.mime_type, None, block.data)
        case types.ResourceLink():
            yield TextPart(": ".join(filter(None, [block.title or block.name, block.description])))
            yield FilePart(plain_type(block.mime_type), block.uri)
        case types.EmbeddedResource(resource=types.TextResourceContents() as text):
            yield TextPart(text.text, metadata={"uri": text.uri})
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            yield _file(blob.mime_type, blob.uri, blob.blob)


def _file(media_type: str | None, uri: str | None, encoded: str) -> ContentPart:
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        return TextPart(f"[A file of type {plain_type(media_type)}, which is not valid base64]")
    return FilePart(plain_type(media_type), uri, data or None)


def _with_data(parts: list[ContentPart], data: Any) -> list[ContentPart]:
    """Servers are meant to repeat structured content as text. The model should get it once."""
    written = json_text(data)
    files = [part.data for part in parts if isinstance(part, FilePart) and part.data]
    if any(base64.b64encode(file).decode() in written for file in files):
        return parts  # As base64 in a prompt, a file costs much and shows nothing.
    rest = [part for part in parts if not _says(part, data)]
    if len(rest) == len(parts) and isinstance(data, dict) and len(data) == 1:
        # Structured content had to be an object, so servers wrap any other value in one.
        [(key, value)] = data.items()
        if _all_say(parts, [value]) or _all_say(parts, value):
            return parts
        if key == "result":
            data = value
    return rest if data is None else [*rest, DataPart(data)]


def _all_say(parts: list[ContentPart], values: Any) -> bool:
    as_many = isinstance(values, list) and len(values) == len(parts) > 0
    return as_many and all(map(_says, parts, values))


def _says(part: ContentPart, value: Any) -> bool:
    if not isinstance(part, TextPart):
        return False
    try:
        return bool(part.text == value or from_json(part.text) == value)
    except ValueError:
        return False
