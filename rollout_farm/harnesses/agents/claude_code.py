"""Anthropic's Claude Code, which speaks Messages."""

import json
import re
from collections.abc import Sequence

from rollout_farm.errors import Failure
from rollout_farm.harnesses.agents.external import AgentInputs, Launch, last_event, mcp_json
from rollout_farm.harnesses.agents.mcp_checks import SECONDS_TO_START
from rollout_farm.harnesses.agents.packaged import PackagedAgent, Version, merged_config
from rollout_farm.harnesses.agents.packages import Packages


class ClaudeCode(PackagedAgent):
    version: Version = "2.1.358"
    web_search: bool = False
    """Offer WebSearch, which is the provider's own search. `proxy.hosted_tools` must allow it too."""
    background_tasks: bool = False
    """Offer `run_in_background`. Claude Code waits for such tasks at its end, then kills them, servers included."""

    lowest = "2.1.300"
    needs = ("bash",)

    @property
    def packages(self) -> Packages:
        return Packages(name="claude-code", version=self.version, npm="@anthropic-ai/claude-code")

    def self_test(self) -> Sequence[str]:
        return [self._program(), "--version"]

    def launch(self, inputs: AgentInputs) -> Launch:
        env = self._variables(inputs)
        settings = {"skipWebFetchPreflight": True, "autoMemoryEnabled": False}
        files = {
            "settings.json": json.dumps(merged_config(settings, self.config)),
            "mcp.json": json.dumps(mcp_json(inputs.mcp_servers)),
            # Read before each command of the Bash tool.
            "shell.sh": f"unset {' '.join(env)}\n",
        }
        command = [self._program(), "--print", "--dangerously-skip-permissions", "--no-session-persistence"]
        command += ["--input-format=stream-json", "--output-format=stream-json", "--verbose"]
        command += [f"--mcp-config={inputs.home}/mcp.json", "--strict-mcp-config"]
        if disabled := [*self.disabled_tools, *([] if self.web_search else ["WebSearch"])]:
            command.append(f"--disallowed-tools={','.join(disabled)}")
        if inputs.system_prompt:
            files["system.md"] = inputs.system_prompt
            flag = "--system-prompt-file" if self.system_prompt_mode == "replace" else "--append-system-prompt-file"
            command.append(f"{flag}={inputs.home}/system.md")
        # Without `client_composed`, a task that starts with "/" is run as a command, and "@name" reads a file.
        turn = {"type": "user", "message": {"role": "user", "content": inputs.prompt}, "client_composed": True}
        return Launch(command, files=files, env=env, stdin=json.dumps(turn) + "\n")

    def check_output(self, stdout: str) -> None:
        # Its first line is written before the model has a say.
        if failed := re.search(r'"name":("[^"]*"),"status":"failed"', stdout.partition("\n")[0]):
            raise Failure("harness", f"Claude Code could not connect to the MCP server {failed[1]}")

    def exit_reason(self, stdout: str) -> str:
        match last_event(stdout):
            case {"type": "result", "result": str(words)} | {"type": "result", "errors": [*_, str(words)]}:
                return words
        return ""

    def _program(self) -> str:
        return self.find("node_modules/@anthropic-ai/claude-code-*/claude", "bin/claude", "claude")

    def _variables(self, inputs: AgentInputs) -> dict[str, str]:
        model = inputs.model
        variables = {
            "CLAUDE_CONFIG_DIR": inputs.home,
            "CLAUDE_ENV_FILE": f"{inputs.home}/shell.sh",
            "ANTHROPIC_BASE_URL": model.url,
            "ANTHROPIC_API_KEY": model.key,
            "ANTHROPIC_MODEL": model.name,
            # A subagent that is asked to use another model is still the policy.
            **{f"ANTHROPIC_DEFAULT_{alias}_MODEL": model.name for alias in ("HAIKU", "SONNET", "OPUS", "FABLE")},
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": model.context_window,
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": inputs.reply_budget,
            "IS_SANDBOX": 1,  # Or it refuses to skip permissions as root.
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
            "DISABLE_TELEMETRY": 1,
            "DISABLE_ERROR_REPORTING": 1,
            "DISABLE_AUTOUPDATER": 1,
            "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,
            "CLAUDE_CODE_GATEWAY_HINT_HEADERS": 1,
            # Tool search grows the tool list mid-run, and each new list starts a new branch.
            "ENABLE_TOOL_SEARCH": "false",
            "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS": None if self.background_tasks else 1,
            # Its own skills crowd the descriptions of others out of the prompt.
            "CLAUDE_CODE_DISABLE_BUNDLED_SKILLS": 1 if inputs.skills else None,
            "API_FORCE_IDLE_TIMEOUT": 0,
            "API_TIMEOUT_MS": self.idle_ms,
            "CLAUDE_STREAM_IDLE_TIMEOUT_MS": self.idle_ms,
            "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": self.idle_ms,
            "CLAUDE_ASYNC_AGENT_STALL_TIMEOUT_MS": self.idle_ms,
            "MCP_TIMEOUT": 1000 * SECONDS_TO_START,  # It goes on without a server that takes longer to start.
            "MCP_TOOL_TIMEOUT": self.idle_ms,
        }
        return {name: str(value) for name, value in variables.items() if value is not None}
