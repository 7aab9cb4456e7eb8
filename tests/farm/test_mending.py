"""What a command does with a stored run after the user's code has changed. The rig stands in for Ray."""

import json
import re
import shutil
import sys
from contextlib import suppress

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm.launch import adopt, launch, manifest_of
from rollout_farm.farm.resume import edited_code as mending
from rollout_farm.farm.stored.rescore import rescore
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import write_manifest
from rollout_farm.store.reader import open_run
from rollout_farm.user_code import _load_file

pytestmark = pytest.mark.heavy

SUMS = """
import rollout_farm as rf

class Sums(rf.Taskset):
    env: dict[str, str] = {}

    def tasks(self):
        return [rf.Task(id=str(n), prompt=f"What is {n} + {n}?", answer=str(2 * n)) for n in range(4)]

    def setup(self, state):
        state["bonus"] = 0

    @rf.reward(isolated=False)
    def right(self, task, trace):
        return float(trace.last_reply) == int(task.answer)
"""
BROKEN_ON_ONE_TASK = ("return float", "1 / int(task.id)\n        return float")
NEEDS_STATE = ("task, trace)", "task, trace, state)")


class User:
    def __init__(self, forge, folder):
        self._forge, self.folder = forge, folder
        forge.script = lambda prompt: str(2 * int(re.search(r"What is (\d)", prompt.text)[1]))

    def write(self, *edits):
        text = SUMS
        for old, new in edits:
            assert old in text
            text = text.replace(old, new)
        (self.folder / "sums.py").write_text(text)
        _load_file.cache_clear()

    async def run(self, *edits, **flags):
        """Gives each task's rewards."""
        self.write(*edits)
        tasksets = [{"id": "sums.py:Sums", "env": {"KEY": "hunter2"}}]
        values = {"model": self._forge.model, "tasksets": tasksets, "run": {"output": "out", "attempts": 1}}
        await launch(Source(values, self.folder), "eval", self._forge, **flags)
        return rewards(self.folder / "out")

    @property
    def calls(self):
        return len(self._forge.engine.requests)

    @property
    def set_aside(self):
        return [rewards(folder) for folder in self.folder.glob("out-old-*")]


def rewards(folder):
    return [each.reward for each in sorted(open_run(folder).outcomes(), key=lambda each: each.identity.task_id)]


@pytest.fixture
def user(forge, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return User(forge, tmp_path)


async def test_an_edit_that_changes_no_stored_score_goes_on(user):
    await user.run()
    assert await user.run(("range(4)", "range(5)"), ("== int", "== float")) == [1] * 5
    assert (user.calls, user.set_aside) == (5, [])


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (("return float", "return 0.25 * (task.id != '3') or float"), "'right' was 1 and would now be 0.25"),
        (BROKEN_ON_ONE_TASK, "on the task '0' it now fails"),
        (("(isolated=False)", "(isolated=False, weight=2)"), "may alter 4 stored rollouts"),
        (('"] = 0', '"] = 1'), "may alter 4 stored rollouts"),
    ],
)
async def test_an_edit_that_may_change_one_is_refused_each_time(user, edit, reason):
    await user.run()
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"sums.py has changed.*{reason}.*--fresh.*rescore"):
            await user.run(edit)
    assert (await user.run(), user.calls) == ([1] * 4, 4)


async def test_the_user_may_vouch_for_an_edit_once(user):
    edit = ('state["bonus"] = 0', "print('setting up')")
    await user.run()
    assert await user.run(edit, keep_scores=True) == await user.run(edit) == [1] * 4
    assert user.calls == 4


async def test_a_reward_that_raised_everywhere_is_mended(user):
    with suppress(RunError):
        await user.run(NEEDS_STATE, ("return float", "return flaot"))
    assert rewards(user.folder / "out") == [None] * 4
    assert await user.run(NEEDS_STATE) == [1] * 4
    assert user.set_aside == []


async def test_a_reward_that_raised_on_one_task_is_mended_and_the_other_scores_stay(user):
    assert await user.run(BROKEN_ON_ONE_TASK) == [None, 1, 1, 1]
    assert (await user.run(), user.calls, user.set_aside) == ([1] * 4, 5, [])


async def test_where_the_other_scores_cannot_be_checked_a_small_run_begins_again(user, monkeypatch):
    assert await user.run(NEEDS_STATE, BROKEN_ON_ONE_TASK) == [0, 1, 1, 1]
    quarter = ("return float(trace.last_reply) == int(task.answer)", "return 0.25")
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="--keep-scores"):
        patch.setattr(mending, "_FEW_ROLLOUTS", 2)
        await user.run(NEEDS_STATE, quarter)
    assert await user.run(NEEDS_STATE, quarter) == [0.25] * 4
    assert user.set_aside == [[0, 1, 1, 1]]


@pytest.mark.parametrize(("for_junk", "set_aside"), [(0, []), (0.5, [[1, 0, 1, 1]])])
async def test_a_floor_stays_only_if_the_mended_reward_gives_the_same(user, forge, for_junk, set_aside):
    right = forge.script
    forge.script = lambda prompt: "no idea" if "1 + 1" in prompt.text else right(prompt)
    assert await user.run() == [1, 0, 1, 1]
    mended = ("return float", f"return {for_junk} if trace.last_reply == 'no idea' else float")
    assert (await user.run(mended), user.set_aside) == ([1, for_junk, 1, 1], set_aside)


async def test_the_rollouts_of_a_tool_that_always_raised_are_not_kept_once_it_is_mended(user, forge):
    def script(prompt):
        if "What is 0" in prompt.text:
            return "0"
        if "<tool_response>" not in prompt.text.rpartition("What is")[2]:
            return '<tool_call>\n{"name": "add", "arguments": {}}\n</tool_call>'
        return (re.findall(r"<tool_response>\s*(\d+)", prompt.text) or ["-1"])[-1]

    def tool(name):
        return (
            "    def setup",
            f"    @rf.tool\n    def add(self, task):\n        'Add.'\n        return {name}.answer\n\n    def setup",
        )

    forge.script = script
    with suppress(RunError):
        await user.run(tool("tsak"))
    assert rewards(user.folder / "out") == [1, 0, 0, 0]
    assert await user.run(tool("task")) == [1] * 4


async def test_with_steps_serve_never_begins_again_by_itself_and_the_estimator_is_fixed(user, forge, rig):
    def manifest(command, *edits):
        user.write(*edits)
        source = Source(values, user.folder)
        return Config.load(source), user.folder, manifest_of(Config.load(source), source, command, {})

    estimator = ("class Sums", "def estimate(rewards, outcomes):\n    return rewards\n\nclass Sums")
    values = {"model": forge.model, "tasksets": [{"id": "sums.py:Sums"}], "run": {"output": "out"}}
    values["advantages"] = {"estimator": "sums.py:estimate"}
    stored = manifest("serve", estimator, NEEDS_STATE, BROKEN_ON_ONE_TASK)[2]
    await (run := await rig(**values)).play()

    write_manifest(run.output, stored)
    with pytest.raises(ConfigError, match="may alter 4 stored rollouts"):
        await mending.why_begin_again(*manifest("serve", estimator, NEEDS_STATE), forge.say)
    halved = ("return rewards", "return [each / 2 for each in rewards]")
    with pytest.raises(ConfigError, match="gave the stored steps their advantages"):
        await mending.why_begin_again(*manifest("serve", estimator, halved, NEEDS_STATE, BROKEN_ON_ONE_TASK), forge.say)
    write_manifest(run.output, stored | {"command": "generate"})
    assert await mending.why_begin_again(*manifest("generate", estimator, NEEDS_STATE), forge.say)


async def test_rescore_works_without_the_masked_values_and_notices_an_edit_too(user, forge, monkeypatch):
    await user.run()
    monkeypatch.chdir(user.folder)

    async def rescored(value, name, *overrides):
        user.write(("return float(trace.last_reply) == int(task.answer)", f"return {value}"))
        await rescore(open_run("out"), RunFolder(name), None, overrides, forge)
        return rewards(name)

    assert await rescored("0.25", "second") == [0.25] * 4
    assert any("tasksets.0.env.KEY was stored masked" in news for news in forge.said)
    with pytest.raises(ConfigError, match=r"sums\.py has changed.*name a new --output"):
        await rescored("0.5", "second")
    assert await rescored("len(self.env['KEY'])", "third", "tasksets.0.env.KEY=abc") == [3] * 4
    assert "abc" not in json.dumps(open_run("third").config)


def test_a_run_of_the_first_release_resumes_under_todays_defaults(tmp_path, pytestconfig):
    output = RunFolder(shutil.copytree(pytestconfig.rootpath / "tests/store/format-1", tmp_path / "format-1"))
    values = {
        "model": {"name": "model", "engine": "vllm"},
        "tasksets": [{"id": "table", "path": "tasks.csv"}],
        "harnesses": [{"id": "bash"}],
        "program": {"id": "simulated-user"},
        "judges": [{"id": "rubric", "weight": 0.5, "questions": ["Did it use a tool?"]}],
        "run": {"output": "format-1", "group_size": 3, "seed": 1},
        "shards": {"ranks": 2},
    }
    source = Source(values, tmp_path)
    assert adopt(output, manifest_of(Config.load(source), source, "generate", {}))["run_id"] == "546da7d5e2804f1a"
