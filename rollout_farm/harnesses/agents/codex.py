"""OpenAI's Codex CLI, which speaks Responses."""

import json
import shlex
from collections.abc import Sequence
from typing import Any

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.harnesses.agents.external import AgentInputs, Launch, last_event
from rollout_farm.harnesses.agents.mcp_checks import SECONDS_TO_START
from rollout_farm.harnesses.agents.packaged import PackagedAgent, Version, merged_config
from rollout_farm.harnesses.agents.packages import Packages
from rollout_farm.runtimes.base import Runtime
from rollout_farm.tasksets.task import McpServer

# Codex has no list of disabled tools, but a setting for each.
_SWITCHES: dict[str, dict[str, Any]] = {
    "exec_command": {"features": {"shell_tool": False}},
    "goals": {"features": {"goals": False}},
    "multi_agent": {"agents": {"enabled": False}},
    "request_user_input": {"tools": {"experimental_request_user_input": {"enabled": False}}},
    "view_image": {"features": {"view_image": False}},
}

# Codex kills its running commands as it exits, a server that the task asked for among them. So a hook holds it at the
# end of its turn, and ends the shell that waits for it instead.
# Older releases run it for a subagent too, whose transcript is any but the first.
_HOLD = """
cd "$CODEX_HOME" && event=$(cat) && set -- sessions/*/*/*/* && shift || exit
for later; do case $event in *"${later##*/}"*) exit;; esac; done
read waiter <waiter && : >held && kill -KILL "$waiter" && sleep 86400
"""
_WAIT = """
exec 3>&2 2>/dev/null
sh -c 'echo $$ >"$CODEX_HOME/waiter"; "$@" 2>&3 3>&-; exit' sh "$@"
status=$?
[ -e "$CODEX_HOME/held" ] || exit $status
"""
# From 0.131.0 it takes the flag that lifts its distrust, but `exec` still skips the hook.
_DISTRUSTS_HOOKS, _CAN_BE_TOLD_TO_TRUST = "0.129.0", "0.141.0"
_HAS_EVERY_SWITCH = "0.167.2"


class Codex(PackagedAgent):
    version: Version = "0.177.3"
    web_search: bool = False
    """Offer the provider's own web search. `proxy.hosted_tools` must allow it too."""
    keep_commands: bool = True
    """Commands that are still running when Codex has finished live on, so that a grader can reach them."""

    lowest = "0.116.0"

    @property
    def packages(self) -> Packages:
        return Packages(name="codex", version=self.version, npm="@openai/codex")

    def check(self, runtime: Runtime, has_tools: bool) -> None:
        super().check(runtime, has_tools)
        if self.keep_commands and not self.is_before(_DISTRUSTS_HOOKS) and self.is_before(_CAN_BE_TOLD_TO_TRUST):
            raise ConfigError(
                f"harness {self.label!r}: version {self.version} cannot keep its commands running: "
                f"use {_CAN_BE_TOLD_TO_TRUST} or later, or set keep_commands = false"
            )
        if self.disabled_tools and self.is_before(_HAS_EVERY_SWITCH):
            raise ConfigError(
                f"harness {self.label!r}: disabled_tools needs version {_HAS_EVERY_SWITCH} or later: "
                f"give {self.version} its own settings in `config`"
            )
        for name in self.disabled_tools:
            if name not in _SWITCHES:
                raise ConfigError(f"harness {self.label!r} cannot disable {name!r}, only {', '.join(_SWITCHES)}")

    def self_test(self) -> Sequence[str]:
        return [self._program(), "--version"]

    def launch(self, inputs: AgentInputs) -> Launch:
        import tomli_w

        replaces = bool(inputs.system_prompt) and self.system_prompt_mode == "replace"
        window = inputs.model.context_window
        config: dict[str, Any] = {
            "model": inputs.model.name,
            # With its built-in provider, Codex tries a WebSocket and has the server compact.
            "model_provider": "farm",
            "model_providers": {
                "farm": {
                    "name": "farm",
                    "base_url": f"{inputs.model.url}/v1",
                    "experimental_bearer_token": inputs.model.key,
                    "wire_api": "responses",
                    "stream_idle_timeout_ms": self.idle_ms,
                }
            },
            "model_context_window": window,
            # Codex exits on an overflow, so it must compact while one more turn still fits.
            "model_auto_compact_token_limit": window and window * 4 // 5,
            "model_instructions_file": f"{inputs.home}/system.md" if replaces else None,
            "developer_instructions": None if replaces else inputs.system_prompt or None,
            "web_search": "live" if self.web_search else "disabled",
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "feedback": {"enabled": False},
            "otel": {"metrics_exporter": "none"},
            "features": {"plugins": False, "apps": False},
            # A login shell on Debian resets PATH, which loses the image's own and Codex's apply_patch.
            "allow_login_shell": False,
            "shell_environment_policy": {"exclude": ["CODEX_HOME"]},
            "mcp_servers": {server.name: self._server(server) for server in inputs.mcp_servers},
        }
        command = [self._program(), "exec", "--skip-git-repo-check", "--dangerously-bypass-approvals-and-sandbox"]
        files = {"system.md": inputs.system_prompt} if replaces else {}
        if self.keep_commands:
            hold = {"type": "command", "command": f"CODEX_HOME={shlex.quote(inputs.home)}{_HOLD}", "timeout": 86400}
            files["hooks.json"] = json.dumps({"hooks": {"Stop": [{"hooks": [hold]}]}})
            command = ["sh", "-c", _WAIT, "sh", *command]
            if self.is_before(_DISTRUSTS_HOOKS):
                config["features"]["codex_hooks"] = True
            else:
                command.append("--dangerously-bypass-hook-trust")
        for settings in (*(_SWITCHES[name] for name in self.disabled_tools), self.config):
            config = merged_config(config, settings)
        return Launch(
            [*command, "--json", "-"],
            files={"config.toml": tomli_w.dumps(config), **files},
            env={"CODEX_HOME": inputs.home},
            stdin=inputs.prompt,
        )

    def exit_reason(self, stdout: str) -> str:
        match last_event(stdout):
            case {"type": "turn.failed", "error": {"message": str(words)}}:
                return words
        return ""

    def _program(self) -> str:
        return self.find("node_modules/@openai/codex*/vendor/*/*/codex", "bin/codex", "codex")

    def _server(self, server: McpServer) -> dict[str, Any]:
        if server.transport == "sse":
            problem = f"Codex cannot reach the MCP server {server.name!r} over sse: use streamable-http or stdio"
            raise Failure("harness", problem, retry=False)
        waits = {"required": True, "startup_timeout_sec": SECONDS_TO_START, "tool_timeout_sec": self.idle_timeout}
        if server.transport == "stdio":
            return {"command": server.command, "args": server.args, **waits}
        return {"url": server.url, "http_headers": server.headers, **waits}
