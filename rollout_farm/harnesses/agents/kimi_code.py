"""Moonshot AI's Kimi Code, here speaking Chat Completions."""

import json

from rollout_farm.harnesses.agents.external import AgentInputs, Launch, mcp_json
from rollout_farm.harnesses.agents.mcp_checks import SECONDS_TO_START
from rollout_farm.harnesses.agents.node_agent import NodeAgent
from rollout_farm.harnesses.agents.packaged import Version, merged_config

_UNKNOWN_WINDOW = 262_144
"""Kimi Code insists on a window. This is that of its makers' models."""
_BACKGROUND_TOOLS = ("TaskList", "TaskOutput", "TaskStop", "WaitFor")


class KimiCode(NodeAgent):
    version: Version = "2.1.0"
    background_tasks: bool = False
    """Offer `run_in_background`. Kimi Code does not finish while such a task runs, as a server does for ever."""

    lowest = "0.40.0"
    package = "@moonshot-ai/kimi-code"
    script = "dist/main.mjs"

    def launch(self, inputs: AgentInputs) -> Launch:
        import tomli_w

        window = inputs.model.context_window or _UNKNOWN_WINDOW
        model = {"provider": "farm", "model": inputs.model.name, "max_context_size": window}
        config = {
            "default_model": "farm",
            "providers": {
                "farm": {"type": "openai", "base_url": f"{inputs.model.url}/v1", "api_key": inputs.model.key}
            },
            "models": {"farm": {**model, "max_output_size": inputs.model.max_tokens}},
            # It compacts when less than this is free. Its default of 50,000 makes a small window compact at every turn.
            "loop_control": {"reserved_context_size": min(window // 4, 50_000)},
            "tools": {"disabled": [*self.disabled_tools, *(() if self.background_tasks else _BACKGROUND_TOOLS)]},
            "mcp": {"startup_timeout_ms": 1000 * SECONDS_TO_START, "tool_timeout_ms": self.idle_ms},
            "telemetry": False,
        }
        files = {
            "config.toml": tomli_w.dumps(merged_config(config, self.config)),
            "mcp.json": json.dumps(mcp_json(inputs.mcp_servers, "transport")),
        }
        if inputs.system_prompt:
            # The file is a template with no escape, but a variable that is always empty breaks up each "${".
            text = inputs.system_prompt.replace("${", "$${role_additional}{")
            files["SYSTEM.md"] = text if self.system_prompt_mode == "replace" else f"${{base_prompt}}\n\n{text}"
        env = {"KIMI_CODE_HOME": inputs.home, "KIMI_DISABLE_TELEMETRY": "1", "KIMI_CODE_NO_AUTO_UPDATE": "1"}
        return self.launch_script(inputs, ["--output-format=stream-json", f"--prompt={inputs.prompt}"], files, env)
