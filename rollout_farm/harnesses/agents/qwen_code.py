"""Alibaba's Qwen Code, here speaking Chat Completions."""

import json
from dataclasses import replace
from typing import Any

from rollout_farm.harnesses.agents.external import AgentInputs, Launch, last_event
from rollout_farm.harnesses.agents.mcp_checks import SECONDS_TO_START
from rollout_farm.harnesses.agents.node_agent import NodeAgent
from rollout_farm.harnesses.agents.packaged import Version, merged_config
from rollout_farm.harnesses.agents.packages import Packages
from rollout_farm.tasksets.task import McpServer

# Qwen Code has a model start servers with `is_background`, and kills them as it exits, which it does at the end of its
# input. So if there may be any, its input stays open. Its status is 0 even if it gave up, so ours is its last result's.
_CONVERSE = """
coproc { exec "$@"; }
from=${COPROC[0]} to=${COPROC[1]} status=1 serves=
exec 3<&$from 4>&$to {from}<&- {to}>&-
cat >&4
while IFS= read -r event <&3; do
    printf '%s\\n' "$event"
    case $event in
        '{"type":"result"'*'"is_error":false'*) status=0;;
        '{"type":"result"'*) status=1;;
        *'"is_background":true'*) serves=1; continue;;
        *) continue;;
    esac
    if [ $status = 0 ] && [ "$serves" ]; then while read -r _; do :; done <&3 >/dev/null & exit 0; fi
    exec 4>&-
done
exit $status
"""


class QwenCode(NodeAgent):
    version: Version = "0.24.4"

    lowest = "0.21.2"
    package = "@qwen-code/qwen-code"
    script = "cli.js"

    @property
    def packages(self) -> Packages:
        return replace(super().packages, programs=("vendor/ripgrep/*/rg",))

    def launch(self, inputs: AgentInputs) -> Launch:
        model = inputs.model
        generation = {
            "contextWindowSize": model.context_window,
            "timeout": self.idle_ms,
            "samplingParams": {"max_tokens": model.max_tokens},
        }
        settings = {
            "security": {"auth": {"selectedType": "openai", "apiKey": model.key, "baseUrl": f"{model.url}/v1"}},
            "model": {"name": model.name, "generationConfig": generation},
            "general": {"enableAutoUpdate": False, "chatRecording": False, "preventSystemSleep": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            # Each of these has the model work in the background on notes that no later session would read.
            "memory": {"enableManagedAutoMemory": False, "enableManagedAutoDream": False, "enableAutoSkill": False},
            "agents": {"crossSessionMessaging": False},
            # It does not finish while a job is scheduled.
            "experimental": {"cron": False},
            # Tool search grows the tool list mid-run, and each new list starts a new branch.
            "tools": {"toolSearch": {"enabled": False}, "disabled": self.disabled_tools},
            "mcp": {"toolIdleTimeoutMs": min(max(self.idle_ms, 10_000), 3_600_000)},
        }
        servers = {server.name: self._server(server) for server in inputs.mcp_servers}
        files = {
            "settings.json": json.dumps(merged_config(settings, self.config)),
            "mcp.json": json.dumps({"mcpServers": servers}),
        }
        arguments = [
            "--yolo",
            "--input-format=stream-json",
            "--output-format=stream-json",
            f"--mcp-config={inputs.home}/mcp.json",
        ]
        if inputs.system_prompt:
            flag = "--system-prompt" if self.system_prompt_mode == "replace" else "--append-system-prompt"
            arguments.append(f"{flag}={inputs.system_prompt}")
        env = {
            "QWEN_HOME": inputs.home,
            "QWEN_CODE_NO_RELAUNCH": "true",
            "QWEN_CODE_SUPPRESS_YOLO_WARNING": "1",
            # Its limits count only a reply's own chunks, and the proxy sends none until the reply is whole.
            "QWEN_STREAM_IDLE_TIMEOUT_MS": "0",
            "QWEN_STREAM_MAX_LIFETIME_MS": "0",
        }
        # As plain text, a task that starts with "/" is run as a command, and "@name" reads a file.
        turn = {"type": "user", "message": {"role": "user", "content": inputs.prompt}}
        launch = self.launch_script(inputs, arguments, files, env, stdin=json.dumps(turn) + "\n")
        return replace(launch, command=["bash", "-c", _CONVERSE, "bash", *launch.command])

    def exit_reason(self, stdout: str) -> str:
        match last_event(stdout):
            case {"type": "result", "error": {"message": str(words)}}:
                return words
        return ""

    def _server(self, server: McpServer) -> dict[str, Any]:
        common = {"timeout": self.idle_ms, "discoveryTimeoutMs": 1000 * SECONDS_TO_START, "alwaysLoadTools": True}
        if server.transport == "stdio":
            return {"command": server.command, "args": server.args, **common}
        return {"url" if server.transport == "sse" else "httpUrl": server.url, "headers": server.headers, **common}
