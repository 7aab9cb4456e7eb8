"""What plain transformers computes, in float32 and with no cache, and weights to hold engines to."""

import json
import shutil
from array import array
from pathlib import Path


def load(folder, kind="AutoModelForCausalLM"):
    import torch
    import transformers

    torch.set_num_threads(1)
    return getattr(transformers, kind).from_pretrained(folder, dtype="float32").requires_grad_(False)


def chat(folder, question):
    from tokenizers import Tokenizer

    text = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return array("i", Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids)


def logprobs(model, prompt, sampled, temperature=1.0, **inputs):
    import torch

    logits = model(torch.tensor([[*prompt, *sampled]]), logits_to_keep=len(sampled) + 1, **inputs).logits[0, :-1]
    return (logits / temperature).log_softmax(-1)[range(len(sampled)), list(sampled)].tolist()


def mean_error(ours, theirs):
    return sum(abs(one - other) for one, other in zip(ours, theirs, strict=True)) / len(ours)


def write_changed_checkpoint(base, folder):
    """Its keys and values differ from the base's from the first layer on, so a stale cache shows."""
    from safetensors.torch import load_file, save_file

    tensors = load_file(Path(base) / "model.safetensors")
    for name in tensors:
        if name.endswith("v_proj.weight"):
            tensors[name] = tensors[name] * 0.75
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    shutil.copy(Path(base) / "config.json", folder)
    return folder


def write_adapter(model, folder, seed):
    """A rank 8 adapter for `model`. Returns the change that it makes to each weight."""
    import torch
    from safetensors.torch import save_file

    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for name, module in model.named_modules():
        if name.endswith("v_proj"):
            a = (torch.randn(8, module.in_features, generator=generator) / 12).bfloat16()
            b = (torch.randn(module.out_features, 8, generator=generator) / 12).bfloat16()
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            changes[f"{name}.weight"] = 2 * b.float() @ a.float()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["v_proj"], "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return changes


def with_changes(model, changes):
    import torch

    weights = {name: model.get_parameter(name) + change for name, change in changes.items()}
    return lambda *args, **kwargs: torch.func.functional_call(model, weights, args, kwargs)
