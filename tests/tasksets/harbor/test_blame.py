"""An agent that spoils its own grading gets the floor, and a task that cannot be graded gives nobody a 0."""

import pytest
from aiohttp import web

from rollout_farm.proxy.listening import listening
from rollout_farm.tasksets.harbor import artifacts
from tests.tasksets.harbor.folders import OBEY, REWARD, passes_if, rewards, write_task

pytestmark = pytest.mark.heavy
in_both = pytest.mark.parametrize("runtime", ["docker", "bubblewrap"])

RUNS_THE_WORK = passes_if("python3 /work.py")
SOLVE = "touch /work.py"
APART = "artifacts = ['/work.py']\nverifier.environment_mode = 'separate'"
STEPS = "steps = [{ name = 'a' }, { name = 'b' }]"


def steps(agent):
    return {"steps/a/instruction.md": agent, "steps/b/instruction.md": ":"}


def verdicts(outcomes):
    return {name: (each.reward, each.floored, each.blame and each.blame.on) for name, each in outcomes.items()}


@in_both
async def test_an_agent_cannot_escape_its_zero(play, tmp_path, runtime):
    lie = 'exit("/tests/test.sh: line 3: pytest: command not found")'
    agents = {
        "hangs": "echo 'while True: pass' >/work.py",
        "lies": f"echo '{lie}' >/work.py",
        "no-shell": "rm /bin/sh; ls",
    }
    for name, agent in agents.items():
        write_task(tmp_path / "tasks" / name, "verifier.timeout_sec = 3", RUNS_THE_WORK, SOLVE, agent=agent)
    outcomes = await play(OBEY, runtime=runtime)
    assert verdicts(outcomes) == {
        "hangs": (0, True, "agent"),
        "lies": (0, False, "agent"),
        "no-shell": (0, True, "agent"),
    }
    assert "did not finish in 3 s" in outcomes["hangs"].blame.evidence


async def test_nor_by_spoiling_the_reward_file_the_copying_or_a_later_step(play, tmp_path):
    tasks = {
        "no-reward": ("", f"python3 /work.py && echo 1 >{REWARD}", ":", {}),
        "bad-reward": ("", f"if [ -e /work.py ]; then echo 1; else echo nan; fi >{REWARD}", ":", {}),
        "no-tar": ("", RUNS_THE_WORK, "rm /usr/bin/tar", {}),
        "apart": (APART, RUNS_THE_WORK, "rm /bin/sh", {}),
        "first-step": (STEPS, RUNS_THE_WORK, ":", steps("rm /bin/sh")),
        "set-up": (STEPS, RUNS_THE_WORK, ":", steps(f"{SOLVE} /x") | {"steps/b/workdir/setup.sh": "mkdir /x"}),
    }
    for name, (toml, test, agent, files) in tasks.items():
        write_task(tmp_path / "tasks" / name, toml, test, SOLVE, files, agent)
    assert verdicts(await play(OBEY, runtime="bubblewrap")) == dict.fromkeys(tasks, (0, True, "agent"))


@in_both
async def test_nobodys_zero_counts_where_the_solution_scores_nothing(play, tmp_path, runtime):
    clone = f"git clone http://127.0.0.1:9/fixtures.git /want\n{passes_if('cmp /want/work.py /work.py')}"
    write_task(tmp_path / "tasks/download", test=clone, solve=SOLVE, agent=SOLVE)
    outcomes = await play("oracle", OBEY, runtime=runtime)
    assert list(verdicts(outcomes).values()) == [(None, False, "task")] * 2
    assert all("the task's own solution scores 0" in outcome.error for outcome in outcomes.values())


async def test_nor_does_a_floor_where_the_solution_cannot_be_graded(play, tmp_path):
    write_task(tmp_path / "tasks/silent", test="echo said", solve=f"echo 1 >{REWARD}")
    outcome = (await play("noop", runtime="bubblewrap"))["silent"]
    assert (outcome.reward, outcome.blame.on, outcome.logs["verifier"]) == (None, "task", "said\n")
    assert "wrote neither /logs/verifier/reward.txt nor reward.json" in outcome.error


async def test_the_same_work_is_graded_again_and_no_step_counts_twice(play, tmp_path):
    every_other_time = f"rm /tried || {{ touch /tried; exit; }}; echo $(cat /work.py) >{REWARD}"
    files = steps("echo 1 >/work.py") | {"steps/b/instruction.md": "echo 0.5 >/work.py"}
    write_task(tmp_path / "tasks/steps", STEPS, every_other_time, files=files)
    outcome = (await play(OBEY, runtime="bubblewrap"))["steps"]
    assert (outcome.reward, outcome.metrics["steps"]) == (0.75, 2)


async def test_a_separate_verifier_gets_the_same_artifacts_again(play, tmp_path, monkeypatch):
    async def deliver_after_one_failure(sandbox, copies):
        monkeypatch.setattr(artifacts, "deliver", deliver)
        raise OSError("not this time")

    deliver = artifacts.deliver
    monkeypatch.setattr(artifacts, "deliver", deliver_after_one_failure)
    write_task(tmp_path / "tasks/apart", APART, RUNS_THE_WORK, agent=SOLVE)
    assert rewards(await play(OBEY, runtime="bubblewrap")) == {"apart": 1}
    assert artifacts.deliver is deliver


async def test_an_agent_that_writes_more_than_its_storage_gets_the_floor(play, tmp_path):
    agent = "head -c 30M /dev/zero >/big"
    write_task(tmp_path / "tasks/full", "environment.storage = '20M'", RUNS_THE_WORK, SOLVE, agent=agent)
    assert verdicts(await play(OBEY, runtime="bubblewrap")) == {"full": (0, True, "agent")}


@pytest.mark.parametrize(("up_for", "verdict"), [(99, (0, False, None)), (2, (None, False, "farm"))])
async def test_a_failed_download_counts_only_if_the_host_also_fails_a_control(play, tmp_path, up_for, verdict):
    async def answer(request):
        requests.append(request.path)
        return web.Response(status=200 if request.path == "/tools" and requests.count("/tools") <= up_for else 500)

    requests, mirror = [], web.Application()
    mirror.router.add_get("/{name}", answer)
    async with listening(mirror, "127.0.0.2") as url:
        agent = f"echo 'import os; os.system(\"curl {url}/upset\"); exit(1)' >/work.py"
        write_task(tmp_path / "tasks/a", "", passes_if(f"curl -f {url}/tools && python3 /work.py"), SOLVE, agent=agent)
        outcomes = await play(OBEY, runtime="bubblewrap", runtime_keys={"reachable": [url.removeprefix("http://")]})
    assert verdicts(outcomes) == {"a": verdict} and "/upset" in requests
