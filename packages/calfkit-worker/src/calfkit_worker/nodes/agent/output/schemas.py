"""The JSON Schema of an answer that may take several forms."""

from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

from calfkit_worker.nodes.agent.output.forms import Form

_DEFS = "#/$defs/"


def one_of(forms: Mapping[str, Form]) -> dict[str, Any]:
    """Ask for `{"result": {"kind": ..., "data": ...}}`, as pydantic-ai does."""
    definitions: dict[str, Any] = {}
    choices: list[dict[str, Any]] = []
    for kind, form in forms.items():
        own = form.schema.get("$defs", {})
        clashes = any(definitions.get(name, each) != each for name, each in own.items())
        prefix = f"{len(choices)}_" if clashes else ""
        data = _with_references_prefixed(form.schema, prefix)
        definitions |= {prefix + name: each for name, each in data.pop("$defs", {}).items()}
        choice = _object(kind={"type": "string", "const": kind}, data=data)
        choices.append(choice | ({"description": form.description} if form.description else {}))
    return _object(result={"anyOf": choices}) | ({"$defs": definitions} if definitions else {})


def twins_in(schema: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Name the classes of a union inside the schema that a model has no way to choose between."""
    definitions = schema.get("$defs", {})
    for union in (part["anyOf"] for part in _parts(schema) if isinstance(part.get("anyOf"), list)):
        names = [member.get("$ref", "").removeprefix(_DEFS) for member in union]
        fields = {name: definitions.get(name, {}).get("properties") for name in names}
        for a, b in combinations(fields, 2):
            if fields[a] == fields[b] is not None:
                yield a, b


def _object(**properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
    if isinstance(schema, dict | list):
        for inner in schema.values() if isinstance(schema, dict) else schema:
            yield from _parts(inner)


def _with_references_prefixed(schema: Any, prefix: str) -> Any:
    match schema:
        case dict():
            return {key: _with_references_prefixed(v, prefix) for key, v in schema.items()}
        case list():
            return [_with_references_prefixed(item, prefix) for item in schema]
        case str() if schema.startswith(_DEFS):
            return _DEFS + prefix + schema.removeprefix(_DEFS)
    return schema
