"""The values here are those that slime's own batching took, at the commit in docs/compatibility.md."""

import itertools
import shutil
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.store.manifest import write_manifest
from rollout_farm.testing.engine import experts_of
from rollout_farm.trainers import slime
from tests.store.runs import one_turn
from tests.trainers.played import Farm, with_image

OFF = "dynamic_sampling_filter_path eval_interval prompt_data apply_chat_template use_rollout_logprobs use_opd"
FLAGS = dict.fromkeys([*OFF.split(), "use_rollout_routing_replay"]) | {
    "rollout_function_path": "rollout_farm.trainers.slime.generate_rollout",
    "custom_reward_post_process_path": "rollout_farm.trainers.slime.post_process_rewards",
    **dict.fromkeys(("debug_train_only", "use_dynamic_batch_size", "use_tis", "rollout_global_dataset"), True),
    "rollout_batch_size": 1,
    "n_samples_per_prompt": 4,
    "global_batch_size": 4,
    "num_rollout": 2,
    "advantage_estimator": "grpo",
    "rollout_temperature": 0.5,
    "rollout_top_p": 1.0,
    "save_interval": 1,
    "save_hf": "hf/{rollout_id}",
    "hf_checkpoint": "model",
}


class Prompts:
    """As slime's `RolloutDataSource`, where `prompt_data` holds the rows themselves."""

    def __init__(self, args):
        self.rows = iter(args.prompt_data or ())

    def get_samples(self, count):
        return [[SimpleNamespace(**row)] for row in itertools.islice(self.rows, count)]

    def load(self, rollout_id):
        pass

    save = load


@pytest.fixture
def start(monkeypatch):
    """Starts as slime's `RolloutManager` does. Gives the data source, and a function for a step's samples."""
    pixels = SimpleNamespace(image_processor=lambda images, **_: {"pixel_values": [each.size for each in images]})
    for name, module in {
        "slime.rollout.data_source": {"RolloutDataSource": Prompts},
        "slime.utils.types": {"Sample": SimpleNamespace(from_dict=lambda fields: SimpleNamespace(**fields))},
        "slime.utils.processing_utils": {"load_processor": lambda *_, **__: pixels},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**module))

    def start(run, **flags):
        monkeypatch.setenv("ROLLOUT_FARM_RUN", str(run))
        source = slime.DataSource(args := SimpleNamespace(**FLAGS | flags))
        source.load(-1)
        return source, lambda step: list(itertools.chain(*slime.generate_rollout(args, step, source)[0]))

    return start


def test_a_branching_rollout_counts_once_and_a_failed_one_has_a_filler(folder, start):
    Farm(folder, ranks=2, group_size=4).branching_step()
    samples = start(folder.uri)[1](0)
    assert [(each.index, each.rollout_id) for each in samples] == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 2), (5, 3)]
    assert all(len(each.loss_mask) == len(each.rollout_log_probs) == each.response_length for each in samples)
    assert samples[3].tokens[-samples[3].response_length :] == [20, 21]
    assert [sum(each.loss_mask) for each in samples] == [3, 1, 1, 2, 3, 0]
    rewards, advantages = slime.post_process_rewards(None, samples)
    assert rewards == pytest.approx([1, 1, 1, 0, 0, 1 / 3])
    assert advantages == pytest.approx([2 / 3] * 3 + [-1 / 3] * 2 + [0])


@pytest.mark.heavy
@pytest.mark.parametrize(("batch", "trained"), [(32, [29]), (8, [7, 7, 7, 8])])
def test_failed_rollouts_cost_no_others_their_optimiser_step(folder, start, batch, trained):
    members = [(None, None) if at < 3 else (one_turn(), at % 2) for at in range(32)]
    Farm(folder, group_size=8, groups_per_step=4).step(*(members[at : at + 8] for at in range(0, 32, 8)))
    samples = start(folder.uri, rollout_batch_size=4, n_samples_per_prompt=8, global_batch_size=batch)[1](0)
    assert len(samples) == 32
    assert list(Counter(each.rollout_id // batch for each in samples if any(each.loss_mask)).values()) == trained


def test_images_go_through_the_models_processor(folder, start):
    Farm(folder, group_size=4).step([(with_image(), 1.0)])
    assert start(folder.uri)[1](0)[0].multimodal_train_inputs == {"pixel_values": [(4, 4)]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"custom_reward_post_process_path": None}, "pass --custom-reward-post-process-path"),
        ({"debug_train_only": False, "use_tis": False}, "--debug-train-only.*--use-tis or --use-rollout-logprobs"),
        ({"global_batch_size": 3}, "--global-batch-size divide the 4"),
        ({"rollout_batch_size": 2}, "--n-samples-per-prompt 4, the rollouts of the farm's step"),
        ({"save_hf": "hf", "save_interval": 6}, "--save-hf.*--save-interval 5 at most"),
        ({"advantage_estimator": "ppo"}, "--advantage-estimator grpo"),
        ({"prompt_data": [{}]}, '--prompt-data needs serve.tasks = "requested"'),
        ({"rollout_temperature": 1.0}, r"temperature 0\.5, but slime is set to 1"),
    ],
)
def test_flags_that_would_train_wrongly_are_refused(folder, start, flags, words):
    Farm(folder, group_size=4).step()
    with pytest.raises(ConfigError, match=words):
        start(folder.uri, **flags)[1](0)


def test_a_step_that_waits_for_weights_that_slime_would_save_after_it_is_refused(folder, start):
    Farm(folder, group_size=4, serve={"steps": None, "max_staleness": 0})
    with pytest.raises(ConfigError, match="wants step 1 before it has saved version 1"):
        start(folder.uri)[1](1)


@pytest.mark.heavy
async def test_its_prompts_are_requested_and_its_checkpoints_published(served, start, tmp_path):
    rows = [{"prompt": "", "label": None, "metadata": {"task_id": "add-7"}}]
    rows += [{"prompt": [{"role": "user", "content": "What is 0 + 0?"}], "label": 0, "metadata": {"extra": 2}}]

    def train():
        flags = {"prompt_data": rows, "rollout_temperature": 1.0, "save_hf": f"{tmp_path}/hf/{{rollout_id}}"}
        source, generate = start(served.output, **flags)
        for step in range(2):
            yield generate(step)
            shutil.copytree(served.weights, tmp_path / "hf" / str(step))
            source.save(step)

    failed, scored = await served.train(lambda: list(train()))
    assert [(each.status, each.loss_mask) for each in failed] == [("failed", [0])] * 4
    assert [(each.reward, each.weight_versions) for each in scored] == [(3, ["1"])] * 4
    assert served.engine.reloads == [str(tmp_path / "hf" / str(step)) for step in range(2)]


@pytest.mark.heavy
async def test_routed_experts_and_kept_ids_have_the_shapes_that_slime_wants(rig, start):
    sections = {"model": {"routed_experts": True}, "sampling": {"temperature": 0.5, "top_k": 3}}
    made = await rig(lambda prompt: "7", tasksets=[{"id": "arithmetic", "count": 1}], **sections)
    await made.play()
    config = made.manifest["config"] | {"shards": {"groups_per_step": 1, "ranks": 1}, "run": {"group_size": 4}}
    write_manifest(made.output, {"command": "generate", "config": config})
    with pytest.raises(ConfigError, match="slime cannot use `kept_ids`"):
        start(made.output.uri)[1](0)
    flags = {"use_rollout_routing_replay": True, "num_layers": 3, "moe_router_topk": 2, "rollout_top_p": 0.9}
    real, filler, *_ = start(made.output.uri, **flags)[1](0)
    assert real.rollout_routed_experts.tolist() == [experts_of(token) for token in real.tokens[:-1]]
    assert filler.rollout_routed_experts.tolist() == [[[0, 1]] * 3]
    spans = itertools.pairwise(real.rollout_top_p_token_offsets)
    for token, (first, end) in zip(real.tokens[-real.response_length :], spans, strict=True):
        assert token in real.rollout_top_p_token_ids[first:end]
