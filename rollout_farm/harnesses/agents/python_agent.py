"""An agent that is a Python library. A script from drivers/ runs it, under an interpreter that we bring."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from rollout_farm.harnesses.agents.external import AgentInputs, Launch, mcp_json
from rollout_farm.harnesses.agents.packaged import PackagedAgent
from rollout_farm.harnesses.agents.packages import Packages

_DRIVERS = Path(__file__).with_name("drivers")
_BRIDGE_NOTE = """

This task comes with more tools, which you use from the shell. List them with `sh {bridge} list`, and call one with \
`sh {bridge} call SERVER TOOL 'ARGUMENTS AS A JSON OBJECT'`."""


class PythonAgent(PackagedAgent):
    package: ClassVar[str]
    driver: ClassVar[str]
    brings: ClassVar[tuple[str, ...]] = ()
    """Programs that are installed beside it where the node has conda."""

    @property
    def packages(self) -> Packages:
        pypi = (f"{self.package}=={self.version}", "mcp>=2.4,<3")
        return Packages(name=self.package, version=self.version, pypi=pypi, conda=("python=3.12", *self.brings))

    def self_test(self) -> Sequence[str]:
        return [*self._python(), "-c", "import ssl, pydantic_core, tiktoken, tokenizers"]

    def launch_driver(self, inputs: AgentInputs, settings: Mapping[str, Any]) -> Launch:
        """Run the driver, with `settings` and the task on its stdin. MCP servers become a shell command."""
        files, task = {"driver.py": (_DRIVERS / self.driver).read_text()}, inputs.prompt
        if inputs.mcp_servers:
            bridge = [*self._python(), f"{inputs.home}/bridge.py", f"{inputs.home}/mcp.json", str(self.idle_timeout)]
            files["bridge.py"] = (_DRIVERS / "mcp_bridge.py").read_text()
            files["mcp.json"] = json.dumps(mcp_json(inputs.mcp_servers))
            files["tools"] = f'exec {shlex.join(bridge)} "$@"\n'
            task += _BRIDGE_NOTE.format(bridge=shlex.quote(f"{inputs.home}/tools"))
        stdin = json.dumps({**settings, "task": task, "home": inputs.home})
        return Launch([*self._python(), f"{inputs.home}/driver.py"], files=files, stdin=stdin)

    def _python(self) -> list[str]:
        # -I keeps the image's PYTHONPATH, and the task's own modules, out of the agent.
        return [self.find("bin/python3"), "-I", "-X", "utf8"]
