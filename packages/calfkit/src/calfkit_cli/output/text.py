"""Puts other people's text, counts and times in a form that is fit for a terminal."""

import re
from datetime import datetime

# Control codes, the marks that reverse the direction of text, and halves of surrogate pairs.
_ACTIVE = re.compile(
    r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def inert(text: str) -> str:
    """Spell out, as in `\\x1b`, whatever a terminal would obey. Line ends and tabs stay."""
    return _ACTIVE.sub(lambda found: _escape(found[0]), text)


def visible(text: str) -> str:
    """Spell out every character that cannot be seen, or that would pass for a space."""
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(character: str) -> str:
    return character.encode("unicode_escape").decode()


def one_line(text: str, limit: int | None = None) -> str:
    """Spaces within a line stay as they are, since they may be part of what is approved."""
    lines = (line.strip() for line in inert(text).replace("\t", " ").splitlines())
    line = " ".join(filter(None, lines))
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def utc_text(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"
