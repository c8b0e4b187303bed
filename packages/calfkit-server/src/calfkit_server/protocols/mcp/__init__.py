"""MCP over Streamable HTTP, with each agent as a tool."""
