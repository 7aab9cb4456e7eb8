import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.store.manifest import write_manifest
from rollout_farm.trainers.feed import Feed
from tests.store.runs import one_turn
from tests.trainers.played import Farm, with_image

pytestmark = pytest.mark.heavy


@pytest.fixture
def trainer_for(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers
    import trl

    from rollout_farm.trainers.trl import TrlSource
    from rollout_farm.trainers.trl_async import FarmAsyncGRPOTrainer
    from rollout_farm.trainers.trl_grpo import FarmGRPOTrainer

    # TRL reports the trainers that it starts, and reads this at import.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    kernel = SimpleNamespace(flash_attn_varlen_func=attention_on_cpu)
    monkeypatch.setattr("trl.trainer.async_grpo_trainer._flash_attn", lambda: kernel)
    monkeypatch.setattr("trl.trainer.async_grpo_trainer.get_peak_flops_per_device", lambda *_: None)

    def make(folder, weights=None, off_policy=False, kind="source", given=(), **settings):
        given = {
            "model": transformers.AutoModelForCausalLM.from_pretrained(tiny_llama),
            "processing_class": transformers.AutoTokenizer.from_pretrained(tiny_llama),
        } | dict(given)
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
        settings = quiet | {"num_generations": 4, "max_steps": 1, "logging_steps": 1, "learning_rate": 1e-2} | settings
        feed, output = Feed(folder.uri, None, timeout=120), str(tmp_path / "trl")
        if kind == "async":
            args = trl.AsyncGRPOConfig(output, **{"score_centering": False, "token_budget": 64} | settings)
            return FarmAsyncGRPOTrainer(feed=feed, args=args, **given)
        args = trl.GRPOConfig(output, **{"per_device_train_batch_size": 4} | settings)
        if kind == "grpo":
            return FarmGRPOTrainer(feed=feed, args=args, **given)
        source = TrlSource(feed, weights, off_policy=off_policy)
        return trl.GRPOTrainer(args=args, **given, **source.trainer_arguments())

    return make


def attention_on_cpu(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """What the FlashAttention kernel of TRL's tree packing computes."""
    import torch

    parts = []
    sizes, key_sizes = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
    for each in zip(query.split(sizes), key.split(key_sizes), value.split(key_sizes), strict=True):
        q, k, v = (part.transpose(0, 1) for part in each)
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        parts.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=softmax_scale))
    return torch.cat(parts, 1).transpose(0, 1)


def mean_logprob(model, sample):
    import torch

    ids, mask = torch.tensor(sample["token_ids"]), torch.tensor(sample["loss_mask"])
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return float(logprobs[mask[1:]].mean())


async def test_real_trl_moves_towards_our_rewarded_rollouts_and_publishes_its_weights(rig, trainer_for, tmp_path):
    replies = itertools.cycle(["4", "nine"])
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "2+2", "answer": "4"}\n{"prompt": "1+3", "answer": "4"}\n')
    tasks = [{"id": "table", "path": "tasks.jsonl", "reward": "exact"}]
    made = await rig(lambda prompt: next(replies), tasksets=tasks, run={"group_size": 4}, shards={"groups_per_step": 2})
    for _ in range(2):
        await made.play()
    write_manifest(made.output, made.manifest | {"command": "serve"})
    samples = made.run.samples(0).to_pylist()
    bad, good = (next(sample for sample in samples if sample["reward"] == reward) for reward in (0, 1))
    trainer = trainer_for(
        made.output, tmp_path / "weights", off_policy=True, gradient_accumulation_steps=2, max_steps=2
    )
    before = mean_logprob(trainer.model, good) - mean_logprob(trainer.model, bad)

    farm = SimpleNamespace(folder=made.output, journal=made.journal, offers=[])
    with Farm.answering(farm):
        trainer.train()

    assert mean_logprob(trainer.model, good) - mean_logprob(trainer.model, bad) > before + 0.1
    assert [entry["reward"] for entry in trainer.state.log_history[:2]] == [0.5, 0.5]
    assert [offer.version for offer in farm.offers] == [1, 2]
    assert (tmp_path / "weights" / "version-2" / "model.safetensors").exists()


def test_real_trl_never_counts_a_failed_rollout_and_is_not_given_a_part_of_one(folder, trainer_for):
    farm = Farm(folder, group_size=4, serve={"steps": None, "max_staleness": 0})
    farm.step([(one_turn(1), 1.0), (one_turn(2), 0.0), (None, None), (one_turn(3), 0.0)])
    farm.branching_step()
    trainer = trainer_for(folder, temperature=0.5, scale_rewards="none")
    trainer.model.train()
    batch = trainer._generate_and_score_completions([{"prompt": ""} for _ in range(4)])
    assert batch["advantages"].tolist() == pytest.approx([2 / 3, -1 / 3, -1 / 3, 0])
    trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
    tokens = [ids[mask].tolist() for ids, mask in zip(batch["completion_ids"], trained, strict=True)]
    assert tokens == [[20], [20, 21], [20, 21, 22], []]
    trainer.state.global_step = 1
    with pytest.raises(ConfigError, match=r"has branches.*FarmGRPOTrainer"):
        trainer._generate_and_score_completions([{"prompt": ""} for _ in range(4)])


def expected_gradient(model, step):
    """Of the mean over the step's loss tokens of the advantage times the ratio to the sampler's probability."""
    import torch

    import rollout_farm as rf

    batches = step.micro_batches(max_tokens=max(map(len, step.samples["token_ids"].to_pylist())))
    for batch in batches:
        at = batch["loss_mask"][0].nonzero()[:, 0]
        logits = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits[0, at - 1]
        ratios = (rf.sampled_logprobs(logits, batch, at) - batch["logprobs"][0, at]).exp()
        (-(ratios * batch["advantages"][0, at]).sum() / batches.loss_tokens).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize("kind", ["grpo", "async"])
@pytest.mark.parametrize("sampled", ["branches", "top_k"])
async def test_the_farms_trainers_take_the_exact_gradient_of_every_branch(
    rig, folder, trainer_for, tiny_llama, kind, sampled
):
    import torch
    import transformers

    if sampled == "branches":
        Farm(folder, group_size=4, command="generate").branching_step()
    else:
        replies = itertools.cycle(["4", "nine"])
        (tiny_llama.parent / "sum.jsonl").write_text('{"prompt": "2+2", "answer": "4"}')
        tasks = [{"id": "table", "path": str(tiny_llama.parent / "sum.jsonl")}]
        sections = {"run": {"group_size": 2, "output": "top-k"}, "sampling": {"temperature": 0.5, "top_k": 3}}
        made = await rig(lambda prompt: next(replies), tasksets=tasks, **sections)
        await made.play()
        write_manifest(folder := made.output, made.manifest | {"command": "generate"})
        assert not made.run.samples(0)["kept_ids"].null_count
    unclipped = {"epsilon": 1e9, "max_grad_norm": 0, "optim": "sgd", "learning_rate": 1e3, "temperature": 0.5}
    if kind == "async":
        unclipped |= {"vllm_importance_sampling_clip_min": 0, "vllm_importance_sampling_clip_max": 1e9}
        unclipped |= {"token_budget": 13} if sampled == "branches" else {}
    else:
        unclipped |= {"gradient_accumulation_steps": 2}
    trainer = trainer_for(folder, kind=kind, **unclipped)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    trainer.train()
    before, after = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (model, trainer.model))
    expected = expected_gradient(model, Feed(folder.uri).step(0))
    assert expected.norm() > 0 and ((before - after) / 1e3 - expected).norm() < 1e-3 * expected.norm()
    assert trainer.state.log_history[0]["reward"] == pytest.approx(1 / 3 if sampled == "branches" else 0.5)


@pytest.mark.parametrize("kind", ["grpo", "async"])
async def test_the_farms_trainers_request_their_dataset_and_send_weights_back(served, trainer_for, kind):
    from datasets import Dataset

    rows = [{"prompt": f"What is {n} and {n}?", "answer": str(2 * n), "task_id": None} for n in (3, 4)]
    rows += [{"prompt": "", "answer": None, "task_id": id} for id in ("add-6", "add-7")]
    served.config["shards"]["groups_per_step"] = 2

    def train():
        given, output = {"train_dataset": Dataset.from_list(rows)}, served.feed().run.folder
        trainer_for(output, kind=kind, given=given, max_steps=2, per_device_train_batch_size=8).train()
        return [served.feed().step(number).requested() for number in range(2)]

    steps = await served.train(train)
    ids = {group.task_id for step in steps for group in step}
    assert [len(step) for step in steps] == [2, 2] and len(ids) == 4 and {"add-6", "add-7"} < ids
    assert [Path(path).name for path in served.engine.reloads] == ["version-1", "version-2"]


@pytest.mark.parametrize("kind", ["grpo", "async"])
async def test_a_trainer_that_resumes_gets_nothing_from_the_weights_that_it_lost(served, trainer_for, kind, tmp_path):
    from datasets import Dataset

    served.config["shards"]["groups_per_step"], served.config["serve"]["max_staleness"] = 1, 0

    def train(checkpoint):
        given = {"train_dataset": Dataset.from_dict({"prompt": [f"What is {n} + {n}?" for n in range(1, 4)]})}
        saving = {"save_strategy": "steps", "save_steps": 1, "max_steps": 2}
        trainer_for(served.feed().run.folder, kind=kind, given=given, **saving).train(checkpoint)
        return [served.feed().step(number).requested()[0].group_id for number in range(2)]

    first, second = await served.train(lambda: (train(None), train(str(tmp_path / "trl/checkpoint-1"))))
    assert first[0] == second[0] and first[1] != second[1]
    assert [path[-1] for path, _ in itertools.groupby(served.engine.reloads)] == ["1", "2", "1", "2"]


def test_a_vision_model_is_trained_on_our_images(folder, trainer_for, smolvlm):
    import transformers
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(smolvlm, do_image_splitting=False)
    config = transformers.AutoConfig.from_pretrained(smolvlm)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.vision_config.update(sizes)
    config.text_config.update(sizes | {"num_key_value_heads": 2, "head_dim": 8})
    model = transformers.AutoModelForImageTextToText.from_config(config).float()
    (expanded,) = processor(text="<image>", images=[Image.new("RGB", (4, 4))])["input_ids"]
    Farm(folder, command="generate").step([(with_image(expanded, processor.image_token_id), 1.0), (one_turn(), 0.0)])
    patches = model.model.vision_model.embeddings.patch_embedding.weight
    before, given = patches.clone(), {"model": model, "processing_class": processor}
    trainer_for(folder, kind="grpo", given=given, temperature=0.5, num_generations=2).train()
    assert not patches.equal(before)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("grpo", {"loss_type": "grpo", "num_iterations": 2}, "loss_type 'dapo'.*num_iterations"),
        ("async", {"score_centering": True, "token_budget": None}, "score_centering=False.*token_budget"),
        ("async", {"temperature": 0.5, "token_budget": 8}, "has 12 tokens, which is over token_budget"),
        ("async", {}, r"temperature 0\.5, but TRL's asynchronous trainer is set to 1"),
    ],
)
def test_the_farms_trainers_refuse_what_would_train_wrongly(folder, trainer_for, kind, settings, words):
    Farm(folder, group_size=4).branching_step()
    with pytest.raises(ConfigError, match=words):
        trainer_for(folder, kind=kind, **settings).train()


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"num_generations": 2}, "num_generations is 2, but must be 4"), ({}, r"temperature is 1\.0, but must be 0\.5")],
)
def test_settings_that_would_misread_the_rollouts_are_refused(folder, trainer_for, settings, words):
    Farm(folder, group_size=4, groups_per_step=2, command="generate").branching_step()
    with pytest.raises(ConfigError, match=words):
        trainer_for(folder, **{"gradient_accumulation_steps": 1 if settings else 2} | settings).train()


def test_rollouts_from_older_weights_are_refused(folder, trainer_for):
    Farm(folder, serve={"steps": None, "max_staleness": 1})
    with pytest.raises(ConfigError, match=r"serve\.max_staleness is 1, but TRL"):
        trainer_for(folder)
    farm = Farm(folder, group_size=4, command="generate")
    farm.step()
    farm.step()
    with pytest.raises(ConfigError, match="step 1 has tokens from version 0"):
        trainer_for(folder, temperature=0.5, max_steps=2).train()
