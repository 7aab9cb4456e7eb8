"""Asks a task's MCP servers whether they live, from where the agent stands. Most agents go on without one that is dead.

Nothing seen inside a sandbox clears an agent that has been there, so a death is `Unexplained`, unless the runtime saw
from outside that the server's host is away. Before the agent's first call, either is a failure with no reward.
"""

import asyncio
import json
import time
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

from rollout_farm.errors import Failure, Unexplained
from rollout_farm.harnesses.base import Assignment
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.tasksets.task import McpServer

SECONDS_TO_START = 120
_SECONDS_TO_LISTEN = 30
_SECONDS_TO_ANSWER = 40
_NOT_SERVED = ("401", "403", "404", "502", "503", "504")
_ID = "rollout-farm-check"
_INITIALIZE = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": _ID, "version": "1"}}

# bash is the one network client that agents' images have in common. It prints the status line that it gets.
# `cat` sends a request in one piece, as bash's own printf does not. `<<<` puts back its last newline.
_SEND_REQUEST = r"""
IFS= read -r -d '' direct; IFS= read -r -d '' proxied
proxy=${http_proxy:-$HTTP_PROXY}; proxy=${proxy##*[/@]}
case ",$no_proxy,localhost,127.0.0.1,::1," in *",$1,"*) proxy=;; esac
if exec 3<>"/dev/tcp/$1/$2"; then
    [ -n "$direct" ] || { echo "HTTP/1.1 200"; exit; }
    cat <<<"${direct%?}" >&3
else
    [ -n "$proxy" ] && exec 3<>"/dev/tcp/${proxy%:*}/${proxy##*:}" || exit
    cat <<<"${proxied%?}" >&3
fi
read -r -n 200 status <&3; echo "$status"
"""
_WITH_BASH = 'command -v bash >/dev/null && exec bash -c "$0" bash "$@"; echo "HTTP/1.1 200"'


async def check_servers(assignment: Assignment, env: dict[str, str], started: bool) -> None:
    """Before the agent has `started`, a server has some time to come up. Afterwards only those at a URL are asked."""
    sandbox = assignment.sandbox
    assert sandbox is not None
    for server in assignment.mcp_servers:
        if server.transport == "stdio":
            if not started and (trouble := await _start(sandbox, server, env, assignment.user)):
                raise Unexplained("harness", f"the task's MCP server {server.name!r} did not start: {trouble}")
            continue
        deadline = time.monotonic() + (0 if started else _SECONDS_TO_LISTEN)
        while True:
            failures = await _failed_connections(sandbox, server)
            if not (trouble := await _ping(sandbox, server, env, assignment.user, started)):
                break
            if time.monotonic() >= deadline:
                kind = Failure if await _failed_connections(sandbox, server) > failures else Unexplained
                when = "after" if started else "before"
                raise kind("harness", f"the task's MCP server {server.name!r} was dead {when} the agent ran: {trouble}")
            await asyncio.sleep(1)


async def _start(sandbox: Sandbox, server: McpServer, env: dict[str, str], user: str | None) -> str:
    """Why a copy of the server does not answer a greeting; empty if it does."""
    hello = json.dumps({"jsonrpc": "2.0", "id": _ID, "method": "initialize", "params": _INITIALIZE}).encode()
    command, output = ["sh", "-c", 'exec "$@" 2>&1', "sh", server.command or "", *server.args], b""
    async with sandbox.spawn(command, env=env, user=user) as process:
        try:
            async with asyncio.timeout(SECONDS_TO_START):
                with suppress(OSError):  # It may have ended already.
                    await process.write(hello + b"\n")
                while chunk := await process.read():
                    output = output[-(1 << 16) :] + chunk
                    # An error is an answer too: the agent may speak another version of the protocol.
                    if f'"{_ID}"'.encode() in output and (b'"result"' in output or b'"error"' in output):
                        return ""
                ending = f"it exited with status {await process.wait()}"
        except TimeoutError:
            ending = f"it gave no answer in {SECONDS_TO_START} s"
    return f"{ending}. {output[-500:].decode(errors='replace').strip()}"


async def _ping(sandbox: Sandbox, server: McpServer, env: dict[str, str], user: str | None, started: bool) -> str:
    """Why the server counts as dead; empty if it does not. Behind TLS, a connection is all that can be asked for."""
    url = urlsplit(server.url or "")
    port = _port(url)
    if url.scheme == "https":
        direct, proxied = "", f"CONNECT {url.hostname}:{port} HTTP/1.1\r\nHost: {url.hostname}:{port}\r\n\r\n"
    else:
        # A ping, as some servers have room for only one session.
        ping = json.dumps({"jsonrpc": "2.0", "id": _ID, "method": "ping"}) + "\n"
        method, body = ("GET", "") if server.transport == "sse" else ("POST", ping)
        headers = {"Host": url.netloc, "Accept": "application/json, text/event-stream", "Connection": "close"}
        headers |= {"Content-Type": "application/json", "Content-Length": str(len(body)), **server.headers}
        rest = " HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items()) + f"\r\n{body}"
        path = (url.path or "/") + (f"?{url.query}" if url.query else "")
        direct, proxied = f"{method} {path}{rest}", f"{method} http://{url.netloc}{path}{rest}"
    command = ["sh", "-c", _WITH_BASH, _SEND_REQUEST, url.hostname or "", str(port)]
    stdin = f"{direct}\0{proxied}\0".encode()
    result = await sandbox.exec(command, env=env, user=user, stdin=stdin, timeout=_SECONDS_TO_ANSWER)
    if result.timed_out:
        # One that serves a client at a time may still be held by what the agent left running.
        return "" if started else f"it gave no answer in {_SECONDS_TO_ANSWER} s"
    match result.stdout.split():
        case [_, status, *_]:
            return f"it answered {status}" if status in _NOT_SERVED else ""
    return result.stderr.strip()[-200:] or "it closed the connection"


def _port(url: SplitResult) -> int:
    return url.port or (443 if url.scheme == "https" else 80)


async def _failed_connections(sandbox: Sandbox, server: McpServer) -> int:
    url = urlsplit(server.url or "")
    seen = (await sandbox.evidence()).downloads.get(f"{url.hostname}:{_port(url)}")
    return seen.failures if seen else 0
