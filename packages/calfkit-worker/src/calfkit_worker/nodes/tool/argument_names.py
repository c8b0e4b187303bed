"""Other names, for the model alone, for arguments whose own a provider would refuse."""

import re
from collections.abc import Mapping
from typing import Any

from calfkit_worker.nodes.tool.schema_check import keys_in

# Anthropic refuses a whole request over one other name. It checks only a schema's top level.
_LONGEST = 64
_REFUSED = re.compile(r"[^A-Za-z0-9_.-]+")
_ROOM_FOR_A_NUMBER = 8


class ArgumentNames:
    """Every provider gets the same `schema`, since a gateway or a fallback may hide which it is."""

    def __init__(self, schema: dict[str, Any]) -> None:
        properties = schema.get("properties", {})
        self._own: dict[str, str] = {}
        for name in sorted(properties):
            if _REFUSED.search(name) or not 0 < len(name) <= _LONGEST:
                self._own[_free_name(name, {*properties, *self._own})] = name
        self.schema = self._renamed(schema) if self._own else schema

    def restore(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Give the arguments that a model wrote the names that the tool knows."""
        return {self._own.get(name, name): value for name, value in args.items()}

    def _renamed(self, schema: dict[str, Any]) -> dict[str, Any]:
        shown = {own: name for name, own in self._own.items()}
        properties = {
            shown.get(name, name): _with_note(form, name) if name in shown else form
            for name, form in schema["properties"].items()
        }
        required = [shown.get(name, name) for name in schema.get("required", ())]
        renamed = schema | {"properties": properties, "required": required}
        return {key: _redirected(value, shown) for key, value in renamed.items()}


def _redirected(value: Any, shown: dict[str, str]) -> Any:
    """Have each `$ref` to a renamed argument follow it."""
    if isinstance(value, list):
        return [_redirected(item, shown) for item in value]
    if not isinstance(value, dict):
        return value
    new = {key: _redirected(item, shown) for key, item in value.items()}
    match keys_in(value.get("$ref")):
        case ["properties", name, *_] if name in shown:
            new["$ref"] = "/".join(["#/properties", shown[name], *value["$ref"].split("/")[3:]])
    return new


def _free_name(name: str, taken: set[str]) -> str:
    stem = _REFUSED.sub("_", name).strip("_")[: _LONGEST - _ROOM_FOR_A_NUMBER] or "argument"
    numbered = (f"{stem}_{number}" for number in range(2, len(taken) + 2))
    return next(free for free in (stem, *numbered) if free not in taken)


def _with_note(form: Any, name: str) -> dict[str, Any]:
    given = form if isinstance(form, dict) else {}
    return {**given, "description": f"Stands for {name!r}. {given.get('description', '')}".strip()}
