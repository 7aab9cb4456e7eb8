"""The whole config, validated, with its plug-ins loaded."""

import os
from collections import Counter
from inspect import isabstract
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import Field, SerializeAsAny, ValidationInfo, field_validator, model_validator

from rollout_farm.config.sections import RunSettings, Serve, Shards, Workers
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.base import Harness
from rollout_farm.inference.settings import Model, Sampling
from rollout_farm.plugins import Group, load_plugin
from rollout_farm.proxy.rewriting import Rewrite
from rollout_farm.proxy.settings import Limits, ProxySettings
from rollout_farm.runtimes.base import Runtime
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.settings import Settings, config_folder
from rollout_farm.store.signals import Signals
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.source import load_taskset

Plugin = TypeVar("Plugin", bound=Settings)


class Config(Settings):
    model: Model | None = None
    """Needed unless no harness uses one."""
    models: dict[str, Model] = {}
    """Further models by name, such as the one that `signals.teacher` names."""
    sampling: Sampling | None = None
    tasksets: tuple[SerializeAsAny[Taskset], ...] = ()
    held_out: tuple[SerializeAsAny[Taskset], ...] = ()
    """Tasksets that `serve` evaluates on, and never trains on."""
    harnesses: tuple[SerializeAsAny[Harness], ...] = Field([{"id": "chat"}], validate_default=True)
    runtime: SerializeAsAny[Runtime] = Field({"id": "subprocess"}, validate_default=True)
    run: RunSettings
    limits: Limits = Limits()
    proxy: ProxySettings = ProxySettings()
    rewrites: tuple[Rewrite, ...] = ()
    shards: Shards = Shards()
    advantages: Advantages = Advantages()
    signals: Signals = Signals()
    serve: Serve = Serve()
    workers: Workers = Workers()

    @field_validator("tasksets", "held_out", "harnesses", mode="before")
    @classmethod
    def _load_each(cls, sections: Any, info: ValidationInfo) -> Any:
        key, folder = info.field_name, config_folder(info)
        if not isinstance(sections, list | tuple) or not all(isinstance(section, dict) for section in sections):
            raise ValueError(f"write each one under a [[{key}]] heading, with two brackets")
        if key == "harnesses":
            return [_load("harnesses", Harness, each, folder, f"{key}.{at}") for at, each in enumerate(sections)]  # type: ignore[type-abstract]
        return [load_taskset(each, folder, f"{key}.{at}") for at, each in enumerate(sections)]

    @field_validator("runtime", mode="before")
    @classmethod
    def _load_runtime(cls, section: Any, info: ValidationInfo) -> Any:
        if not isinstance(section, dict):
            raise ValueError('write it as a [runtime] section with an id, such as id = "docker"')
        return _load("runtimes", Runtime, {"id": "subprocess"} | section, config_folder(info), "runtime")  # type: ignore[type-abstract]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for kind, parts in (("tasksets", (*self.tasksets, *self.held_out)), ("harnesses", self.harnesses)):
            for label, count in Counter(part.label for part in parts).items():
                if count > 1:
                    raise ValueError(f"{count} {kind} are called {label!r}; give each its own name = '...'")
        if not self.harnesses:
            raise ValueError("harnesses is empty")
        if (teacher := self.signals.teacher) is not None and teacher not in self.models:
            raise ValueError(f"signals.teacher is {teacher!r}, but there is no [models.{teacher}] section")
        return self

    @classmethod
    def load(cls, source: Source) -> Self:
        return cls.parse(source.values, source.folder.absolute())

    @property
    def uses_model(self) -> bool:
        return any(harness.uses_model for harness in self.harnesses)

    @property
    def teacher(self) -> Model | None:
        return None if self.signals.teacher is None else self.models[self.signals.teacher]

    def taskset(self, label: str) -> Taskset:
        return next(taskset for taskset in (*self.tasksets, *self.held_out) if taskset.label == label)

    def resolved(self, folder: Path) -> dict[str, Any]:
        """As it is stored: with every default and null, and with paths inside `folder` relative to it."""
        values = self.model_dump(mode="json", by_alias=True)
        for key in ("tasksets", "held_out"):
            for section, taskset in zip(values[key], getattr(self, key), strict=True):
                # Set in the config, even to null, it would override the tasks' own system prompts.
                if "system_prompt" not in taskset.model_fields_set:
                    del section["system_prompt"]
        prefixes = {f"{path}{os.sep}" for path in (folder.absolute(), folder.resolve())}
        resolved: dict[str, Any] = _relative(values, prefixes)
        return resolved


def _load(group: Group, base: type[Plugin], values: dict[str, Any], folder: Path, where: str) -> Plugin:
    name = values.get("id")
    if not name or not isinstance(name, str):
        raise ConfigError(f"{where}.id is required: the name of a {base.__name__.lower()}, or 'file.py:Class'")
    try:
        plugin = load_plugin(group, name, folder)
    except ConfigError as error:
        raise ConfigError(f"{where}.id: {error}") from error
    if not (isinstance(plugin, type) and issubclass(plugin, base)) or isabstract(plugin):
        raise ConfigError(f"{where}.id: {name!r} is not a complete subclass of rollout_farm.{base.__name__}")
    return plugin.parse(values, folder, where)


def _relative(value: Any, prefixes: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _relative(item, prefixes) for key, item in value.items()}
    if isinstance(value, list):
        return [_relative(item, prefixes) for item in value]
    for prefix in prefixes:
        if isinstance(value, str) and len(prefix) > 2 and value.startswith(prefix):
            return value.removeprefix(prefix)
    return value
