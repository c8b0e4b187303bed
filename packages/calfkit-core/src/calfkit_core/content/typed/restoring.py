"""Rebuilds a value from its snapshot, as far as the reader declares it as the writer did."""

from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import partial
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import core_schema, to_json

from calfkit_core.content import snapshot as stored
from calfkit_core.content.snapshot import CONTENT, TAG, ClassInfo, Slot, Snapshot
from calfkit_core.content.typed import matching
from calfkit_core.content.typed.instances import assembled, check_again, overwrite
from calfkit_core.content.typed.schemas import (
    Blueprint,
    Schema,
    Shape,
    makes_its_class,
    validator_name,
    with_children,
)
from calfkit_core.content.typed.tags import COLLECTIONS, MAPPINGS, MASK, SECRETS, leaves

_Node = dict[str, Any]
_ABSENT: Any = object()


class Misfit(Exception):
    """The reader's type has no one class for what was sent."""


class _Unknown(Exception):
    """The reader cannot rebuild this value, and must validate its JSON."""


class Restorer:
    def __init__(self, snapshot: Snapshot, data: Any, blueprint: Blueprint) -> None:
        self._snapshot = snapshot
        self._data = data
        self._blueprint = blueprint
        self._node_at: dict[int, _Node] = {}
        self._data_of: dict[int, Any] = {}
        self._validators: dict[Any, Callable[..., Any]] = {}
        self._pair(snapshot.value, data)

    def output(self) -> Any:
        snapshot, blueprint = self._snapshot, self._blueprint
        if snapshot.value is None and snapshot.slot.digest == blueprint.slot.digest:
            return self._data
        with suppress(_Unknown):
            return self._as_sent(
                snapshot.value, snapshot.slot, blueprint.slot, blueprint.schema, blueprint
            )
        schema = self._for_the_rest(blueprint.schema, snapshot.slot, blueprint, snapshot.is_foreign)
        return blueprint.validator(schema).validate_python(self._data, strict=False, by_name=True)

    def _info(self, node: Any) -> ClassInfo | None:
        index = node.get(TAG) if isinstance(node, dict) else None
        is_index = isinstance(index, int) and 0 <= index < len(self._snapshot.classes)
        return self._snapshot.classes[index] if is_index and index is not None else None

    def _pair(self, node: Any, data: Any) -> None:
        """Find the JSON of each object."""
        if sent := self._info(node):
            self._data_of[id(node)] = data
            if isinstance(data, dict):
                self._node_at[id(data)] = node
            for name, slot in () if sent.reshaped else sent.fields.items():
                if not slot.reshaped and (found := _under(slot, data)) is not _ABSENT:
                    self._pair(node.get(name), found)
        elif isinstance(node, dict | list) and isinstance(data, dict | list):
            items = _items(node.get(CONTENT) if isinstance(node, dict) and TAG in node else node)
            if len(items) == len(data):
                for item, found in zip(items, _items(data), strict=True):
                    self._pair(item, found)

    def _as_sent(self, node: Any, sent: Slot, own: Slot, schema: Schema, within: Blueprint) -> Any:
        if sent.digest == own.digest:
            return self._value(node, within)
        info = self._info(node) if own.validators <= sent.validators else None
        if info and (shapes := matching.relatives(info, within.classes_among(schema), within)):
            return self._nearest(shapes, node, info)
        raise _Unknown

    def _value(self, node: Any, within: Blueprint) -> Any:
        if isinstance(node, list):
            return [self._value(item, within) for item in node]
        if not isinstance(node, dict):
            return node
        if TAG not in node:
            return {key: self._value(item, within) for key, item in node.items()}
        if info := self._info(node):
            if shapes := matching.relatives(info, within.shapes, within):
                return self._nearest(shapes, node, info)
            if id(node) in self._data_of:
                return self._data_of[id(node)]
            raise _Unknown
        content, keys = (self._value(node.get(key), within) for key in (CONTENT, stored.KEYS))
        try:
            return _untagged(node[TAG], keys, content, within)
        except (TypeError, ValueError, ArithmeticError) as error:
            raise _Unknown from error

    def _nearest(self, relatives: list[Shape], node: _Node, sent: ClassInfo) -> Any:
        """What a subclass adds is withheld if the JSON was written for its base."""
        withheld = set(node.get(stored.WITHHELD, ())) & sent.fields.keys()
        data = self._data_of.get(id(node))
        absent = {name for name in withheld if _under(sent.fields[name], data) is _ABSENT}
        whole = (shape for shape in relatives if absent.isdisjoint(shape.fields))
        return self._object(next(whole, relatives[0]), node, sent)

    def _object(self, shape: Shape, node: _Node, sent: ClassInfo) -> Any:
        data, own = self._data_of.get(id(node), _ABSENT), shape.info
        kept, rest = {}, {}
        for name, slot in own.fields.items():
            schema, theirs = shape.fields[name]["schema"], sent.fields.get(name)
            if theirs and name in node:
                with suppress(_Unknown):
                    kept[name] = self._as_sent(node[name], theirs, slot, schema, shape.blueprint)
                    continue
            if (found := _json_for(name, shape, sent, data)) is not _ABSENT:
                rest[name] = found
            elif theirs and name in node:
                rest[name] = self._value(node[name], shape.blueprint)
        withheld = node.get(stored.WITHHELD, ())
        if (
            not own.validators <= sent.validators
            or (own.fields.keys() == {"root"}) != (sent.fields.keys() == {"root"})
            or (sent.reshaped and not sent.fields.keys().isdisjoint(withheld))
        ):
            return self._validated(shape, sent, data, kept)
        fields = kept
        if len(kept) < len(own.fields):
            foreign = frozenset(node.get(stored.FOREIGN, ()))
            fields = self._fields_validator(shape, sent, frozenset(kept), foreign)(kept | rest)
        unset = {*node.get(stored.UNSET, ()), *(fields.keys() - kept.keys() - rest.keys())}
        private = self._members(node.get(stored.PRIVATE), shape)
        made = assembled(shape.kind, fields, unset, self._extra(shape, node, sent, data), private)
        if withheld and own.validators:
            check_again(made, shape, {name: fields[name] for name in kept | rest})
        return made

    def _members(self, written: Any, shape: Shape) -> dict[str, Any]:
        members = {}
        for name, node in written.items() if isinstance(written, dict) else ():
            with suppress(_Unknown):
                members[name] = self._value(node, shape.blueprint)
        return members

    def _extra(self, shape: Shape, node: _Node, sent: ClassInfo, data: Any) -> Any:
        behaviour = shape.config.get("extra_fields_behavior")
        taken = {key for name in shape.fields for key in shape.keys_of(name)}
        taken |= {slot.key for name, slot in sent.fields.items() if name in shape.fields}  # type: ignore[misc]
        if behaviour == "forbid":
            for name, slot in sent.fields.items():
                if slot.key not in taken and _under(slot, data) is not _ABSENT and slot.key:
                    raise ValueError(f"{shape.kind.__name__} forbids the field {name!r}")
        if behaviour != "allow" or not issubclass(shape.kind, BaseModel):
            return None
        computed = shape.kind.model_computed_fields
        taken |= {field.alias or name for name, field in computed.items()}
        found = data if isinstance(data, dict) and not sent.reshaped else {}
        left = {key: value for key, value in found.items() if key not in taken}
        return left | self._members(node.get(stored.EXTRA), shape)

    def _validated(self, shape: Shape, sent: ClassInfo, data: Any, kept: dict[str, Any]) -> Any:
        """Let a class with validators of its own read the JSON, and undo what ran twice."""
        if data is _ABSENT:
            raise _Unknown
        if isinstance(data, dict):
            names = {
                slot.key: name
                for name, slot in sent.fields.items()
                if name in shape.fields and data.keys().isdisjoint(shape.keys_of(name))
            }
            data = {names.get(key, key): value for key, value in data.items()}
        made = _plainly(shape.schema, shape.blueprint, data)
        overwrite(made, {n: v for n, v in kept.items() if _differs_from_json(sent.fields[n], v)})
        return made

    def _fields_validator(
        self, shape: Shape, sent: ClassInfo, kept: frozenset[str], foreign: frozenset[str]
    ) -> Callable[..., Any]:
        if (key := (id(shape), id(sent), kept, foreign)) not in self._validators:
            fields = {}
            for name, field in shape.fields.items():
                slot, schema = sent.fields.get(name, Slot()), field["schema"]
                rest: Any = self._for_the_rest(schema, slot, shape.blueprint, name in foreign)
                fields[name] = core_schema.typed_dict_field(
                    core_schema.any_schema() if name in kept else rest,
                    required=schema["type"] != "default",
                )
            config: Any = {**shape.config, "extra_fields_behavior": "ignore"}
            validator = shape.blueprint.validator(
                core_schema.typed_dict_schema(fields, config=config), config
            )
            self._validators[key] = partial(validator.validate_python, strict=False, by_name=True)
        return self._validators[key]

    def _for_the_rest(
        self, whole: Schema, sent: Slot, within: Blueprint, is_foreign: bool
    ) -> Schema:
        """Adapt a schema to validate JSON, but for what the writer has validated already."""

        def adapted(schema: Schema, path: tuple[int, ...]) -> Any:
            if id(resolved := within.resolved(schema)) in path:
                return schema
            schema, inner = resolved, partial(adapted, path=(*path, id(resolved)))
            if within.class_of(schema):
                return core_schema.no_info_plain_validator_function(
                    partial(self._one_of, schema, within)
                )
            has_run = validator_name(schema) in sent.validators and "schema" in schema
            changed: Any = with_children({k: v for k, v in schema.items() if k != "ref"}, inner)
            if has_run and not (is_foreign and makes_its_class(schema)):
                return _only_for_masks(changed, within)
            if schema["type"] not in ("union", "tagged-union") or not within.classes_among(schema):
                return changed
            return core_schema.no_info_wrap_validator_function(
                lambda data, others: (
                    self._one_of(schema, within, data) if isinstance(data, dict) else others(data)
                ),
                changed,
            )

        made: Schema = adapted(whole, ())
        return made

    def _one_of(self, schema: Schema, within: Blueprint, data: Any) -> Any:
        """Read one object's JSON as the class that stands for its own, among a schema's."""
        if (node := self._node_at.get(id(data))) is None or (sent := self._info(node)) is None:
            return _plainly(schema, within, data)
        kinds, name = within.classes_among(schema), sent.lineage[0]
        if relatives := matching.relatives(sent, kinds, within):
            return self._nearest(relatives, node, sent)
        shapes = [within.shape_of(kind) for kind in kinds]
        shapes = [s for s in shapes if not matching.is_another(s, sent, self._snapshot.declared)]
        fits, problem = [], ValueError(f"it is a {name}")
        for shape in shapes:
            try:
                fits.append((matching.likeness(shape, sent), self._object(shape, node, sent)))
            except ValueError as error:
                problem = error
        best = [made for rank, made in fits if rank == max(rank for rank, _ in fits)]
        if len(best) > 1:
            names = " and ".join(type(made).__name__ for made in best)
            raise Misfit(f"it is a {name}, which fits {names} alike. Name one of them {name}.")
        if best:
            return best[0]
        for other in within.choices(schema):
            if not within.class_of(other):
                with suppress(ValidationError):
                    return _plainly(other, within, data)
        raise problem


def _plainly(schema: Schema, within: Blueprint, data: Any) -> Any:
    return within.validator(schema).validate_json(to_json(data), by_name=True)


def _only_for_masks(validator: Schema, within: Blueprint) -> Any:
    """Leave out a validator that has run, unless it has a secret's mask to refuse."""

    def validate(data: Any, without_it: Callable[[Any], Any]) -> Any:
        if MASK not in to_json(data):
            return without_it(data)
        return within.validator(validator).validate_python(data, strict=False, by_name=True)

    return core_schema.no_info_wrap_validator_function(validate, validator["schema"])


def _differs_from_json(slot: Slot, value: Any) -> bool:
    return bool(slot.validators or slot.reshaped or type(value) in SECRETS.values())


def _items(value: Any) -> list[Any]:
    return [*value.values()] if isinstance(value, dict) else value if type(value) is list else []


def _under(slot: Slot, data: Any) -> Any:
    if slot.key is None:
        return data
    return data.get(slot.key, _ABSENT) if isinstance(data, dict) else _ABSENT


def _json_for(name: str, shape: Shape, sent: ClassInfo, data: Any) -> Any:
    keys = [Slot(key=key) for key in shape.keys_of(name)]
    slots = [sent.fields[name], *keys] if name in sent.fields else keys
    return next((found for slot in slots if (found := _under(slot, data)) is not _ABSENT), _ABSENT)


def _untagged(tag: Any, keys: Any, content: Any, within: Blueprint) -> Any:
    if tag in leaves():
        return leaves()[tag].read(content)
    if tag in COLLECTIONS:
        return COLLECTIONS[tag](content)
    if tag in SECRETS:
        return SECRETS[tag](*content)
    if tag == stored.DICT or tag in MAPPINGS:
        return MAPPINGS.get(tag, dict)(dict(zip(keys, content, strict=True)))
    if tag == stored.NAMED_TUPLE:
        kinds = [k for k in within.others if k.__name__ == keys and issubclass(k, tuple)]
        return kinds[0](*content) if len(kinds) == 1 else tuple(content)
    if tag == stored.ENUM:
        name, value = content
        enums = [k for k in within.others if k.__name__ == name and issubclass(k, Enum)]
        if len(enums) == 1:
            return enums[0](value)
    raise _Unknown
