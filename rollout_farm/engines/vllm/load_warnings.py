"""vLLM says "Failed to load weights" of every layer that has tensors and was given none, even if it needs none.

It then puts the layer's old tensors back (`finalize_layerwise_processing`, in vLLM's model_loader/reload).
"""

import re
from collections.abc import Sequence

from rollout_farm.engines.checkpoints import OriginalModel
from rollout_farm.engines.settings import Model
from rollout_farm.engines.weights import Weights

_ROTARY = re.compile(r"(?!Fourier)\w*RotaryEmbedding(Interleaved)?: Failed to load weights")
"""These hold only tables that are computed from the config. The Fourier kind has learned coefficients."""
_HEAD = "ParallelLMHead: Failed to load weights"


def worth_saying(warnings: Sequence[str], weights: Weights, model: Model) -> list[str]:
    """Those of a load's `warnings` that may mean a fault. Blocks on the disk."""
    kept = [warning for warning in warnings if not _ROTARY.fullmatch(warning)]
    if _HEAD in kept and _head_is_accounted_for(weights, model):
        kept.remove(_HEAD)
    return kept


def _head_is_accounted_for(weights: Weights, model: Model) -> bool:
    """A tied head is the embeddings' own tensor, so it changes with them."""
    original = OriginalModel.find(model)
    if not (original and original.shapes and original.ties_head):
        return False
    if not any(name.endswith("lm_head.weight") for name in original.shapes):
        return True
    # vLLM may leave a head untied if the model's files hold one. If that then gets nothing, a second warning names it,
    # but only when a model that is not quantised loads a checkpoint.
    quantised = "quantization_config" in original.config or any(re.match("-q|--quantization", a) for a in model.args)
    return weights.kind == "checkpoint" and not quantised
