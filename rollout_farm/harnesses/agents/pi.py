"""Earendil's Pi, here speaking Chat Completions."""

import json
from typing import Any

from rollout_farm.errors import Failure
from rollout_farm.harnesses.agents.external import AgentInputs, Launch
from rollout_farm.harnesses.agents.mcp_checks import SECONDS_TO_START
from rollout_farm.harnesses.agents.node_agent import NodeAgent
from rollout_farm.harnesses.agents.packaged import Version, merged_config
from rollout_farm.tasksets.task import McpServer

# Pi's own MCP support, which by default goes on without a server that takes more than 10 s to start.
_PATIENT_MCP = f"""
import {{ createMcpExtension }} from "@earendil-works/pi-coding-agent";
export default createMcpExtension({{ startupWaitMs: {1000 * SECONDS_TO_START} }});
"""
# It may summarise after its last reply, and that summary must not be taken for its answer.
_LABEL_SUMMARIES = """
export default (pi) => {
    let call = "main";
    pi.on("session_before_compact", () => { call = "compaction"; });
    for (const end of ["session_compact", "session_compact_failed"]) pi.on(end, () => { call = "main"; });
    pi.on("before_provider_headers", ({ headers }) => { headers["x-rollout-farm-call"] = call; });
};
"""


class Pi(NodeAgent):
    version: Version = "1.11.0"

    lowest = "0.99.1"
    package = "@earendil-works/pi-coding-agent"
    script = "dist/bundle/cli.js"

    def launch(self, inputs: AgentInputs) -> Launch:
        window = inputs.model.context_window
        model = {"id": inputs.model.name, "contextWindow": window, "maxTokens": inputs.model.max_tokens or window}
        provider = {
            "baseUrl": f"{inputs.model.url}/v1",
            "api": "openai-completions",
            "apiKey": _literal(inputs.model.key),
            "models": [merged_config(model, {})],
        }
        settings = {
            "defaultProvider": "farm",
            "defaultModel": inputs.model.name,
            # Its defaults would be all of a small window.
            "compaction": window
            and {"reserveTokens": min(window // 4, 16_384), "keepRecentTokens": min(window // 4, 20_000)},
            "httpIdleTimeoutMs": self.idle_ms,
            "enableInstallTelemetry": False,
        }
        files = {
            "models.json": json.dumps({"providers": {"farm": provider}}),
            "settings.json": json.dumps(merged_config(settings, self.config)),
            "extensions/labels.js": _LABEL_SUMMARIES,
        }
        arguments = ["--print", "--no-session", "--no-prompt-templates"]
        if inputs.mcp_servers:
            servers = {server.name: self._server(server) for server in inputs.mcp_servers}
            files |= {"mcp.json": json.dumps({"mcpServers": servers}), "extensions/mcp.js": _PATIENT_MCP}
        if self.disabled_tools:
            arguments += ["--exclude-tools", ",".join(self.disabled_tools)]
        if inputs.system_prompt:
            files["SYSTEM.md" if self.system_prompt_mode == "replace" else "APPEND_SYSTEM.md"] = inputs.system_prompt
        env = {"PI_CODING_AGENT_DIR": inputs.home, "PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
        return self.launch_script(inputs, arguments, files, env, stdin=inputs.prompt)

    def _server(self, server: McpServer) -> dict[str, Any]:
        if server.transport == "sse":
            problem = f"Pi cannot reach the MCP server {server.name!r} over sse: use streamable-http or stdio"
            raise Failure("harness", problem, retry=False)
        # By default the model would reach them only by writing JavaScript.
        common = {"exposure": "direct", "timeout": self.idle_ms / 1000}
        if server.transport == "stdio":
            return {"command": server.command, "args": server.args, **common}
        return {"url": server.url, "headers": {name: _literal(text) for name, text in server.headers.items()}, **common}


def _literal(text: str) -> str:
    """Pi reads `$NAME` as a variable, and `!text` as a command to run."""
    return text.replace("$", "$$").replace("!", "$!")
