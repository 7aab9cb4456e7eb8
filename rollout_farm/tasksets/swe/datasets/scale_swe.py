"""Scale-SWE, graded as its makers' AweAgent does it."""

import re

from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe.datasets.plain import PytestTask, check_ids
from rollout_farm.tasksets.swe.instance import Options, commit, text, usual_columns
from rollout_farm.tasksets.swe.repository import Repository

# The `pre_commands` end in this, which can take minutes. prepare.sh removes the same objects.
_LAST_GC = re.compile(r"(^|&&|;|\n)\s*git gc( +--[\w=-]+)*\s*$")


class ScaleSweTask(PytestTask):
    test_script: str

    pytest_options = ("-o", "addopts=")

    async def install_tests(self, repository: Repository) -> list[str]:
        tests = await super().install_tests(repository)
        if self.test_script:
            await repository.sandbox.write_file("test_fail_to_pass.py", self.test_script)
        return tests


def knows(row: Row) -> bool:
    return row.column("parent_commit", "f2p_script") is not None


def task_of(row: Row, options: Options) -> ScaleSweTask:
    columns = usual_columns(row)
    # An image may have the branch already.
    pre_commands = _LAST_GC.sub("", columns.pop("pre_commands")).replace("checkout -b scaleswe", "checkout -B scaleswe")
    # Some copies have no column for the commit, since `pre_commands` check it out.
    column = row.column("parent_commit", "base_commit")
    task = ScaleSweTask(
        **columns,
        sandbox=options.sandbox(row),
        base_commit="HEAD" if pre_commands and not column else commit(row, column or "parent_commit"),
        pre_commands=pre_commands,
        test_script=text(row, "f2p_script"),
    )
    check_ids(row, task)
    return task
