"""Checks checkpoints and adapters by their safetensors headers, without torch and without reading a tensor."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from rollout_farm.errors import ConfigError

if TYPE_CHECKING:
    from rollout_farm.engines.settings import Model

Shapes = dict[str, tuple[int, ...]]

ADAPTER_FILE = "adapter_model.safetensors"
LORA_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_INDEX_FILE = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100 << 20
_MORE_THAN_LORA = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern")


class _Tensor(msgspec.Struct):
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True, slots=True)
class OriginalModel:
    """The model that a replica started with."""

    shapes: Shapes
    """Empty where only its config is at hand."""
    config: dict[str, Any]

    @classmethod
    def find(cls, model: "Model") -> "OriginalModel | None":
        """None if this node has no file of it."""
        configured, weights = model_file(model, "config.json"), model_folder(model)
        if (original := cls.described_in(configured.parent) if configured else None) and weights:
            with suppress(ConfigError):
                return cls(read_checkpoint(weights), original.config)
        return original

    @classmethod
    def described_in(cls, folder: Path) -> "OriginalModel | None":
        try:
            return cls({}, read_json(folder / "config.json"))
        except ConfigError:
            return None

    def compare(self, shapes: Shapes, where: object, whole: bool = True) -> None:
        """vLLM keeps its old values for any tensor that it is not given."""
        if not self.shapes:
            if whole:
                self._count_layers(shapes, where)
            return
        missing = [name for name in self.shapes if whole and name not in shapes and not self._may_be_absent(name)]
        unknown = [name for name in shapes if name not in self.shapes and not self._may_be_absent(name)]
        problems = [f"it lacks {_first_and_count(missing)}"] if missing else []
        problems += [f"the model has no {_first_and_count(unknown)}"] if unknown else []
        if problems:
            raise ConfigError(f"{where} does not fit the model: {'; '.join(problems)}. Save with save_pretrained")
        for name, shape in shapes.items():
            if shape != self.shapes.get(name, shape):
                raise ConfigError(f"{where}: {name} has shape {list(shape)}, not the model's {list(self.shapes[name])}")

    @property
    def ties_head(self) -> bool:
        """Whether its config has the output layer share the input embeddings."""
        return bool(self._text_config.get("tie_word_embeddings", True))

    @property
    def _text_config(self) -> dict[str, Any]:
        text = self.config.get("text_config")
        return self.config | (text if isinstance(text, dict) else {})

    def _count_layers(self, shapes: Shapes, where: object) -> None:
        count = self._text_config.get("num_hidden_layers")
        found = {int(number[1]) for name in shapes if (number := re.search(r"\.(\d+)\.", name))}
        if isinstance(count, int) and (lacking := next((n for n in range(count) if n not in found), None)) is not None:
            raise ConfigError(f"{where} has no tensor of the model's layer {lacking}. Save with save_pretrained")

    def _may_be_absent(self, name: str) -> bool:
        """Tied heads, old buffers and multi-token-prediction layers are in some copies of a model and not in others."""
        text = self._text_config
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        return bool(
            (name.endswith("lm_head.weight") and self.ties_head)
            or name.endswith("rotary_emb.inv_freq")
            or name.startswith("mtp.")
            or (layer and name in self.shapes and int(layer[1]) >= text.get("num_hidden_layers", 1 << 30))
        )


def model_file(model: "Model", name: str) -> Path | None:
    """A file of the model on this node, in the places where its replicas would keep it. Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache

    if Path(model.name).is_dir():
        return file if (file := Path(model.name, name)).exists() else None
    home = model.env.get("HF_HOME")
    for cache in (model.flag("--download-dir"), model.env.get("HF_HUB_CACHE") or (home and f"{home}/hub")):
        with suppress(ValueError):
            if isinstance(found := try_to_load_from_cache(model.name, name, cache, model.flag("--revision")), str):
                return Path(found)
    return None


def model_folder(model: "Model") -> Path | None:
    """Where this node has the model's own weights, if it does."""
    if Path(model.name).is_dir():
        return Path(model.name)
    file = model_file(model, _INDEX_FILE) or model_file(model, "model.safetensors")
    return file.parent if file else None


def read_checkpoint(folder: Path) -> Shapes:
    index = folder / _INDEX_FILE
    places = read_json(index).get("weight_map", {}) if index.exists() else {}
    if not isinstance(places, dict) or not all(isinstance(name, str) for name in places.values()):
        raise ConfigError(f"{index} should have a weight_map from the names of tensors to those of files")
    files = [folder / name for name in sorted(set(places.values()))] or sorted(folder.glob("*.safetensors"))
    if files == [folder / ADAPTER_FILE]:
        raise ConfigError(f"{folder} holds a LoRA adapter, not a checkpoint; publish it as kind 'lora'")
    if not files:
        raise ConfigError(f"{folder} holds no .safetensors file")
    shapes: Shapes = {}
    for file in files:
        found = read_header(file)
        if twice := found.keys() & shapes.keys():
            raise ConfigError(
                f"{file} repeats {_first_and_count(twice)} from another file; save each version to an empty folder"
            )
        shapes |= found
    if absent := places.keys() - shapes.keys():
        raise ConfigError(f"{index} lists {_first_and_count(absent)}, which no file holds")
    return shapes


def check_adapter(folder: Path, base: OriginalModel | None, max_rank: int | None) -> None:
    settings = folder / "adapter_config.json"
    config = read_json(settings)
    if not isinstance(rank := config.get("r"), int) or not isinstance(config.get("lora_alpha"), int | float):
        raise ConfigError(f"{settings} needs numbers for 'r' and 'lora_alpha'")
    if max_rank and rank > max_rank:
        raise ConfigError(f"{settings}: rank {rank} is above {max_rank}; raise --max-lora-rank in model.args")
    for key in _MORE_THAN_LORA:
        if config.get(key):
            raise ConfigError(f"{settings}: engines do not apply {key!r}; merge the adapter into a checkpoint")
    shapes = read_header(folder / ADAPTER_FILE)
    for name, shape in shapes.items():
        if not (match := LORA_TENSOR.fullmatch(name)) or len(shape) != 2:
            raise ConfigError(f"{folder}: {name} is not a lora_A.weight or lora_B.weight matrix")
        is_a, module = match["half"] == "A", match["module"]
        if name.removesuffix(f"{match['half']}.weight") + f"{'B' if is_a else 'A'}.weight" not in shapes:
            raise ConfigError(f"{folder}: {name} lacks its other half")
        # A head may be tied, and experts may be fused, so that the checkpoint has no tensor of their name.
        target = base.shapes.get(f"{module}.weight") if base else None
        if base and base.shapes and target is None and not module.endswith("lm_head") and ".experts" not in module:
            raise ConfigError(f"{folder}: {name} adapts {module}, which the model does not have")
        rows, columns = target if target and len(target) == 2 else shape
        if shape != (expected := (rank, columns) if is_a else (rows, rank)):
            raise ConfigError(f"{folder}: {name} has shape {list(shape)}, where rank {rank} needs {list(expected)}")


def read_header(file: Path) -> Shapes:
    try:
        size = file.stat().st_size
        with file.open("rb") as stream:
            length = int.from_bytes(stream.read(8), "little")
            if not 0 < length <= min(size - 8, _MAX_HEADER_BYTES):
                raise ConfigError(f"{file} is truncated, or is not a safetensors file")
            header = msgspec.json.decode(stream.read(length), type=dict[str, Any])
        header.pop("__metadata__", None)
        tensors = msgspec.convert(header, dict[str, _Tensor])
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise ConfigError(f"{file} is not a safetensors file: {error}") from None
    if not tensors:
        raise ConfigError(f"{file} holds no tensor")
    if size != (expected := 8 + length + max(tensor.data_offsets[1] for tensor in tensors.values())):
        raise ConfigError(f"{file} has {size} bytes, not {expected}: it is truncated, or still being written")
    return {name: tensor.shape for name, tensor in tensors.items()}


def read_json(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{file} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{file} should hold a JSON object")
    return content


def _first_and_count(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
