"""A prompt that comes from stdin, and the files that are sent with one."""

import mimetypes
from collections.abc import Callable
from pathlib import Path

from calfkit_cli.output.problems import UsageProblem
from calfkit_core.content.files import image_type
from calfkit_core.content.parts import FilePart
from calfkit_core.limits import MAX_CONTENT_BYTES


def read_prompt(read_stdin: Callable[[int], bytes]) -> str:
    try:
        data = read_stdin(MAX_CONTENT_BYTES + 1)
    except OSError as error:
        raise UsageProblem(f"Cannot read stdin: {error.strerror}. Pipe the text in.") from None
    if len(data) > MAX_CONTENT_BYTES:
        raise UsageProblem(
            f"The prompt is over the limit of {MAX_CONTENT_BYTES:,} bytes. Send less."
        )
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageProblem("The prompt is not UTF-8 text. Convert it to UTF-8.") from None


def read_file(path: Path) -> FilePart:
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_CONTENT_BYTES + 1)
    except OSError as error:
        raise UsageProblem(f"Cannot read {name}: {error.strerror}.") from None
    if not data:
        raise UsageProblem(f"{name} is empty.")
    if len(data) > MAX_CONTENT_BYTES:
        raise UsageProblem(f"{name} is over the limit of {MAX_CONTENT_BYTES:,} bytes. Send less.")
    return FilePart(_media_type(path, data), data=data)


def _media_type(path: Path, data: bytes) -> str:
    named, compression = mimetypes.guess_type(path.name)
    if data.startswith(b"%PDF"):
        return "application/pdf"
    # Source code has all manner of types by its name, and a model reads any of it as text.
    if _is_text(data):
        return named if named and named.startswith("text/") else "text/plain"
    return image_type(data) or (None if compression else named) or "application/octet-stream"


def _is_text(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeDecodeError:
        return False
