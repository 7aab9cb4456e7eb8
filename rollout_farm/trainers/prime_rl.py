"""Stands in for prime-rl's orchestrator: answers its trainer's weight broadcasts, and hands it each step.

prime-rl counts steps from 1, so our step N is its step N + 1, after which it broadcasts version N + 1.
"""

import os
import shutil
import tomllib
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollout_farm.errors import ConfigError, describe
from rollout_farm.store.folder import RunFolder
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link
from rollout_farm.trainers.packing import Overlong, check_overlong
from rollout_farm.trainers.padding import check_pad_to
from rollout_farm.trainers.prime_rl_batches import write_step
from rollout_farm.trainers.waiting import waiting

_OFFERED, _ANSWERED, _FINISHED = ".sender_ready", ".receiver_ready", ".finished"


def follow_trainer(feed: Feed, config: str | os.PathLike[str], gpus: int, *, overlong: Overlong = "error") -> None:
    """`follow` the trainer that runs on `gpus` GPUs in all, with the settings in the TOML file `config`."""
    try:
        settings: dict[str, Any] = tomllib.loads(Path(config).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read prime-rl's config {config}: {describe(error)}") from None
    link, model, broadcast = Link(feed, "prime-rl"), settings.get("model", {}), settings.get("weight_broadcast", {})
    cp, last, experts = model.get("cp", 1), settings.get("max_steps"), link.config["model"].get("routed_experts")
    link.refuse(
        ("trainer" in settings or "orchestrator" in settings, "give the trainer's own file, without [trainer]"),
        ("output_dir" not in settings, "set output_dir"),
        (
            settings.get("rollout_transport", {}).get("type") != "filesystem",
            'set rollout_transport.type = "filesystem"',
        ),
        (broadcast.get("type", "filesystem") != "filesystem", 'set weight_broadcast.type = "filesystem"'),
        (broadcast.get("broadcast_final") is False, "leave weight_broadcast.broadcast_final on"),
        ("fake" in settings.get("data", {}), "remove data.fake"),
        (link.steps is not None and last != link.steps, f"set max_steps = {link.steps}, as serve.steps is"),
        (type(gpus) is not int or gpus < 1 or gpus % cp, f"gpus ({gpus!r}) must be a multiple of model.cp ({cp})"),
        (settings.get("enable_router_replay") and not experts, "enable_router_replay needs model.routed_experts"),
        ("lora" in model and link.takes_weights and not _takes_lora(link), "its LoRA needs our model.lora = true"),
    )
    output, seq_len = settings["output_dir"], model.get("seq_len", 2048)
    follow(feed, output, seq_len, overlong=overlong, ranks=gpus // cp, pad_to=cp, last=last)


def follow(
    feed: Feed,
    output_dir: str | os.PathLike[str],
    seq_len: int,
    *,
    start: int | None = None,
    overlong: Overlong = "error",
    ranks: int | None = None,
    pad_to: int = 1,
    last: int | None = None,
) -> None:
    """Run until version `last`, or until the farm has no more steps. Either side may restart meanwhile.

    The trainer has `ranks` data-parallel ranks, by default `shards.ranks`. It must resume from `start`, if given.
    """
    check_overlong(overlong)
    check_pad_to(pad_to, seq_len)
    link, broadcasts = Link(feed, "prime-rl"), _Broadcasts(Path(output_dir).absolute(), feed)
    version, folder = broadcasts.next()
    if start not in (None, version):
        raise ConfigError(f"the trainer in {output_dir} is at step {version}, not at start={start}")
    link.begin(version, folder)
    unpublished = False
    while version != last:
        # A step that is ready goes first, so that the trainer works while its weights are sent to a bucket.
        if unpublished and version not in feed.run.steps:
            link.publish(version, folder, wait=False)
            unpublished = False
        if not (step := next(feed.steps(version), None)):
            break
        write_step(step, output_dir, seq_len, overlong, ranks=ranks, pad_to=pad_to)
        if unpublished:
            link.publish(version, folder, wait=False)
        # The trainer deletes a broadcast two steps after it, so the farm may not fall further behind than this.
        feed.wait_for_weights()
        version, folder = broadcasts.next()
        if not (unpublished := version == step.number + 1):
            link.begin(version, folder)
    if unpublished:
        link.publish(version, folder, wait=False)
    feed.wait_for_weights()


def _takes_lora(link: Link) -> bool:
    return bool(link.config["model"].get("lora") or link.config["model"].get("base_url"))


class _Broadcasts:
    """The trainer offers a version, waits for our answer, writes the weights and marks them finished.

    It begins by offering the version that it has loaded. Our answer names the run, so that another's are not taken.
    """

    def __init__(self, output: Path, feed: Feed) -> None:
        self._output, self._run, self._timeout = output, feed.run.folder.uri, feed.timeout
        self._taken = ""

    def next(self) -> tuple[int, Path]:
        polls = waiting(f"prime-rl to broadcast its weights in {self._output}", self._timeout, 0.1)
        return next(found for _ in polls if (found := self._poll()))

    def _poll(self) -> tuple[int, Path] | None:
        # A trainer that restarts deletes broadcasts at any moment.
        with suppress(FileNotFoundError):
            folders = _numbered(self._output / "broadcasts")
            if (version := max(folders, default=None)) is None or not (folders[version] / _OFFERED).exists():
                return None
            folder = folders[version]
            if not (folder / _ANSWERED).exists():
                # Any later batch is from before a restart, and the trainer would read it at once.
                for step, batch in _numbered(self._output / "batches").items():
                    if step > version:
                        shutil.rmtree(batch)
                RunFolder(folder).put(_ANSWERED, f"{uuid.uuid4()} {self._run}".encode())
            answer = (folder / _ANSWERED).read_text(encoding="utf-8")
            if answer != self._taken and answer.partition(" ")[2] == self._run and (folder / _FINISHED).exists():
                self._taken = answer
                return version, folder
        return None


def _numbered(parent: Path) -> dict[int, Path]:
    return {int(each.name[5:]): each for each in parent.glob("step_*") if each.name[5:].isdecimal()}
