"""Runs Terminus 2 inside the sandbox, under its own Python. Its settings come on stdin."""

# mypy: ignore-errors

import asyncio
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath


async def main() -> None:
    settings = json.load(sys.stdin)
    home = Path(settings["home"])
    shell_variables = dict(os.environ)
    os.environ.update(
        HARBOR_TELEMETRY="0",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_MODE="PRODUCTION",  # Otherwise it loads the first .env that it finds.
    )

    from harbor.agents.terminus_2 import Terminus2
    from harbor.environments.base import ExecResult
    from harbor.models.agent.context import AgentContext
    from harbor.models.trial.paths import EnvironmentPaths

    # A function leaves PATH alone. The server is the rollout's own, and stays up with what was started in it.
    program = shlex.quote(shutil.which("tmux") or settings["tmux"] or "tmux")
    tmux = f'tmux() {{ command {program} -S {shlex.quote(str(home / "tmux"))} "$@"; }}\n'

    class ThisSandbox:
        default_user = None
        session_id = "rollout"

        async def exec(self, command, timeout_sec=None, **_):
            done = await asyncio.to_thread(
                subprocess.run,
                ["bash", "-c", tmux + command],
                env=shell_variables,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=timeout_sec,
            )
            return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.returncode)

        async def is_dir(self, path, **_):
            return Path(path).is_dir()

    class Labelled(Terminus2):
        """Tells the proxy which calls are the summary's."""

        async def _summarize(self, *arguments, **options):
            headers = self._llm_call_kwargs.setdefault("extra_headers", {})
            headers["x-rollout-farm-call"] = "compaction"
            try:
                return await super()._summarize(*arguments, **options)
            finally:
                del headers["x-rollout-farm-call"]

    EnvironmentPaths.agent_dir = PurePosixPath(home)
    agent, sandbox = Labelled(logs_dir=home, **settings["options"]), ThisSandbox()
    await agent.setup(sandbox)
    await agent.run(settings["task"], sandbox, AgentContext())


if __name__ == "__main__":
    asyncio.run(main())
