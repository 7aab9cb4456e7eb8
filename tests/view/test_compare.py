import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from typer.testing import CliRunner

from rollout_farm.cli import app
from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.store.events import GroupsDropped
from rollout_farm.view.compare.intervals import t_quantile, verdict
from tests.view.compared import DRUG_1, DRUG_2, groups, stored, trained
from tests.view.runs import Writer, rollout


@pytest.fixture(autouse=True)
def _beside_the_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def said(*arguments):
    return CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False).stdout


def figures(*arguments, keys):
    return [tuple(row[key] for key in keys.split()) for row in json.loads(said(*arguments, "--json"))["results"]]


@pytest.mark.parametrize("freedom", [*range(1, 12), 30, 1000])
def test_the_quantile_leaves_95_percent_of_students_density_inside(freedom):
    step = t_quantile(freedom) / 100_000
    middles = (np.arange(100_000) + 0.5) * step
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    assert 2 * scale * step * ((1 + middles**2 / freedom) ** (-(freedom + 1) / 2)).sum() == approx(0.95, abs=1e-5)


def test_the_table_has_students_paired_intervals_over_tasks():
    stored("one", groups(DRUG_1), dollars={"chat": 12.5})
    stored("two", groups([[each - 1, each + 1, None] for each in DRUG_2]))  # More rollouts are not more tasks.
    stored("same", groups(DRUG_1), dollars={"chat": 0.004})
    [_, (mean, change)] = figures("one", "two", keys="interval change_interval")
    assert (*mean, *change) == approx((0.8976775, 3.7623225, 0.7001142, 2.4598858), abs=1e-4)
    assert said("one", "two", "same") == (
        "taskset  harness  run   tasks     mean reward (95%)        change (95%)               up  down  verdict        failed    dollars\n"  # noqa: E501
        "sums     chat     one   10 of 10  0.750 (-0.530 to 2.030)  -                          -   -     baseline       0 of 10   $12.50\n"  # noqa: E501
        "sums     chat     two   10 of 10  2.330 (0.898 to 3.762)   +1.580 (+0.700 to +2.460)  9   0     better         10 of 30  -\n"  # noqa: E501
        "sums     chat     same  10 of 10  0.750 (-0.530 to 2.030)  +0.000                     0   0     no task moved  0 of 10   $0.0040\n"  # noqa: E501
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([1, 1, 1, 1, 0.9], "too few tasks"),
        ([-1] * 6, "worse"),
        ([1, 1, 1, 0, 0, 0], "unclear"),  # 0.5 ± 0.575, where the normal interval is 0.5 ± 0.438.
        ([1, 1, 1, 1, 0, 0], "better"),  # 0.667 ± 0.542
    ],
)
def test_a_verdict_needs_an_interval_clear_of_zero_and_enough_tasks(changes, expected):
    assert verdict(changes) == expected


def test_one_task_has_no_interval():
    stored("a", groups([[0, 1]])), stored("b", groups([[1, 1]]))
    assert figures("a", "b", keys="interval change change_interval")[1] == (None, 0.5, None)
    assert "A verdict needs at least 6 paired tasks." in said("a", "b")


def test_one_more_harness_changes_nothing_under_the_others():
    stored("a", groups([1, 1, 0]), dollars={"chat": 1})
    stored("b", groups([1, 1, 0]), groups([0, 0, 0], harness="bash"), dollars={"chat": 2, "bash": 7})
    assert figures("a", "b", keys="run harness change dollars") == [
        *(("b", "bash", None, 7), ("a", "chat", None, 1), ("b", "chat", 0, 2))
    ]
    assert "sums under bash is only in b." in said("a", "b")


def test_runs_of_one_harness_each_compare_their_harnesses():
    stored("a", groups([1, 0], harness="codex")), stored("b", groups([1, 1], harness="pi"))
    assert figures("a", "b", keys="harness change") == [("codex", None), ("pi", 0.5)]


def test_over_all_blocks_a_task_counts_once():
    stored("a", groups([0, 0]), groups([0, 1], harness="bash"), groups([1], "words"), groups([1], "only"))
    stored("b", groups([1, 0]), groups([1, 0], harness="bash"), groups([[1, None]], "words"))
    # The three tasks move by 1, -0.5 and 0, whose standard error is 0.44096.
    *_, last = figures("a", "b", keys="taskset paired_tasks mean_reward change change_interval failed rollouts")
    assert last == (None, 3, approx(2 / 3), approx(1 / 6), approx([-1.7306, 2.0640], abs=1e-3), 1, 6)


def test_tasks_that_fail_differ_or_are_missing_leave_every_mean_and_are_counted():
    stored("a", groups([1, 0.5, 1, 1, 0, 0]))
    stored("b", groups([[None, None], None, 0, [], 1, 0], edited={2}))
    stored("c", groups([0, 0, 0, 0, 1, 1]))
    keys = "paired_tasks mean_reward newly_failing_tasks changed_tasks missing_tasks failed"
    assert figures("a", "b", "c", keys=keys) == [(2, 0, 0, 0, 0, 0), (2, 0.5, 2, 1, 1, 3), (2, 1, 0, 0, 0, 0)]
    for words in ("2 tasks had only failures", "a scored 0.750 there", "1 task differs from a's", "it lacks 1 task"):
        assert words in said("a", "b")
    assert figures("a", "b", "--by-id", keys="paired_tasks change")[1] == (3, 0)


def test_a_run_that_shares_no_task_takes_none_from_the_others():
    stored("down", groups([None, None])), stored("a", groups([1, 0])), stored("b", groups([1, 1]))
    stored("edited", groups([1, 1], edited={0, 1})), Writer("empty")
    runs = ("down", "a", "edited", "b", "empty")
    assert figures(*runs, keys="run baseline change verdict") == [
        ("a", "a", None, "baseline"),
        ("down", "a", None, "not paired"),
        ("edited", "a", None, "not paired"),
        ("b", "a", 0.5, "too few tasks"),
    ]
    assert "empty has no rollouts" in said(*runs) and "add --by-id" in said(*runs)


def test_a_failure_that_was_retried_is_not_counted_and_an_unfinished_run_says_so():
    Writer("a").commit([rollout(1, 0, None), rollout(1, 0, 1.0, attempt=2)])
    assert figures("a", keys="mean_reward failed rollouts") == [(1, 0, 1)]
    assert "a has not finished" in said("a")


def test_a_training_run_gives_its_latest_whole_evaluation_and_each_tasks_latest_group():
    writer = trained("rl")
    stored("base", groups([0, 0, 0, 0]))
    keys = "run taskset mean_reward"
    assert figures("base", "rl", keys=keys) == [("base", "sums", 0), ("rl", "sums", 0.75), ("rl", "train", 0.75)]
    assert "those of version 10" in said("base", "rl") and "of many versions" in said("base", "rl")
    assert figures("rl@0", "rl@10", keys=keys) == [("rl@0", "sums", 0.25), ("rl@10", "sums", 0.75)]
    assert figures("rl@0", keys="dollars") == [(None,)] and "the whole run spent $900.00" in said("rl@0")
    with pytest.raises(ConfigError, match="no held-out evaluation of version 5; it has those of 0, 10, 20"):
        said("rl@5")

    abandoned = ["train.chat.0-1", "sums.chat.0-20", *(f"sums.chat.{task}-10" for task in range(4))]
    writer.journal.append(events=[GroupsDropped(dict.fromkeys(abandoned, "rolled_back"))])
    assert figures("rl", keys=keys) == [("rl", "sums", 0.25), ("rl", "train", 0.25)]


def test_other_judges_are_pointed_out():
    for name, model in (("a", "big"), ("b", "big"), ("c", "small")):
        config = {"judges": [{"id": "rubric", "weight": 1, "models": ["j"]}], "models": {"j": {"name": model}}}
        stored(name, groups([1]), config=config)
    assert "other judges" not in said("a", "b") and "c has other judges than a" in said("a", "c")


def test_a_run_of_format_1_is_compared():
    for name in ("one/out", "two/out@2"):
        shutil.copytree(Path(__file__).parents[1] / "store/format-1", name)
    # Its own summary.json has 3 rollouts of one task with a mean of 5/6, and 3 failures on another.
    assert figures("one/out", "two/out@2", keys="run paired_tasks tasks mean_reward failed change dollars") == [
        ("out", 1, 2, approx(5 / 6), 3, None, None),
        ("out@2", 1, 2, approx(5 / 6), 3, 0, None),
    ]


def test_what_is_no_run_or_has_lost_scores_is_refused():
    stored("a", groups([1]), groups([1], "words"))
    with pytest.raises(ConfigError, match="typo is not a run"):
        said("a", "typo")
    Path("a/scores/2.arrow").unlink()
    with pytest.raises(StorageError, match=r"2\.arrow is missing"):
        said("a")


def test_the_interval_of_scores_from_0_to_1_stays_within_them():
    from rollout_farm.view.compare.intervals import mean_interval

    assert mean_interval([0.5, 1.0]) == (0, 1)
    assert mean_interval([1.0, 1.5]) == pytest.approx((1.25 - 12.7062 / 4, 1.25 + 12.7062 / 4))
