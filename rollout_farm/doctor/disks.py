"""Whether a node's disks have room for the models, the trainer's weights and the tasks' images."""

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rollout_farm.config.config import Config
from rollout_farm.doctor.findings import Findings
from rollout_farm.engines.checkpoints import model_folder
from rollout_farm.engines.settings import Model
from rollout_farm.errors import counted, describe
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.settings import cache_folder


@dataclass(frozen=True, slots=True)
class DiskNeed:
    what: str
    folder: Path
    size: int
    """The bytes that are yet to be written."""
    moved_by: str
    """The setting that puts it on another disk."""


def size_here(model: Model) -> int:
    """Of those of the model's weights that this node has."""
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) if (folder := model_folder(model)) else 0


def needs_of_models(config: Config, roles: Sequence[str], takes_weights: bool, findings: Findings) -> list[DiskNeed]:
    """`takes_weights` says that the policy's replicas fetch each version from a bucket."""
    needs = []
    for role in roles:
        model = config.engine(role)
        whole = present = size_here(model)
        if Path(model.name).is_absolute() and not Path(model.name).is_dir():
            findings.problem("model", f"{model.name} is not a folder there", "copy or mount the model on the node")
            continue
        if not Path(model.name).is_dir():
            try:
                whole = _size_on_hub(model)
            except Exception as error:  # The hub's client lets through those of its HTTP library.
                if not present:
                    cause = f"{model.name} is not on the node, which cannot download it: {describe(error):.300}"
                    findings.problem("model", cause, "give the node a way to the hub and HF_TOKEN, or the files")
                    continue
            needs.append(DiskNeed(model.name, _hub_cache(model), max(whole - present, 0), "HF_HOME"))
        if takes_weights and role == "policy":
            folder = cache_folder("weights")
            held = sum(file.stat().st_size for file in folder.glob("*/*.safetensors"))  # The next takes its place.
            needs.append(DiskNeed("a version of the weights", folder, max(whole - held, 0), "ROLLOUT_FARM_CACHE"))
    return needs


def needs_of_images(config: Config, images_differ: bool) -> list[DiskNeed]:
    """Their budget, or else those of one step's tasks, each as large as the images that the node has."""
    runtime = config.runtime
    if not (isinstance(runtime, IsolatedRuntime) and (store := runtime.image_store()) and (sizes := store.sizes())):
        return []
    held, count = sum(sizes.values()), config.shards.groups_per_step if images_differ else 1
    what, whole = counted(count, "task image"), count * held // len(sizes)
    if runtime.image_cache_gb:
        what, whole = "runtime.image_cache_gb", int(runtime.image_cache_gb * 2**30)
    moved_by = "Docker's data-root" if runtime.id == "docker" else "ROLLOUT_FARM_CACHE"
    return [DiskNeed(what, store.folder(), max(whole - held, 0), moved_by)]


def check_room(needs: Sequence[DiskNeed], findings: Findings) -> None:
    """Needs that share a disk add up."""
    by_disk: defaultdict[int, list[DiskNeed]] = defaultdict(list)
    for need in dict.fromkeys(needs):  # Tasksets may share a runtime.
        by_disk[_existing(need.folder).stat().st_dev].append(need)
    for needed in by_disk.values():
        free = shutil.disk_usage(_existing(needed[0].folder)).free
        own = [need for need in needed if need.size]
        listed = " and ".join(f"{size_text(need.size)} for {need.what} in {need.folder}" for need in own)
        if sum(need.size for need in own) > free:
            settings = " or ".join(dict.fromkeys(need.moved_by for need in own))
            fix = f"enlarge that disk, or set {settings} on the node to a folder on a larger one"
            findings.problem("disks", f"{size_text(free)} are free, but it needs {listed}", fix)
        else:
            findings.ok("disks", f"there is room for {listed}" if own else "all that it needs is on its disks already")


def size_text(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _size_on_hub(model: Model) -> int:
    from huggingface_hub import HfApi, hf_hub_url

    hub = HfApi(model.env.get("HF_ENDPOINT"), model.env.get("HF_TOKEN"))
    revision = model.flag("--revision") or "main"
    files = hub.model_info(model.name, revision=revision, files_metadata=True, timeout=60).siblings or ()
    names = {file.rfilename: file.size or 0 for file in files if "/" not in file.rfilename}
    if weights := {name: size for name, size in names.items() if name.endswith(".safetensors")}:
        url = hf_hub_url(model.name, min(weights), revision=revision, endpoint=hub.endpoint)
        hub.get_hf_file_metadata(url=url)  # A gated model is listed for anyone.
    return sum(weights.values())


def _hub_cache(model: Model) -> Path:
    """That of a replica, whose environment is the node's with `model.env` over it."""
    env = {**os.environ, **model.env}
    home = env.get("HF_HOME") or Path(env.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(model.flag("--download-dir") or env.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()


def _existing(folder: Path) -> Path:
    return next(place for place in (folder, *folder.parents) if place.exists())
