"""A server's tools, as every model provider accepts them."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

from mcp.types import Tool

from calfkit_core.formats.rows import ToolBinding
from calfkit_core.logs import get_logger
from calfkit_core.values import json_text

logger = get_logger("mcp")

SEPARATOR = "__"
_LONGEST_NAME = 64
_DIGEST_CHARS = 8
_KEPT_OF_A_TOOLBOX_NAME = 20
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")
_COMBINATORS = ("allOf", "anyOf", "oneOf")


def bindings_of(toolbox: str, topic: str, tools: Iterable[Tool]) -> list[ToolBinding]:
    bindings: dict[str, ToolBinding] = {}
    for tool in tools:
        name = _name_for_models(toolbox, tool.name)
        if tool.execution and tool.execution.task_support == "required":
            logger.warning("%r leaves out %r, which runs only as an MCP task.", toolbox, tool.name)
        elif name in bindings:
            logger.warning("%r leaves out %r, whose name is taken.", toolbox, tool.name)
        else:
            schema, rules = _flattened(tool.input_schema)
            notes = [tool.description or tool.title, rules and f"Its arguments must fit {rules}"]
            bindings[name] = ToolBinding(
                name=name,
                description="\n\n".join(filter(None, notes)) or None,
                parameters_schema=schema,
                topic=topic,
                remote_name=tool.name,
            )
    return list(bindings.values())


def _name_for_models(toolbox: str, tool: str) -> str:
    """It depends on no other tool, so it is the same on every replica and in every history."""
    name = toolbox + SEPARATOR + tool
    if len(name) <= _LONGEST_NAME and not _NOT_IN_A_NAME.search(name):
        return name
    room = _LONGEST_NAME - _DIGEST_CHARS - 1
    ending = SEPARATOR + _NOT_IN_A_NAME.sub("_", tool)
    start = toolbox[: max(room - len(ending), _KEPT_OF_A_TOOLBOX_NAME)]
    return f"{(start + ending)[:room]}_{hashlib.sha256(name.encode()).hexdigest()[:_DIGEST_CHARS]}"


def _flattened(schema: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return a plain object's schema, and as JSON the rules that had to be taken out of it.

    Providers refuse a whole request if one schema has no `properties`, or alternatives at its root.
    """
    rules = {key: schema[key] for key in _COMBINATORS if isinstance(schema.get(key), list)}
    forms: dict[str, dict[str, Any]] = {}
    for branches in rules.values():
        for branch in branches:
            for name, form in _properties(_resolved(branch, schema)).items():
                forms.setdefault(name, {})[json_text(form)] = form
    merged = {
        name: {"anyOf": [*found.values()]} if len(found) > 1 else next(iter(found.values()))
        for name, found in forms.items()
    }
    plain = {key: value for key, value in schema.items() if key not in rules}
    plain |= {"type": "object", "properties": merged | _properties(schema)}
    return plain, json_text(rules) if rules else ""


def _resolved(branch: Any, root: dict[str, Any]) -> Any:
    match branch:
        case {"$ref": str(pointer)} if pointer.startswith("#/"):
            branch = root
            for key in pointer.split("/")[1:]:
                branch = branch.get(key) if isinstance(branch, dict) else None
    return branch


def _properties(schema: Any) -> dict[str, Any]:
    match schema:
        case {"properties": dict(properties)}:
            return properties
    return {}
