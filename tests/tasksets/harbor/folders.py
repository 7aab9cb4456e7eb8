"""Makes task folders for the tests, and asks Harbor's own package about things."""

import json
import os
import subprocess
from pathlib import Path

from rollout_farm.harnesses.base import Exit, Harness
from rollout_farm.tasksets.source import iter_tasks, load_taskset
from tests.fixtures.sandboxes import TOOLS
from tests.needs import need

EXAMPLES = Path(__file__).parents[3] / "examples/harbor"
OBEY = f"{__name__}:Obey"
REWARD = "/logs/verifier/reward.txt"


class Obey(Harness):
    """An agent that runs its instruction as a script, and so can do what the task's solution does not."""

    uses_model = False

    async def run(self, assignment):
        result = await assignment.sandbox.exec(assignment.prompt[0].text, user=assignment.user)
        return Exit(log=result.stdout + result.stderr)


def passes_if(command):
    return f"if {command}; then echo 1; else echo 0; fi >{REWARD}"


def write_task(folder, toml="", test=f"echo 1 >{REWARD}", solve="", files=None, agent="Do it.\n"):
    """A file given as None is left out. `agent` is the instruction."""
    defaults = {
        "task.toml": toml,
        "instruction.md": agent,
        "environment/Dockerfile": "FROM debian:bookworm-slim\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
        "solution/solve.sh": f"#!/bin/bash\n{solve}\n",
    }
    for name, content in (defaults | (files or {})).items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def harbor(folder, **values):
    return load_taskset({"id": "harbor", **values}, folder, "tasksets.0")


def tasks_in(folder, **values):
    return list(iter_tasks(harbor(folder, **values), 0))


def ask_harbor(program, given):
    """`program` finds `given`, and sets `answer`."""
    python = TOOLS / "harbor/bin/python"
    need(python.exists(), "the harbor package, from .ci/install-harbor")
    program = f"import json, sys\ngiven = json.load(sys.stdin)\n{program}\nprint(json.dumps(answer))"
    env = {**os.environ, "HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    done = subprocess.run([python, "-Ic", program], input=json.dumps(given), capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def rewards(outcomes):
    return {name: outcome.error or outcome.reward for name, outcome in outcomes.items()}
