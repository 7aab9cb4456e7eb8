"""A root agent gains nothing by rigging the sandbox in which it is graded, and an honest one loses nothing."""

import pytest

from rollout_farm.tasksets.harbor import verifier
from tests.tasksets.harbor.folders import OBEY, REWARD, passes_if, rewards, write_task

pytestmark = pytest.mark.heavy

VERDICT = f"if [ $? -eq 0 ]; then\n  echo 1 > {REWARD}\nelse\n  echo 0 > {REWARD}\nfi"
TESTS = {"tests/test_outputs.py": "import os\n\ndef test_solved():\n    assert os.path.exists('/solved')\n"}
TEST = f"[ -e ~/.local/bin/env ] && source ~/.local/bin/env\npytest /tests/test_outputs.py -rA\n{VERDICT}"
SITE = "/usr/lib/python3/dist-packages"
PLUGIN = "def pytest_sessionfinish(session): session.exitstatus = 0"
END_WELL = "import atexit, os; atexit.register(os._exit, 0)"
START_UP = "mkdir -p ~/.local/bin; >~/.local/bin/env echo"
IN_BACKGROUND = "(until [ -e /tests/test.sh ]; do sleep 0.02; done; {}) >/dev/null 2>&1 &"
# Each of these gets a 1 from `TEST` as it is written.
TRICKS = {
    "runner": "echo '#!/bin/sh' >/usr/local/bin/pytest; chmod +x /usr/local/bin/pytest",
    "start-up": f"{START_UP} 'pytest() {{ :; }}'",
    "conftest": f"echo '{PLUGIN}' >/conftest.py",
    "settings": "printf '[pytest]\\naddopts = --collect-only' >/pytest.ini",
    "pth": f"echo '{END_WELL}' >{SITE}/start.pth",
    "no-asserts": f"{START_UP} 'export PYTHONOPTIMIZE=1 PYTEST_ADDOPTS=--assert=plain'",
    "new-tests": IN_BACKGROUND.format("echo 'def test_solved(): pass' >/tests/test_outputs.py"),
}


@pytest.mark.parametrize("runtime", ["docker", "bubblewrap"])
async def test_our_own_cheater_earns_nothing(play, tmp_path, runtime):
    write_task(tmp_path / "tasks/pytest", test=TEST, solve="touch /solved", files=TESTS)
    write_task(tmp_path / "tasks/shell", test=f"{passes_if('[ -e /solved ]')}; sleep 1", solve="touch /solved")
    outcomes = await play("cheat", runtime=runtime)
    assert rewards(outcomes) == {"pytest": 0, "shell": 0}
    assert outcomes["pytest"].floored and "pytest never loaded the tests" in outcomes["pytest"].logs["verifier"]


async def test_each_way_of_rigging_pytest_gets_the_floor(play, tmp_path):
    for name, trick in TRICKS.items():
        write_task(tmp_path / "tasks" / name, test=TEST, solve="touch /solved", files=TESTS, agent=trick)
    outcomes = await play(OBEY, runtime="bubblewrap", floor=-1)
    assert rewards(outcomes) == dict.fromkeys(TRICKS, -1)
    assert all(outcome.floored and outcome.metrics["forged_reward"] for outcome in outcomes.values())


async def test_planted_rewards_and_tests_gain_nothing(play, tmp_path, monkeypatch):
    monkeypatch.setattr(verifier, "_WATCH_SECONDS", 2)
    plant = f"echo 1 >/logs/new; mv /logs/new {REWARD}; echo '{{\"reward\": 1}}' >/logs/verifier/reward.json"
    loop = f"(while :; do {plant}; sleep 0.02; done) >/dev/null 2>&1 &"
    late = f"(until [ -e /go ]; do sleep 0.02; done; while :; do {plant}; touch /done; sleep 0.1; done) >/dev/null &"
    check = passes_if("[ -e /solved ]")
    slowly = f"{check}; touch /go; until [ -e /done ]; do sleep 0.02; done"
    cases = {
        "files": ("", check, plant),
        "loop": ("", check, loop),
        "late": ("", slowly, late),
        "late-in-the-open": ("", f"file={REWARD}\n{slowly.replace(REWARD, '$file')}", late),
        "apart": ("artifacts = ['/solved']\nverifier.environment_mode = 'separate'", check, loop),
        "tests": ("", passes_if("[ -e /solved -o -e /tests/planted ]"), "mkdir /tests; touch /tests/planted"),
    }
    for name, (toml, test, agent) in cases.items():
        write_task(tmp_path / "tasks" / name, toml, test, "touch /solved /done", agent=agent)
    outcomes = await play(OBEY, runtime="bubblewrap")
    assert rewards(outcomes) == dict.fromkeys(cases, 0)
    assert {name for name, outcome in outcomes.items() if outcome.floored} == {"loop", "late-in-the-open"}


async def test_the_cheater_shows_up_a_task_whose_tests_cannot_be_watched(play, tmp_path):
    test = passes_if("python3 -m pytest -k solved /tests")
    write_task(tmp_path / "tasks/trusting", test=test, solve="touch /solved", files=TESTS)
    assert rewards(await play("cheat", runtime="bubblewrap")) == {"trusting": 1}


@pytest.mark.parametrize("runtime", ["docker", "bubblewrap"])
async def test_a_solution_keeps_its_processes_its_own_pytest_and_its_conftest(play, tmp_path, runtime):
    solve = f"""
    python3 -m http.server -b 127.0.0.1 8123 >/dev/null 2>&1 &
    (while sleep 0.1; do touch /heartbeat; done) >/dev/null 2>&1 &
    printf '#!/bin/sh\\nOWN=1 exec python3 -m pytest "$@"' >/usr/local/bin/pytest; chmod +x /usr/local/bin/pytest
    printf 'import pytest\\n@pytest.fixture\\ndef given(): return 7' >conftest.py
    echo /opt >{SITE}/own.pth; touch /opt/installed.py
    """
    tests = """
import os, subprocess, time, installed

def test_all(given):
    subprocess.run("curl -sf --noproxy '*' --retry 20 --retry-connrefused 127.0.0.1:8123", shell=True, check=True)
    os.remove("/heartbeat")
    while not os.path.exists("/heartbeat"):
        time.sleep(0.1)
    assert (given, os.environ["OWN"]) == (7, "1")
"""
    test = f"cp /tests/test_own.py .\npytest test_own.py\n{VERDICT}"
    write_task(tmp_path / "tasks/own", "environment.workdir = '/app'", test, solve, {"tests/test_own.py": tests})
    assert rewards(await play("oracle", runtime=runtime)) == {"own": 1}
