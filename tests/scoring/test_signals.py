"""From a reward or a sampling setting, through the proxy and the store, to what a trainer is given."""

import numpy as np
import pytest

import rollout_farm as rf
from rollout_farm.config.sections import Serve
from rollout_farm.farm.preflight import Survey, check_mode
from rollout_farm.farm.report.progress import NewsOnly
from rollout_farm.farm.stored.reshard import SampleSettings, reshard
from rollout_farm.scoring.result import returned
from rollout_farm.store.audit import audit
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.samples import write_shard
from rollout_farm.store.signals import Signals
from rollout_farm.store.steps import plan_step
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.testing.engine import Say
from rollout_farm.trace.calls import SamplingParams
from rollout_farm.trace.credit import Credit
from rollout_farm.trace.trace import VersionSpan
from rollout_farm.trainers.collation import Collation
from rollout_farm.trainers.packing import Packing
from rollout_farm.trainers.sample import Sample
from tests.store.runs import RunBuilder, identity, one_turn, three_branches

pytestmark = [pytest.mark.heavy, pytest.mark.lowest]

TASKSET = """
import rollout_farm as rf

class Shop(rf.Taskset):
    turns: dict[int, float] = {}

    def tasks(self):
        return [rf.Task(id="a", prompt="Look twice.")]

    @rf.tool
    def look(self) -> str:
        "Look."
        return "a shelf"

    @rf.reward(weight=0.5)
    def tidy(self, trace):
        return rf.Score(1, turns=self.turns)
"""
LOOK = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'


@pytest.fixture
def play(rig, tmp_path):
    (tmp_path / "shop.py").write_text(TASKSET)

    async def play(turns=None, **sections):
        def script(prompt):
            return Say("Done.") if prompt.text.count("a shelf") == 2 else LOOK

        tasksets = [{"id": "shop.py:Shop", "turns": turns or {}}]
        farm = await rig(script, tasksets=tasksets, run={"group_size": 2}, **sections)
        farm.played = [outcome for outcome, _ in await farm.play()]
        assert farm.audit().problems == []
        return farm

    return play


def batch_of(run, max_tokens=10_000, overlong="error"):
    return Collation(Packing(run, 0, 0, max_tokens, overlong), 0).arrays(0)


def by_turn(sample, column):
    return [set(sample[column][span["start"] : span["end"]]) for span in sample["spans"] if span["temperature"]]


async def test_a_turns_reward_reaches_the_tokens_of_that_turn(play):
    farm = await play({2: -0.5, 3: 1})
    assert (farm.played[0].reward, farm.played[0].reward_by_turn) == (0.5, {2: -0.25, 3: 0.5})
    samples, batch = farm.run.samples().to_pylist(), batch_of(farm.run)
    assert by_turn(samples[0], "advantages") == [{0}, {-0.25}, {0.5}]
    assert batch["advantages"].tolist() == samples[0]["advantages"] + samples[1]["advantages"]
    assert (batch["rl_weights"] == batch["loss_mask"]).all()


async def test_a_reward_for_a_turn_that_never_came_is_reported_and_costs_nothing(play):
    outcome = (await play({1: 1, 4: 1})).played[0]
    assert (outcome.reward, outcome.reward_by_turn, outcome.floored) == (0.5, {1: 0.5}, False)
    assert "turn 4 of a rollout of 3 turns" in outcome.mishaps[0].traceback


@pytest.mark.parametrize("turns", [{0: 1}, {"1": 1}, {1.5: 1}, [1]])
def test_turns_are_whole_numbers_from_1(turns):
    class Set(rf.Taskset):
        def tasks(self):
            return []

        @rf.reward
        def tidy(self):
            return 0

    [hook] = Hooks(Set()).of("reward")
    assert "counted from 1" in returned(hook, rf.Score(1, turns=turns)).failure.message


@pytest.mark.parametrize("cut", [{"limits": {"max_turns": 2}}, {"sampling": {"max_tokens": 3}}])
async def test_a_rollout_that_was_cut_off_is_masked_in_the_batch(play, cut):
    farm = await play({1: 1}, advantages={"mask_truncated": True}, **cut)
    batch = batch_of(farm.run)
    assert all(outcome.truncated for outcome in farm.played) and batch["loss_mask"].any()
    assert not batch["rl_weights"].any() and not batch["advantages"].any()


async def test_a_plain_run_has_none_of_these_columns(play):
    farm = await play()
    assert not any(outcome.truncated for outcome in farm.played)
    for name in ("advantages", "rl_weights", "kept_ids", "kept_counts"):
        assert farm.run.samples()[name].null_count == 2
    assert farm.run.traces(["kept_ids"])["kept_ids"].null_count == 2


async def test_kept_ids_reach_the_batch_and_are_cut_with_their_tokens(play):
    farm = await play(sampling={"top_p": 0.9})
    length = len(farm.run.samples()["token_ids"][0])
    for batch in batch_of(farm.run), batch_of(farm.run, length - 2, "truncate"):
        assert (batch["kept_counts"] == 2 * batch["loss_mask"]).all()
        assert batch["kept_ids"][::2].tolist() == batch["input_ids"][batch["loss_mask"]].tolist()


async def test_running_baselines_go_on_from_the_last_step_in_a_new_driver(play):
    farm = await play(advantages={"estimator": "rae", "decay": 0.5})
    await farm.play()
    advantages = [sorted(farm.run.samples(step)["advantage"].to_pylist()) for step in (0, 1)]
    assert advantages == [[0.25, 0.5], [0.0625, 0.125]]


async def test_equal_groups_are_dropped_by_a_reward_that_must_exist(play):
    farm = await play({1: 1}, serve={"drop_equal_rewards": "tidy"})
    assert farm.run.steps == []
    check_mode(farm.config, "generate", Survey())
    misspelt = farm.config.model_copy(update={"serve": Serve(drop_equal_rewards="tidi")})
    with pytest.raises(rf.ConfigError, match=r"a reward's name \('tidy'\)"):
        check_mode(misspelt, "generate", Survey())


async def test_what_an_eval_truncated_without_kept_ids_is_not_made_into_samples(run_folder, tmp_path):
    trace = one_turn()
    trace.calls[0].sampling = SamplingParams(1.0, top_p=0.9)
    run, _ = stored(run_folder, [trace], [1.0])
    with pytest.raises(rf.ConfigError, match="without the ids that they kept"):
        await reshard(run, RunFolder(tmp_path / "new"), SampleSettings(), NewsOnly(print))


def stored(folder, traces, credits):
    builder = RunBuilder(folder)
    outcomes = [builder.store(identity(f"r{number}"), trace) for number, trace in enumerate(traces)]
    builder.shard(0, outcomes, advantages=credits)
    return rf.open_run(folder.uri), outcomes


@pytest.mark.parametrize("advantages", [[1.0, 1.0, 2.0, 3.0, 4.0], {2: 2.0, 3: 3.0, 4: 4.0}])
def test_credit_follows_each_token_into_the_branch_where_it_takes_loss(run_folder, advantages):
    run, _ = stored(run_folder, [three_branches(), one_turn()], [Credit(1.0, 0.5, advantages, {1: 0.0}), -1.0])
    *rollout, plain = Sample.all_of(run.samples())
    assert [each.advantages()[each.array("loss_mask")].tolist() for each in rollout] == [[1, 1, 2], [3], [4]]
    assert [each.is_uniform() for each in (*rollout, plain)] == [False, False, False, True]
    assert plain["advantages"] == [0, 0, 0, 0, -1, -1]
    assert rollout[0].rl_weights()[rollout[0].array("loss_mask")].tolist() == [0, 0, 0.5]
    weighted = (each.weighted_advantages() for each in rollout)
    assert [values[mask].tolist() for mask, values in weighted] == [[1.0], [1.5], [2.0]]
    assert audit(run).problems == []


def test_the_audit_finds_a_shard_with_another_credit_than_its_plan(run_folder):
    run, [outcome] = stored(run_folder, [three_branches()], [Credit(1.0, advantages={2: 2.0})])
    other = plan_step(0, [[(outcome, Credit(1.0, 0.5, {1: 2.0}))]], 1)
    run_folder.delete("samples/step-000000/rank-00.arrow")
    write_shard(run_folder, other, 0, {}, Signals())
    problems = " ".join(audit(run).problems)
    assert "the advantages of branch 0" in problems and "the rl_weights of branch 2" in problems


def test_every_sampled_token_carries_its_version_into_the_shard_and_the_batch(run_folder):
    trace = three_branches()
    trace.nodes[1].tokens.versions = (VersionSpan(3, 0, 1), VersionSpan(4, 1, 2))
    for index, version in (3, 5), (4, 6), (5, 7):
        trace.nodes[index].tokens.versions = (VersionSpan(version, 0, 1),)
    run, _ = stored(run_folder, [trace], [1.0])
    batch, samples = batch_of(run), Sample.all_of(run.samples())
    for sample, last in zip(samples, (5, 6, 7), strict=True):
        assert sample.policy_versions()[sample.array("sampled_mask")].tolist() == [3, 4, last]
        assert (sample.policy_versions() >= 0).tolist() == sample["sampled_mask"]
    assert sorted(batch["policy_versions"][batch["loss_mask"]].tolist()) == [3, 4, 5, 6, 7]


def test_logprobs_are_among_the_kept_ids_and_have_finite_gradients():
    torch = pytest.importorskip("torch")
    columns = {"input_ids": [9, 1, 0, 2], "temperatures": [1, 1, 0.5, 1], "kept_counts": [0, 2, 0, 3]}
    batch = {name: torch.tensor([values]) for name, values in (columns | {"kept_ids": [0, 1, 2, 3, 0]}).items()}
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().repeat(3, 1).requires_grad_()
    logprobs = rf.sampled_logprobs(logits, batch, torch.tensor([3, 2, 1]))
    logprobs.sum().backward()
    assert np.exp(logprobs.tolist()) == pytest.approx([0.15 / 0.7, 0.25 / 0.365, 0.375])
    assert logits.grad.isfinite().all() and logits.grad[0, 1] == 0
    with pytest.raises(ValueError, match="a row for each of the 2 positions"):
        rf.sampled_logprobs(logits, batch, torch.tensor([1, 2]))
