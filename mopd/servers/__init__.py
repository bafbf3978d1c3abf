"""Clients of the user's MCP and OpenEnv servers. The makers' libraries are imported only in worker processes."""
