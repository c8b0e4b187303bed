"""How a tool's function reads a call's arguments, and how that is shown to a policy."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from decimal import Decimal
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr, ValidationError
from pydantic_ai import Tool
from pydantic_core import to_json

from calfkit_core.content.parts import adapter_for, explain
from calfkit_core.values import json_value
from calfkit_worker.nodes.tool.schema_check import SchemaCheck, resolve

_ABSENT: Any = object()
_COLLECTIONS = (list, tuple, set, frozenset)


class Arguments:
    """Each method raises a `ValueError` that is fit for the model."""

    def __init__(self, tool: Tool[Any]) -> None:
        self._schema = tool.function_schema
        self._aliases = {name: alias for alias, name in self._schema.parameter_names.items()}

    def validate(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return the function's arguments. A field that it would drop, at any depth, is refused."""
        data, validator = to_json(args), self._schema.validator
        try:
            validated = validator.validate_json(data, extra="forbid")
        except ValidationError as strictly:
            try:  # That also forbade what `**kwargs` or `extra="allow"` would have kept.
                validated = validator.validate_json(data)
            except ValidationError as error:
                raise ValueError(explain(error)) from None
            if dropped := next(_dropped(strictly, self._tree(validated)), None):
                raise ValueError(f"{dropped}: Extra inputs are not permitted") from None
        return dict(validated)

    def check(self, args: Mapping[str, Any]) -> None:
        self.validate(args)

    def read(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return what the function would get, as JSON under the names that the model knows."""
        shown: dict[str, Any] = _shown(self._steady(args), args)
        return shown

    def difference(self, args: Mapping[str, Any], permitted: Mapping[str, Any]) -> str | None:
        return difference(self._steady(args), permitted, SchemaCheck(self._schema.json_schema))

    def _steady(self, args: Mapping[str, Any]) -> Any:
        return _common(self._tree(self.validate(args)), self._tree(self.validate(args)), args)

    def _tree(self, validated: dict[str, Any]) -> Any:
        if name := self._schema.single_arg_name:
            return _tree(validated[name])
        return {self._aliases.get(name, name): _tree(value) for name, value in validated.items()}


def difference(got: Any, permitted: Mapping[str, Any], schema: SchemaCheck) -> str | None:
    """Say where what a tool reads in a call is not what was permitted."""
    if found := next(_differences(got, permitted), None):
        with suppress(ValueError):  # A deploy may add a parameter that has a default.
            return next(_differences(got, schema.read(permitted)), None)
    return found


def _differences(got: Any, permitted: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(got, dict) and isinstance(permitted, dict):
        for key in got | permitted:
            yield from _differences(
                got.get(key, _ABSENT), permitted.get(key, _ABSENT), (*path, key)
            )
    elif isinstance(got, list) and isinstance(permitted, list) and len(got) == len(permitted):
        for place, pair in enumerate(zip(got, permitted, strict=True)):
            yield from _differences(*pair, (*path, str(place)))
    elif not _is_spelling_of(permitted, got):
        yield f"{'.'.join(path)} would be {_quoted(got)}, but was permitted as {_quoted(permitted)}"


def _is_spelling_of(written: Any, value: Any) -> bool:
    if written is _ABSENT or value is _ABSENT:
        return value is None or (isinstance(value, (dict, *_COLLECTIONS)) and not value)
    if value is None or type(value) in (bool, int, float, str):
        return written in (value, json_value(value)) and (
            isinstance(written, bool) == isinstance(value, bool)
        )
    with suppress(Exception):
        if written == json_value(value):
            return True
        if isinstance(value, set | frozenset):
            return set(map(to_json, written)) == set(map(to_json, value))
        kind: type = type(value)
        return bool(adapter_for(kind).validate_json(to_json(written)) == value)
    return False


def _quoted(value: Any) -> str:
    return "absent" if value is _ABSENT else to_json(value).decode()[:200]


def _tree(value: Any) -> Any:
    """Take objects apart by hand, since a serialiser may hide, mask or rename a field."""
    if isinstance(value, RootModel):
        return _tree(value.root)
    if isinstance(value, Secret | SecretStr | SecretBytes):
        return _tree(value.get_secret_value())  # The model wrote it, so the history has it.
    if isinstance(value, BaseModel):
        items = dict(value)
    elif is_dataclass(value) and not isinstance(value, type):
        items = {f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)}
    elif isinstance(value, Mapping):
        return {next(iter(json_value({key: None}))): _tree(item) for key, item in value.items()}
    else:
        return list(map(_tree, value)) if isinstance(value, list | tuple) else value
    kind: type = type(value)
    names = _schema_names(kind)
    return {names.get(name, name): _tree(item) for name, item in items.items()}


@lru_cache(maxsize=256)
def _schema_names(kind: type) -> dict[str, str]:
    schemas = [adapter_for(kind).json_schema(by_alias=by_alias) for by_alias in (False, True)]
    names, aliases = ((resolve(s.get("$ref"), s) or s).get("properties", {}) for s in schemas)
    return dict(zip(names, aliases, strict=False))


def _common(one: Any, other: Any, written: Any) -> Any:
    """What differs between two readings, as a new id does, or is no JSON, stays as written."""
    if isinstance(one, dict) and isinstance(other, dict):
        found = {k: _common(v, other.get(k, _ABSENT), _at(written, k)) for k, v in one.items()}
        return {key: value for key, value in found.items() if value is not _ABSENT}
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        items = [_common(item, other[n], _at(written, n)) for n, item in enumerate(one)]
        return written if any(item is _ABSENT for item in items) else items
    with suppress(ValueError):
        if not isinstance(one, Iterator) and json_value(one) == json_value(other):
            return one
    return written


def _shown(value: Any, written: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shown(item, _at(written, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_shown(item, _at(written, place)) for place, item in enumerate(value)]
    if isinstance(value, Decimal) and type(written) in (int, float):
        # As text, an amount could not be compared with a limit.
        return written if Decimal(str(written)) == value else str(value)
    plain = json_value(value)
    return sorted(plain, key=to_json) if isinstance(value, set | frozenset) else plain


def _at(value: Any, key: str | int) -> Any:
    if isinstance(value, list) and isinstance(key, int) and key < len(value):
        return value[key]
    return value.get(key, _ABSENT) if isinstance(value, dict) else _ABSENT


def _dropped(error: ValidationError, kept: Any) -> Iterator[str]:
    for problem in error.errors():
        if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
            *steps, name = problem["loc"]
            holder, path = kept, []
            for step in steps:  # Some name a union's member, and lead nowhere.
                if (found := _at(holder, step)) is not _ABSENT:
                    holder = found
                    path.append(step)
            if _at(holder, name) is _ABSENT:
                yield ".".join(map(str, [*path, name]))
