"""Any program that takes a base URL. All that it needs comes in its environment, in files and on stdin."""

import json
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.agents.external import AgentInputs, ExternalAgent, Launch, mcp_json
from rollout_farm.runtimes.base import Runtime, Sandbox
from rollout_farm.settings import ConfigPath


class Command(ExternalAgent):
    command: Annotated[str | tuple[str, ...], Field(min_length=1)]
    """The program to run, as a shell line or as a list of arguments that no shell reads. It gets the prompt on stdin.
    """
    path: ConfigPath | None = None
    """The sandbox mounts this folder read-only, and `$ROLLOUT_FARM_PATH` names it. It must be on every node."""
    sdk_variables: bool = True
    """Also set the base URL and key that the OpenAI and Anthropic SDKs read. The program's children inherit them."""
    mcp: bool = False
    """Set it if the program reads `$ROLLOUT_FARM_MCP_FILE`. Otherwise a taskset with tools is refused."""

    declares_tools = False

    def check(self, runtime: Runtime, has_tools: bool) -> None:
        self.check_folders("path", self.path)
        self.check_folders("skills", *self.skills)
        if has_tools and not self.mcp:
            advice = "have the program read $ROLLOUT_FARM_MCP_FILE, and set mcp = true"
            raise ConfigError(f"harness {self.label!r} cannot pass on the taskset's tools: {advice}")

    async def install(self) -> tuple[Path, ...]:
        return (*([self.path.resolve()] if self.path else []), *await super().install())

    async def probe(self, sandbox: Sandbox) -> None:
        for word in self._words():
            is_file = word.startswith("/") and os.path.isfile(word)  # noqa: PTH113
            if is_file and (await sandbox.exec(["test", "-e", word], timeout=120)).exit_code != 0:
                raise ConfigError(
                    f"harness {self.label!r} names {word}, which the sandbox does not see: put the program in a folder "
                    'of its own, name that in `path`, and run "$ROLLOUT_FARM_PATH/..."; or, to run it unisolated, set '
                    'runtime.id = "subprocess"'
                )
        # A relative path may be made by the task's set-up, and a shell line cannot be judged without running it.
        program = self.command[0]
        if isinstance(self.command, str) or ("/" in program and not program.startswith("/")):
            return
        look = ["sh", "-c", 'command -v "$1"', "sh", program]
        if (await sandbox.exec(look, env=self.env, timeout=120)).exit_code != 0:
            raise ConfigError(f"harness {self.label!r} cannot run in this image, which has no {program!r}")

    def _words(self) -> Sequence[str]:
        try:
            return shlex.split(self.command) if isinstance(self.command, str) else self.command
        except ValueError:
            return ()

    def launch(self, inputs: AgentInputs) -> Launch:
        model = inputs.model
        files = {
            "prompt": inputs.prompt,
            "system": inputs.system_prompt,
            "mcp.json": json.dumps(mcp_json(inputs.mcp_servers)),
        }
        ours = {
            "URL": model.url,
            "KEY": model.key,
            "MODEL": model.name,
            "CONTEXT_WINDOW": model.context_window,
            "MAX_TOKENS": model.max_tokens,
            "PROMPT_FILE": f"{inputs.home}/prompt",
            "SYSTEM_PROMPT_FILE": f"{inputs.home}/system",
            "MCP_FILE": f"{inputs.home}/mcp.json",
            "SKILLS": inputs.skills,
            "PATH": self.path and self.path.resolve(),
        }
        env = {f"ROLLOUT_FARM_{name}": str(value) for name, value in ours.items() if value is not None}
        if self.sdk_variables:
            env |= {"OPENAI_BASE_URL": f"{model.url}/v1", "OPENAI_API_KEY": model.key}
            env |= {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": model.key}
        return Launch(self.command, files=files, env=env, stdin=inputs.prompt)
