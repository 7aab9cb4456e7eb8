"""OpenHands: the default agent of its SDK, without a browser, over Chat Completions."""

from dataclasses import replace
from math import ceil

from rollout_farm.harnesses.agents.external import AgentInputs, Launch, mcp_json
from rollout_farm.harnesses.agents.packaged import Version, merged_config
from rollout_farm.harnesses.agents.packages import Packages
from rollout_farm.harnesses.agents.python_agent import PythonAgent


class OpenHands(PythonAgent):
    version: Version = "1.58.2"

    lowest = "1.50.0"
    package = "openhands-sdk"
    driver = "openhands.py"
    needs = ("bash",)

    @property
    def packages(self) -> Packages:
        return replace(
            super().packages,
            pypi=(f"openhands-sdk=={self.version}", f"openhands-tools=={self.version}"),
            from_source=("func-timeout",),
            unused=("browser-use", "tom-swe"),
        )

    def launch(self, inputs: AgentInputs) -> Launch:
        model, window = inputs.model, inputs.model.context_window
        config = {
            "llm": {
                "model": f"openai/{model.name}",
                "base_url": f"{model.url}/v1",
                "api_key": model.key,
                "api_mode": "chat",
                "max_input_tokens": window,
                "max_output_tokens": model.max_tokens,
                "input_cost_per_token": 0,
                "output_cost_per_token": 0,
                "timeout": ceil(self.idle_timeout),
            },
            "condenser": {"max_tokens": window and window * 4 // 5},
            "conversation": {"max_iteration_per_run": 10**9},  # The run's own limits hold instead.
        }
        settings = {
            "config": merged_config(config, self.config),
            "system_prompt": inputs.system_prompt,
            "system_prompt_mode": self.system_prompt_mode,
            "disabled_tools": self.disabled_tools,
            "skills": inputs.skills,
            **mcp_json(inputs.mcp_servers, "transport"),
        }
        return self.launch_driver(replace(inputs, mcp_servers=()), settings)  # It needs no bridge to them.
