"""What the adapters share: how the run is served, the way back for weights, and what a trainer may not ignore."""

import logging
import math
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal

from rollout_farm.config.sections import Serve
from rollout_farm.errors import ConfigError
from rollout_farm.store.manifest import require_manifest
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.step import Step

# Replicas hold on to the two adapters before the newest, and vLLM may read one from its folder again.
_VERSIONS_KEPT = 3
_SIGNALS = {
    "ce_weights": "signals.echo",
    "ref_logprobs": "signals.teacher",
    "kept_ids": "sampling.top_p or sampling.top_k",
}
_log = logging.getLogger(__name__)


class Link:
    """Between a run and a trainer that is not ours, which `name` names in errors."""

    def __init__(self, feed: Feed, name: str) -> None:
        self.feed, self.name = feed, name
        manifest = require_manifest(feed.run.folder)
        self.config = manifest["config"]
        self.takes_weights = manifest.get("command") == "serve"
        serve = self.config["serve"] if self.takes_weights else {}
        self.takes_requests = serve.get("tasks") == "requested"
        self.steps: int | None = serve.get("steps")
        self.max_staleness: int | None = serve.get("max_staleness")

    @property
    def lead(self) -> float:
        """How many steps beyond the one that its weights are for the farm makes, before it waits for newer ones."""
        if not self.takes_weights:
            return math.inf
        return Serve(max_staleness=self.max_staleness).steps_ahead

    def refuse(self, *settings: tuple[object, str]) -> None:
        """Each is whether a setting is wrong, and what to do about it. One error names all that are."""
        if wrong := [advice for is_wrong, advice in settings if is_wrong]:
            raise ConfigError(
                f"{self.name} cannot train on {self.feed.run.folder.uri} as it is set: {'; '.join(wrong)}"
            )

    def check(self, samples: Iterable[Sample], temperature: float | None, takes: Collection[str] = ()) -> None:
        """Refuse samples whose signals the trainer would drop. It `takes` these columns, and has one `temperature`.

        Each step is checked, as a run's settings may change and may differ between its tasksets.
        """
        for sample in samples:
            for column, setting in _SIGNALS.items():
                if column not in takes and sample.has(column):
                    raise ConfigError(f"{self.name} cannot use `{column}` as it is set: run the farm without {setting}")
            found = {span["temperature"] for span in sample["spans"]} - {None} if temperature is not None else ()
            if other := [each for each in found if not math.isclose(each or 1, temperature or 1, rel_tol=1e-6)]:
                raise ConfigError(
                    f"sample {sample['sample_id']} was sampled at temperature {other[0]:g}, but {self.name} is set to "
                    f"{temperature:g}: give it and every taskset the same"
                )

    def must_begin(self, version: int) -> bool:
        """Whether the farm needs the weights from which the trainer begins."""
        (history := self.feed.run.history).refresh()
        return self.takes_weights and bool(version or history.version or history.requests)

    def begin(self, version: int, folder: Path, *, draws: bool = False) -> None:
        """The trainer has started from these weights. What came of later ones is abandoned.

        One that `draws` its tasks may well draw others than before, so its requests are abandoned too.
        """
        (history := self.feed.run.history).refresh()
        if history.version and not version:
            undo = f"Feed({self.feed.run.folder.uri!r}).roll_back(0, {str(folder)!r})"
            raise ConfigError(
                f"{self.name} starts from nothing, but the farm is at version {history.version}: resume from a "
                f"checkpoint, or abandon every step with {undo}"
            )
        if version < history.version or (draws and version in history.requests):
            _log.warning("%s begins at step %d, so the farm rolls back to that", self.name, version)
            self.feed.roll_back(version, folder, kind=_kind(folder))
        elif version:
            self.publish(version, folder)

    def publish(self, version: int, folder: Path, wait: bool = True) -> None:
        if self.takes_weights:
            self.feed.publish(version, folder, kind=_kind(folder), wait=wait)


def version_folder(weights: Path, version: int) -> Path:
    """Where an adapter saves a version."""
    return weights / f"version-{version}"


def prune_versions(weights: Path, version: int) -> None:
    """Once the farm has taken `version`, delete those that it cannot need again."""
    for folder in weights.glob("version-*"):
        number = folder.name.removeprefix("version-")
        if number.isdecimal() and not version - _VERSIONS_KEPT < int(number) <= version:
            shutil.rmtree(folder, ignore_errors=True)


def rollouts_of(step: Step) -> list[list[Sample]]:
    """Those that did not fail, group by group, each with every branch of every agent."""
    found: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    for sample in (sample for group in step.groups() for trace in group for sample in trace):
        found[sample["group_id"], sample["rollout_id"]].append(sample)
    return list(found.values())


def _kind(folder: Path) -> Literal["lora", "checkpoint"]:
    return "lora" if (folder / "adapter_config.json").exists() else "checkpoint"
