"""Turns the schemas that servers write into ones that providers accept."""

import re
from functools import lru_cache
from typing import Any

from pydantic_core import from_json

from calfkit_core.values import json_text, json_value
from calfkit_worker.nodes.tool.schema_check import flaw_in, resolve

Schema = dict[str, Any]

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_ROOT = (*_COMBINATORS, "not", "enum", "const")
_SCHEMAS_IN_A_LIST = (*_COMBINATORS, "prefixItems")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_ONE_SCHEMA = (
    *("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
# These would have the rest read as another draft, or a `$ref` lead elsewhere.
_IDENTITY = ("$schema", "$id")
_TYPES_BY_OTHER_NAMES = {
    "text": "string",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def repaired(schema: Any) -> Schema:
    """Return valid JSON Schema 2020-12. A rule that cannot be read is left to the server.

    Raises `ValueError` if the arguments are not an object.
    """
    valid = _repaired(schema)
    _drop_broken_references(valid)
    valid = _written_out(valid, valid)
    if not isinstance(schema, dict | None) or "object" not in valid.get("type", "object"):
        raise ValueError("takes arguments that are not an object")
    return valid | {"type": "object"}


def flattened(schema: Schema) -> tuple[Schema, str]:
    """Return a plain object's schema, and as JSON the rules that had to be taken out of it.

    Providers refuse a whole request if one schema has no `properties`, or alternatives at its root.
    """
    rules = {key: schema[key] for key in _NOT_AT_THE_ROOT if key in schema}
    forms: dict[str, Schema] = {}
    for branch in _branches(schema):
        for name, form in branch.get("properties", {}).items():
            forms.setdefault(name, {})[json_text(form)] = form
    merged = {
        name: {"anyOf": [*found.values()]} if len(found) > 1 else next(iter(found.values()))
        for name, found in forms.items()
    }
    plain = {key: value for key, value in schema.items() if key not in rules}
    plain["properties"] = merged | schema.get("properties", {})
    plain = json_value(plain)
    _drop_broken_references(plain)  # One may have led into a rule.
    return plain, json_text(rules) if rules else ""


def _branches(root: Schema) -> list[Schema]:
    found = [root]
    for schema in found:
        for written in (branch for key in _COMBINATORS for branch in schema.get(key, ())):
            if written and (branch := _written_out(written, root)) not in found:
                found.append(branch)
    return found[1:]


def _written_out(schema: Schema, root: Schema) -> Schema:
    """Put what a schema's own `$ref` leads to in its place."""
    whole, followed = dict(schema), set()
    while (pointer := whole.pop("$ref", None)) and pointer not in followed:
        followed.add(pointer)
        whole = resolve(pointer, root) | whole
    return whole


def _repaired(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        return _repaired({"type": schema}) if isinstance(schema, str) else {}
    valid: Schema = {}
    for key, value in _in_this_draft(schema).items():
        if key in _SCHEMAS_BY_NAME:
            if isinstance(value, dict):
                valid[key] = {name: _member(form) for name, form in value.items()}
        elif key in _SCHEMAS_IN_A_LIST:
            if isinstance(value, list) and value:
                valid[key] = list(map(_member, value))
        elif key in _ONE_SCHEMA:
            valid[key] = _member(value)
        elif key not in _IDENTITY and _is_valid(key, value):
            valid[key] = value
    if "array" in valid.get("type", ()):
        valid.setdefault("items", {})  # JSON Schema does not ask for it, but OpenAI does.
    return valid


def _member(schema: Any) -> Schema | bool:
    return False if schema is False else _repaired(schema)


def _in_this_draft(schema: Schema) -> Schema:
    """Rewrite what earlier drafts, OpenAPI and programming languages have other words for."""
    new = dict(schema)
    if isinstance(schema.get("items"), list):
        new["prefixItems"], new["items"] = schema["items"], new.pop("additionalItems", {})
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if schema.get(exclusive) is True:
            new[exclusive] = new.pop(bound, None)
    if "type" in schema:
        written = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        written = [*written, *["null"] * (schema.get("nullable") is True)]
        names = (str(name).lower() for name in written)
        types = list(dict.fromkeys(_TYPES_BY_OTHER_NAMES.get(name, name) for name in names))
        new["type"] = types[0] if len(types) == 1 else types
    listed, properties = schema.get("required"), schema.get("properties")
    required = [n for n in listed if isinstance(n, str)] if isinstance(listed, list) else []
    for name, form in properties.items() if isinstance(properties, dict) else ():
        if isinstance(form, dict) and form.get("required") is True:
            required.append(name)
    return new | {"required": list(dict.fromkeys(required))} if required else new


def _is_valid(key: str, value: Any) -> bool:
    if key in ("description", "title"):
        return isinstance(value, str)
    if key == "pattern":
        try:
            re.compile(value)
        except (re.error, TypeError, OverflowError):
            return False
    return _is_schema(json_text({key: value}))


@lru_cache(maxsize=1024)
def _is_schema(text: str) -> bool:
    """The check is slow, and holds up the event loop, but a server's keywords mostly repeat."""
    return flaw_in(from_json(text)) is None


def _drop_broken_references(root: Schema) -> None:
    """A `$ref` stays if it leads to one of the schemas that were repaired."""
    schemas = [root]
    for schema in schemas:
        members = [schema.get(key) for key in _ONE_SCHEMA]
        members += [member for key in _SCHEMAS_IN_A_LIST for member in schema.get(key, ())]
        members += [member for key in _SCHEMAS_BY_NAME for member in schema.get(key, {}).values()]
        schemas += [member for member in members if isinstance(member, dict)]
    known = set(map(id, schemas))
    for schema in schemas:
        if id(resolve(schema.get("$ref"), root)) not in known:
            schema.pop("$ref", None)
