"""A LoRA adapter in PEFT's format, applied to some of a step's tokens."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from rollout_farm.engines.checkpoints import ADAPTER_FILE, LORA_TENSOR, check_adapter, read_json
from rollout_farm.errors import ConfigError


class Adapter:
    def __init__(self, folder: Path, model: Any) -> None:
        check_adapter(folder, None, None)
        config = read_json(folder / "adapter_config.json")
        self._scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        self._halves: dict[str, dict[str, torch.Tensor]] = {}
        for name, tensor in load((folder / ADAPTER_FILE).read_bytes()).items():
            match = LORA_TENSOR.fullmatch(name)
            assert match is not None
            self._halves.setdefault(match["module"], {})[match["half"]] = tensor.to(model.device, model.dtype)
        modules = dict(model.named_modules())
        for name, halves in self._halves.items():
            shape = (len(halves["B"]), halves["A"].shape[1])
            if name.endswith("lm_head") or not isinstance(modules.get(name), torch.nn.Linear):
                raise ConfigError(f"{folder} adapts {name}; the 'local' engine adapts only a block's linear layers")
            if modules[name].weight.shape != shape:
                raise ConfigError(f"{folder} adapts {name} as a {shape[0]} by {shape[1]} matrix, which it is not")

    def apply(self, model: Any, tokens: torch.Tensor, hooks: ExitStack) -> None:
        """Until `hooks` closes. `tokens` are indexes among the step's."""
        for name, halves in self._halves.items():
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(self._add, halves, tokens)))

    def _add(self, halves: dict[str, torch.Tensor], tokens: torch.Tensor, _: Any, inputs: Any, output: Any) -> None:
        change = inputs[0].index_select(-2, tokens) @ halves["A"].T @ halves["B"].T
        output.index_add_(-2, tokens, change, alpha=self._scale)
