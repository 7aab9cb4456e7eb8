"""What a replica passes on of the warnings that vLLM 0.32 logs as it loads weights."""

import json

import pytest

from rollout_farm.engines import replica as replica_module
from rollout_farm.engines.replica import Replica
from rollout_farm.engines.settings import Model
from rollout_farm.engines.vllm.load_warnings import worth_saying
from rollout_farm.engines.weights import Weights
from tests.engines.test_weights import save

HEAD = "ParallelLMHead: Failed to load weights"
TIED = {"tie_word_embeddings": True}


def model_of(folder, config, stores_head=False, args=()):
    names = ["model.embed_tokens.weight", *["lm_head.weight"] * stores_head]
    save(folder / "model.safetensors", dict.fromkeys(names, (4, 2)))
    (folder / "config.json").write_text(json.dumps(config))
    return Model(name=str(folder), engine="vllm", args=args)


@pytest.mark.parametrize(
    ("config", "stores_head", "args", "kind", "said"),
    [
        (TIED, False, (), "checkpoint", False),
        (TIED, False, ("--quantization=fp8",), "nccl", False),
        (TIED, True, (), "checkpoint", False),
        (TIED, True, (), "nccl", True),
        (TIED, True, ("--quantization=fp8",), "checkpoint", True),
        (TIED | {"quantization_config": {}}, True, (), "checkpoint", True),
        ({"tie_word_embeddings": False}, True, (), "checkpoint", True),
    ],
)
def test_a_head_that_got_no_weights_is_named_if_it_may_need_some(tmp_path, config, stores_head, args, kind, said):
    model = model_of(tmp_path, config, stores_head, args)
    assert worth_saying([HEAD], Weights(1, kind), model) == [HEAD] * said


def test_the_head_of_a_model_that_is_not_on_the_node_is_named():
    assert worth_saying([HEAD], Weights(1), Model(name="nobody/nothing", engine="vllm")) == [HEAD]


async def test_harmless_warnings_are_dropped_and_crowd_out_no_other(tmp_path, monkeypatch):
    real = [f"{layer}: Failed to load weights" for layer in ("VocabParallelEmbedding", "FourierRotaryEmbedding")]
    real.append("Following weights were not loaded from checkpoint: {'lm_head.weight'}")
    rotary = ("RotaryEmbedding", "Llama3RotaryEmbedding", "YaRNScalingRotaryEmbedding", "MRotaryEmbeddingInterleaved")
    logged = [*real, *(f"{layer}: Failed to load weights" for layer in rotary), HEAD]
    replica = Replica(model_of(tmp_path, TIED))

    async def load(*_):
        replica._spawn(["printf", r"(Worker pid=7) WARNING 12-31 21:00:00 [layerwise.py:266] %s\n", *logged], {})
        replica._reader.join()
        replica._terminate()

    replica.url, replica._http = "", None
    monkeypatch.setattr(replica_module, "update_replica", load)
    assert await replica.update(Weights(1)) == real
