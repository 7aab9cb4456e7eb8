"""R2E-Gym, whose image has the tests and their command. Every test must end as it did at the fix, failures too."""

import re
from collections.abc import Iterator
from typing import Any

from rollout_farm.errors import Failure
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe.grading import GradedTask, Grading, Verdict
from rollout_farm.tasksets.swe.instance import Options, identity, parsed, text
from rollout_farm.tasksets.swe.repository import Repository, tail

_RECORDS = (
    "syn_issue",
    "expected_test_output",
    "execution_result",
    "parsed_commit",
    "modified_files",
    "modified_entities",
)
_HIDDEN = ("/r2e_tests", "r2e_tests", "run_tests.sh", *(f"{name}.json" for name in _RECORDS))
_LINK_TESTS = """
test -f run_tests.sh || { echo "there is no run_tests.sh"; exit 1; }
if [ -d /r2e_tests ]; then rm -rf r2e_tests && ln -s /r2e_tests r2e_tests; fi
find r2e_tests/ -name '*.pyc' -delete
"""
_COLOUR = re.compile(r"\x1b\[[0-9;]*m|\r")
_SIGNS = {"context": " ", "added": "+", "deleted": "-", "note": "\\ "}


class R2eGymTask(GradedTask):
    expected: dict[str, str]

    programs = ".venv/bin"

    async def install_tests(self, repository: Repository) -> list[str]:
        if (result := await repository.run(_LINK_TESTS)).exit_code:
            raise Failure("grader", f"the image does not have R2E-Gym's tests: {tail(result)}", retry=False)
        return []

    async def run_tests(self, grading: Grading) -> Verdict:
        statuses = _statuses((await grading.run("bash run_tests.sh")).stdout)
        others = sorted(statuses.keys() - self.expected.keys())
        objection = "\n".join(f"ran, but is not among the row's tests: {test}" for test in others)
        return Verdict({test for test, status in self.expected.items() if statuses.get(test) == status}, objection)


def _statuses(log: str) -> dict[str, str]:
    """pytest's summary as the makers read it, since that made the expected statuses. Their code is in no package."""
    parts = _COLOUR.sub("", log).split("short test summary info")
    statuses = {}
    for line in parts[1].strip().split("\n") if len(parts) > 1 else ():
        if status := next((word for word in ("PASSED", "FAILED", "ERROR") if word in line), None):
            statuses[_name(line.partition("::")[2].replace("::", "."))] = status
    return statuses


def _name(test: str) -> str:
    return _COLOUR.sub("", test).partition(" - ")[0]


def knows(row: Row) -> bool:
    return row.column("expected_output_json") is not None and row.column("base_commit") is None


def task_of(row: Row, options: Options) -> R2eGymTask:
    written = parsed(row.require("expected_output_json"))
    if not (written and isinstance(written, dict) and all(isinstance(status, str) for status in written.values())):
        raise row.error(f"'expected_output_json' must give at least one test's status, not {written!r:.60}")
    expected = {_name(test): status for test, status in sorted(written.items())}
    before = _statuses(text(row, "execution_result_content.old_commit_res_stdout"))
    statement = text(row, "problem_statement", required=True)
    issue = re.search(r"\[ISSUE\](.*)\[/ISSUE\]", statement, re.DOTALL)
    try:
        patch = "".join(f"{line}\n" for line in _patch_lines(parsed(row.get("parsed_commit_content"))))
    except (KeyError, TypeError, AttributeError) as error:
        raise row.error(f"'parsed_commit_content' is not a commit as R2E-Gym writes it: {error!r:.80}") from None
    return R2eGymTask(
        **identity(row),
        prompt=issue[1].strip() if issue else statement,
        sandbox=options.sandbox(row),
        patch=patch,
        fail_to_pass=tuple(test for test, status in expected.items() if before.get(test) != status),
        pass_to_pass=tuple(test for test, status in expected.items() if before.get(test) == status),
        hidden=_HIDDEN,
        expected=expected,
    )


def _patch_lines(commit: Any) -> Iterator[str]:
    """The makers' reference patch has the commit's Python files alone."""
    for file in commit["file_diffs"] if commit else ():
        if not (path := file["header"]["file"]["path"]).endswith(".py"):
            continue
        yield f"diff --git a/{path} b/{path}"
        yield from filter(None, [file["header"].get("misc_line")])
        if file["hunks"]:
            yield from (f"--- {file['minus_file']['path']}", f"+++ {file['plus_file']['path']}")
        for hunk in file["hunks"]:
            old, new = (_range(hunk["descriptor"][side]) for side in ("old_range", "new_range"))
            yield f"@@ -{old} +{new} @@"
            yield from (_SIGNS[line["type"]] + line["content"] for line in hunk["line_group"]["all_lines"])


def _range(lines: dict[str, Any]) -> str:
    return f"{lines['start']},{1 if lines.get('length') is None else lines['length']}"
