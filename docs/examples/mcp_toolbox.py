"""An agent that uses the tools of an MCP server. It needs no key and no broker.

    python docs/examples/mcp_toolbox.py

The toolbox runs this same file with `--serve` as its server.
"""

import asyncio
import sys

from mcp.server.mcpserver import MCPServer

from calfkit import Agent, Toolbox, Toolboxes
from calfkit.mcp import MCPToolboxNode, StdioServerParameters
from calfkit.testing import MemoryMesh, ScriptedModel, tool_call

STOCK = {"kettle": 12, "toaster": 0}


def count(product: str) -> int:
    """Count how many of a product are in stock."""
    return STOCK.get(product, 0)


def write_off(product: str) -> None:
    """Remove a product's whole stock."""
    STOCK[product] = 0


def serve() -> None:
    server = MCPServer("warehouse")
    server.add_tool(count)
    server.add_tool(write_off)
    server.run()


async def main() -> None:
    warehouse = MCPToolboxNode(
        "warehouse", StdioServerParameters(command=sys.executable, args=[__file__, "--serve"])
    )
    # For a real model, use a name such as model_client="openai:gpt-6.1-sol".
    model = ScriptedModel(
        [
            tool_call("warehouse__count", product="kettle"),
            lambda request: f"We have {request.messages[-1].content} kettles.",
        ]
    )
    clerk = Agent(
        "clerk", model_client=model, tools=[Toolboxes(Toolbox("warehouse", include=["count"]))]
    )
    async with MemoryMesh(warehouse, clerk) as client:
        online = await client.mesh.get_tools()
        result = await client.agent("clerk").execute("How many kettles do we have?")
    print("The server has:", ", ".join(tool.name for tool in online["warehouse"].tools))
    print("The model may use:", ", ".join(model.requests[0].tools))
    print(result.output)


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        asyncio.run(main())
