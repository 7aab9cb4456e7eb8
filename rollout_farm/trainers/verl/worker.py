"""verl's training worker, with a way to save the tensors that it would have sent to engines of its own."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker

_FILE_BYTES = 4 << 30


class FarmWorker(ActorRolloutRefWorker):  # type: ignore[misc]
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)  # type: ignore[untyped-decorator]
    def save_for_farm(self, path: str) -> None:
        engine = self.actor.engine
        tensors, _ = engine.get_per_tensor_param()
        if self.rank == 0:
            _save(tensors, Path(path))
            self.actor.model_config.hf_config.save_pretrained(path)
        else:
            for _ in tensors:  # Every rank takes part in gathering each.
                pass
        if engine.is_param_offload_enabled:
            engine.to("cpu", model=True, optimizer=False, grad=False)


def _save(tensors: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    places: dict[str, str] = {}
    for number, part in enumerate(_parts(tensors)):
        save_file(part, folder / (name := f"model-{number:05}.safetensors"), {"format": "pt"})
        places |= dict.fromkeys(part, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def _parts(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[dict[str, torch.Tensor]]:
    part, size = {}, 0
    for name, tensor in tensors:
        # A copy, as safetensors refuses tied weights that share their memory.
        part[name] = tensor.detach().to("cpu", copy=True).contiguous()
        if (size := size + tensor.nbytes) >= _FILE_BYTES:
            yield part
            part, size = {}, 0
    if part:
        yield part
