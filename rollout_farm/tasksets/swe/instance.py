"""What the rows of all the data sets have in common."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.task import Task

COLUMNS = ("instance_id", "problem_statement", "FAIL_TO_PASS", "PASS_TO_PASS", "fix_patch")


class SweTask(Task):
    sandbox: SandboxSpec
    base_commit: str = "HEAD"
    pre_commands: str = ""
    patch: str
    """The reference solution, or with `patch_is_bug` its reverse."""
    test_patch: str = ""
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    hidden: tuple[str, ...] = ()
    """Paths that hold the fix or the tests. The agent's sandbox does not have them, and its patch cannot make them."""

    patch_is_bug: ClassVar[bool] = False
    """The image has the sound code, and the patch breaks it."""
    programs: ClassVar[str | None] = None
    """A folder of the repository that leads the PATH."""
    needs_shell: ClassVar[bool] = True


@dataclass(frozen=True, slots=True)
class Options:
    """The taskset's keys that bear on how a row is read."""

    image: str | None
    defaults: SandboxSpec
    log_parsers: Path | None

    def sandbox(self, row: Row, image: str | None = None, workdir: str | None = None) -> SandboxSpec:
        """`image` and `workdir` are by the data set's rule, for a row that does not name its own."""
        if self.image:
            image = re.sub(r"\{(\w+)\}", lambda found: str(row.require(found[1])), self.image)
        elif not (image := named_image(row) or image):
            raise row.error("there is no column 'image' or 'image_url'; set `image`, such as 'mine/{instance_id}'")
        workdir = text(row, "workdir") or workdir or self.defaults.workdir
        return self.defaults.model_copy(update={"image": image, "workdir": workdir})


def id_of(row: Row) -> str | None:
    """R2E-Gym's rows have no id of their own, nor have some of Multi-SWE's."""
    for form in ("{instance_id}", "{repo_name}__{commit_hash}", "{org}__{repo}-{number}"):
        values = {name: row.get(name) for name in re.findall(r"\{(\w+)\}", form)}
        if None not in values.values():
            return form.format(**values)
    return None


def identity(row: Row) -> dict[str, Any]:
    info = {key: value for key in ("repo", "repo_name", "version", "language") if (value := row.get(key)) is not None}
    return {"id": id_of(row) or str(row.require("instance_id")), "info": info}


def usual_columns(row: Row) -> dict[str, Any]:
    """Those that SWE-bench began, and that most of the others kept."""
    prompt = text(row, "problem_statement", required=True)
    # SWE-rebench's tests may call what the issue does not name.
    if interface := text(row, "interface"):
        prompt += f"\n\nThe interface that the tests use:\n{interface}"
    fail_to_pass, pass_to_pass = _tests(row, "FAIL_TO_PASS"), _tests(row, "PASS_TO_PASS")
    if not fail_to_pass:
        raise row.error("FAIL_TO_PASS names no test, so doing nothing would pass")
    return identity(row) | {
        "prompt": prompt,
        # Scale-SWE's end in a backslash and an n.
        "pre_commands": text(row, "pre_commands").strip().removesuffix("\\n"),
        "patch": text(row, "patch"),
        "test_patch": text(row, "f2p_patch", "test_patch"),
        "fail_to_pass": fail_to_pass,
        "pass_to_pass": pass_to_pass,
    }


def named_image(row: Row) -> str:
    return next(filter(None, (text(row, name) for name in ("image_url", "image", "image_name", "docker_image"))), "")


def commit(row: Row, name: str = "base_commit") -> str:
    if not re.fullmatch(r"[0-9a-f]{7,64}", value := text(row, name, required=True).strip()):
        raise row.error(f"{value!r:.80} is not the id of a commit")
    return value


def text(row: Row, *names: str, required: bool = False) -> str:
    value = (row.require if required else row.get)(*names)
    if not isinstance(value, str | None):
        raise row.error(f"{row.column(*names)!r} must be text, not {value!r:.60}")
    return value or ""


def parsed(value: Any) -> Any:
    """A cell's list or object, which may be there as JSON text. Other text comes back as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def commands(row: Row, name: str) -> list[str]:
    """A column that has one command or a list of them."""
    value = row.get(name) or []
    lines = [value] if isinstance(value, str) else value
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise row.error(f"{name!r} must be a command or a list of them, not {value!r:.60}")
    return [line for line in lines if line.strip()]


def _tests(row: Row, name: str) -> tuple[str, ...]:
    if row.column(name) is None:
        row.require(name)
    tests = parsed(value := row.get(name) or [])
    if not isinstance(tests, list) or not all(isinstance(test, str) for test in tests):
        raise row.error(f"{name} must be a list of test ids, or one in JSON, not {value!r:.60}")
    return tuple(tests)
