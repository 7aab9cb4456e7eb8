import pytest
from msgspec.structs import replace

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.store.steps import has_equal_rewards
from rollout_farm.store.traces import receipt_of
from rollout_farm.trace.credit import Credit
from rollout_farm.trace.outcome import Mishap, Outcome, TurnReward
from tests.store.runs import identity, one_turn

ESTIMATORS = ["mean", "scaled", "leave-one-out", "max-rl"]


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
    (folder / "mine.py").write_text(
        f"from rollout_farm import Credit\ndef estimate(rewards, outcomes):\n    return {body}\n"
    )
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
        ({"overlong": {"max_tokens": 10, "buffer": 11}}, "at most 10"),
        ({"decay": 1}, "less than 1"),
        ({"length_penalty": -1}, "greater than or equal to 0"),
    ],
)
def test_bad_settings_are_refused_by_name(tmp_path, values, problem):
    with pytest.raises(ConfigError, match=f"advantages.{next(iter(values))}: .*{problem}"):
        Advantages.parse(values, tmp_path, "advantages")


def with_turns(outcome, **fields):
    return replace(outcome, turn_rewards=(TurnReward("tidy", 1, -1.0, 2.0),), **fields)


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [((1, 0, 0, 0), [3, -1, -1, -1]), ((0.2, 0.5, 0.8), [-0.6, 0, 0.6]), ((-1, 0.5), [0, 0]), ((0, 0), [0, 0])],
)
def test_max_rl_gives_what_prime_rl_gives(rewards, expected):
    assert Advantages(estimator="max-rl").compute(group(*rewards)) == pytest.approx(expected)


def test_max_rl_does_not_divide_by_a_rounding_error():
    assert Advantages(estimator="max-rl").compute(group(0.1, 0.2, -0.3)) == [0, 0, 0]


def test_each_roles_running_baseline_gives_what_prime_rls_rae_gives():
    advantages, baselines = Advantages(estimator="rae"), {}
    first = advantages.compute(group(1, 1, agent="first") + group(-1, -1, agent="second"), baselines)
    later = advantages.compute(group(-1, agent="first") + group(1, agent="second"), baselines)
    assert first + later == pytest.approx([1, 0.95, -1, -0.95, -1.0975, 1.0975])
    assert baselines == pytest.approx({"sums/first": 0.042625, "sums/second": -0.042625})


def test_solvers_within_a_rollout_give_what_prime_rls_hierarchical_grpo_gives():
    outcomes = group(1, 0, agent="proposer") + group(1, 1, agent="solver#1") + group(0, 1, agent="solver#2")
    assert Advantages(within_rollout=("solver",)).compute(outcomes) == [0.5, -0.5, 0.5, 0, -0.5, 0]


def test_the_overlong_penalty_gives_what_verls_dapo_gives_and_stops_growing_at_the_limit():
    overlong = Advantages(overlong={"max_tokens": 20480, "buffer": 4096}).overlong
    assert [overlong.of(n) for n in (1, 16384, 17408, 18432, 20480, 30000)] == [0, 0, 0.25, 0.5, 1, 1]
    advantages = Advantages(overlong={"max_tokens": 30, "buffer": 20, "penalty": 0.5})
    assert advantages.compute(group(1, 1, 1)) == [0.25, 0, -0.25]


def test_a_rollout_that_was_cut_off_is_masked_but_stays_in_the_baseline(tmp_path):
    whole, timed_out, cut, _ = group(1, 0, 0, 0)
    outcomes = [
        whole,
        with_turns(timed_out, stop="timeout"),
        replace(cut, receipt=replace(cut.receipt, last_reply_cut=True)),
        replace(_, receipt=replace(cut.receipt, last_reply_cut=None, behaviour={"cut_off_replies": 1})),
    ]
    assert Advantages(mask_truncated=True).compute(outcomes) == [0.75, *[Credit(0, 0)] * 3]
    assert custom(tmp_path, "[o.truncated for o in outcomes]").compute(outcomes)[2:] == [1, 1]


def test_a_turns_reward_is_added_to_that_turn_unless_the_estimator_gives_its_own(tmp_path):
    outcomes = [with_turns(each) for each in group(1, 0)]
    assert Advantages().compute(outcomes) == [Credit(0.5, advantages={1: -1.5}), Credit(-0.5, advantages={1: -2.5})]
    mine = custom(tmp_path, "[Credit(1, 0.5), Credit(0, advantages=outcomes[1].reward_by_turn)]")
    assert mine.compute(outcomes) == [Credit(1, 0.5, {1: -1}), Credit(0, advantages={1: -2})]


@pytest.mark.parametrize("settings", [{}, {"mask_truncated": True}, {"estimator": "rae"}, {"estimator": "max-rl"}])
def test_a_floor_escapes_neither_a_turns_penalty_nor_its_own_by_being_cut_off(settings):
    right, wrong, junk = group(1, 0, 0)
    junk = with_turns(junk, stop="timeout", mishaps=(Mishap("floor", "why"),))
    _, graded, floored = Advantages(**settings).compute([right, with_turns(wrong), junk])
    assert floored == graded.advantages[1] < -1


def test_a_users_weights_do_not_put_a_floor_ahead(tmp_path):
    wrong, junk = group(0, 0)
    mine = custom(tmp_path, "[Credit(-1, weights={1: 3}), Credit(-1, 0)]")
    assert mine.compute([wrong, replace(junk, mishaps=(Mishap("floor", "why"),))])[1] == -3


@pytest.mark.parametrize(
    ("credit", "problem"),
    [
        ("Credit(0, -1)", "the weight -1.0"),
        ("Credit(0, advantages={0: 1})", "turn 0, but it has 1 turn, counted from 1"),
        ("Credit(0, weights={2: 1})", "weights for turn 2"),
        ("Credit(0, weights=[1])", "for 1 token, but its receipt.loss_tokens is 10"),
        ("Credit(0, advantages={1: float('inf')})", "finite"),
    ],
)
def test_a_users_credit_is_checked(tmp_path, credit, problem):
    with pytest.raises(RunError, match=problem):
        custom(tmp_path, f"[{credit}]").compute(group(1))


def test_equal_groups_are_found_by_the_sum_or_by_one_named_reward():
    outcomes = [replace(each, rewards={"right": 1, "style": each.reward - 1}) for each in group(1.0, 1.1)]
    assert [has_equal_rewards(outcomes, name) for name in (True, "right", "style")] == [False, True, False]
    assert has_equal_rewards(group(1, 1), "right") and not has_equal_rewards(group(1, 0), "right")
    assert not has_equal_rewards([with_turns(each) for each in group(1, 1)])
