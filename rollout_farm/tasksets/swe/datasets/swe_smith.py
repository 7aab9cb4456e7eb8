"""SWE-smith, whose image has sound code and whose `patch` adds the bug. `swesmith` knows how to test it."""

import re

from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe import makers
from rollout_farm.tasksets.swe.datasets.plain import PytestTask, check_ids
from rollout_farm.tasksets.swe.grading import GradedTask, Grading, Verdict
from rollout_farm.tasksets.swe.instance import Options, named_image, text, usual_columns
from rollout_farm.tasksets.swe.repository import TEST_FILE, files_of_patch


class SweSmithTask(GradedTask):
    profile: str
    """The repository's name in `swesmith`."""

    patch_is_bug = True

    async def run_tests(self, grading: Grading) -> Verdict:
        row = {"instance_id": f"{self.profile}.bug", "patch": self.patch}
        lists = {"FAIL_TO_PASS": self.fail_to_pass, "PASS_TO_PASS": self.pass_to_pass}
        command = await makers.ask("swesmith_command", repository=self.profile, row=row | lists)
        result = await grading.run_script(command, "-uo pipefail")
        statuses = await makers.ask("swesmith_statuses", repository=self.profile, log=result.stdout)
        passed = {test for test, status in statuses.items() if status in ("PASSED", "XFAIL")}
        skipped = {test for test, status in statuses.items() if status == "SKIPPED"}
        return Verdict(passed | (skipped - set(self.fail_to_pass)))


class OwnSmithTask(PytestTask):
    """Made with SWE-smith's tools, from a repository that `swesmith` does not list."""

    patch_is_bug = True


def knows(row: Row) -> bool:
    """Copies of the dataset rename images and drop columns, so any one sign will do."""
    named = any("swesmith" in str(row.get(column)) for column in ("image_name", "repo"))
    return named or bool(re.fullmatch(r".+__.+\.[0-9a-f]{8}\.\w.*", str(row.get("instance_id"))))


def task_of(row: Row, options: Options) -> GradedTask:
    # Its `base_commit`, where there is one, is on a branch that the image lacks.
    columns = usual_columns(row) | {"patch": text(row, "patch", required=True)}
    profile = columns["id"].rpartition(".")[0]
    image = f"swebench/swesmith.x86_64.{profile.replace('__', '_1776_')}".lower()
    sandbox = options.sandbox(row, image)
    if not options.image and named_image(row).startswith("swesmith."):  # The first rows name a local image.
        sandbox = sandbox.model_copy(update={"image": image})
    # The makers' branch for a task lacks the files of its failing tests.
    failing = {test.partition("::")[0] for test in columns["fail_to_pass"]} - set(files_of_patch(columns["patch"]))
    columns |= {"sandbox": sandbox, "hidden": sorted(filter(TEST_FILE.search, failing))}
    makers.require(row, "swesmith", "swesmith")
    if profile in makers.names("swesmith_repositories"):
        return SweSmithTask(**columns, profile=profile)
    task = OwnSmithTask(**columns)
    check_ids(row, task, f"the package swesmith does not know how to test {profile!r}")
    return task
