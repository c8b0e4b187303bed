"""A server's tools, as every model provider accepts them."""

import hashlib
import re
from collections.abc import Iterable

from mcp.types import Tool

from calfkit_core.formats.rows import ToolBinding
from calfkit_core.logs import get_logger
from calfkit_mcp.schemas import flattened

logger = get_logger("mcp")

SEPARATOR = "__"
_LONGEST_NAME = 64
_DIGEST_CHARS = 8
_KEPT_OF_A_TOOLBOX_NAME = 20
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


def bindings_of(toolbox: str, topic: str, tools: Iterable[Tool]) -> list[ToolBinding]:
    bindings: dict[str, ToolBinding] = {}
    for tool in filter(_is_for_models, tools):
        name = _name_for_models(toolbox, tool.name)
        if name in bindings:
            logger.warning("%r leaves out %r, whose name is taken.", toolbox, tool.name)
        else:
            schema, rules = flattened(tool.input_schema)
            notes = [tool.description, rules and f"Its arguments must fit {rules}"]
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


def _is_for_models(tool: Tool) -> bool:
    """An MCP app keeps some tools for its own page."""
    match tool.meta:
        case {"ui": {"visibility": list(audience)}}:
            return "model" in audience
    return True
