"""An agent that is a JavaScript program. It runs under a Node that we bring."""

import json
from collections.abc import Mapping, Sequence
from typing import ClassVar

from rollout_farm.harnesses.agents.external import AgentInputs, Launch
from rollout_farm.harnesses.agents.packaged import PackagedAgent
from rollout_farm.harnesses.agents.packages import Packages

# Some take a prompt only as an argument, and Linux limits one of those to 128 kB.
_LAUNCHER = """
import { readFileSync } from "node:fs";
import { pathToFileURL } from "node:url";
process.argv.splice(1, Infinity, ...JSON.parse(readFileSync(new URL("arguments.json", import.meta.url), "utf8")));
await import(pathToFileURL(process.argv[1]));
"""


class NodeAgent(PackagedAgent):
    package: ClassVar[str]
    script: ClassVar[str]
    """Its entry point, inside the package."""

    needs = ("bash",)

    @property
    def packages(self) -> Packages:
        name = self.package.rpartition("/")[2]
        return Packages(name=name, version=self.version, npm=self.package, conda=("nodejs=26",))

    def self_test(self) -> Sequence[str]:
        self._script()
        return [self._node(), "--version"]

    def launch_script(
        self,
        inputs: AgentInputs,
        arguments: Sequence[str],
        files: Mapping[str, str],
        env: Mapping[str, str],
        stdin: str = "",
    ) -> Launch:
        files = {**files, "launch.mjs": _LAUNCHER, "arguments.json": json.dumps([self._script(), *arguments])}
        return Launch([self._node(), f"{inputs.home}/launch.mjs"], files=files, env=env, stdin=stdin)

    def _node(self) -> str:
        return self.find("bin/node", "node_modules/node*/bin/node")

    def _script(self) -> str:
        return self.find(f"node_modules/{self.package}/{self.script}")
