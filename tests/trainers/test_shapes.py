import pytest

from rollout_farm.testing.engine import experts_of
from rollout_farm.trainers import verl
from rollout_farm.trainers.feed import Feed
from tests.trainers.played import Farm, with_image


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


def test_verl_gets_a_samples_images(folder):
    Farm(folder).step([(with_image(), 1.0)])
    (output,) = verl.agent_loop_outputs(Feed(folder.uri).step(0)).values()
    assert [image.getpixel((0, 0)) for image in output["multi_modal_data"]["images"]] == [(255, 0, 0)]


@pytest.mark.heavy
async def test_verl_gets_a_row_of_routed_experts_for_each_token(rig):
    made = await rig(lambda prompt: "7", tasksets=[{"id": "arithmetic", "count": 1}], model={"routed_experts": True})
    await made.play()
    (output,) = verl.agent_loop_outputs(Feed(made.output.uri).step(0)).values()
    rows = [experts_of(token) for token in (output["prompt_ids"] + output["response_ids"])[:-1]]
    assert output["routed_experts"].tolist() == [*rows, [[0, 0]] * 3]
