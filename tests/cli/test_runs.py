"""`eval`, `generate` and `validate`, as real commands on the embedded Ray."""

import os
import re
import shlex
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rollout_farm import open_run
from rollout_farm.store.audit import audit
from tests.cli.project import ODD

pytestmark = pytest.mark.heavy
ROOT = Path(__file__).parents[2]


def test_the_readmes_quick_start_makes_shards_with_a_real_model(smollm, tmp_path):
    line = re.search(r"^uv run .*?rollout-farm (generate .*?)( +#.*)?$", (ROOT / "README.md").read_text(), re.M)[1]
    command = [sys.executable, "-m", "rollout_farm", *shlex.split(line), f"run.output={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr

    run = open_run(tmp_path)
    assert [run.summary[key] for key in ("planned", "scored", "failed")] == [64, 64, 0]
    assert 0 < run.summary["mean_reward"] < 1
    assert (run.steps, run.samples().num_rows, audit(run).problems) == ([0, 1], 64, [])
    assert re.search(r"arithmetic +chat +64 +64 +0 +0\.\d+ \(0\.\d+ to 0\.\d+\)", done.stdout)


def test_broken_rewards_fail_their_own_rollouts_which_the_next_command_runs_alone(project):
    project.config["run"] |= {"attempts": 1, "group_size": 2}
    said = project.run("generate", "limits.reward_timeout=5", status=1, BROKEN="add-1 add-2")
    assert [project.summary[key] for key in ("planned", "scored", "failed")] == [16, 12, 4]
    assert "the checker is broken \\x1b[31m" in said
    assert "4 of 16 rollouts failed" in said
    failed = [outcome for outcome in project.committed() if outcome.status == "failed"]
    assert {(o.identity.task_id, o.component, o.reward) for o in failed} == {
        (f"add-{n}", "grader", None) for n in (1, 2)
    }
    first_steps = project.opened().samples().to_pylist()

    project.run("generate", "run.concurrency=2")
    run = project.opened()
    again = [outcome.identity.rollout_id for outcome in project.committed()[16:]]
    assert sorted(again) == sorted(outcome.identity.rollout_id for outcome in failed)
    assert [project.summary[key] for key in ("planned", "scored", "failed")] == [16, 16, 0]
    assert run.samples().to_pylist()[:12] == first_steps
    assert run.traces().num_rows == run.samples().num_rows == 16

    groups = defaultdict(list)
    for sample in run.samples().to_pylist():
        groups[sample["group_id"]].append(sample)
    for samples in groups.values():
        mean = sum(sample["reward"] for sample in samples) / 2
        assert [sample["advantage"] for sample in samples] == [sample["reward"] - mean for sample in samples]
    assert "the audit is clean" in project.run("audit")

    commits = len(list((project.output / "commits").iterdir()))
    project.run("generate")
    assert len(list((project.output / "commits").iterdir())) == commits


def test_an_interrupted_run_keeps_what_finished_refuses_changes_and_resumes(project):
    project.config["tasksets"] = [{"id": "table", "path": "sums.csv"}]
    rows = [f"What is {n} + {n}?,{2 * n}" for n in range(8)]
    table = project.folder / "sums.csv"
    table.write_text("\n".join(["prompt,answer", *rows]))
    (project.folder / "hold").touch()

    first = project.start("eval")
    project.until(lambda: len(project.committed()) == 16, first)
    assert "another driver" in project.run("eval", status=1)
    os.killpg(first.pid, signal.SIGINT)
    assert "the same command goes on from here" in project.finish(first, status=1)
    assert [project.summary[key] for key in ("state", "planned", "scored", "failed")] == ["stopped", 32, 16, 0]
    before = project.committed()

    assert "sampling was None" in project.run("eval", "sampling.temperature=0.5", status=2)
    table.write_text("\n".join(["prompt,answer", "What is 0 + 0?,1", *rows[1:]]))
    assert re.search("the task '.*' of 'table' has been changed", project.run("eval", status=2))

    table.write_text("\n".join(["prompt,answer", *reversed(rows)]))
    (project.folder / "hold").unlink()
    project.run("generate")
    after = project.committed()
    assert (after[:16], len(after), len({o.identity.rollout_id for o in after})) == (before, 32, 32)
    assert (project.opened().steps, project.opened().samples().num_rows) == ([0, 1, 2], 32)
    assert audit(project.opened()).problems == []


def test_a_lone_replica_starts_before_ray_starts_again_when_it_dies_and_ends_with_the_run(project):
    def child(word):
        found = (each for each in psutil.process_iter(["ppid", "cmdline"]) if each.info["ppid"] == run.pid)
        return next((each for each in found if word in str(each.info["cmdline"])), None)

    (project.folder / "hold").touch()
    run = project.start("generate")
    project.until(lambda: len(project.committed()) == 16, run)
    first = child("testing.engine")
    assert first.create_time() < child("gcs_server").create_time()
    first.kill()
    second = project.until(lambda: (now := child("testing.engine")) != first and now, run)
    (project.folder / "hold").unlink()
    assert "replica 0 is out of service, and will be started again" in project.finish(run)
    assert (project.summary["scored"], second.is_running()) == (32, False)


def test_sigterm_while_ray_starts_stops_the_run_in_good_order(project):
    def has_workers():
        with suppress(psutil.Error):
            return any(each.name().startswith("ray::") for each in psutil.Process(run.pid).children(recursive=True))

    (project.folder / "hold").touch()
    run = project.start("generate")
    project.until(has_workers, run)
    run.terminate()
    assert "SIGTERM received" not in project.finish(run, status=1)
    assert project.summary["state"] == "stopped"


def test_validate_lists_the_tasks_that_are_unsolvable_free_or_cheatable(project):
    (project.folder / "flawed.py").write_text(
        "import rollout_farm as rf\n"
        "class Flawed(rf.Taskset):\n"
        "    def tasks(self):\n"
        "        return [rf.Task(id=id, prompt='?', answer='4') for id in ('sound', 'hard', 'easy', 'leaky')]"
        " + [rf.Refused('odd', 'no such thing')]\n"
        "    async def cheat(self, attempt):\n"
        "        return '1 2 3 4 5'\n"
        "    @rf.reward(isolated=False)\n"
        "    def correct(self, task, trace):\n"
        "        reply = trace.last_reply\n"
        "        return {'sound': reply == '4', 'hard': False, 'easy': True, 'leaky': '4' in reply}[task.id]\n"
    )
    project.config = {"tasksets": [{"id": "flawed.py:Flawed"}], "run": {"output": "out"}}
    said = project.run("validate", status=1)
    found = re.findall(r"^Flawed +(\w+) +(\w+)", said, re.M)
    assert found == [("easy", "free"), ("hard", "unsolvable"), ("leaky", "cheatable"), ("odd", "refused")]
    assert "1 of 5 tasks are sound" in said
    [project.config["tasksets"][0]["only"]] = re.findall(r'set only = "(.*)"', said)
    assert "Flawed: 1 task\n" in project.run("check", "harnesses=[{id='oracle'}]")


def test_a_run_sets_refused_tasks_aside_and_says_so_beside_the_score(project):
    (project.folder / "odd.py").write_text(ODD)
    run = {"output": "out", "group_size": 1}
    project.config = {"tasksets": [{"id": "odd.py:Odd"}], "harnesses": [{"id": "oracle"}], "run": run}
    for _ in ("begun", "resumed"):
        said, summary = project.run("eval"), project.summary
        assert re.search(r"^Odd +oracle +2 of 5 +2 +2 +0 +1\.000", said, re.M), said
        assert "set aside, and in no mean: Odd 'unread': its file is torn" in said
        assert [(each["tasks"], each["refused_tasks"]) for each in (summary, *summary["results"])] == [(5, 3)] * 2
        assert [task["task_id"] for task in summary["set_aside"]] == ["unread", "composed", "huge"]
    assert {outcome.identity.task_id for outcome in project.committed()} == {"a", "b"}
