from itertools import islice

import pytest

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.plan import split_group_id
from rollout_farm.farm.resume.same_run import check_same_tasks
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.task_source import training_groups
from rollout_farm.tasksets.source import load_taskset


def test_serve_takes_up_new_rows_and_a_resume_owes_them_no_earlier_passes(tmp_path):
    def publish(ids):
        (tmp_path / "pool.csv").write_text("id,prompt,answer\n" + "".join(f"{id},Say {id},{id}\n" for id in ids))

    def visits(groups):
        return sorted(f"{split_group_id(group.id)[1]}{group.task.id}" for group in groups)

    config = Config.load(Source({"tasksets": [{"id": "pool", "path": "pool.csv"}], "run": {"output": "x"}}, tmp_path))
    publish("a")
    supply = training_groups(config, "serve", RunState(config, "serve"))
    earlier = list(islice(supply, 2))
    publish("ab")
    earlier += islice(supply, 6)
    assert visits(earlier) == ["0a", "1a", "2a", "2b", "3a", "3b", "4a", "4b"]

    publish("abc")
    run_state = RunState(config, "serve")
    run_state.closed_earlier = {group.id for group in earlier if visits([group]) != ["3b"]}
    check_same_tasks(config, {("pool", group.task.id): group.task_digest for group in earlier}, "x")
    assert visits(islice(training_groups(config, "serve", run_state), 5)) == ["3b", "4c", "5a", "5b", "5c"]


@pytest.mark.parametrize("keys", [{"dataset": "some/rows"}, {"path": "pool.csv", "split": "test"}])
def test_a_pool_is_a_file(tmp_path, keys):
    with pytest.raises(ConfigError, match="path"):
        load_taskset({"id": "pool", **keys}, tmp_path, "tasksets.0")


def test_a_bad_row_that_joins_is_set_aside_once_and_the_rest_go_on(tmp_path):
    (file := tmp_path / "pool.jsonl").write_text('{"id": "a", "prompt": "?", "answer": "1"}\n')
    values = {"tasksets": [{"id": "pool", "path": str(file)}], "run": {"output": "out"}}
    config = Config.load(Source(values, tmp_path))
    groups = training_groups(config, "serve", run_state := RunState(config, "serve"))
    next(groups)
    file.write_text(file.read_text() + '{"id": "b", "prompt": "?"}\n')
    assert [group.task.id for group in islice(groups, 3)] == ["a"] * 3
    assert [task["task_id"] for task in run_state.summary()["set_aside"]] == ["b"]
