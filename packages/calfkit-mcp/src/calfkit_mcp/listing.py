"""Reads a server's list of tools, so that an odd one costs none of the others."""

from typing import Any

import mcp
from mcp.client import MCPMessage, SendNext
from mcp.types import Tool

from calfkit_core.logs import get_logger
from calfkit_core.values import json_text, json_value
from calfkit_mcp.schemas import repaired

logger = get_logger("mcp")

MAX_PAGES = 1000
MAX_TOOL_CHARS = 200_000
"""All of a toolbox's tools share one heartbeat, and one model's context."""


class Listing:
    """The SDK refuses a whole page over one tool, so `repair` is its middleware."""

    def __init__(self, toolbox: str) -> None:
        self._toolbox = toolbox
        self._known: dict[str, dict[str, Any] | None] = {}
        """By what the server wrote, so that each tool is repaired, or warned of, only once."""
        self._met: set[str] = set()

    async def read(self, client: mcp.Client) -> list[Tool]:
        tools = await _every_page(client)
        self._known = {text: tool for text, tool in self._known.items() if text in self._met}
        self._met = set()
        return tools

    async def repair(self, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
        result = await send(message)
        if message.method != "tools/list" or not isinstance(result.get("tools"), list):
            return result
        return result | {"tools": list(filter(None, map(self._repaired, result["tools"])))}

    def _repaired(self, written: Any) -> dict[str, Any] | None:
        self._met.add(text := json_text(written))
        if text not in self._known:
            try:
                if len(text) > MAX_TOOL_CHARS:
                    raise ValueError(f"is over the limit of {MAX_TOOL_CHARS} characters")
                self._known[text] = _well_formed(written)
            except ValueError as problem:
                self._known[text] = None
                name = _field(written, "name", str)
                logger.warning("%r leaves out %.80r, which %s.", self._toolbox, name, problem)
        return self._known[text]


def _well_formed(tool: Any) -> dict[str, Any]:
    """Keep only what a toolbox goes by, so that a flaw in anything else does no harm."""
    if not _field(tool, "name", str):
        raise ValueError("has no name")
    try:
        schema = json_value(tool.get("inputSchema"))
    except ValueError:
        raise ValueError("has a schema that is nested too deeply") from None
    hints = _field(tool, "annotations", dict)
    kept = {
        "name": tool["name"],
        "description": _field(tool, "description", str) or _field(tool, "title", str),
        "inputSchema": repaired(schema),
        "annotations": {
            hint: value
            for hint in ("idempotentHint", "readOnlyHint")
            if (value := _field(hints, hint, bool)) is not None
        },
        "_meta": _field(tool, "_meta", dict),
    }
    if _field(tool.get("execution"), "taskSupport", str) == "required":
        raise ValueError("runs only as an MCP task")
    return {key: value for key, value in kept.items() if value}


def _field(holder: Any, name: str, kind: type) -> Any:
    value = holder.get(name) if isinstance(holder, dict) else None
    return value if isinstance(value, kind) else None


async def _every_page(client: mcp.Client) -> list[Tool]:
    tools: list[Tool] = []
    cursors: set[str] = set()
    cursor = None
    for _ in range(MAX_PAGES):
        # An empty cursor is one like any other, but some servers write it for "no more". They
        # then refuse it, or start again.
        try:
            page = await client.list_tools(cursor=cursor)
        except mcp.MCPError as error:
            if cursor == "" and not isinstance(error, mcp.ConnectionClosedError):
                return tools
            raise
        if cursor == "" and page.tools and page.tools == tools[: len(page.tools)]:
            return tools
        tools += page.tools
        if (cursor := page.next_cursor) is None or (cursor == "" and cursor in cursors):
            return tools
        if cursor in cursors:
            raise ValueError("Its list of tools never ends: a page's cursor came twice")
        cursors.add(cursor)
    raise ValueError(f"Its list of tools is over the limit of {MAX_PAGES} pages")
