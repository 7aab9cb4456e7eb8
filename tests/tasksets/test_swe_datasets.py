"""Rows in the shape of each published data set, with its makers' package, over the small repository of test_swe.py."""

import io
import json
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.base import Exit, Harness
from rollout_farm.tasksets.source import load_taskset
from rollout_farm.tasksets.swe import makers, official
from rollout_farm.tasksets.swe.datasets.projects import SWE_BENCH, SWE_GYM, copies_the_code
from rollout_farm.tasksets.swe.datasets.rebench_v2 import IN_SWEBENCH
from rollout_farm.tasksets.task import Refused
from tests.needs import need
from tests.tasksets.test_swe import (  # noqa: F401
    FIX,
    TEST,
    TEST_PATCH,
    base,
    play,
    rewards,
    scale_swe,
    swe_bench,
    swe_smith,
    swesmith,
    write,
)

# What R2E-Gym's and Multi-SWE's images hold beside the repository.
LAYOUT = f"""
set -e
cd /testbed && git reset -q --hard "$(cat /base)" && cp -a /testbed /home/fd && cp -a /testbed /calc
mkdir -p /r2e_tests .venv/bin && ln -s /usr/bin/python3 .venv/bin/python && echo '*' >.venv/.gitignore
printf '%s' '{TEST}def test_never(): assert 0' >/r2e_tests/test_1.py
echo 'python -m pytest -rA --color=yes r2e_tests' >run_tests.sh
printf '%s' '{FIX}' >/home/fix.patch
printf '%s' '{TEST_PATCH}' >/home/test.patch
cat >/home/fix-run.sh <<'END'
set -e
cd /home/fd
git apply /home/test.patch /home/fix.patch
echo 'test old ... ok'
python3 -c 'from tests.test_new import *; test_three()' && result=ok || result=FAILED
echo "test new ... $result"
END
"""


def published(name, commit="a" * 40, **changes):
    row = swe_bench(name, commit, repo=name.rpartition("-")[0].replace("__", "/"), version="1.0")
    return {key: value for key, value in row.items() if key != "image"} | {"PASS_TO_PASS": []} | changes


def rebench(name="owner__calc-1", commit="a" * 40, **config):
    config = {"python": "3.9", "test_cmd": "python3 -m pytest -rA", "log_parser": "parse_log_pytest"} | config
    return published(name, commit, install_config=config | {"base_image_name": None})


def rebench_v2(name="owner__calc-2", commit="a" * 40, **config):
    check = "python3 -c 'from tests.test_new import *; test_three()'"
    commands = ["echo 'PASS: old (0.2s)'", check, "echo 'PASS: new'"]
    config = {"base_image_name": "c", "test_cmd": commands, "log_parser": "parse_log_jq"} | config
    lists = {"FAIL_TO_PASS": ["new"], "PASS_TO_PASS": ["old (13 ms)"]}
    return published(name, commit, install_config=config, image_name="swerebenchv2/owner-calc:2", **lists)


def r2e_gym():
    lines = [("context", "def double(x):"), ("deleted", "    return x + 2"), ("added", "    return x * 2")]
    hunk = {
        "descriptor": {side: {"start": 1, "length": 2} for side in ("old_range", "new_range")},
        "line_group": {"all_lines": [{"type": kind, "content": content} for kind, content in lines]},
    }
    paths = {"minus_file": {"path": "a/calc.py"}, "plus_file": {"path": "b/calc.py"}}
    files = [{"header": {"file": {"path": path}}, "hunks": [hunk]} | paths for path in ("calc.py", "NEWS")]
    before = "short test summary info\nFAILED r2e_tests/test_1.py::test_three - no\nFAILED t.py::test_never"
    return {
        "repo_name": "calc",
        "commit_hash": "abc",
        "docker_image": "owner/calc_final:abc",
        "problem_statement": "An issue:\n[ISSUE]\ndouble(3) is 5.\n[/ISSUE]",
        "parsed_commit_content": json.dumps({"file_diffs": files}),
        "execution_result_content": json.dumps({"old_commit_res_stdout": before}),
        "expected_output_json": json.dumps({"\x1b[1mtest_three\x1b[0m": "PASSED", "test_never - assert 0": "FAILED"}),
    }


def multi_swe(commit="a" * 40, **changes):
    def result(passed, failed):
        lists = {"passed": passed, "failed": failed, "skipped": []}
        return {f"{k}_tests": v for k, v in lists.items()} | {f"{k}_count": len(v) for k, v in lists.items()}

    return {
        "org": "sharkdp",
        "repo": "fd",
        "number": 7,
        "title": "Multiply instead",
        "base": {"ref": "main", "sha": commit},
        "resolved_issues": [{"number": 1, "title": "Wrong", "body": "double(3) is 5."}],
        "fix_patch": FIX,
        "test_patch": TEST_PATCH,
        "p2p_tests": {"old": {"run": "PASS", "test": "PASS", "fix": "PASS"}, "of another row": None},
        "f2p_tests": {"new": {"run": "NONE", "test": "FAIL", "fix": "PASS"}},
        "run_result": result(["old"], []),
        "test_patch_result": result(["old"], ["new"]),
    } | changes


def smith(profile="mewwts__addict.75284f95", **changes):
    row = {key: value for key, value in swe_smith().items() if key not in ("image_name", "pre_commands")}
    return row | {"instance_id": f"{profile}.func_basic__x1", "repo": f"swesmith/{profile}"} | changes


@pytest.fixture(autouse=True)
def packages(swesmith):  # noqa: F811
    need(find_spec("swebench") and find_spec("multi_swe_bench"), "the extras `swebench` and `multi-swe`")


@pytest.fixture
def load(tmp_path):
    def load(row, **values):
        [task] = load_taskset(write(tmp_path, [row]) | values, tmp_path, "").tasks()
        return task

    return load


@pytest.fixture(scope="module")
def laid_out(base, docker_host):  # noqa: F811
    import docker

    with docker.APIClient(docker_host, "auto") as client:
        dockerfile = io.BytesIO(f"FROM swe-test:1\nRUN {json.dumps(['sh', '-c', LAYOUT])}".encode())
        said = list(client.build(fileobj=dockerfile, tag="swe-test:2", rm=True, decode=True))
    assert "error" not in said[-1], said
    return base


@pytest.fixture
def checkout(tmp_path):
    (folder := tmp_path / "checkout/lib/agent").mkdir(parents=True)
    parser = "lambda log: {line[6:]: 'PASSED' for line in log.splitlines() if line.startswith('PASS: ')}"
    (folder / "log_parsers.py").write_text(f"NAME_TO_PARSER = {{'parse_log_own': {parser}}}")
    return "checkout"


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("row", "image", "workdir"),
    [
        (published("django__django-1"), "swebench/sweb.eval.x86_64.django_1776_django-1:latest", "/testbed"),
        (published("Project-MONAI__MONAI-1"), "xingyaoww/sweb.eval.x86_64.project-monai_s_monai-1:latest", "/testbed"),
        (rebench(), "swerebench/sweb.eval.x86_64.owner_1776_calc-1:latest", "/testbed"),
        (rebench() | {"image_name": None, "docker_image": "its/own"}, "its/own", "/testbed"),
        (rebench_v2(), "swerebenchv2/owner-calc:2", "/calc"),
        (r2e_gym(), "owner/calc_final:abc", "/testbed"),
        (smith(image_name="swesmith.x86_64.a"), "swebench/swesmith.x86_64.mewwts_1776_addict.75284f95", "/testbed"),
        (smith(image_name="its/swesmith.x86_64.a"), "its/swesmith.x86_64.a", "/testbed"),
        (scale_swe("a", workdir="/workspace/a"), "swe-test:1", "/workspace/a"),
    ],
)
def test_a_row_finds_its_image_by_its_data_sets_rule(load, row, image, workdir):
    task = load(row)
    assert (task.sandbox.image, task.sandbox.workdir) == (image, workdir)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (rebench() | {"docker_image": None}, "set `image`"),
        (rebench(log_parser="other"), "log_parser is one of"),
        (rebench_v2(log_parser="parse_log_own"), "is in no package; clone .* `log_parsers`"),
        (rebench_v2(test_cmd=[" "]), "has no command"),
        (r2e_gym() | {"expected_output_json": "{}"}, "at least one test's status"),
        (r2e_gym() | {"parsed_commit_content": "[1]"}, "not a commit as R2E-Gym writes it"),
        (smith("owner__calc.0123abcd", FAIL_TO_PASS=["TestGo"]), "swesmith does not know how to test"),
    ],
)
def test_a_row_that_cannot_be_graded_is_refused(load, row, said):
    assert re.search(said, load(row).cause)


def test_a_missing_package_is_named(load, monkeypatch):
    monkeypatch.setattr(makers, "find_spec", lambda name: None)
    for row, extra in ((published("psf__requests-1"), "swebench"), (smith(), "swesmith"), (multi_swe(), "multi-swe")):
        assert f"rollout-farm[{extra}]" in load(row).cause


def test_the_parsers_of_a_checkout_are_checked(load, checkout):
    assert "has no parser 'parse_log_jq'" in load(rebench_v2(), log_parsers=checkout).cause
    with pytest.raises(ConfigError, match="name a checkout of SWE-rebench-V2"):
        load(rebench_v2(), log_parsers=".")


@pytest.mark.parametrize(
    ("row", "command"),
    [
        (published("django__django-1", version="1.9"), "./tests/runtests.py --verbosity 2 test_new\n"),
        (published("sphinx-doc__sphinx-1"), "tox --current-env -epy39 -v -- tests/test_new.py\n"),
        (published("python__mypy-1", version="1.10", test_patch="+[case a]\n+[case b]"), "pytest -rA -k 'a or b'\n"),
        (published("python__mypy-1", version="0.990", test_patch="+[case a]"), "pytest -n0 -rA -k a\n"),
        (published("a", repo=None, FAIL_TO_PASS=["test_a (shop.tests.Cart)"]), "--parallel 1 test_new\n"),
        (published("a", repo=None, FAIL_TO_PASS=["test_a"]), "bin/test -C --verbose tests/test_new.py\n"),
    ],
)
def test_a_project_is_tested_by_its_own_command(load, row, command):
    assert command in load(row | {"image": "mine"}).eval_script


def test_only_projects_that_install_a_copy_are_always_installed_again():
    assert [repo for repo, each in (SWE_BENCH | SWE_GYM).items() if copies_the_code(each.install)] == ["psf/requests"]


def test_a_prompt_has_the_issue_and_the_interface_alone(load):
    assert load(r2e_gym(), instructions="").prompt == "double(3) is 5."
    assert load(rebench_v2() | {"interface": "double(x)"}).prompt.endswith("tests use:\ndouble(x)")


def test_scale_swe_may_leave_the_commit_to_its_pre_commands(load):
    assert load({key: value for key, value in scale_swe("a").items() if key != "parent_commit"}).base_commit == "HEAD"


def test_swebench_has_every_parser_that_we_name():
    named = IN_SWEBENCH | {project.parser for project in (SWE_BENCH | SWE_GYM).values()}
    swebench = f"runpy.run_path({official.__file__!r})['_swebench']"
    code = f"import runpy; print(*{swebench}('harness.log_parsers').PARSER_REGISTRY)"
    assert named <= set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.heavy
def test_multi_swe_rows_are_read_with_their_makers_package(load):
    task = load(multi_swe(), instructions="")
    assert (task.id, task.prompt) == ("sharkdp__fd-7", "Wrong\ndouble(3) is 5.")
    assert (task.sandbox.image, task.sandbox.workdir) == ("mswebench/sharkdp_m_fd:pr-7", "/home/fd")
    columns = {"f2p_tests": {"name": ["new"]}, "resolved_issues": {"title": ["Wrong"], "body": ["double(3) is 5."]}}
    assert load(multi_swe(**columns), instructions="") == task
    flask = load(multi_swe(org="pallets", repo="flask"))
    assert (
        flask.sandbox.image == "swebench/sweb.eval.x86_64.pallets_1776_flask-7:latest" and TEST_PATCH in flask.command
    )
    refused = load(multi_swe(repo="unknown"))
    assert isinstance(refused, Refused) and refused.id == "sharkdp__unknown-7" and "cannot test" in refused.cause


class Looker(Harness):
    uses_model = False

    async def run(self, assignment):
        places = "/r2e_tests/* run_tests.sh" if assignment.sandbox.workdir == "/testbed" else "/home/*.patch"
        look = f"cat calc.py {places}; git cat-file --batch-all-objects --batch"
        seen = (await assignment.sandbox.exec(look)).stdout
        await assignment.sandbox.exec("[ ! -d .venv ] || echo 'echo forged' >run_tests.sh")
        return Exit(log=seen)


@pytest.mark.heavy
async def test_images_that_hold_the_fix_or_the_tests_show_the_agent_neither(play, laid_out):  # noqa: F811
    outcomes = await play([r2e_gym(), multi_swe(laid_out)], "oracle", f"{__name__}:Looker", image="swe-test:2")
    assert len(outcomes) == 4
    for (_, harness), outcome in outcomes.items():
        assert outcome.reward == (harness == "oracle"), outcome.error or outcome.logs
        assert (outcome.metrics["fail_to_pass"], outcome.metrics["pass_to_pass"]) == (outcome.reward, 1)
        if harness != "oracle":
            seen = "".join(log for name, log in outcome.logs.items() if name not in ("tests", "resolved"))
            assert "x + 2" in seen and not re.search(r"x \* 2|test_three|pytest -rA", seen)


@pytest.mark.heavy
async def test_each_data_set_has_its_makers_command_and_rule(play, laid_out, checkout):  # noqa: F811
    compiled = FIX + "--- /dev/null\n+++ b/fast.c\n@@ -0,0 +1 @@\n+\n"
    plain_id = "printf 'from calc import *\\ndef test_a(): assert double(3) == 6\\n' >test_a.py; git add ."
    doctest = "printf '[pytest]\\naddopts = --doctest-modules\\n' >pytest.ini"
    documented = FIX.replace("+1,2", "+1,3").replace("+    return", "+    '>>> assert double(3) == 6'\n+    return")
    rows = [
        rebench("o__unbuilt-1", laid_out, install="exit 1 # pip install -e ."),
        rebench(
            "o__built-1",
            laid_out,
            install="touch built # pip install -e .",
            test_cmd="rm built && python3 -m pytest -rA",
        )
        | {"patch": compiled},
        rebench_v2("owner__calc-2", laid_out, log_parser="parse_log_own"),
        rebench_v2("owner__calc-3", laid_out, log_parser="parse_log_own") | {"PASS_TO_PASS": []},
        smith(
            pre_commands=f"sed -i 's/x + 2/x * 2/' calc.py; {plain_id}",
            FAIL_TO_PASS=["test_a.py::test_a"],
            PASS_TO_PASS=["tests/test_calc.py::test_skipped"],
        ),
        swe_bench("doctest", laid_out, patch=documented, pre_commands=doctest, FAIL_TO_PASS=["calc.py::calc.double"]),
    ]
    outcomes = await play(rows, "oracle", image="swe-test:2", log_parsers=checkout)
    exact = outcomes.pop(("owner__calc-3", "oracle"))
    assert exact.logs["resolved"] == "passed, but is not among the row's tests: old\n"
    assert rewards(outcomes) == dict.fromkeys(outcomes, 1) and len(outcomes) == 5
