"""Checks the arguments that a person put in place of a model's."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from calfkit_worker.nodes.tool.arguments import Arguments
from calfkit_worker.nodes.tool.schema_check import SchemaCheck


def read_edit(
    arguments: Arguments | SchemaCheck | None, edit: dict[str, Any], shown: dict[str, Any]
) -> dict[str, Any]:
    """Fill in the defaults. Raise a `ValueError` unless the tool would get just what was written.

    With no `arguments`, the tool is offline. It checks the call for itself when it is back.
    """
    if arguments is None:
        if missing := shown.keys() - edit.keys():  # No policy would see its default.
            raise ValueError(f"{min(missing)}: Field required, since the tool is offline")
        return edit
    read = arguments.read(edit)
    if isinstance(arguments, Arguments):
        # People are shown converted values, which a validator must not convert a second time.
        for written in (edit, read):
            if difference := arguments.difference(written, _unquoted(edit, read)):
                raise ValueError(difference)
    return read


def _unquoted(written: Any, read: Any) -> Any:
    """A form gives `"80"` for a number, which says the same."""
    if isinstance(written, dict) and isinstance(read, dict):
        return {name: _unquoted(value, read.get(name)) for name, value in written.items()}
    if isinstance(written, list) and isinstance(read, list) and len(written) == len(read):
        return list(map(_unquoted, written, read))
    with suppress(ValueError):
        if isinstance(written, str) and isinstance(read, int | float):
            return from_json(written)
    return written
