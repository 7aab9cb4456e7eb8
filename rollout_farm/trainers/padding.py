"""Pads a micro-batch to a length that context parallelism can divide among its ranks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollout_farm.errors import ConfigError

_NOT_ZERO = {"temperatures": 1, "policy_versions": -1}


def check_pad_to(pad_to: int, max_tokens: int) -> None:
    if type(pad_to) is not int or pad_to < 1:
        raise ConfigError(f"pad_to is a whole number from 1, not {pad_to!r}")
    if max_tokens % pad_to:
        raise ConfigError(
            f"padding to a multiple of {pad_to} could exceed {max_tokens} tokens: make that a multiple too"
        )


def padded(arrays: dict[str, NDArray[Any]], pad_to: int) -> dict[str, NDArray[Any]]:
    """The padding takes no loss, and its positions start from 0, as those of a further sample would."""
    if not (count := -len(arrays["input_ids"]) % pad_to):
        return arrays

    def longer(name: str, values: NDArray[Any]) -> NDArray[Any]:
        tail = np.full((count, *values.shape[1:]), _NOT_ZERO.get(name, 0), values.dtype)
        return np.concatenate([values, np.arange(count) if name == "position_ids" else tail])

    return {name: values if name == "kept_ids" else longer(name, values) for name, values in arrays.items()}
