"""Multi-SWE-bench and Multi-SWE-RL: a script in the image applies both patches, and `multi_swe_bench` reads its log."""

from typing import Any

from rollout_farm.errors import Unexplained, describe
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe import makers
from rollout_farm.tasksets.swe.grading import GradedTask, Grading, Verdict
from rollout_farm.tasksets.swe.instance import Options, commit, identity, parsed, text
from rollout_farm.tasksets.swe.official import multi_swe_instance
from rollout_farm.tasksets.swe.repository import Repository, tail

_FIX = "/home/fix.patch"
# git takes no empty patch.
_NO_CHANGE = b"--- /dev/null\n+++ b/.no-change\n@@ -0,0 +1 @@\n+\n"


class MultiSweTask(GradedTask):
    command: str
    pull_request: dict[str, Any]
    """As `multi_swe_bench` takes it, but for the patches."""
    before: tuple[dict[str, Any], dict[str, Any]]
    """What the tests did with no patch, and with the test patch alone."""

    async def install_tests(self, repository: Repository) -> list[str]:
        return []

    async def run_tests(self, grading: Grading) -> Verdict:
        # What is left of the agent's patch is taken out again, since each script has its own way to apply it.
        repository = grading.repository
        try:
            patch = await repository.diff()
        except OSError as error:
            raise Unexplained("grader", f"the patch could not be read back: {error}") from None
        await repository.sandbox.write_file(_FIX, patch or _NO_CHANGE)
        if patch and (result := await repository.run(f"git apply --reverse --whitespace=nowarn {_FIX}")).exit_code:
            raise Unexplained("grader", f"the patch could not be taken out again: {tail(result)}")
        log = (await grading.run_script(self.command)).stdout
        pull_request = self.pull_request | {"fix_patch": self.patch, "test_patch": self.test_patch}
        report = await makers.ask("multi_swe_report", pull_request=pull_request, before=self.before, log=log)
        return Verdict(set(report["passed"]), report["objection"])


def knows(row: Row) -> bool:
    return row.column("fix_patch") is not None and row.column("org") is not None


def task_of(row: Row, options: Options) -> MultiSweTask:
    makers.require(row, "multi_swe_bench", "multi-swe")
    org, repo = text(row, "org", required=True), text(row, "repo", required=True)
    patches = {name: text(row, name) for name in ("fix_patch", "test_patch")}
    pull_request: dict[str, Any] = {
        **{name: text(row, name) for name in ("org", "repo", "state", "tag", "number_interval")},
        "number": row.require("number"),
        "base": {"label": "", "ref": text(row, "base.ref"), "sha": commit(row, "base.sha")},
        "title": "",
        "body": "",
        "resolved_issues": [],
    }
    try:
        instance = multi_swe_instance(pull_request | patches)
        built, command = instance.dependency(), instance.fix_patch_run()
        # The package gives another owner for some images, but all that are published are under this one.
        image, workdir = f"mswebench/{org}_m_{repo}:{built.image_tag()}".lower(), f"/home/{repo}"
        if type(built).__name__ == "SWEImageDefault":  # SWE-bench's image, to which the makers add only the script.
            image, workdir, command = built.dependency().lower(), "/testbed", built.files()[0].content
    except Exception as error:
        raise row.error(f"the package multi_swe_bench cannot test {org}/{repo}: {describe(error)}") from None
    if not (fail_to_pass := [test for kind in ("f2p", "s2p", "n2p") for test in _tests(row, f"{kind}_tests")]):
        raise row.error("f2p_tests, s2p_tests and n2p_tests name no test, so doing nothing would pass")
    return MultiSweTask(
        **identity(row),
        prompt=text(row, "problem_statement") or _issues(row),
        sandbox=options.sandbox(row, image, workdir),
        base_commit=commit(row, "base.sha"),
        patch=patches["fix_patch"],
        test_patch=patches["test_patch"],
        fail_to_pass=tuple(fail_to_pass),
        pass_to_pass=tuple(_tests(row, "p2p_tests")),
        hidden=(_FIX, "/home/test.patch"),
        command=command,
        pull_request=pull_request,
        before=(_object(row, "run_result"), _object(row, "test_patch_result")),
    )


def _object(row: Row, name: str) -> dict[str, Any]:
    if not isinstance(value := parsed(row.require(name)), dict):
        raise row.error(f"{name!r} must be an object, not {value!r:.60}")
    return value


def _tests(row: Row, name: str) -> list[str]:
    """Parquet copies have a list for each field, or give each row the tests of all the others as nulls."""
    tests = _object(row, name) if row.get(name) else {}
    if isinstance(tests.get("name"), list):
        return list(map(str, tests["name"]))
    return [test for test, statuses in tests.items() if statuses is not None]


def _issues(row: Row) -> str:
    """The pull request's own title and body tell how it was fixed, so they are left out."""
    issues: Any = parsed(row.require("resolved_issues"))
    try:
        if isinstance(issues, dict):
            issues = [dict(zip(issues, values, strict=True)) for values in zip(*issues.values(), strict=True)]
        statement = "\n\n".join(f"{issue['title']}\n{issue['body'] or ''}".strip() for issue in issues)
    except (KeyError, TypeError, ValueError):
        statement = ""
    if not statement:
        raise row.error("'resolved_issues' must list the title and body of at least one issue")
    return statement
