"""A transformers model, run over packed tokens with attention of ours."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import psutil
import torch
import transformers

from rollout_farm.errors import ConfigError

_ATTENTION = "rollout_farm"
_attention: ContextVar[Callable[..., torch.Tensor]] = ContextVar("attention")


def _attend(module: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> tuple[torch.Tensor, None]:
    return _attention.get()(query, key, value, **options), None


transformers.AttentionInterface.register(_ATTENTION, _attend)
transformers.logging.disable_progress_bar()


class Network:
    def __init__(self, name: str, dtype: str, routed_experts: bool) -> None:
        self.name = name
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # In bfloat16, logprobs are a few hundredths off a trainer's, and many CPUs have no instructions for it.
        self._dtype = "float32" if dtype == "auto" and self.device.type == "cpu" else dtype
        self.routed_experts = routed_experts
        self.load(name)
        self.config = self.model.config.get_text_config()
        self.sees_images = hasattr(self.model.config, "vision_config")
        self.vocabulary: int = self.model.get_input_embeddings().num_embeddings
        self.examples = self._trace_attention()
        self.expert_count: int = max((getattr(each, "num_experts", 1 << 15) for each in self._experts), default=0)
        if routed_experts and not self._experts:
            raise ConfigError(f"model.routed_experts needs a mixture of experts, and {name} is not one")

    def load(self, path: str) -> None:
        """If this fails, the weights are as they were."""
        config = transformers.AutoConfig.from_pretrained(self.name)
        with_images = hasattr(config, "vision_config")
        kind = transformers.AutoModelForImageTextToText if with_images else transformers.AutoModelForCausalLM
        model, report = kind.from_pretrained(path, config=config, dtype=self._dtype, output_loading_info=True)
        if report["missing_keys"]:
            raise ConfigError(f"{path} lacks {min(report['missing_keys'])}")
        model.to(self.device).eval().requires_grad_(False)
        if self.device.type == "cpu" and path != self.name:
            for parameter in model.parameters():
                parameter.data = parameter.data.clone()  # It may be mapped from a file that the trainer writes again.
        if self.device.type == "cpu" and model.dtype == torch.float32:
            _pack_linear_layers(model)
        model.config.get_text_config()._attn_implementation = _ATTENTION
        self.model = model
        self._experts = [module for module in model.modules() if type(module).__name__.endswith("Experts")]

    def free_bytes(self) -> int:
        return int(torch.cuda.mem_get_info()[0] if self.device.type == "cuda" else psutil.virtual_memory().available)

    def forward(
        self, ids: Sequence[int], positions: Sequence[int], keep: Sequence[int], attention: Callable[..., torch.Tensor]
    ) -> torch.Tensor:
        """The logits, in float32, after the tokens at the indexes `keep`."""
        _attention.set(attention)
        output = self.model(
            input_ids=torch.tensor([ids], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            logits_to_keep=torch.tensor(keep, dtype=torch.long, device=self.device),
            use_cache=False,
        )
        return output.logits[0].float()

    @contextmanager
    def recording_experts(self) -> Iterator[list[torch.Tensor]]:
        """The list gets a tensor of shape (tokens, top_k) from each layer that has experts."""
        chosen: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for module in self._experts if self.routed_experts else ():
                hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1])))
            yield chosen

    def _trace_attention(self) -> list[torch.Tensor]:
        """Each layer's keys and values for one token. Refuses a model that our attention would get wrong."""
        examples: list[torch.Tensor] = []
        extras = set(getattr(self.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}

        def note(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
            examples.extend((key, value))
            extras.update(name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None)
            return query.new_zeros(1, 1, query.shape[1], value.shape[3])

        if not extras and getattr(self.model, "_supports_attention_backend", False):
            self.forward([0], [0], [0], note)
        if extras or len(examples) != 2 * self.config.num_hidden_layers:
            what = ", ".join(sorted(extras)) or "attention of its own"
            raise ConfigError(f"{self.name} uses {what}, which the 'local' engine lacks; use engine = \"vllm\"")
        return examples


def _pack_linear_layers(model: Any) -> None:
    """Use oneDNN's blocked weights, as torch.compile would: over twice as fast as torch's default on AMD cores."""
    ops = torch.ops.mkldnn
    if platform.machine() != "x86_64" or not hasattr(ops, "_reorder_linear_weight"):
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.weight = torch.nn.Parameter(ops._reorder_linear_weight(module.weight, 64), requires_grad=False)
            module.forward = partial(_packed_linear, module.weight, module.bias)


def _packed_linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    if not inputs.numel():
        return inputs.new_empty(*inputs.shape[:-1], weight.shape[0])
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
