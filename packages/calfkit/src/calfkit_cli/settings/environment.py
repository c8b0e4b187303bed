"""Settings from a `.env` file."""

import getpass
import os
import re
from collections.abc import Container, Iterator
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING

from calfkit_cli.output.problems import UsageProblem

if TYPE_CHECKING:
    from dotenv.parser import Binding

INHERITED = dict(os.environ)
"""The environment before any file was read. A reloaded worker reads the file afresh over it."""

DEFAULT_FILE = Path(".env")

_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_NAME = re.compile(r"\w[\w.-]*")
_SETTING_ON_LATER_LINE = re.compile(r"\n\s*(export\s+)?[A-Z_][A-Z0-9_]* *= *[^=\s]")
_SHELL_VARIABLE = re.compile(r"\$(?:env:)?(\w+)|%(\w+)%")
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d\u201e"
_INVISIBLE = "\u200b\u200e\u200f\u2060\ufeff"
_UNCLOSED = r"Its quote is not closed where the value ends. For a line break in a value, write \n."


def load_env(named: Path | None = None) -> None:
    """Set the file's variables, except those that are set already."""
    path = named or DEFAULT_FILE
    if named is None and (not path.exists() or path.is_dir()):  # Some name a virtualenv `.env`.
        return
    try:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise UsageProblem(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    from dotenv import load_dotenv

    # The variables get the file's own bytes, also in a locale that cannot spell them.
    load_dotenv(stream=StringIO(os.fsdecode("".join(_settings_in(text, path)).encode())))


def _settings_in(text: str, path: Path) -> Iterator[str]:
    from dotenv.parser import parse_stream

    def refusal(line: int, advice: str) -> UsageProblem:
        # Skipping the line could send the command to the wrong broker. It may hold a secret.
        return UsageProblem(f"Cannot read line {line} of {path}. {advice}")

    if found := _NOT_UTF8.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise refusal(line, "It is not UTF-8 text. Save it as UTF-8.")
    known = set(os.environ)
    for binding in parse_stream(StringIO(text)):
        written, line = binding.original
        if advice := _mistake_in(binding, known):
            raise refusal(line + written[: -len(written.lstrip())].count("\n"), advice)
        # A bare `export NAME` is left out, since dotenv would drop the value that NAME had.
        if binding.key and binding.value is not None:
            known.add(binding.key)
            yield written


def _mistake_in(binding: "Binding", known: Container[str]) -> str | None:
    name, value, written = binding.key, binding.value, binding.original.string.strip()
    if binding.error and re.match(rf"(export\s+)?{_NAME.pattern}\s*=\s*['\"]", written):
        return _UNCLOSED
    # dotenv takes almost anything for a name, such as `$env:NAME` or the rest of a wrapped line.
    is_name = name is None or (name in known if value is None else _NAME.fullmatch(name))
    if binding.error or not is_name:
        return "Write NAME=value, or start it with #."
    if not value:
        return None
    if "\n" in written and _SETTING_ON_LATER_LINE.search(value):
        return _UNCLOSED
    opening = written.partition("=")[2].lstrip()[0]
    return None if opening == "'" else _mistake_in_value(value, opening == '"', known)


def _mistake_in_value(value: str, is_quoted: bool, known: Container[str]) -> str | None:
    literally = "If it is meant as it stands, put it in single quotes."
    if value != value.strip(_INVISIBLE):
        return "Its value starts or ends with an invisible character. Type it again."
    if not is_quoted and value != value.strip(_CURLY_QUOTES):
        return f"Its quotes are curly. Type straight ones. {literally}"
    if not is_quoted and value[-1] in "'\"" and value.count(value[-1]) % 2:
        return "It closes a quote that it did not open. Put quotes around the whole value."
    if re.fullmatch(r"\$\(.*\)|`.*`", value):
        return f"ck does not run commands. Set that variable in your shell. {literally}"
    if (variable := _SHELL_VARIABLE.match(value)) and (variable[1] or variable[2]) in known:
        return f"To use another variable, write ${{NAME}}. {literally}"
    return None


def login_name() -> str | None:
    """The user of this machine. In a container, it may have no name."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None
