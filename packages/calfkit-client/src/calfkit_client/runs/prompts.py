"""What a caller may give as a prompt."""

from collections.abc import Sequence
from typing import TypeAlias

from calfkit_client.broker.pieces import refuse_size
from calfkit_core.content.files import File, RawFile, raw_file
from calfkit_core.content.parts import TextPart
from calfkit_core.limits import MAX_CONTENT_BYTES

Prompt: TypeAlias = str | File | Sequence[str | TextPart | File]
"""Text, or a list of texts and files. A file is a `FilePart` or pydantic-ai's `BinaryContent`."""


def content_of(prompt: Prompt) -> str | list[str | RawFile]:
    """Check a prompt, and give it as a history holds it."""
    if isinstance(prompt, str):
        return check_text("A prompt", prompt)
    if not (pieces := _pieces(prompt)):
        raise ValueError("A prompt's list is empty. Give it a text or a file.")
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return "\n".join(texts)
    # Providers refuse a blank block.
    return [p if isinstance(p, str) else raw_file(p) for p in pieces if _is_something(p)]


def check_size(prompt: Prompt) -> None:
    """Refuse one that is over the limit by itself, before any time is spent on encoding it."""
    pieces = _pieces(prompt)
    size = sum(len(p.encode() if isinstance(p, str) else p.data or b"") for p in pieces)
    if size > MAX_CONTENT_BYTES:
        refuse_size(size)


def check_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{what} is a string, not {type(text).__name__}.")
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{what} has half a character (a lone surrogate) at position {error.start}. Remove "
            "it, as text.encode(errors='replace').decode() does."
        ) from None
    return text


def _pieces(prompt: Prompt) -> list[str | File]:
    return list(map(_piece, prompt if isinstance(prompt, list | tuple) else [prompt]))


def _piece(given: object) -> str | File:
    if isinstance(given, str | TextPart):
        return check_text("A prompt", given if isinstance(given, str) else given.text)
    if isinstance(given, File):
        return given
    raise TypeError(
        f"A prompt is a string, not {type(given).__name__}. To send files, give a list of "
        "strings and FilePart(media_type=..., data=...)."
    )


def _is_something(piece: str | File) -> bool:
    return not isinstance(piece, str) or bool(piece.strip())
