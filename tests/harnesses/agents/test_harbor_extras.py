"""A Harbor task's MCP servers and skills reach real agents, under no network."""

import pytest

from tests.fixtures.agents import in_turn, tool_call
from tests.harnesses.agents.chores import only, play
from tests.tasksets.harbor.folders import write_task

# The image has no MCP library, so this speaks the little of the protocol that it needs.
SERVER = """
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Vault(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(405)

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        result = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "vault", "version": "1"},
            },
            "tools/list": {"tools": [{"name": "open", "description": "Open it.", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": "opened for " + self.headers.get("x-pass", "")}]},
        }.get(asked["method"])
        answer = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
        body = json.dumps({"jsonrpc": "2.0", "id": asked["id"], **answer}).encode() if "id" in asked else b""
        self.send_response(200 if body else 202)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

ThreadingHTTPServer(("", 8123), Vault).serve_forever()
"""
COMPOSE = """
services:
  main: {depends_on: {vault: {condition: service_healthy}}}
  vault:
    build: .
    command: [python3, /server.py]
    healthcheck: {test: [CMD, curl, -s, "http://localhost:8123"], interval: 1s, retries: 60}
"""
TASK = """
[environment]
network_mode = "no-network"
skills_dir = "/skills"
mcp_servers = [{ name = "vault", transport = "http", url = "http://vault:8123/mcp", headers.x-pass = "a ${PASS}" }]
"""


@pytest.mark.heavy
@only("codex", "claude-code")
async def test_it_calls_a_sidecars_mcp_server_and_is_shown_the_images_skills(
    agent, rig, base_image, tmp_path, monkeypatch
):
    monkeypatch.setenv("PASS", "friend")
    files = {
        "environment/Dockerfile": f"FROM {base_image}\nCOPY server.py /\nCOPY skills /skills\nWORKDIR /app\n",
        "environment/docker-compose.yaml": COMPOSE,
        "environment/server.py": SERVER,
        "environment/skills/knots/SKILL.md": "---\nname: knots\ndescription: How to tie a bowline.\n---\nSlowly.\n",
    }
    write_task(tmp_path / "task", TASK, files=files)
    run = await rig(
        script=in_turn(tool_call("mcp__vault__open"), *agent.ending),
        tasksets=[{"id": "harbor", "path": "task", "host_env": ["PASS"]}],
        harnesses=[{"id": agent.id}],
        runtime={"id": "docker"},
    )
    _, trace = await play(run)
    assert len(trace.leaves) == 1
    assert "knots" in run.engine.requests[0].text
    assert "opened for a friend" in run.engine.requests[-1].text
