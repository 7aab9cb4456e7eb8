import random

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.source import iter_tasks, load_taskset, system_prompt
from rollout_farm.tasksets.task import Task

TASKSETS = """import itertools
import rollout_farm as rf

class Given(rf.Taskset):
    items: str = "[rf.Task(id=n, prompt='') for n in range(20)]"
    system_prompt: str | None = "default"
    def tasks(self):
        yield from eval(self.items)

class Endless(rf.Taskset):
    endless = True
    def tasks(self):
        return (rf.Task(id=n, prompt="") for n in itertools.count())

class Unfinished(rf.Taskset):
    pass
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "mine.py").write_text(TASKSETS)
    return lambda name, **values: load_taskset({"id": f"mine.py:{name}", **values}, tmp_path, "tasksets.0")


def ids(taskset, seed=0):
    return [int(task.id) for task in iter_tasks(taskset, seed)]


def test_the_limit_applies_after_a_seeded_shuffle(load):
    everything = ids(load("Given", shuffle=True))
    assert sorted(everything) == list(range(20)) != everything
    assert ids(load("Given", shuffle=True, limit=5)) == everything[:5]
    assert ids(load("Given", shuffle=True), seed=1) != everything


def test_a_shuffled_taskset_is_listed_once_and_in_the_order_of_a_shuffled_list(load, capsys):
    taskset = load("Given", shuffle=True, items="print('listed') or [rf.Task(id=n, prompt='') for n in range(50)]")
    assert [int(task.id) for task in iter_tasks(taskset, 0, any_order=True)] == list(range(50))
    for seed in (0, 1):
        random.Random(seed).shuffle(expected := list(range(50)))
        assert ids(taskset, seed=seed) == expected
    assert capsys.readouterr().out == "listed\n"


def test_a_listing_that_was_left_early_is_not_taken_for_the_whole(load):
    taskset = load("Given", shuffle=True)
    assert next(iter_tasks(taskset, 0, any_order=True)).id == "0"
    assert sorted(ids(taskset)) == list(range(20))


def test_tasks_that_cannot_be_pickled_are_shuffled_too(load):
    items = "[rf.Task(id=n, prompt='', info={'f': lambda: 0} if n == 17 else {}) for n in range(20)]"
    assert ids(load("Given", shuffle=True, items=items)) == ids(load("Given", shuffle=True))


def test_a_long_listing_says_how_far_it_has_come(load, monkeypatch, caplog):
    monkeypatch.setattr("rollout_farm.tasksets.source._PROGRESS_SECONDS", -1)
    ids(load("Given", shuffle=True, items="[rf.Task(id=n, prompt='') for n in range(2500)]"))
    assert caplog.messages == ["Given: 1,000 tasks read so far", "Given: 2,000 tasks read so far"]


def test_a_refused_task_counts_towards_the_limit_and_may_be_named_by_only(load, tmp_path):
    items = "[rf.Refused(str(n), 'odd') if n % 2 else rf.Task(id=n, prompt='') for n in range(9)]"
    assert ids(load("Given", items=items, limit=4)) == [0, 2]
    (tmp_path / "only.csv").write_text("id\n3\n4\n")
    assert ids(load("Given", items=items, only="only.csv")) == [4]


def test_tasks_are_made_only_when_asked_for(load):
    assert ids(load("Endless", limit=3)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("name", "values", "said"),
    [
        ("Given", {"items": "[]"}, "'Given' has no tasks"),
        ("Given", {"items": "[{}]"}, "item 1 of tasks.. is {}, not a rollout_farm.Task"),
        ("Given", {"items": "[rf.Task(id=1, prompt='')] * 2"}, "two tasks have the id '1'"),
        ("Given", {"items": "1 / 0"}, "ZeroDivisionError: division by zero at mine.py, line 8"),
        ("Given", {"items": "[rf.Task(id='a')]"}, r"invalid Task \(prompt: Field required\) at mine.py, line 8"),
        ("Given", {"items": "[rf.Refused(i, 'odd') for i in 'ab']"}, r"no usable task: task 'a': odd \(1 more task"),
        ("Given", {"items": "[rf.Refused(i, i * 2) for i in 'ab']"}, "task 'a': aa\n  task 'b': bb"),
        ("Given", {"limt": 1}, "tasksets.0: unknown key 'limt'"),
        ("Endless", {"shuffle": True}, "cannot be shuffled"),
        ("Unfinished", {}, r"must define tasks\(\)"),
        ("itertools", {}, "not a subclass"),
    ],
)
def test_a_bad_taskset_is_a_config_error(load, name, values, said):
    with pytest.raises(ConfigError, match=said):
        ids(load(name, **values))


def test_the_system_prompt_is_the_configs_then_the_tasks_then_the_default(load):
    plain, own = Task(id="a", prompt=""), Task(id="b", prompt="", system_prompt="task")
    assert system_prompt(load("Given"), plain) == "default"
    assert system_prompt(load("Given"), own) == "task"
    assert system_prompt(load("Given", system_prompt="config"), own) == "config"
    assert system_prompt(load("Given", system_prompt=""), own) is None
