"""One row of any of the datasets, in one shape."""

import json
import re
from importlib.util import find_spec
from typing import Any, ClassVar

from pydantic import Field

from rollout_farm.errors import install_command
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe.runners import own_evaluation
from rollout_farm.tasksets.task import Task

COLUMNS = ("instance_id", "problem_statement", "FAIL_TO_PASS", "PASS_TO_PASS")


class SweTask(Task):
    sandbox: SandboxSpec
    base_commit: str
    pre_commands: str
    patch: str
    """The reference solution, or with `patch_is_bug` its reverse."""
    patch_is_bug: bool = Field(False, exclude=True)
    """SWE-smith's image has the sound code, and its patch breaks it."""
    test_patch: str
    test_script: str
    """ScaleSWE's test_fail_to_pass.py."""
    fail_to_pass: tuple[str, ...]
    pass_to_pass: tuple[str, ...]
    skips_allowed: bool
    """SWE-bench lets a PASS_TO_PASS test be skipped. ScaleSWE does not."""
    evaluation: dict[str, str] | None
    """SWE-bench's own script, and how to read its log. Without it the tests are run with pytest."""

    needs_shell: ClassVar[bool] = True

    @property
    def is_scale_swe(self) -> bool:
        return not self.skips_allowed


def task_of(row: Row, image: str | None, sandbox: SandboxSpec) -> SweTask:
    """`image` may name the row's columns in braces."""
    name = str(row.require("instance_id"))
    is_smith = _is_swe_smith(row)
    # SWE-smith's `base_commit`, where there is one, is on a branch that the image lacks.
    commit = "HEAD" if is_smith else _text(row, "parent_commit", "base_commit", required=True).strip()
    if not is_smith and not re.fullmatch(r"[0-9a-f]{7,64}", commit):
        raise row.error(f"{commit!r:.80} is not the id of a commit")
    if image:
        image = re.sub(r"\{(\w+)\}", lambda found: str(row.require(found[1])), image)
    elif not (image := _text(row, "image_url", "image", "image_name")):
        raise row.error("there is no column 'image' or 'image_url'; set `image`, such as 'mine/{instance_id}'")
    fail_to_pass, pass_to_pass = _tests(row, "FAIL_TO_PASS"), _tests(row, "PASS_TO_PASS")
    if not fail_to_pass:
        raise row.error("FAIL_TO_PASS names no test, so doing nothing would pass")
    project = {key: str(row.get(key) or "") for key in ("repo", "version")}
    odd = next((test for test in fail_to_pass + pass_to_pass if not re.search(r"::|\.py$", test)), None)
    evaluation = None
    if row.get("eval_script"):
        evaluation = {key: _text(row, key, required=True) for key in ("eval_script", "log_parser", "eval_type")}
    elif odd:
        evaluation = own_evaluation(project["repo"], project["version"], _text(row, "test_patch"))
    if evaluation:
        if not find_spec("swebench"):
            raise row.error(f"reading this row's test log takes another package: {install_command('swebench')}")
        evaluation |= project
        if row.get("image_assets") not in (None, {}, "{}"):
            raise row.error("image_assets (pictures for the agent and the tests) are not supported")
    elif odd:
        raise row.error(f"{odd!r:.80} is not a pytest id, and the row has no eval_script that could run it")
    workdir = _text(row, "workdir") or sandbox.workdir or "/testbed"
    return SweTask(
        id=name,
        prompt=_text(row, "problem_statement", required=True),
        info={key: value for key in ("repo", "version", "language") if (value := row.get(key)) is not None},
        sandbox=sandbox.model_copy(update={"image": image, "workdir": workdir}),
        base_commit=commit,
        # Some of ScaleSWE's rows end in a backslash and an n.
        pre_commands=_text(row, "pre_commands").strip().removesuffix("\\n"),
        patch=_text(row, "patch", required=is_smith),
        patch_is_bug=is_smith,
        test_patch=_text(row, "f2p_patch", "test_patch"),
        test_script=_text(row, "f2p_script"),
        fail_to_pass=fail_to_pass,
        pass_to_pass=pass_to_pass,
        skips_allowed=row.column("parent_commit") is None,
        evaluation=evaluation,
    )


def _is_swe_smith(row: Row) -> bool:
    """Copies of the dataset rename images and drop columns, so any one sign will do."""
    named = any("swesmith" in str(row.get(column)) for column in ("image_name", "repo"))
    return named or bool(re.fullmatch(r".+__.+\.[0-9a-f]{8}\.\w.*", str(row.get("instance_id"))))


def _text(row: Row, *names: str, required: bool = False) -> str:
    value = (row.require if required else row.get)(*names)
    if not isinstance(value, str | None):
        raise row.error(f"{row.column(*names)!r} must be text, not {value!r:.60}")
    return value or ""


def _tests(row: Row, name: str) -> tuple[str, ...]:
    if row.column(name) is None:
        row.require(name)
    value: Any = row.get(name) or []
    try:
        tests = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        tests = None
    if not isinstance(tests, list) or not all(isinstance(test, str) for test in tests):
        raise row.error(f"{name} must be a list of test ids, or one in JSON, not {value!r:.60}")
    return tuple(tests)
