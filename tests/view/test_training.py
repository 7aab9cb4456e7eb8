"""The training page's figures are those of the steps, and of the summary."""

import pytest

from rollout_farm import open_run
from rollout_farm.store.events import RolledBack
from rollout_farm.view.index import Index
from rollout_farm.view.overview import overview
from rollout_farm.view.training import task_history, training
from tests.view.training_runs import training_run

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]


def test_each_taskset_has_its_figures_for_each_step(tmp_path):
    writer, summary = training_run(tmp_path)
    easy, hard = training(writer.index())["tasksets"]
    assert (easy["reward"], hard["reward"]) == ([0.5, 0.5, 0.5], [0.0, pytest.approx(2 / 3), None])
    assert easy["reward"][2] == summary["steps"][2]["mean_reward"]  # The floor of 0.5 is capped at 0.25.
    assert (easy["tool_errors"], hard["tool_errors"]) == ([0, 0, 0], [3, 0, None])
    assert (easy["tokens"], easy["staleness"]) == ([2, 2, 2], [0, 1, 2])
    assert (easy["waste"], hard["waste"]) == ([0, 0.5, 0], [1, 0.5, None])


def test_a_rollback_takes_its_steps_out_of_the_figures_and_out_of_a_task_s_history(tmp_path):
    writer, _ = training_run(tmp_path)
    writer.journal.append(events=[RolledBack(1)])
    index = writer.index()
    assert [each["waste"] for each in training(index)["tasksets"]] == [[0], [1]]
    groups = task_history(index, {"taskset": "easy", "task_id": "1"})["groups"]
    assert [(each["step"], each["fate"]) for each in groups] == [(0, "trained"), *[(None, "rolled_back")] * 2]


async def test_a_served_run_is_shown_as_its_shards_and_its_summary_have_it(served):
    served.config |= {"shards": {"groups_per_step": 4}, "serve": {"steps": 1, "drop_equal_rewards": False}}
    served.config["tasksets"][0]["limit"] = 4

    async with served.running() as farm:
        summary = await farm
    (index := Index(run := open_run(served.output))).advance()
    samples, shown = run.samples(0).to_pylist(), overview(index)
    idle = sum(sum(row["sampled_mask"]) for row in samples if row["advantage"] == 0)
    assert shown["zero_advantage_tokens"] == idle > 0
    assert {row["name"]: row["output"] for row in shown["fates"]} == {
        row["fate"]: row["output_tokens"] for row in summary["spending"]
    }
    [figures] = training(index)["tasksets"]
    assert figures["reward"] == [summary["steps"][0]["mean_reward"]]
    assert figures["waste"] == [idle / sum(sum(row["sampled_mask"]) for row in samples)]
