"""Reads an output as the type that its reader asks for."""

from collections.abc import Mapping, Sequence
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
from calfkit_core.content.typed.tags import COLLECTIONS, MASK, SECRETS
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


def read_whole_output(parts: Sequence[ContentPart], output_type: Any) -> Any:
    """The same for a caller, who must not take a mask for the secret behind it."""
    output = read_output(parts, output_type)
    if output_type is str or MASK not in to_json(value_of(parts)):
        return output
    is_as_written = (snapshot := snapshot_of(parts)) and MASK in to_json(snapshot.value)
    if not is_as_written and _has_mask(output, set()):
        raise DeserializationError(
            "The output has only the mask of a secret. An agent sends a secret only if its "
            "output_type declares it as the caller does, and a custom node sends none. To read "
            "the mask, declare it as str."
        )
    return output


def _has_mask(value: Any, seen: set[int]) -> bool:
    if isinstance(value, tuple(SECRETS.values())):
        secret = value.get_secret_value()  # type: ignore[attr-defined]
        return secret in (MASK[1:-1], MASK[1:-1].decode())
    if id(value) in seen or isinstance(value, type):
        return False
    seen.add(id(value))
    if isinstance(value, Mapping):
        members = [*value, *value.values()]
    elif isinstance(value, (list, *COLLECTIONS.values())):
        members = [*value]  # type: ignore[misc]
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__dataclass_fields__", ())]
        members = [getattr(value, name, None) for name in (*names, "__pydantic_extra__")]
    return any(_has_mask(member, seen) for member in members)
