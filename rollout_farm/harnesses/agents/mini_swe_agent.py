"""mini-swe-agent: one `bash` tool, over Chat Completions."""

from rollout_farm.errors import Failure
from rollout_farm.harnesses.agents.external import AgentInputs, Launch
from rollout_farm.harnesses.agents.packaged import Version, merged_config
from rollout_farm.harnesses.agents.python_agent import PythonAgent


class MiniSweAgent(PythonAgent):
    version: Version = "2.4.6"

    lowest = "2.0.0"
    package = "mini-swe-agent"
    driver = "mini_swe_agent.py"
    _refused = ("disabled_tools", "skills")

    def launch(self, inputs: AgentInputs) -> Launch:
        if inputs.skills:
            raise Failure("harness", "the task brings skills, which mini-swe-agent does not support", retry=False)
        call = {"api_base": f"{inputs.model.url}/v1", "api_key": inputs.model.key, "timeout": self.idle_timeout}
        config = {
            "agent": {"cost_limit": 0},
            "model": {
                "model_name": f"openai/{inputs.model.name}",
                "cost_tracking": "ignore_errors",
                "model_kwargs": call,
            },
        }
        system = {"system_prompt": inputs.system_prompt, "system_prompt_mode": self.system_prompt_mode}
        return self.launch_driver(inputs, {"config": merged_config(config, self.config), **system})
