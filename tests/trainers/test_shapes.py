from types import SimpleNamespace

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.testing.engine import experts_of
from rollout_farm.trainers import slime, verl
from rollout_farm.trainers.feed import Feed
from tests.trainers.played import Farm


@pytest.fixture
def step(folder):
    Farm(folder, ranks=2, group_size=4).branching_step()
    return Feed(folder.uri, None).step(0)


def test_verl_gets_a_rollouts_branches_as_one_session_with_the_final_one_last(step):
    outputs = verl.agent_loop_outputs(step)
    keys = [key.rsplit("_", 2) for key in outputs]
    assert len({uid for uid, _, _ in keys}) == 1
    assert ["".join(key[1:]) for key in keys] == ["00", "01", "02", "10", "20"]
    first, _, final, *_ = outputs.values()
    assert (first["prompt_ids"], first["response_ids"]) == ([1, 10, 2, 1], [20, 21, 1, 30, 31, 2, 1, 40])
    assert first["response_mask"] == [1, 1, 0, 0, 0, 0, 0, 1]
    assert first["response_logprobs"] == [-2.5, -2.625, 0, 0, 0, 0, 0, -5]
    assert (final["response_ids"][-1], sum(final["response_mask"]), final["reward_score"]) == (42, 1, 1.0)


def test_slime_counts_a_branching_rollout_once(step):
    (group,) = slime.sample_fields(step)
    samples = [SimpleNamespace(**fields) for rollout in group for fields in rollout]
    assert [(each.index, each.rollout_id) for each in samples] == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 2)]
    assert all(len(each.loss_mask) == len(each.rollout_log_probs) == each.response_length for each in samples)
    assert samples[3].tokens[-samples[3].response_length :] == [20, 21]
    rewards, advantages = slime.post_process_rewards(None, samples)
    assert rewards == [1, 1, 1, 0, 0]
    assert advantages == pytest.approx([2 / 3] * 3 + [-1 / 3] * 2)


def test_slime_may_not_normalise_rewards_itself(step, monkeypatch):
    monkeypatch.setenv("ROLLOUT_FARM_RUN", step.run.folder.uri)
    with pytest.raises(ConfigError, match="--custom-reward-post-process-path"):
        slime.generate_rollout(SimpleNamespace(custom_reward_post_process_path=None), 0, None)


@pytest.mark.heavy
async def test_routed_experts_have_the_number_of_rows_that_each_trainer_wants(rig):
    made = await rig(lambda prompt: "7", tasksets=[{"id": "arithmetic", "count": 1}], model={"routed_experts": True})
    await made.play()
    step = Feed(made.output.uri).step(0)
    (((fields,),),), (output,) = slime.sample_fields(step), verl.agent_loop_outputs(step).values()
    rows = [experts_of(token) for token in fields["tokens"][:-1]]
    assert fields["rollout_routed_experts"].tolist() == rows
    assert output["routed_experts"].tolist() == [*rows, [[0, 0]] * 3]
