"""Files as a history holds them, which is in pydantic-ai's JSON. It needs no pydantic-ai."""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TypeAlias, runtime_checkable

from calfkit_core.content.parts import ContentPart, FilePart, text_of, to_parts
from calfkit_core.values import json_text

RawFile: TypeAlias = dict[str, Any]

COMMON_IMAGES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"(?s)RIFF....WEBP",
}
"""Those that every provider takes, by how such a file begins."""
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,126}/[a-z0-9][\w.+-]{0,126}", re.ASCII)
_UNKNOWN_TYPE = "application/octet-stream"


@runtime_checkable
class File(Protocol):
    """A `FilePart`, or pydantic-ai's `BinaryContent`."""

    @property
    def media_type(self) -> str: ...

    @property
    def data(self) -> bytes | None: ...


def output_with_files(result: Any) -> Any:
    """Make parts of a result that is a file, or a list with one. JSON holds any other."""
    items = result if isinstance(result, list | tuple) else [result]
    if not any(isinstance(item, FilePart) or _is_binary(item) for item in items):
        return result
    own = (FilePart(i.media_type, data=i.data) if _is_binary(i) else i for i in items)
    return [part for item in own for part in to_parts(item)]


def _is_binary(item: object) -> bool:
    return any(kind.__name__ == "BinaryContent" for kind in type(item).__mro__)


def plain_type(given: str | None) -> str:
    """Give a media type as providers know it, without its parameters."""
    media_type = (given or "").partition(";")[0].strip().lower()
    return "image/jpeg" if media_type == "image/jpg" else media_type or _UNKNOWN_TYPE


def image_type(data: bytes) -> str | None:
    return next((kind for kind, start in COMMON_IMAGES.items() if re.match(start, data)), None)


def raw_file(file: File) -> RawFile:
    """Raises a `ValueError` for one that no model could be shown."""
    if not isinstance(file.data, bytes) or not file.data:
        raise ValueError("A file in a prompt needs its bytes as data=. An address is not fetched.")
    media_type = plain_type(file.media_type)
    if not _MEDIA_TYPE.fullmatch(media_type):
        raise ValueError(f"{file.media_type!r:.80} is not a media type. Give one like 'image/png'.")
    if media_type.startswith("image/"):
        # Providers refuse the whole request if an image is not what it is said to be.
        media_type = image_type(file.data) or media_type
    data = base64.urlsafe_b64encode(file.data).decode()
    details = getattr(file, "vendor_metadata", None)
    raw = {"kind": "binary", "media_type": media_type, "data": data}
    return raw | {"vendor_metadata": details} if details else raw


def is_raw_file(piece: Any) -> bool:
    match piece:
        case {"kind": "binary", "media_type": str(), "data": str()}:
            return True
    return False


def files_in(parts: Iterable[dict[str, Any]]) -> list[RawFile]:
    """List the files in the prompts and the tools' results among a message's parts."""
    contents = (part.get("content") for part in parts)
    pieces: Iterable[Any] = (
        p for held in contents for p in (held if isinstance(held, list) else [held])
    )
    return list(filter(is_raw_file, pieces))


def prompt_in(payload: Any) -> list[str | RawFile] | None:
    """Read a call's JSON body as a prompt, if it is files, or texts and files."""
    prompt: list[str | RawFile] = []
    for piece in payload if isinstance(payload, list) else [payload]:
        match piece:
            case str(text) | {"kind": "text", "text": str(text)}:
                prompt += [text] if text.strip() else []
            case {"kind": "file" | "binary", "media_type": str(media_type), "data": str(data)}:
                try:
                    prompt.append(raw_file(FilePart(media_type, data=data)))
                except ValueError:
                    return None
            case _:
                return None
    return prompt if any(map(is_raw_file, prompt)) else None


def mention(file: File) -> str:
    """The line that stands for a file where it cannot be shown."""
    uri = getattr(file, "uri", None)
    where = f"at {uri}" if uri else f"of {len(file.data or b'')} bytes"
    return f"[A file of type {file.media_type}, {where}]"


def without_files(content: Any) -> Any:
    """Mention each file in a tool's result. As base64 in a text, it would show nothing."""
    if is_raw_file(content):
        return f"[A file of type {content['media_type']}]"
    if isinstance(content, list) and any(map(is_raw_file, content)):
        return "\n".join(json_text(without_files(piece)) for piece in content)
    return content


def words_of(parts: Sequence[ContentPart]) -> str:
    """Give an output as text that is fit for a history."""
    return "\n".join(mention(p) if isinstance(p, FilePart) else text_of([p]) for p in parts)
