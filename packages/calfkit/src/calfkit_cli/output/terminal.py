"""Everything that `ck` shows. No string is ever read as markup, and no line is cut to fit."""

import json
import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from calfkit_cli.output.text import inert, one_line

LOG_LAYOUT = "%(asctime)s %(levelname)s %(message)s"

_out = Console(soft_wrap=True)
_err = Console(soft_wrap=True, stderr=True)


def say(*pieces: str | tuple[str, str], end: str = "\n") -> None:
    """Write to stdout. A piece is text, or text and its style."""
    pairs = [(piece, "") if isinstance(piece, str) else piece for piece in pieces]
    _out.print(Text.assemble(*((inert(text), style) for text, style in pairs)), end=end)


def note(text: str) -> None:
    """Write to stderr, which keeps it out of a script's results."""
    _err.print(Text(inert(text)))


def show_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2) + "\n")


def show_table(rows: Sequence[Mapping[str, object]], *, empty: str) -> None:
    """Write one line for each row, under the first row's keys."""
    if not rows:
        return note(empty)
    lines = [[key.upper() for key in rows[0]]]
    lines += [["-" if v is None else one_line(str(v)) for v in row.values()] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        cells = (c + " " * (w - cell_len(c)) for c, w in zip(line, widths, strict=True))
        say(("  ".join(cells).rstrip(), "" if number else "bold"))
    return None


class _InertFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return inert(super().format(record))


def log_to_stderr(layout: str) -> None:
    """Show warnings, in place of any earlier set-up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_InertFormatter(layout, "%H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
