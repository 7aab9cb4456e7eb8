"""OpenCode, here speaking Chat Completions."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rollout_farm.harnesses.agents.external import AgentInputs, Launch, last_event
from rollout_farm.harnesses.agents.packaged import PackagedAgent, Version, merged_config
from rollout_farm.harnesses.agents.packages import Packages
from rollout_farm.tasksets.task import McpServer

# Only the XDG variables move its files. They would move those of git, pip and the rest too, so its shell gets them
# back. With a ripgrep and a node_modules in these places, it downloads neither.
_START = """
home=$1 ripgrep=$2; shift 2
moved="XDG_CONFIG_HOME XDG_DATA_HOME XDG_CACHE_HOME XDG_STATE_HOME"
{
    echo "unset $moved BASH_ENV"
    declare -p $moved BASH_ENV 2>/dev/null
    echo '[ ! -f "${BASH_ENV-}" ] || . "$BASH_ENV"'
} >"$home/shell.sh"
for name in $moved; do export "$name=$home"; done
mkdir -p "$home/opencode/bin" "$home/opencode/node_modules"
[ ! -e "$ripgrep" ] || ln -s "$ripgrep" "$home/opencode/bin/rg"
BASH_ENV=$home/shell.sh exec "$@"
"""
_NOTHING_TO_INSTALL = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
_CALLS = {"build": "main", "compaction": "compaction", "general": "subagent", "explore": "subagent"}
"""The kind of call that each of its own agents makes."""


class OpenCode(PackagedAgent):
    version: Version = "1.19.5"

    lowest = "1.18.3"
    needs = ("bash", "rg")

    @property
    def packages(self) -> Packages:
        return Packages(name="opencode", version=self.version, npm="opencode-ai", conda=("ripgrep",))

    def self_test(self) -> Sequence[str]:
        # It would make its folders in the user's home, which may be read-only.
        return ["env", "BUN_BE_BUN=1", self._program(), "--version"]

    def launch(self, inputs: AgentInputs) -> Launch:
        replaces = self.system_prompt_mode == "replace"
        agents = {agent: {"model": f"farm/{kind}"} for agent, kind in _CALLS.items()}
        config = {
            "model": "farm/main",
            "small_model": "farm/side",
            "enabled_providers": ["farm"],
            "provider": {"farm": self._provider(inputs)},
            "agent": merged_config(agents, {"build": {"prompt": inputs.system_prompt or None if replaces else None}}),
            "instructions": [f"{inputs.home}/system.md"] if inputs.system_prompt and not replaces else None,
            "shell": "bash",
            # These would ask the user.
            "permission": {"external_directory": "allow", "doom_loop": "allow", "read": "allow"}
            | dict.fromkeys(self.disabled_tools, "deny"),
            "skills": inputs.skills and {"paths": [inputs.skills]},
            "mcp": {server.name: self._server(server) for server in inputs.mcp_servers},
            "snapshot": False,
            "share": "disabled",
            "autoupdate": False,
        }
        # It would fill in "{env:NAME}" and "{file:PATH}" wherever they stand.
        text = re.sub(r"\{(?=env:|file:)", r"\\u007b", json.dumps(merged_config(config, self.config)))
        files = {
            "opencode/opencode.json": text,
            "opencode/package-lock.json": json.dumps(_NOTHING_TO_INSTALL),
            "system.md": inputs.system_prompt,
        }
        # With a title, it does not ask the model for one.
        command = [self._program(), "run", "--format=json", "--title=Task"]
        switches = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        return Launch(
            ["bash", "-c", _START, "bash", inputs.home, str(self.folder / "bin/rg"), *command],
            files=files,
            env={f"OPENCODE_DISABLE_{name}": "1" for name in switches},
            stdin=inputs.prompt,
        )

    def exit_reason(self, stdout: str) -> str:
        match last_event(stdout):
            case {"type": "error", "error": {"data": {"message": str(words)}}}:
                return words
        return ""

    def _program(self) -> str:
        builds = ("*-baseline", "*64")  # The first needs no AVX2.
        return self.find(*(f"node_modules/opencode-{build}/bin/opencode" for build in builds), "bin/opencode")

    def _provider(self, inputs: AgentInputs) -> dict[str, Any]:
        """The policy, under a name for each kind of call, which its header tells the proxy."""
        model = inputs.model
        limit = {"context": model.context_window or 0, "output": inputs.reply_budget or 0}
        waits = {"timeout": False, "headerTimeout": self.idle_ms, "chunkTimeout": self.idle_ms}
        return {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{model.url}/v1", "apiKey": model.key, **waits},
            "models": {
                kind: {"id": model.name, "limit": limit, "headers": {"x-rollout-farm-call": kind}}
                for kind in (*_CALLS.values(), "side")
            },
        }

    def _server(self, server: McpServer) -> dict[str, Any]:
        if server.transport == "stdio":
            return {"type": "local", "command": [server.command, *server.args], "timeout": self.idle_ms}
        return {"type": "remote", "url": server.url, "headers": server.headers, "oauth": False, "timeout": self.idle_ms}
