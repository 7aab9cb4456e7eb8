from types import SimpleNamespace

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.trainers.feed import Feed
from tests.trainers.played import Farm

pytestmark = pytest.mark.heavy


@pytest.fixture
def trainer_for(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import torch
    import transformers
    import trl

    from rollout_farm.trainers.trl import TrlSource

    # TRL reports the trainers that it starts, and reads this at import.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)

    def make(folder, weights=None, off_policy=False, **settings):
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=str(model_folder / "tokenizer.json"), eos_token="<|im_end|>", pad_token="<|im_end|>"
        )
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
        defaults = {"num_generations": 4, "per_device_train_batch_size": 4, "max_steps": 1, "logging_steps": 1}
        args = trl.GRPOConfig(str(tmp_path / "trl"), learning_rate=1e-2, **quiet, **defaults | settings)
        source = TrlSource(Feed(folder.uri, None), weights, off_policy=off_policy)
        return trl.GRPOTrainer(model, args=args, processing_class=tokenizer, **source.trainer_arguments())

    return make


def mean_logprob(model, sample):
    import torch

    ids, mask = torch.tensor(sample["token_ids"]), torch.tensor(sample["loss_mask"])
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    return float(logprobs[mask[1:]].mean())


async def test_real_trl_moves_towards_our_rewarded_rollouts_and_publishes_its_weights(rig, trainer_for, tmp_path):
    import itertools

    replies = itertools.cycle(["4", "nine"])
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "2+2", "answer": "4"}\n{"prompt": "1+3", "answer": "4"}\n')
    tasks = [{"id": "table", "path": "tasks.jsonl", "reward": "exact"}]
    made = await rig(lambda prompt: next(replies), tasksets=tasks, run={"group_size": 4}, shards={"groups_per_step": 2})
    for _ in range(2):
        await made.play()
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


def test_real_trl_counts_a_branching_rollout_once_and_a_failed_one_never(folder, trainer_for):
    Farm(folder, group_size=4).branching_step()
    trainer = trainer_for(folder, temperature=0.5, scale_rewards="none")
    trainer.model.train()
    batch = trainer._generate_and_score_completions([{"prompt": ""} for _ in range(4)])
    assert batch["advantages"].tolist() == pytest.approx([2 / 3, -1 / 3, -1 / 3, 0])
    trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
    tokens = [ids[mask].tolist() for ids, mask in zip(batch["completion_ids"], trained, strict=True)]
    assert tokens == [[20, 21, 42], [20, 21], [20, 21, 22], []]


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"num_generations": 2}, "num_generations is 2, but must be 4"), ({}, r"temperature is 1\.0, but must be 0\.5")],
)
def test_settings_that_would_misread_the_rollouts_are_refused(folder, trainer_for, settings, words):
    Farm(folder, group_size=4, groups_per_step=2).branching_step()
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
