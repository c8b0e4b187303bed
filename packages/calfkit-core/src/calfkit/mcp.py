"""Hosting an MCP server's tools."""

from typing import TYPE_CHECKING

from calfkit_core.optional import lazy_exports

if TYPE_CHECKING:
    from calfkit_mcp.parameters import StdioServerParameters, StreamableHttpParameters
    from calfkit_mcp.toolbox import MCPToolboxNode
    from calfkit_worker.nodes.agent.selectors import MCPToolbox
else:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "calfkit_mcp.parameters": "StdioServerParameters StreamableHttpParameters",
            "calfkit_mcp.toolbox": "MCPToolboxNode",
            "calfkit_worker.nodes.agent.selectors": "MCPToolbox",
        },
    )

__all__ = ["MCPToolbox", "MCPToolboxNode", "StdioServerParameters", "StreamableHttpParameters"]
