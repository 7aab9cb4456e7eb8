"""MCP servers as a shell command, for agents that have only a shell. It runs inside the sandbox."""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import TextContent

USAGE = "usage: list | call SERVER TOOL ['ARGUMENTS AS A JSON OBJECT']"


def connect(server: dict[str, Any], timeout: float) -> Client:
    if server["type"] == "stdio":
        return Client(StdioServerParameters(command=server["command"], args=server["args"], env=dict(os.environ)))
    if server["type"] == "sse":
        return Client(sse_client(server["url"], headers=server["headers"], sse_read_timeout=timeout))
    http = httpx2.AsyncClient(headers=server["headers"], timeout=timeout)
    return Client(streamable_http_client(server["url"], http_client=http))


async def main(servers: dict[str, Any], timeout: float, words: list[str]) -> str | int:
    if words == ["list"]:
        for name, server in servers.items():
            async with connect(server, timeout) as client:
                for tool in (await client.list_tools()).tools:
                    about = {"description": tool.description, "arguments": tool.input_schema}
                    print(json.dumps({"server": name, "tool": tool.name, **about}, ensure_ascii=False))
        return 0
    if len(words) not in (3, 4) or words[0] != "call":
        return USAGE
    if words[1] not in servers:
        return f"there is no server {words[1]!r}, only {', '.join(servers)}"
    try:
        arguments = json.loads(words[3]) if len(words) == 4 else {}
    except ValueError as error:
        return f"the arguments are not JSON: {error}"
    if not isinstance(arguments, dict):
        return USAGE
    async with connect(servers[words[1]], timeout) as client:
        result = await client.call_tool(words[2], arguments, read_timeout_seconds=timeout)
    for block in result.content:
        print(block.text if isinstance(block, TextContent) else f"[{block.type}, which a shell cannot show]")
    return int(result.is_error)


if __name__ == "__main__":
    sys.exit(
        asyncio.run(main(json.loads(Path(sys.argv[1]).read_text())["mcpServers"], float(sys.argv[2]), sys.argv[3:]))
    )
