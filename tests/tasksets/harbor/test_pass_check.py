"""What is read from a test.sh, and what its tests then report under the real pytest."""

import subprocess
import sys

import pytest

from rollout_farm.tasksets.harbor.pass_check import find_pass_check
from rollout_farm.tasksets.harbor.script import PRIVATE_REWARD, with_private_reward
from tests.tasksets.harbor.folders import REWARD, passes_if

ONE, ZERO = f"echo 1 > {REWARD}", f"echo 0 > {REWARD}"
VERDICT = f"if [ $? -eq 0 ]; then\n  {ONE}\nelse\n  {ZERO}\nfi"
FILES = {"test_a.py": b"def test_it(): pass", "helper.py": b"def test_other(): pass"}
MUST_PASS, MUST_LOAD = {"test_a.py": ("test_it",)}, {"test_a.py": ()}


def required(script, files=FILES):
    pass_check = find_pass_check(script, files)
    return pass_check and pass_check.required


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (
            f"uvx \\\n -w pytest==8.4.1 \\\n pytest --ctrf /logs/c.json /tests/test_a.py -rA\n\n# Now\n{VERDICT}",
            MUST_PASS,
        ),
        (f"cd /tests\nuv run pytest test_a.py\n{VERDICT}", MUST_PASS),
        (passes_if("python3 -m pytest -p no:cacheprovider /tests >&2"), MUST_PASS),
        (f"pytest /tests 2>&1 && {ONE} || {ZERO}", MUST_PASS),
        (f"pytest /tests\nA=$?\nmake\nB=$?\nif [ $A -eq 0 ] && [ $B -eq 0 ]; then {ONE}; fi", MUST_PASS),
        (f"if pytest /tests; then reward=1; else reward=0; fi\necho $reward >{REWARD}", MUST_PASS),
        (f"set -o pipefail\npytest /tests | tee log\n{VERDICT}", MUST_PASS),
        (f"pytest /tests\nif [ $? -ne 0 ]; then {ZERO}; else {ONE}; fi", MUST_PASS),
        # A reward of 1 need not mean that every test passed.
        (f"pytest /tests\npython3 count.py\n{VERDICT}", MUST_LOAD),
        (f"pytest /tests\nA=$?\nif [ $A -eq 0 ] || [ -e /ok ]; then {ONE}; fi", MUST_LOAD),
        (f"pytest /tests\n{VERDICT}\n[ -e /ok ] && {ONE}", MUST_LOAD),
        # Nor even that any ran.
        (f"pytest /tests || true\n{VERDICT}", None),
        (f"pytest /tests | tee log\n{VERDICT}", None),
        (f"pytest /tests -k quick\n{VERDICT}", None),
        (f"pytest /tests/test_a.py::test_it\n{VERDICT}", None),
        (f"export PYTEST_ADDOPTS=--co\npytest /tests\n{VERDICT}", None),
        (f"if [ -e /quick ]; then\n make\nelse\n pytest /tests\nfi\n{VERDICT}", None),
        (f"pip install pytest\npytest test_a.py\n{VERDICT}", None),
    ],
)
def test_tests_must_pass_only_where_the_script_leaves_no_doubt(script, expected):
    assert required(script) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"conftest.py": b"def pytest_collection_modifyitems(items): items.pop()"}, MUST_LOAD),
        ({"pytest.ini": b"[pytest]\naddopts = -m quick"}, MUST_LOAD),
        ({"test_a.py": b"pytest.importorskip('torch')\ndef test_it(): pass"}, None),
        ({"test_a.py": b"@pytest.fixture\ndef gpu(): pytest.skip()\ndef test_it(gpu): pass"}, None),
        ({"test_a.py": b"print 'Python 2'"}, None),
    ],
)
def test_tests_that_the_task_may_excuse_need_not_pass(files, expected):
    assert required(f"pytest /tests\n{VERDICT}", FILES | files) == expected


@pytest.mark.parametrize(
    "script",
    [
        ZERO,
        f"{ONE}; cat {REWARD}",
        f"echo 1 >new; mv new {REWARD}",
        f"su grader -c 'echo 1 > {REWARD}'",
        f"exec 8>lock; {ONE}",
        f"#!/usr/bin/python3\n{ONE}",
    ],
)
def test_a_script_that_does_more_with_its_reward_file_keeps_it(script):
    assert with_private_reward(script) is None


def test_redirections_to_the_reward_file_are_made_private():
    script = f'{ZERO}\necho "$score" >"{REWARD}"  # reward.txt'
    assert with_private_reward(script) == f'echo 0 >{PRIVATE_REWARD}\necho "$score" >{PRIVATE_REWARD}  # reward.txt'


SUITE = b"""
import os, unittest, pytest
from unittest import mock

@pytest.fixture
def test_data(): return 1
def test_fixture(test_data, monkeypatch): monkeypatch.setattr(os, "write", None)
@pytest.mark.parametrize("a", [1, 2])
@pytest.mark.parametrize("b", range(2))
def test_cases(a, b): pass
@pytest.mark.parametrize("a", [])
def test_no_cases(a): assert False
@mock.patch("os.getcwd")
def test_mocked(getcwd, tmp_path): assert os.getcwd is getcwd
@pytest.mark.xfail
def test_known(): assert False
def test_elsewhere(): pytest.skip()
class TestPlain:
    def test_method(self): pass
class Old(unittest.TestCase):
    def test_method(self): pass
"""


@pytest.mark.heavy
@pytest.mark.parametrize(("options", "reason"), [([], None), (["-k", "not 1-2"], "test_a.py::test_cases did not pass")])
def test_watched_tests_run_as_before_and_none_can_be_left_out(tmp_path, options, reason):
    (tmp_path / "test_a.py").write_bytes(SUITE)
    (log := tmp_path / "log").touch()
    pass_check = find_pass_check(f"pytest /tests\n{VERDICT}", {"test_a.py": SUITE})
    assert len(pass_check.required["test_a.py"]) == 6
    pass_check.instrument(tmp_path, str(log))
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run([sys.executable, "-m", "pytest", *options], cwd=tmp_path, env=env, check=True)
    assert pass_check.why_unproven(log.read_text()) == reason
