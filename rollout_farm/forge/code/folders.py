"""A candidate as a Harbor task.

The agent gets files and no history. Only the answer's own files go on to the verifier, which has a sandbox of its own.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from rollout_farm.forge.code.candidates import Candidate
from rollout_farm.forge.code.history import History
from rollout_farm.store.format import FORMAT, encode_record

WORKDIR = "/work"
# One level down, so that a Dockerfile or compose file of the repository's is not taken for the task's.
REPOSITORY = f"{WORKDIR}/repo"
PYTHON = '"$(command -v python3 || command -v python)"'

_TESTS_SHOWN = 20
_TEST = f"""#!/bin/sh
exec {PYTHON} -I /tests/run_tests.py {REPOSITORY} /tests/plan.json /logs/verifier/reward.txt
"""
_SOLVE = f"""#!/bin/sh
cp -R /solution/files/. {REPOSITORY}/
"""


def script(name: str) -> str:
    return Path(__file__).with_name(f"{name}.py.txt").read_text()


def write_draft(
    folder: Path, candidate: Candidate, history: History, image: str, tests: Sequence[str], timeout: float
) -> None:
    """Write a task's folder without the names of the tests that decide it, which `complete` adds."""
    contents = history.contents([*candidate.start.values(), *candidate.answer.values()])
    for place, tree in (("environment/repo", candidate.start), ("solution/files", candidate.answer)):
        for name, blob in tree.items():
            _put(folder / place / name, contents[blob], blob.executable)
    manifest = {
        "artifacts": [f"{REPOSITORY}/{name}" for name in candidate.answer],
        "metadata": {"format": FORMAT, "commit": candidate.commit},
        "environment": {"docker_image": image, "workdir": WORKDIR, "network_mode": "no-network"},
        "verifier": {"environment_mode": "separate", "user": "root", "timeout_sec": timeout},
    }
    files = ", ".join(f"`{name}`" for name in candidate.answer)
    instruction = (
        f"There is a Python project in {REPOSITORY}. {candidate.request}\n\nOnly your work on {files} is kept."
    )
    _put(folder / "task.toml", tomli_w.dumps(manifest).encode())
    _put(folder / "instruction.md", instruction.encode())
    _put(folder / "solution/solve.sh", _SOLVE.encode(), executable=True)
    _put(folder / "tests/test.sh", _TEST.encode(), executable=True)
    _put(folder / "tests/run_tests.py", script("run_tests").encode())
    _put(folder / "tests/plan.json", encode_record({"paths": tests}))


def complete(folder: Path, fail_to_pass: Sequence[str], pass_to_pass: Sequence[str]) -> None:
    plan = json.loads((folder / "tests/plan.json").read_bytes())
    plan |= {"fail_to_pass": fail_to_pass, "pass_to_pass": pass_to_pass}
    _put(folder / "tests/plan.json", encode_record(plan, indent=1))
    lines = [f"- {test:.200}" for test in fail_to_pass[:_TESTS_SHOWN]]
    lines += [f"- and {len(fail_to_pass) - _TESTS_SHOWN} more"] * (len(fail_to_pass) > _TESTS_SHOWN)
    with (folder / "instruction.md").open("a", encoding="utf-8", errors="replace") as file:
        file.write(" These pytest tests must come to pass, and no other may break:\n\n" + "\n".join(lines) + "\n")


def _put(path: Path, content: bytes, executable: bool = False) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(0o755 if executable else 0o644)
