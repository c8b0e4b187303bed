"""Settings from a `.env` file."""

import os
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

from calfkit_cli.output.problems import UsageProblem

if TYPE_CHECKING:
    from dotenv.parser import Binding

INHERITED = dict(os.environ)
"""The environment before any file was read. A reloaded worker reads the file afresh over it."""

DEFAULT_FILE = Path(".env")

_CURLY_QUOTES = ("\u201c", "\u2018")


def load_env(named: Path | None = None) -> None:
    """Set the file's variables, except those that are set already."""
    path = named or DEFAULT_FILE
    if named is None and (not path.exists() or path.is_dir()):  # Some name a virtualenv `.env`.
        return
    not_utf8 = UsageProblem(f"{path} is not UTF-8 text. Save it as UTF-8.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise not_utf8 from None
    except OSError as error:
        raise UsageProblem(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if "\0" in text:
        raise not_utf8

    from dotenv import load_dotenv
    from dotenv.parser import parse_stream

    for binding in parse_stream(StringIO(text)):
        # Skipping the line could send the command to the wrong broker. It may hold a secret.
        if advice := _mistake_in(binding):
            written = binding.original.string
            line = binding.original.line + written[: -len(written.lstrip())].count("\n")
            raise UsageProblem(f"Cannot read line {line} of {path}. {advice}")
    load_dotenv(stream=StringIO(text))


def _mistake_in(binding: "Binding") -> str | None:
    name, value = binding.key, binding.value
    # dotenv takes `NAME:value` for a name with no value, and an invisible mark for a letter.
    misread = name and not (name.isidentifier() if value is None else name.isprintable())
    if binding.error or misread:
        return "Write NAME=value, or start it with #."
    if value and value.startswith(_CURLY_QUOTES) and f"={value}" in binding.original.string:
        return "Its quotes are curly. Type straight ones."
    return None
