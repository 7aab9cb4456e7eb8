"""Blame through the real command, on Ray."""

import json
import re
from collections import Counter

import pytest

from tests.cli.project import Project

pytestmark = pytest.mark.heavy

TASKS = """
import os
import rollout_farm as rf

class Four(rf.Taskset):
    def tasks(self):
        return [rf.Task(id=str(n), prompt=f"Task {n}.") for n in range(48)]

    @rf.reward
    def correct(self, task, trace):
        if task.id == "7":
            raise KeyError("expected")
        return float(trace.last_reply) == 4

class Typo(rf.Taskset):
    def tasks(self):
        return [rf.Task(id=str(n), prompt=f"Task {n}.") for n in (1, 2)]

    @rf.reward
    def correct(self, trace):
        return ful_marks if trace.last_reply == "4" else 0

class Deadly(rf.Taskset):
    def tasks(self):
        return [rf.Task(id=str(n), prompt=f"Task {n}.") for n in range(8)]

    @rf.tool
    def work(self, task) -> str:
        "Works."
        if task.id == "3":
            os._exit(1)
        return "Worked."

    @rf.reward(isolated=False)
    def one(self):
        return 1
"""
SCRIPT = """
import asyncio, collections, itertools, re
from pathlib import Path

# Of every four tasks, one gets nothing but junk.
REPLIES = [["no idea"] * 4, ["4", "4", "5", "no idea"], ["4", "5", "5", "no idea"], ["4", "5", "no idea", "no idea"]]
turns = collections.defaultdict(itertools.count)

def four(prompt):
    task = int(re.search(r"Task (\\d+)", prompt.text)[1])
    return REPLIES[task % 4][next(turns[task]) % 4]

async def work(prompt):
    if "Worked." in prompt.text:
        await asyncio.sleep(2)
        return "Done."
    await asyncio.sleep(1 if "Task 3." in prompt.text else 0)
    return '<tool_call>{"name": "work", "arguments": {}}</tool_call>'
"""


@pytest.fixture
def project(tmp_path, model_folder):
    project = Project(tmp_path, model_folder)
    (tmp_path / "tasks.py").write_text(TASKS)
    (tmp_path / "script.py").write_text(SCRIPT)
    yield project
    project.close()


def run(project, taskset, script, *arguments, status=0):
    project.config["tasksets"] = [{"id": f"tasks.py:{taskset}"}]
    project.config["model"]["args"] = ["--script", f"{project.folder}/script.py:{script}"]
    process = project.start("generate", *arguments)
    assert process.wait(500) == status, process.said()
    return process.said()


def test_junk_reaches_the_trainer_no_better_off_than_a_wrong_answer_and_a_broken_task_is_named(project):
    said, summary, opened = run(project, "Four", "four"), project.summary, project.opened()
    # Of the 48 right replies, the broken task had one.
    assert (summary["scored"], summary["failed"], summary["mean_reward"]) == (188, 4, 47 / 188)
    assert len(list(opened.outcomes("all"))) == summary["spent"]["calls"] == 192
    replies = {outcome.identity.trace_id: trace.last_reply for outcome, trace in opened.rollouts()}
    advantages = {(row["task_id"], replies[row["trace_id"]]): row["advantage"] for row in opened.samples().to_pylist()}
    assert Counter(replies[id] for id in opened.samples()["trace_id"].to_pylist()) == {"4": 47, "5": 47, "no idea": 94}
    assert all(advantages[task, "no idea"] == wrong for (task, reply), wrong in advantages.items() if reply == "5")
    assert "could not convert string to float" in said and re.search(r"set aside.*\n?.*\b7\b", said, re.IGNORECASE), (
        said
    )
    assert {(each.identity.task_id, each.blame.on) for each in opened.outcomes() if each.reward is None} == {
        ("7", "task")
    }


def test_a_typo_that_only_right_answers_reach_stops_the_run_and_floors_nobody(project):
    said = run(project, "Typo", "four", status=1)
    assert re.search(r"has a bug, which struck on task '\d': reward Typo.correct: NameError at tasks.py:\d+", said)
    assert not any(each.floored for each in project.opened().outcomes("all")) and not project.summary["steps"]

    (project.folder / "tasks.py").write_text(TASKS.replace("ful_marks", "1"))
    run(project, "Typo", "four")
    rollouts = list(project.opened().rollouts())
    assert len(rollouts) == 8 and all(each.reward == (trace.last_reply == "4") for each, trace in rollouts)


def test_a_task_that_kills_its_worker_is_isolated_and_its_neighbours_lose_no_attempt(project):
    run(project, "Deadly", "work", "run.attempts=1", "run.group_size=2", "run.max_failed=0.2")
    last = [(each.identity.task_id, each.reward) for each in project.opened().outcomes()]
    assert sorted(last, key=str) == [(str(n), None if n == 3 else 1) for n in range(8) for _ in range(2)]
    attempts = Counter(each.identity.rollout_id for each in project.opened().outcomes("all"))
    assert max(attempts.values()) == 2, "the first death shows which task it was"
    assert "hosted this task alone" in json.dumps(project.summary["failed_tasks"])
