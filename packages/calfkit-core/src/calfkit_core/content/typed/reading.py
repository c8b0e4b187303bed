"""Reads an output as the type that its reader asks for."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from calfkit_core.content.parts import (
    ContentPart,
    adapter_for,
    explain,
    snapshot_of,
    text_of,
    value_of,
)
from calfkit_core.content.typed.restoring import Misfit, Restorer
from calfkit_core.content.typed.schemas import blueprint_of
from calfkit_core.exceptions import DeserializationError


def read_output(parts: Sequence[ContentPart], output_type: Any) -> Any:
    """Read parts as `output_type`. Anything can be read as `str`."""
    if output_type is str:
        return text_of(parts)
    value, snapshot = value_of(parts), snapshot_of(parts)
    adapter = adapter_for(output_type)
    try:
        try:
            if snapshot and output_type is not Any:
                return Restorer(snapshot, value, blueprint_of(output_type)).output()
            return adapter.validate_json(to_json(value), by_name=True)
        except ValidationError:
            if not isinstance(value, str):
                raise
            # An agent may have answered with JSON as text.
            return adapter.validate_json(value, by_name=True)
    except (ValueError, Misfit) as error:
        name = getattr(output_type, "__name__", output_type)
        why = explain(error) if isinstance(error, ValidationError) else error
        raise DeserializationError(f"The output is not a valid {name}: {why}") from error
