"""Runs mini-swe-agent inside the sandbox, under its own Python. Its settings come on stdin."""

# mypy: ignore-errors

import gc
import json
import os
import sys


def set_environment(variables: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(variables)


def main() -> int:
    gc.disable()  # Its 3,000 modules make no garbage worth the search, which would take a third of their time.
    settings = json.load(sys.stdin)
    shell_variables = dict(os.environ)
    os.environ.update(
        MSWEA_GLOBAL_CONFIG_DIR=settings["home"],
        MSWEA_SILENT_STARTUP="1",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_MODE="PRODUCTION",  # Otherwise it loads the first .env that it finds.
    )

    from minisweagent.agents.default import DefaultAgent
    from minisweagent.config import builtin_config_dir, get_config_from_spec
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models import get_model
    from minisweagent.utils.serialize import recursive_merge

    class Shell(LocalEnvironment):
        def execute(self, *arguments, **options):
            agent_variables = dict(os.environ)
            set_environment(shell_variables)
            try:
                return super().execute(*arguments, **options)
            finally:
                set_environment(agent_variables)

    config = recursive_merge(get_config_from_spec(builtin_config_dir / "mini.yaml"), settings["config"])
    if settings["system_prompt"]:
        own = config["agent"]["system_template"].rstrip() + "\n\n" if settings["system_prompt_mode"] == "append" else ""
        config["agent"]["system_template"] = own + "{{ system_prompt }}"
    agent = DefaultAgent(get_model(config=config["model"]), Shell(**config["environment"]), **config["agent"])
    gc.freeze()
    gc.set_threshold(100_000)  # LiteLLM imports hundreds more at its first call.
    gc.enable()
    status = agent.run(settings["task"], system_prompt=settings["system_prompt"]).get("exit_status")
    if status != "Submitted":
        print(f"It gave up with {status}.", file=sys.stderr)
    return int(status != "Submitted")


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # Python would take a second to free the modules one by one.
