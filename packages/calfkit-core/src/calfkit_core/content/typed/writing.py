"""Takes the snapshot of an output."""

import math
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel, PydanticUserError
from pydantic_core import to_json

from calfkit_core.content import snapshot as stored
from calfkit_core.content.parts import ContentPart, DataPart, TextPart, adapter_for, to_parts
from calfkit_core.content.snapshot import CONTENT, TAG, Slot, Snapshot, digest
from calfkit_core.content.typed.schemas import Blueprint, Shape, blueprint_of
from calfkit_core.content.typed.tags import COLLECTIONS, SECRETS, leaves, tags
from calfkit_core.limits import MAX_JSON_DEPTH
from calfkit_core.values import json_value


class _LeftOut(Exception):
    """The snapshot cannot hold this value, or must not. Its reader validates its JSON instead."""


def typed_parts(value: Any, declared: Any = Any, *, validated: bool = False) -> list[ContentPart]:
    """Turn an output into parts, with a snapshot if it is more than JSON.

    `validated` says that `declared` has validated this very value. Secrets, excluded fields and
    private attributes are sent only then, or if they are in a class of `declared`.
    """
    parts = json_parts(value, declared, validated=validated)
    if len(parts) != 1 or not isinstance(part := parts[0], TextPart | DataPart):
        return parts
    if value in (part, [part], (part,)) or (declared is str and type(value) is str):
        return parts
    blueprint = blueprint_of(declared)
    writer = _Writer(blueprint)
    slot, is_foreign = blueprint.slot if validated else Slot(), False
    try:
        written = writer.write(value, whole=validated)
    except _LeftOut:
        written, writer.shapes, is_foreign = None, [], True
        slot = Slot(validators=slot.validators)
    data = part.text if isinstance(part, TextPart) else part.data
    if not ((validated and declared is not Any) or writer.shapes or writer.has_enums):
        return parts
    snapshot = Snapshot(
        of=digest(data),
        slot=slot,
        is_foreign=is_foreign,
        value=None if to_json(written) == to_json(data) else written,
        classes=[shape.info for shape in writer.shapes],
        declared=sorted({kind.__name__ for kind in blueprint.shapes}),
        label=_label(value, blueprint),
    )
    text = snapshot.model_dump_json(exclude_defaults=True)
    return [part.model_copy(update={"snapshot": text})]


def json_parts(value: Any, declared: Any, *, validated: bool) -> list[ContentPart]:
    blueprint = blueprint_of(declared)
    # A model knows what to hide. Of a dataclass, a dict or a string, only the type does.
    needs_type = blueprint.may_hide and not _holds_only(value, (BaseModel,))
    if needs_type and (validated or _holds_only(value, tuple(blueprint.shapes))):
        with suppress(ValueError):  # A validator may return a value of another type.
            data = _as_declared(value, declared)
            return to_parts(data if isinstance(value, str | None) else DataPart(data))
    try:
        return to_parts(value)
    except ValueError:
        with suppress(ValueError):  # Only the type may know how to write it, as with Base64Bytes.
            return to_parts(_as_declared(value, declared))
        raise


def _as_declared(value: Any, declared: Any) -> Any:
    return adapter_for(declared).dump_python(value, mode="json", by_alias=True, warnings="error")


def _holds_only(value: Any, classes: tuple[type, ...]) -> bool:
    """Whether it is an object of one of these classes, or a collection of nothing else."""
    items = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(items, list | tuple):
        items = [value]
    return all(isinstance(item, classes) for item in items)


def _label(value: Any, blueprint: Blueprint) -> str | None:
    members = blueprint.classes_among(blueprint.schema)
    if (kind := type(value)) not in members:
        return None
    digests = [
        {name: slot.digest for name, slot in blueprint.shape_of(each).info.fields.items()}
        for each in (kind, *members)
    ]
    return kind.__name__ if digests.count(digests[0]) > 2 else None


class _Writer:
    def __init__(self, blueprint: Blueprint) -> None:
        self.shapes: list[Shape] = []
        self.has_enums = False
        self._blueprint = blueprint
        self._path: list[int] = []

    def write(self, value: Any, *, whole: bool) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int) or (kind is float and math.isfinite(value)):
            return value
        if kind is str and value == value.encode(errors="replace").decode():
            return value
        if id(value) in self._path or len(self._path) > MAX_JSON_DEPTH:
            raise _LeftOut
        self._path.append(id(value))
        try:
            return self._tagged(value, whole)
        finally:
            self._path.pop()

    def _tagged(self, value: Any, whole: bool) -> Any:
        def each(items: Any) -> list[Any]:
            return [self.write(item, whole=whole) for item in items]

        kind = type(value)
        tag = tags().get(kind)
        if kind is list:
            return each(value)
        if isinstance(value, Enum):
            self.has_enums = True
            return {TAG: stored.ENUM, CONTENT: each([kind.__name__, value.value])}
        if isinstance(value, BaseModel) or is_dataclass(kind):
            return self._object(value, whole or isinstance(value, tuple(self._blueprint.shapes)))
        if kind is dict and all(type(key) is str and key != TAG for key in value):
            return dict(zip(each(value), each(value.values()), strict=True))
        if isinstance(value, dict):
            return {
                TAG: tag or stored.DICT,
                stored.KEYS: each(value),
                CONTENT: each(value.values()),
            }
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return {TAG: stored.NAMED_TUPLE, stored.KEYS: kind.__name__, CONTENT: each(value)}
        if tag in COLLECTIONS:
            return {TAG: tag, CONTENT: each(value)}
        if tag in SECRETS and whole:
            return {TAG: tag, CONTENT: each([value.get_secret_value()])}
        if tag in leaves():
            return {TAG: tag, CONTENT: self.write(leaves()[tag].write(value), whole=whole)}
        raise _LeftOut

    def _object(self, value: Any, whole: bool) -> dict[str, Any]:
        try:
            shape = self._blueprint.shape_of(type(value))
        except (PydanticUserError, KeyError):  # A dataclass that pydantic can only serialize.
            raise _LeftOut from None
        if not any(shape is known for known in self.shapes):
            self.shapes.append(shape)
        index = next(i for i, known in enumerate(self.shapes) if known is shape)
        fields = {name: getattr(value, name) for name in shape.fields if hasattr(value, name)}
        notes: dict[str, Any] = {}
        if isinstance(value, BaseModel):
            notes[stored.UNSET] = sorted(fields.keys() - value.model_fields_set)
            extra, private = value.model_extra or {}, value.__pydantic_private__ or {}
        else:
            extra = {}
            private = {k: v for k, v in getattr(value, "__dict__", {}).items() if k not in fields}
        written = self._members(fields, whole)
        notes[stored.FOREIGN] = sorted(fields.keys() - written.keys())
        if whole:
            notes[stored.EXTRA] = self._members(extra, whole)
            notes[stored.PRIVATE] = self._members(private, whole)
        else:
            shown = _shown_by_json(value, {name: fields[name] for name in written}, shape)
            written = {name: written[name] for name in shown}
        return {TAG: index, **written, **{k: v for k, v in notes.items() if v}}

    def _members(self, members: dict[str, Any], whole: bool) -> dict[str, Any]:
        written = {}
        for name, member in members.items():
            with suppress(_LeftOut):
                written[name] = self.write(member, whole=whole)
        return written


def _shown_by_json(value: Any, fields: dict[str, Any], shape: Shape) -> dict[str, Any]:
    """Keep the fields of which the object's JSON hides nothing."""
    shown = {}
    try:
        data = json_value(value)
    except ValueError:  # It has no JSON of its own, and what holds it wrote some for it.
        return {}
    for name, field in fields.items():
        key = shape.info.fields[name].key
        found = data if key is None else data.get(key, ...) if isinstance(data, dict) else ...
        with suppress(ValueError):
            if found is not ... and found == json_value(field):
                shown[name] = field
    return shown
