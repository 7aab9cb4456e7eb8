"""Runs OpenHands inside the sandbox, under its own Python. Its settings come on stdin."""

# mypy: ignore-errors

import json
import os
import re
import sys
from pathlib import Path


def main() -> str | int:
    settings = json.load(sys.stdin)
    config, shell_variables = settings["config"], dict(os.environ)
    for name in shell_variables:
        if name.startswith(("LMNR_", "OTEL_")):  # Any of these turns its tracing on.
            del os.environ[name]
    os.environ["OH_PERSISTENCE_DIR"] = settings["home"]
    while_starting = {
        "ALLOW_SHORT_CONTEXT_WINDOWS": "true",
        "OPENHANDS_SUPPRESS_BANNER": "1",
        "LOG_LEVEL": "WARNING",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_MODE": "PRODUCTION",  # Otherwise it loads the first .env that it finds.
    }
    os.environ.update(while_starting)

    from openhands.sdk import LLM, Agent, AgentContext, Conversation, Tool
    from openhands.sdk.skills import load_skills_from_dir
    from openhands.tools.preset.default import get_default_condenser, get_default_tools

    llm = LLM(**config["llm"])
    labelled = {**(llm.extra_headers or {}), "x-rollout-farm-call": "compaction"}
    condenser = get_default_condenser(llm.model_copy(update={"usage_id": "condenser", "extra_headers": labelled}))
    # It would use tmux where an image happens to have it.
    terminal = Tool(name="terminal", params={"terminal_type": "subprocess"})
    disabled, text = settings["disabled_tools"], settings["system_prompt"] or None
    replaces = settings["system_prompt_mode"] == "replace"
    kinds_of_skill = load_skills_from_dir(settings["skills"]) if settings["skills"] else ()
    options = {
        "llm": llm,
        "tools": [terminal if tool.name == "terminal" else tool for tool in get_default_tools(enable_browser=False)],
        "filter_tools_regex": f"(?!({'|'.join(map(re.escape, disabled))})$)" if disabled else None,
        "include_default_tools": [f"{name.title()}Tool" for name in ("finish", "think") if name not in disabled],
        "mcp_config": settings["mcpServers"],
        "condenser": condenser.model_copy(update=config["condenser"]),
        "system_prompt": text if replaces else None,
        "system_prompt_kwargs": {"cli_mode": True},
        "agent_context": AgentContext(
            skills=[skill for kind in kinds_of_skill for skill in kind.values()],
            system_message_suffix=None if replaces else text,
        ),
    }
    agent = Agent(**options | config.get("agent", {}))
    conversation = Conversation(agent, workspace=Path.cwd(), visualizer=None, **config["conversation"])

    for name in while_starting:  # Its shell inherits what is left.
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in shell_variables.items() if name in while_starting})
    conversation.send_message(settings["task"])
    conversation.run()
    status = conversation.state.execution_status.value
    return 0 if status == "finished" else f"It gave up as {status}."


if __name__ == "__main__":
    sys.exit(main())
