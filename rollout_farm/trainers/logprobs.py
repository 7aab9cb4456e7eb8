"""Logprobs under the distribution that the engine sampled from, so that with the same weights their ratio is 1."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def sampled_logprobs(logits: "Tensor", batch: Mapping[str, Any], at: "Tensor") -> "Tensor":
    """Of the tokens at the positions `at` of a micro-batch, after their temperature and among their kept ids.

    `logits` has a row for each position in `at`: the model's output at the position before it.
    """
    import torch  # Not before, or `from rollout_farm import *` would need it.

    if logits.ndim != 2 or logits.shape[:1] != at.shape:
        raise ValueError(f"logits must have a row for each of the {len(at)} positions, not the shape {logits.shape}")

    def column(name: str) -> "Tensor":
        return batch[name][0].to(logits.device)

    at = at.to(logits.device)
    logits = logits.float() / column("temperatures")[at, None]
    if "kept_ids" in batch:
        all_counts = column("kept_counts").long()
        counts = all_counts[at]
        shifts = (all_counts.cumsum(0)[at] - counts.cumsum(0)).repeat_interleave(counts)
        logits = kept_logits(logits, column("kept_ids")[shifts + torch.arange(len(shifts), device=at.device)], counts)
    return -torch.nn.functional.cross_entropy(logits, column("input_ids")[at], reduction="none")


def kept_logits(logits: "Tensor", kept_ids: "Tensor", kept_counts: "Tensor") -> "Tensor":
    """`logits`, with minus infinity outside each row's kept ids. A row whose count is 0 is left whole."""
    import torch

    dropped = (kept_counts > 0)[:, None].repeat(1, logits.shape[1])
    dropped[torch.repeat_interleave(kept_counts.long()), kept_ids.long()] = False
    return logits.masked_fill(dropped, -torch.inf)
