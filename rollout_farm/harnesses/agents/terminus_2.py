"""Harbor's Terminus 2, which types into tmux. Its version is that of the `harbor` package."""

from dataclasses import replace

from rollout_farm.harnesses.agents.external import AgentInputs, Launch
from rollout_farm.harnesses.agents.packaged import Version, merged_config
from rollout_farm.harnesses.agents.python_agent import PythonAgent
from rollout_farm.trace.messages import Message


class Terminus2(PythonAgent):
    version: Version = "0.26.0"

    lowest = "0.20.0"
    package = "harbor"
    driver = "terminus_2.py"
    brings = ("tmux",)
    needs = ("bash", "tmux")
    _refused = ("disabled_tools", "system_prompt_mode")
    declares_tools = False

    def launch(self, inputs: AgentInputs) -> Launch:
        if inputs.system_prompt:  # Terminus 2 sends no system message.
            inputs = replace(inputs, messages=(Message.of("user", inputs.system_prompt), *inputs.messages))
        window, tmux = inputs.model.context_window, self.folder / "bin/tmux"
        limits = {"max_input_tokens": window, "max_output_tokens": inputs.model.max_tokens or window}
        options = {
            "model_name": f"openai/{inputs.model.name}",
            "api_base": f"{inputs.model.url}/v1",
            "llm_kwargs": {"api_key": inputs.model.key},
            "llm_call_kwargs": {"timeout": self.idle_timeout},
            "model_info": window and {**limits, "input_cost_per_token": 0, "output_cost_per_token": 0},
            # It summarises when less than this is free. Its default of 8,000 would be all of a small window.
            "proactive_summarization_threshold": window and min(window // 4, 8000),
            "record_terminal_session": False,
            "skills_dir": inputs.skills,
        }
        return self.launch_driver(
            inputs, {"options": merged_config(options, self.config), "tmux": str(tmux) if tmux.exists() else None}
        )
