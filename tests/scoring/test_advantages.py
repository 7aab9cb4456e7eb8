import pytest

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.store.traces import receipt_of
from rollout_farm.trace.outcome import Outcome
from tests.store.runs import identity, one_turn

ESTIMATORS = ["mean", "scaled", "leave-one-out"]


def group(*rewards, agent="main"):
    """Rollout n sampled 10 * (n + 1) tokens. None is a failure."""
    return [
        Outcome(
            identity(f"r{number}", agent=agent),
            "failed" if reward is None else "scored",
            reward,
            receipt=receipt_of(one_turn(10 * (number + 1)), "file"),
        )
        for number, reward in enumerate(rewards)
    ]


def custom(folder, body):
    (folder / "mine.py").write_text(f"def estimate(rewards, outcomes):\n    return {body}\n")
    return Advantages.parse({"estimator": "mine.py:estimate"}, folder)


@pytest.mark.parametrize(
    ("estimator", "best", "others"), [("mean", 0.75, -0.25), ("scaled", 1.5, -0.5), ("leave-one-out", 1, -1 / 3)]
)
def test_built_in_estimators(estimator, best, others):
    assert Advantages(estimator=estimator).compute(group(1, 0, 0, 0)) == pytest.approx([best, *[others] * 3], 1e-5)


def test_a_failure_does_not_shift_its_siblings():
    assert Advantages().compute(group(1, None, 0, 0)) == pytest.approx([2 / 3, 0, -1 / 3, -1 / 3])


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("rewards", [(0.1, 0.1, 0.1), (None, -1, None), (None,), ()])
def test_equal_rewards_and_a_lone_survivor_give_exactly_zero(estimator, rewards):
    assert Advantages(estimator=estimator).compute(group(*rewards)) == [0.0] * len(rewards)


def test_the_length_penalty_favours_the_shorter_of_equals():
    assert Advantages(length_penalty=0.5).compute(group(1, 1, None)) == [0.125, -0.125, 0]


def test_each_agent_is_compared_with_itself():
    assert Advantages().compute(group(1, 0) + group(10, 20, agent="rival")) == [0.5, -0.5, -5, 5]


def test_a_rollout_cannot_count_twice():
    with pytest.raises(RunError, match="two scores for one rollout"):
        Advantages().compute(group(1, 0) + group(1))


def test_a_users_function_sees_scored_members_only(tmp_path):
    advantages = custom(tmp_path, "[r * o.receipt.output_tokens for r, o in zip(rewards, outcomes)]")
    assert advantages.compute(group(1, None, 2)) == [10, 0, 60]


@pytest.mark.parametrize("body", ["[1.0]", "[0, float('nan')]", "None", "['1', '2']", "{0: 1, 1: 2}", "1 / 0"])
def test_a_users_function_is_checked(tmp_path, body):
    with pytest.raises(RunError, match=r"mine\.py:estimate, on the group g, (returned .* 2 finite|raised ZeroDiv)"):
        custom(tmp_path, body).compute(group(1, 0))


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ({"estimator": "grpo"}, "should be one of mean, scaled"),
        ({"estimator": "absent.py:f"}, "absent.py does not exist"),
        ({"estimator": "math:pi"}, "not a function"),
        ({"length_penalty": -1}, "greater than or equal to 0"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, values, problem):
    with pytest.raises(ConfigError, match=f"advantages.{next(iter(values))}: .*{problem}"):
        Advantages.parse(values, tmp_path, "advantages")
