"""Host an MCP server's tools as a Calfkit node."""
