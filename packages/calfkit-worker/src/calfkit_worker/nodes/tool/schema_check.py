"""What a JSON Schema alone says of a call's arguments."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator, exceptions, validators
from referencing import Registry

_OPEN_ENDED = ("additionalProperties", "patternProperties", "unevaluatedProperties")
_MOST_SCHEMAS_OF_A_VALUE = 100
_SCHEMAS = Draft202012Validator(Draft202012Validator.META_SCHEMA)


class SchemaCheck:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._schema = schema

    def check(self, args: Mapping[str, Any]) -> None:
        """Raise a `ValueError` that is fit for the model."""
        try:
            error = _first_error(self._validator(), args)
        except Exception:
            return  # The schema is at fault, not the model. The tool still checks for itself.
        if error:
            raise ValueError(error)

    def read(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in the defaults. Raise a `ValueError` if the tool may read the call otherwise."""
        try:
            error = _first_error(self._validator(), args)
            filled: dict[str, Any] = self._filled(args, [self._schema], ())
        except _UndeclaredError:
            raise
        except Exception:
            error = "the tool's schema is faulty, so nobody can tell how it would read them"
        if error:
            raise ValueError(error)
        return filled

    def _validator(self) -> Any:
        kind = validators.validator_for(self._schema, Draft202012Validator)
        return kind(self._schema, registry=Registry())  # So a `$ref` to a URL is never fetched.

    def _filled(self, value: Any, given: list[Any], path: tuple[str, ...]) -> Any:
        if not isinstance(value, dict | list):
            return value
        schemas = list(self._applying(value, given))
        if isinstance(value, list):
            return [
                self._filled(item, [_item_schema(s, place) for s in schemas], (*path, str(place)))
                for place, item in enumerate(value)
            ]
        declared: dict[str, list[Any]] = {}
        for schema in schemas:
            for name, form in schema.get("properties", {}).items():
                declared.setdefault(name, []).append(form)
        is_open = any(
            schema.get(key, False) is not False for schema in schemas for key in _OPEN_ENDED
        )
        if (unknown := value.keys() - declared.keys()) and (declared or not path) and not is_open:
            raise _UndeclaredError(f"{'.'.join([*path, min(unknown)])}: the tool has no such field")
        others = [schema.get("additionalProperties") for schema in schemas]
        filled = {
            name: self._filled(item, declared.get(name, others), (*path, name))
            for name, item in value.items()
        }
        for name in (name for name in declared if name not in value):
            defaults = [
                s["default"] for s in self._applying(None, declared[name]) if "default" in s
            ]
            # Where branches disagree, the schema does not say which the tool will take.
            if defaults and all(default == defaults[0] for default in defaults):
                filled[name] = defaults[0]
        return filled

    def _applying(self, value: Any, given: list[Any]) -> Iterator[dict[str, Any]]:
        """List the schemas that describe a value, through references and the branches it fits."""
        pending = list(given)
        for _ in range(_MOST_SCHEMAS_OF_A_VALUE):
            if not pending:
                return
            if isinstance(schema := pending.pop(0), dict):
                yield schema
                pending += [resolve(schema.get("$ref"), self._schema), *schema.get("allOf", ())]
                branches = (*schema.get("anyOf", ()), *schema.get("oneOf", ()))
                if value is not None:
                    pending += [b for b in branches if self._fits(value, b)]
        raise RecursionError

    def _fits(self, value: Any, schema: Any) -> bool:
        return bool(self._validator().evolve(schema=schema).is_valid(value))


class _UndeclaredError(ValueError):
    """The tool would ignore a field that a policy might go by."""


def flaw_in(schema: Any) -> str | None:
    """Say why this is no JSON Schema of the draft that providers go by."""
    return _first_error(_SCHEMAS, schema)


def _first_error(validator: Any, value: Any) -> str | None:
    error = exceptions.best_match(validator.iter_errors(value))
    return error and ": ".join(filter(None, [".".join(map(str, error.path)), error.message]))


def resolve(pointer: Any, root: dict[str, Any]) -> Any:
    """Follow a `$ref` within its own schema. Anything else gives `None`."""
    if (keys := keys_in(pointer)) is None:
        return None
    found: Any = root
    for key in keys:
        if isinstance(found, list):
            found = {str(place): item for place, item in enumerate(found)}
        found = found.get(key) if isinstance(found, dict) else None
    return found


def keys_in(pointer: Any) -> list[str] | None:
    """Return the path of a `$ref` that stays within its own schema."""
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return None
    return [unquote(key).replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:]]


def _item_schema(schema: dict[str, Any], place: int) -> Any:
    items = schema.get("items")
    fixed = items if isinstance(items, list) else schema.get("prefixItems", ())
    return fixed[place] if place < len(fixed) else items
