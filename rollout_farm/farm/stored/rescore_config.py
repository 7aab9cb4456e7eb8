"""The config of a rescore: the stored one, with new sections for scoring."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollout_farm.config.config import Config, upgraded
from rollout_farm.config.masking import masks_in, without_masked_entries
from rollout_farm.config.source import Source, apply_override, read_source
from rollout_farm.config.taskset_run import without_own
from rollout_farm.errors import ConfigError
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import label_of
from rollout_farm.store.reader import Run

# What a rescore may change: these sections, and these keys of others. The rest says how the traces were made.
_SECTIONS = ("tasksets", "held_out", "judges", "models", "budget", "prices", "shards", "advantages")
_KEYS = {
    "run": ("concurrency", "attempts", "max_failed", "pass_reward"),
    "limits": ("reward_timeout", "outage_timeout"),
    "serve": ("drop_equal_rewards",),
    "workers": ("pending_timeout",),
    "model": ("base_url", "api_key_env", "replicas", "gpus", "labels", "timeout", "retries"),
}
_MADE_THE_TRACES = ("harnesses", "runtime", "sampling", "group_size")


def source_for(run: Run, output: RunFolder, file: Path | None, overrides: Sequence[str]) -> Source:
    """A config that runs no agent. Its relative paths start from `file`'s folder, or else from the current one."""
    stored = without_masked_entries(upgraded(run.config))
    given = read_source(file) if file else Source({}, Path.cwd())
    values = {name: stored[name] for name in (*_SECTIONS, *_KEYS) if stored.get(name) is not None}
    values.pop("budget", None)
    values = copy.deepcopy(values | {name: given.values[name] for name in _SECTIONS if name in given.values})
    for name in given.values.keys() - {*Config.model_fields, "forge", "optimize"}:
        raise ConfigError(f"{file} has the unknown section {name!r}")
    if isinstance(model := given.values.get("model"), dict) and "name" in model:
        was = values.get("model", {}).get("name")
        if was not in (model["name"], str((given.folder / str(model["name"])).resolve())):
            raise ConfigError(f"{file}: [model] made the traces, and stays {was!r}; put a judge's under [models.NAME]")
    if isinstance(values.get("models"), dict):
        values["models"] = copy.deepcopy(stored.get("models", {})) | values["models"]
    for name, keys in _KEYS.items():
        if isinstance(section := given.values.get(name), dict) and name in values:
            values[name] |= {key: section[key] for key in keys if key in section}
    for override in overrides:
        name, _, key = override.partition("=")[0].strip().replace("[", ".").partition(".")
        if name not in _SECTIONS and key.partition(".")[0] not in _KEYS.get(name, ()):
            keys = (*_SECTIONS, *(f"{name}.{key}" for name, each in _KEYS.items() for key in each))
            raise ConfigError(f"{override!r} cannot change how stored traces are scored; these can: {', '.join(keys)}")
        apply_override(values, override)
    values["run"] = values.get("run", {}) | {"output": output.uri}
    for name in ("tasksets", "held_out"):
        if isinstance(values.get(name), list):
            values[name] = _with_stored(values[name], stored.get(name) or (), ("group_size",))
    return Source(values | {"harnesses": [{"id": "noop"}]}, given.folder)


def masked_keys(run: Run, source: Source) -> list[str]:
    """The masked variables and headers of the sections that score, unless they have been given again."""

    def is_given(key: str) -> bool:
        value: Any = source.values
        for part in key.split("."):
            table = {str(at): each for at, each in enumerate(value)} if isinstance(value, list) else value or {}
            value = table.get(part)
        return value is not None

    scoring = {name: section for name, section in upgraded(run.config).items() if name in _SECTIONS}
    return [key for key in masks_in(scoring) if not is_given(key)]


def config_to_store(stored: dict[str, Any], config: Config, folder: Path) -> dict[str, Any]:
    resolved = config.resolved(folder)
    for name in ("tasksets", "held_out"):
        resolved[name] = _with_stored(resolved[name], stored.get(name) or (), _MADE_THE_TRACES)
    return upgraded(stored) | {name: resolved[name] for name in (*_SECTIONS, *_KEYS)}


def _with_stored(sections: list[Any], stored: Sequence[dict[str, Any]], keys: Sequence[str]) -> list[Any]:
    """Of what made the traces, each `[tasksets.run]` is left with just `keys`, as the old run had them."""
    old, sections = {label_of(each): each.get("run") or {} for each in stored}, without_own(sections, _MADE_THE_TRACES)
    for at, section in enumerate(sections):
        if isinstance(section, dict) and isinstance(own := section.get("run", {}), dict):
            was = old.get(label_of(section), {})
            if kept := {key: was[key] for key in keys if isinstance(was, dict) and key in was}:
                sections[at] = section | {"run": own | kept}
    return sections
