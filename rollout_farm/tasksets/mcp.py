"""Serves toolboxes over MCP. The attempts of one worker share a server, and each has a secret path of its own."""

import asyncio
import contextvars
import importlib
import json
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from rollout_farm.tasksets.tools import Toolbox
from rollout_farm.trace.messages import Image, Message, Part, Text, ToolCall

_MOST_CALLS = 32
"""The most tool calls that one attempt may have under way."""


@dataclass(slots=True)
class _Lease:
    toolbox: Toolbox
    group: asyncio.TaskGroup
    calls: set[asyncio.Task[Message]] = field(default_factory=set)
    context: contextvars.Context = field(default_factory=contextvars.copy_context)


@asynccontextmanager
async def serve_tools(toolbox: Toolbox) -> AsyncIterator[str]:
    """The URL of `toolbox`, over streamable HTTP, until the context ends.

    Calls still under way then are cancelled. A failure of ours inside a tool ends the context with that exception.
    """
    for module in ("mcp.server.lowlevel", "uvicorn"):
        await asyncio.to_thread(importlib.import_module, module)  # This takes seconds, and other rollouts are running.
    loop, path = asyncio.get_running_loop(), f"/{secrets.token_urlsafe(24)}/mcp"
    server = _servers[loop] = _servers.get(loop) or _Server()
    try:
        async with asyncio.TaskGroup() as group:
            lease = server.leases[path] = _Lease(toolbox, group)
            try:
                yield f"http://127.0.0.1:{server.port}{path}"
            finally:
                del server.leases[path]
                for call in lease.calls:
                    call.cancel()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        if not server.leases and _servers.get(loop) is server:
            del _servers[loop]
            await server.close()


class _Server:
    def __init__(self) -> None:
        import uvicorn
        from mcp.server.lowlevel import Server
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

        self.leases: dict[str, _Lease] = {}
        protocol: Server[Any] = Server("rollout-farm", on_list_tools=self._list, on_call_tool=self._call)
        self._sessions = StreamableHTTPSessionManager(protocol, json_response=True, stateless=True)
        options: dict[str, Any] = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 1}
        self._http = uvicorn.Server(
            uvicorn.Config(self._route, interface="asgi3", lifespan="off", ws="none", **options)
        )
        self._http.capture_signals = nullcontext  # type: ignore[assignment,method-assign]  # They are the worker's.
        listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = listener.getsockname()[1]
        self._serving = asyncio.create_task(self._serve(listener), context=contextvars.Context())

    async def close(self) -> None:
        self._http.should_exit = True
        await asyncio.shield(self._serving)

    async def _serve(self, listener: socket.socket) -> None:
        with listener:
            async with self._sessions.run():
                await self._http.serve([listener])
                for server in self._http.servers:  # Left open if it was told to exit while it started.
                    server.close()

    async def _route(self, scope: Any, receive: Any, send: Any) -> None:
        lease = self.leases.get(scope["path"])
        if lease is not None and scope["method"] == "POST":
            await self._sessions.handle_request({**scope, "lease": lease}, receive, send)
        else:
            # 405 tells a client that there is no stream of notifications to listen to.
            await send({"type": "http.response.start", "status": 405 if lease else 404})
            await send({"type": "http.response.body"})

    async def _list(self, context: Any, _: Any) -> Any:
        from mcp import types

        tools = [
            types.Tool(name=tool.name, description=tool.description, input_schema={"type": "object", **tool.parameters})
            for tool in context.request.scope["lease"].toolbox.tools
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(self, context: Any, params: Any) -> Any:
        lease = self.leases.get(context.request.scope["path"])
        if lease is None:
            return _result(Text("The attempt is over."), failed=True)
        if len(lease.calls) >= _MOST_CALLS:
            return _result(Text(f"Only {_MOST_CALLS} tool calls may run at once."), failed=True)
        call = ToolCall(f"mcp_{secrets.token_hex(8)}", params.name, json.dumps(params.arguments or {}))
        task = lease.group.create_task(lease.toolbox.call(call), context=lease.context.copy())
        lease.calls.add(task)
        task.add_done_callback(lease.calls.discard)
        await asyncio.wait([task])
        if task.cancelled() or task.exception():
            return _result(Text("The attempt is over."), failed=True)
        return _result(*task.result().content)


def _result(*parts: Part, failed: bool = False) -> Any:
    from mcp import types

    content: list[types.ContentBlock] = []
    for part in parts:
        if isinstance(part, Image) and part.url.startswith("data:"):
            header, _, data = part.url.removeprefix("data:").partition(",")
            content.append(types.ImageContent(data=data, mime_type=header.partition(";")[0]))
        elif isinstance(part, Text | Image):
            content.append(types.TextContent(text=part.text if isinstance(part, Text) else part.url))
    return types.CallToolResult(content=content, is_error=failed)


_servers: dict[asyncio.AbstractEventLoop, _Server] = {}
