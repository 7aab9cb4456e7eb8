"""SWE-bench, SWE-Gym and the first SWE-rebench: an eval script, whose log `swebench` reads."""

import re
from typing import Any

from rollout_farm.errors import Unexplained
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.swe import makers
from rollout_farm.tasksets.swe.datasets.projects import (
    SWE_BENCH,
    SWE_GYM,
    copies_the_code,
    mypy_cases,
    project_of,
    selection,
)
from rollout_farm.tasksets.swe.grading import GradedTask, Grading, Verdict
from rollout_farm.tasksets.swe.instance import Options, commands, commit, parsed, text, usual_columns
from rollout_farm.tasksets.swe.repository import Repository, files_of_patch, tail

_START_OF_TESTS = ">>>>> Start Test Output"
_END_OF_TESTS = ">>>>> End Test Output"
# With the runner's exit code in the log, swebench disbelieves a failed run that printed only passes.
_WITH_EXIT_CODE = r'exit_code=$?\n\g<0>\necho ">>>>> Test Exit Code: $exit_code"'
_CONDA = "if [ -f /opt/miniconda3/bin/activate ]; then source /opt/miniconda3/bin/activate; conda activate testbed; fi"
_NEEDS_NO_BUILD = re.compile(r"(?<!setup)(?<!setup_package)\.py$|\.(rst|md)$")
_REBENCH_PARSERS = ("parse_log_pytest", "parse_log_pytest_options", "parse_log_pytest_v2")
_FORMS_OF_IDS = {"django/django": r"\w+ \(\w+(\.\w+)+\)", "sympy/sympy": r"test_\w+"}


class SweBenchTask(GradedTask):
    set_up: str = ""
    install: str = ""
    eval_script: str
    applies_tests: bool = False
    """Whether the script has the test patch in it."""
    log_parser: str
    eval_type: str = "pass_and_fail"

    async def install_tests(self, repository: Repository) -> list[str]:
        return [] if self.applies_tests else await super().install_tests(repository)

    async def run_tests(self, grading: Grading) -> Verdict:
        # The makers always install. That mostly takes a download, and changes nothing for a patch to Python alone.
        changed = files_of_patch(grading.patch.decode(errors="replace"))
        installs = copies_the_code(self.install) or not all(map(_NEEDS_NO_BUILD.search, changed))
        script = "\n".join([self.set_up, self.install if installs else "", self.eval_script])
        result = await grading.run_script(script, "-uxo pipefail")
        if _START_OF_TESTS not in result.stdout:
            raise Unexplained("grader", f"the eval_script ended before its tests began: {tail(result)}")
        row = {"instance_id": self.id, "FAIL_TO_PASS": self.fail_to_pass, "PASS_TO_PASS": self.pass_to_pass}
        row |= {key: str(self.info.get(key, "")) for key in ("repo", "version")}
        row |= {"log_parser": self.log_parser, "eval_type": self.eval_type}
        report = await makers.ask("swebench_report", row=row, log=result.stdout)
        if report["never_ran"]:
            raise Unexplained("grader", f"the eval_script ran no tests: {report['never_ran']}")
        return Verdict(set(report["held"]))


def knows(row: Row) -> bool:
    return bool(row.get("eval_script") or row.get("install_config")) or _repo(row) in SWE_BENCH | SWE_GYM


def task_of(row: Row, options: Options) -> SweBenchTask:
    columns, repo = usual_columns(row), _repo(row)
    name = columns["id"]
    image: str | None = _image("swebench", name)
    if row.get("eval_script"):
        columns |= _own_script(row)
    elif row.get("install_config"):
        # Only some of its rows have an image, and the others have null there.
        image = None if row.column("docker_image") else _image("swerebench", name)
        columns |= _rebench_script(row, selection(repo, columns["test_patch"]))
    else:
        project = project_of(repo, str(row.get("version") or ""))
        tests = mypy_cases(columns["test_patch"]) if repo == "python/mypy" else selection(repo, columns["test_patch"])
        script = _marked(f"{project.test} {tests}")
        if repo in SWE_GYM:
            image = _image("xingyaoww", name, "_s_")
        columns |= {"eval_script": script if repo in SWE_GYM else _with_exit_code(script), "log_parser": project.parser}
        columns |= {"set_up": f"{_CONDA}\n{project.set_up}", "install": project.install}
    makers.require(row, "swebench")
    return SweBenchTask(**columns, base_commit=commit(row), sandbox=options.sandbox(row, image))


def _image(owner: str, name: str, separator: str = "_1776_") -> str:
    return f"{owner}/sweb.eval.x86_64.{name.replace('__', separator)}:latest".lower()


def _marked(test: str) -> str:
    return f": '{_START_OF_TESTS}'\n{test}\n: '{_END_OF_TESTS}'\n"


def _with_exit_code(script: str) -> str:
    return re.sub(f"(?m)^.*{_END_OF_TESTS}.*$", _WITH_EXIT_CODE, script, count=1)


def _own_script(row: Row) -> dict[str, Any]:
    if row.get("image_assets") not in (None, {}, "{}"):
        raise row.error("image_assets (pictures for the agent and the tests) are not supported")
    parsing = {key: text(row, key, required=True) for key in ("log_parser", "eval_type")}
    return parsing | {"eval_script": _with_exit_code(text(row, "eval_script")), "applies_tests": True}


def _rebench_script(row: Row, tests: str) -> dict[str, Any]:
    if (parser := text(row, "install_config.log_parser", required=True)) not in _REBENCH_PARSERS:
        raise row.error(f"SWE-rebench's log_parser is one of {', '.join(_REBENCH_PARSERS)}, not {parser!r:.60}")
    return {
        "set_up": "\n".join(
            [_CONDA, "export LANG=C.UTF-8 LC_ALL=C.UTF-8", *commands(row, "install_config.eval_commands")]
        ),
        "install": "\n".join(commands(row, "install_config.install")),
        "eval_script": _marked(f"{text(row, 'install_config.test_cmd', required=True).strip()} {tests}"),
        "log_parser": parser,
    }


def _repo(row: Row) -> str:
    """A row that does not name it is known by its id, or else by the form of its failing tests' ids."""
    if repo := row.get("repo"):
        return str(repo).lower()
    if found := re.fullmatch(r"(.+?)__(.+)-\d+", str(row.get("instance_id"))):
        return f"{found[1]}/{found[2]}".lower()
    tests = parsed(row.get("FAIL_TO_PASS"))
    first = str(tests[0]) if tests and isinstance(tests, list) else ""
    return next((repo for repo, form in _FORMS_OF_IDS.items() if re.fullmatch(form, first)), "")
