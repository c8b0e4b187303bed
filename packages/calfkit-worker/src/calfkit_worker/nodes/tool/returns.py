"""What a tool's function returned, as parts."""

from collections.abc import Sequence
from typing import Any

from pydantic_ai import ToolReturn
from pydantic_ai.messages import CachePoint, FileUrl, TextContent

from calfkit_core.content.files import output_with_files
from calfkit_core.content.parts import ContentPart, DataPart, to_parts

_CONTENT = "calf.tool_content"
_METADATA = "calf.tool_metadata"


def output_of(result: Any) -> Any:
    """Turn files and a `ToolReturn` into parts. JSON holds anything else."""
    if isinstance(result, ToolReturn):
        return _parts_of_return(result)
    items = result if isinstance(result, list | tuple) else [result]
    if any(isinstance(item, ToolReturn) for item in items):
        raise TypeError("A ToolReturn is returned by itself. Put the list in its return_value.")
    return output_with_files(result)


def split(parts: Sequence[ContentPart]) -> tuple[list[ContentPart], list[ContentPart], Any]:
    """Undo a `ToolReturn`: give the parts of its value, those of its content, and its metadata."""
    value = [part for part in parts if _CONTENT not in (part.metadata or {})]
    content = [part for part in parts if _CONTENT in (part.metadata or {})]
    return value, content, (value[0].metadata or {}).get(_METADATA) if value else None


def _parts_of_return(result: ToolReturn[Any]) -> list[ContentPart]:
    # `tools` reveals deferred tools, of which there are none, so pydantic-ai too would ignore it.
    first, *rest = to_parts(output_of(result.return_value)) or [DataPart(None)]
    if result.metadata is not None:
        first = _marked(first, _METADATA, result.metadata)
    content = [result.content] if isinstance(result.content, str) else result.content or ()
    shown = [part for piece in content for part in to_parts(output_of(_piece(piece)))]
    return [first, *rest, *(_marked(part, _CONTENT, True) for part in shown)]


def _piece(content: Any) -> Any:
    match content:
        case TextContent():
            return content.content
        case FileUrl():
            return f"[A file at {content.url}]"
        case CachePoint():
            return None
    return content


def _marked(part: ContentPart, key: str, value: Any) -> ContentPart:
    return part.model_copy(update={"metadata": {**(part.metadata or {}), key: value}})
