"""SWE-rebench V2, graded as its makers' scripts/eval.py does it: exactly the listed tests must pass."""

import re

from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe import makers
from rollout_farm.tasksets.swe.grading import GradedTask, Grading, Verdict
from rollout_farm.tasksets.swe.instance import Options, commands, commit, named_image, text, usual_columns

# The makers' parsers are in no package. They took these from `swebench`, and have not changed what counts as a pass.
IN_SWEBENCH = frozenset(
    f"parse_log_{name}"
    for names in (
        ("pytest", "pytest_options", "django", "gotest", "cargo", "ant", "jq", "doctest", "googletest"),
        ("micropython_test", "minitest", "cucumber", "ruby_unit", "rspec_transformed_json"),
        ("chart_js", "jest_json", "vitest", "karma", "tap"),
    )
    for name in names
)
# Some runners put a test's time in its name.
_NUMBER = r"\d+(\.\d+)?"
_TIMES = (rf"\[\s*{_NUMBER}\s*m?s\s*\]\s*$", rf"(?<!\s)\s+in\s+{_NUMBER}\s+m?sec\b", rf"\(\s*{_NUMBER}\s*m?s\s*\)\s*$")
_SET_UP = "set -e\nexport _JAVA_OPTIONS=-Djava.net.preferIPv6Addresses=false\n"


class RebenchV2Task(GradedTask):
    test_commands: tuple[str, ...]
    log_parser: str

    async def run_tests(self, grading: Grading) -> Verdict:
        result = await grading.run_script(_SET_UP + "\n".join(self.test_commands))
        checkout = grading.log_parsers and str(grading.log_parsers)
        statuses = await makers.ask("rebench_statuses", checkout=checkout, parser=self.log_parser, log=result.stdout)
        statuses = {_timeless(test): status for test, status in statuses.items()}
        passed = {test for test, status in statuses.items() if status == "PASSED"}
        listed = self.fail_to_pass + self.pass_to_pass
        others = sorted(passed - set(map(_timeless, listed)))
        objection = "\n".join(f"passed, but is not among the row's tests: {test}" for test in others)
        return Verdict({test for test in listed if _timeless(test) in passed}, objection)


def _timeless(test: str) -> str:
    for time in _TIMES:
        test = re.sub(time, "", test, flags=re.IGNORECASE)
    return test.strip()


def knows(row: Row) -> bool:
    base = row.get("install_config.base_image_name") or row.get("install_config.image_name")
    return "swerebenchv2" in named_image(row) or bool(base and not row.get("install_config.python"))


def task_of(row: Row, options: Options) -> RebenchV2Task:
    parser = text(row, "install_config.log_parser", required=True)
    if options.log_parsers:
        if parser not in makers.names("rebench_parser_names", checkout=str(options.log_parsers)):
            raise row.error(f"{options.log_parsers} has no parser {parser!r:.60}; pull its newest commit")
    elif parser in IN_SWEBENCH:
        makers.require(row, "swebench")
    else:
        source = "https://github.com/SWE-rebench/SWE-rebench-V2"
        raise row.error(f"the parser {parser!r:.60} is in no package; clone {source}, and set `log_parsers` to it")
    if not (test_commands := commands(row, "install_config.test_cmd")):
        raise row.error("'install_config.test_cmd' has no command")
    return RebenchV2Task(
        **usual_columns(row) | {"pre_commands": "git reset --quiet --hard"},
        sandbox=options.sandbox(row, workdir="/" + text(row, "repo", required=True).rpartition("/")[2]),
        base_commit=commit(row),
        test_commands=tuple(test_commands),
        log_parser=parser,
    )
