"""The `[tasksets.run]` table: the settings that one taskset has in place of the run's."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, PositiveInt

from rollout_farm.config.tree import Tree
from rollout_farm.engines.settings import Sampling
from rollout_farm.harnesses.base import Harness
from rollout_farm.plugins import load_section
from rollout_farm.proxy.settings import Limits
from rollout_farm.runtimes.base import Runtime
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.settings import Settings

_MERGED: dict[str, type[Settings]] = {"sampling": Sampling, "limits": Limits, "advantages": Advantages, "tree": Tree}


class TasksetRun(Settings):
    """A taskset's own settings. What it leaves out comes from the run."""

    harnesses: tuple[str | dict[str, Any], ...] | None = Field(None, min_length=1)
    """The taskset runs under these harnesses only. Each is the name of one of the run's `[[harnesses]]`, a harness's
    id, or a table with an `id`.
    """
    runtime: str | dict[str, Any] | None = None
    """The taskset's runtime, as an id or a table. Its keys are laid over `[runtime]`, unless it names another runtime
    than the run's, which inherits nothing.
    """
    group_size: PositiveInt | None = None
    """The taskset's groups have this many rollouts, in place of `run.group_size`."""
    sampling: dict[str, Any] | None = None
    """These keys are laid over those of `[sampling]`, one by one."""
    limits: dict[str, Any] | None = None
    """These keys are laid over those of `[limits]`, one by one."""
    advantages: dict[str, Any] | None = None
    """These keys are laid over those of `[advantages]`, one by one."""
    tree: dict[str, Any] | None = None
    """These keys are laid over those of `[tree]`, one by one."""

    def sections(
        self, run: Mapping[str, Any], harnesses: Collection[Harness], folder: Path, where: str
    ) -> dict[str, Any]:
        """The sections that it replaces, loaded. `run` is the config before validation, and has these `harnesses`."""
        made: dict[str, Any] = {}
        for name, section in _MERGED.items():
            if (own := getattr(self, name)) is not None:
                made[name] = section.parse(dict(run.get(name) or {}) | own, folder, f"{where}.{name}")
        if self.runtime is not None:
            own, shared = _table(self.runtime), {"id": "bubblewrap"} | run.get("runtime", {})
            values = shared | own if own.get("id", shared["id"]) == shared["id"] else own
            made["runtime"] = load_section("runtimes", Runtime, values, folder, f"{where}.runtime")  # type: ignore[type-abstract]
        if self.harnesses:
            named = {harness.label: harness for harness in harnesses}
            made["harnesses"] = tuple(
                named[each]
                if isinstance(each, str) and each in named
                else load_section("harnesses", Harness, _table(each), folder, f"{where}.harnesses.{at}")  # type: ignore[type-abstract]
                for at, each in enumerate(self.harnesses)
            )
        return made


def without_own(sections: Any, keys: Collection[str]) -> list[Any]:
    """Taskset sections that take `keys` from the run, for a command that sets those itself."""
    return [
        each | {"run": {key: value for key, value in each["run"].items() if key not in keys}}
        if isinstance(each, dict) and isinstance(each.get("run"), dict)
        else each
        for each in sections
    ]


def _table(section: str | dict[str, Any]) -> dict[str, Any]:
    return {"id": section} if isinstance(section, str) else section
