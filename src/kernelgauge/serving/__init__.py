"""Front ends for other programs: the HTTP server, its client, and the MCP server."""
