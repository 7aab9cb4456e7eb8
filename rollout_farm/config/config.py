"""The whole config, validated, with its plug-ins loaded."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    PrivateAttr,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from rollout_farm.config.budget import Budget
from rollout_farm.config.masking import masked, masks_in
from rollout_farm.config.metrics import Metrics
from rollout_farm.config.prices import Price, PriceList, no_price
from rollout_farm.config.sections import RunSettings, Serve, Shards, Workers
from rollout_farm.config.source import Source
from rollout_farm.config.taskset_run import TasksetRun
from rollout_farm.config.tree import Tree
from rollout_farm.engines.settings import Model, Sampling
from rollout_farm.errors import ConfigError
from rollout_farm.harnesses.base import Harness
from rollout_farm.judges.base import Judge
from rollout_farm.plugins import Group, load_section
from rollout_farm.programs.base import Program
from rollout_farm.proxy.rewriting import Rewrite
from rollout_farm.proxy.settings import Limits, ProxySettings
from rollout_farm.runtimes.base import Runtime
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.settings import Settings, config_folder
from rollout_farm.store.signals import Signals
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.source import load_taskset


class Config(Settings):
    model: Model | None = None
    """This is the model that is evaluated or trained. It may be left out if no harness uses a model."""
    models: dict[str, Model] = {}
    """These are further models, each under a name, for judges, other agents and a teacher."""
    sampling: Sampling | None = None
    """These settings say how replies are sampled. They win over whatever a harness asks for."""
    tasksets: tuple[SerializeAsAny[Taskset], ...] = ()
    """A taskset gives tasks, with their tools and rewards."""
    held_out: tuple[SerializeAsAny[Taskset], ...] = ()
    """`serve` evaluates on these tasksets, and never trains on them."""
    harnesses: tuple[SerializeAsAny[Harness], ...] = Field([{"id": "chat"}], validate_default=True)
    """A harness is the program that drives the model. Every task runs under each one, and by default under `chat`."""
    runtime: SerializeAsAny[Runtime] = Field({"id": "bubblewrap"}, validate_default=True)
    """The runtime makes the sandboxes in which commands run."""
    program: SerializeAsAny[Program] | None = None
    """A program runs several agents in each rollout."""
    judges: tuple[SerializeAsAny[Judge], ...] = ()
    """A judge is a model that scores rollouts."""
    run: RunSettings
    """These keys say where the run is stored, and how often each task is run."""
    budget: Budget = Budget()
    prices: dict[str, Price] = {}
    """What each model costs, by its `name`."""
    limits: Limits = Limits()
    """These limits hold for each attempt. An agent that reaches `max_turns`, `max_tokens` or `timeout` is stopped and
    scored.
    """
    proxy: ProxySettings = ProxySettings()
    """The proxy stands between an agent and the model, and records every call."""
    rewrites: tuple[Rewrite, ...] = ()
    """A rule changes or blocks a tool's call or result as it passes through the proxy."""
    shards: Shards = Shards()
    """`generate` and `serve` cut finished groups into steps, and each step into shards for the trainer."""
    advantages: Advantages = Advantages()
    """These keys say how the rewards of a group become the advantages of its samples."""
    tree: Tree = Tree()
    """In a tree, the rollouts of a training group share their first turns."""
    signals: Signals = Signals()
    """These keys add columns to the samples, for other losses than the policy gradient."""
    serve: Serve = Serve()
    """`serve` generates while a trainer works. These keys say how the two keep pace."""
    workers: Workers = Workers()
    """A worker is a Ray actor that runs many rollouts and their sandboxes."""
    metrics: Metrics = Metrics()
    """These keys say where a run's figures go while it runs."""
    forge: dict[str, Any] = Field({}, exclude=True)
    """Settings that only the `forge` command reads."""
    optimize: dict[str, Any] = Field({}, exclude=True)
    """Settings that only the `optimize` command reads."""

    _own: dict[str, tuple[TasksetRun, dict[str, Any]]] = PrivateAttr(default_factory=dict)
    """By taskset: its `[tasksets.run]`, and the sections that this replaces."""
    _price_list: PriceList = PrivateAttr(default_factory=PriceList)

    @field_validator("tasksets", "held_out", "harnesses", "judges", mode="before")
    @classmethod
    def _load_each(cls, sections: Any, info: ValidationInfo) -> Any:
        key, folder = info.field_name, config_folder(info)
        if not isinstance(sections, list | tuple) or not all(isinstance(section, dict) for section in sections):
            raise ValueError(f"write each one under a [[{key}]] heading, with two brackets")
        kinds: dict[Group, type[Settings]] = {"harnesses": Harness, "judges": Judge}
        if key in kinds:
            return [load_section(key, kinds[key], each, folder, f"{key}.{at}") for at, each in enumerate(sections)]
        return [load_taskset(each, folder, f"{key}.{at}") for at, each in enumerate(sections)]

    @field_validator("runtime", mode="before")
    @classmethod
    def _load_runtime(cls, section: Any, info: ValidationInfo) -> Any:
        if not isinstance(section, dict):
            raise ValueError('write it as a [runtime] section with an id, such as id = "docker"')
        return load_section("runtimes", Runtime, {"id": "bubblewrap"} | section, config_folder(info), "runtime")  # type: ignore[type-abstract]

    @field_validator("program", mode="before")
    @classmethod
    def _load_program(cls, section: Any, info: ValidationInfo) -> Any:
        if section is not None and not isinstance(section, dict):
            raise ValueError('write it as a [program] section with an id, such as id = "best-of-n"')
        return None if section is None else load_section("programs", Program, section, config_folder(info), "program")  # type: ignore[type-abstract]

    @model_validator(mode="wrap")
    @classmethod
    def _with_own_settings(cls, values: Any, validate: ModelWrapValidatorHandler[Self], info: ValidationInfo) -> Self:
        config, folder = validate(values), config_folder(info)
        for key in ("tasksets", "held_out"):
            for at, (section, taskset) in enumerate(zip(values.get(key, ()), getattr(config, key), strict=True)):
                if section.get("run") is not None and "run" not in type(taskset).model_fields:
                    own = TasksetRun.parse(section["run"], folder, where := f"{key}.{at}.run")
                    if key == "held_out" and (own.group_size or own.advantages):
                        raise ConfigError(f"{where}: a held-out task runs once, so it has no group_size or advantages")
                    config._own[taskset.label] = own, own.sections(values, config.harnesses, folder, where)
        config._check_consistent()
        config._price_list = PriceList.of(config.model_dump(include={"model", "models", "prices"}), folder)
        config._check_priced()
        for each in (config, *config.per_taskset.values()):
            each.runtime.hide((*config.tasksets, *config.held_out, *config.judges, config.run))
        return config

    def _check_consistent(self) -> None:
        tasksets = (*self.tasksets, *self.held_out)
        harnesses = (("harnesses", each.harnesses) for each in (self, *self.per_taskset.values()))
        kinds: list[tuple[str, Iterable[Taskset | Harness | Judge]]] = [("tasksets", tasksets), *harnesses]
        for kind, parts in (*kinds, ("judges", self.judges)):
            for label, count in Counter(part.label for part in parts).items():
                if count > 1:
                    raise ValueError(f"{count} {kind} are called {label!r}; give each its own name = '...'")
        if any(taskset.weight != 1 for taskset in self.held_out):
            raise ValueError("a held-out taskset takes no weight, as each evaluation runs all of it; set its limit")
        if not self.harnesses:
            raise ValueError("harnesses is empty")
        for where, name in self._model_users():
            if name is not None and name not in self.models:
                raise ValueError(f"{where} is {name!r}, but there is no [models.{name}] section")
        for judge in self.judges:
            for label in sorted(set(judge.tasksets) - {taskset.label for taskset in tasksets}):
                raise ValueError(f"the judge {judge.label!r} names the taskset {label!r}, which is not in the config")

    def _check_priced(self) -> None:
        """A teacher only reads what others have sampled, which no budget counts."""
        users = (name for where, name in self._model_users() if where != "signals.teacher")
        for name in users if self.budget.dollars else ():
            model = self._price_list.names.get("policy" if name is None else f"models.{name}")
            if model is not None and model not in self._price_list.prices:
                raise ValueError(no_price(model))

    @classmethod
    def load(cls, source: Source) -> Self:
        if isinstance(env := source.values.get("env"), dict) and "taskset" in env:
            raise ConfigError("this is a config of verifiers; make one of ours from it with: rollout-farm convert FILE")
        for key in masks_in(source.values):
            raise ConfigError(f"{key} was masked when this config was stored; give its value again, as {key}=VALUE")
        return cls.parse(source.values, source.folder.absolute())

    def of(self, taskset: str) -> Self:
        """The config that a taskset runs under: the run's, with its `[tasksets.run]` in place."""
        if taskset not in self._own:
            return self
        own, sections = self._own[taskset]
        run = self.run.model_copy(update={"group_size": own.group_size}) if own.group_size else self.run
        return self.model_copy(update=sections | {"run": run})

    def alone(self, taskset: Taskset) -> Self:
        """As `of`, with no other taskset."""
        config = self.of(taskset.label).model_copy(update={"tasksets": (taskset,), "held_out": ()})
        config._own = {}
        return config

    @property
    def per_taskset(self) -> dict[str, Self]:
        return {taskset.label: self.of(taskset.label) for taskset in (*self.tasksets, *self.held_out)}

    @property
    def harnesses_in_use(self) -> list[Harness]:
        configs = self.per_taskset.values() or [self]
        return list({id(harness): harness for each in configs for harness in each.harnesses}.values())

    def runtimes_of(self, tasksets: Iterable[str]) -> list[Runtime]:
        return list({id(runtime): runtime for runtime in (self.of(label).runtime for label in tasksets)}.values())

    @property
    def largest_group(self) -> int:
        return max((self.of(each.label).run.group_size for each in self.tasksets), default=self.run.group_size)

    def with_advantages(self, shared: Advantages, own: Mapping[str, Advantages]) -> Self:
        """For a command that loads no taskset. `own` is by taskset."""
        config = self.model_copy(update={"advantages": shared})
        config._own = {label: (TasksetRun(), {"advantages": each}) for label, each in own.items()}
        return config

    @property
    def uses_model(self) -> bool:
        """Whether anything calls `[model]`."""
        return any(name is None for _, name in self._model_users())

    @property
    def engines(self) -> dict[str, Model]:
        """The models that the run calls: "policy", and "models.NAME" for each other."""
        names = {name for _, name in self._model_users()}
        policy = {"policy": self.model} if self.model and None in names else {}
        return policy | {f"models.{name}": model for name, model in self.models.items() if name in names}

    @property
    def price_list(self) -> PriceList:
        return self._price_list

    def engine(self, role: str) -> Model:
        return self.model if role == "policy" and self.model else self.models[role.removeprefix("models.")]

    def _model_users(self) -> Iterator[tuple[str, str | None]]:
        agents = self.program.agents if self.program else {}
        if self.signals.teacher is not None:
            yield "signals.teacher", self.signals.teacher
        if not agents and any(harness.uses_model for harness in self.harnesses_in_use):
            yield "a harness's model", None
        for name, agent in agents.items():
            if any(harness.uses_model for harness in ([agent.harness] if agent.harness else self.harnesses_in_use)):
                yield f"program.{name}.model", agent.model
        parts: tuple[Taskset | Judge, ...] = (*self.tasksets, *self.held_out, *self.judges)
        for part in parts:
            yield from ((f"a model of {part.label!r}", name) for name in part.model_names())

    @property
    def agents_harnesses(self) -> list[Harness]:
        """The harnesses that the program names for its agents, in place of the run's."""
        return [agent.harness for agent in self.program.agents.values() if agent.harness] if self.program else []

    @property
    def ranked_tasksets(self) -> set[str]:
        return {
            taskset.label
            for taskset in (*self.tasksets, *self.held_out)
            if taskset.scores_groups or any(judge.ranks_groups for judge in self.judges_of(taskset.label))
        }

    def judges_of(self, taskset: str) -> tuple[Judge, ...]:
        return tuple(judge for judge in self.judges if not judge.tasksets or taskset in judge.tasksets)

    @property
    def teacher(self) -> Model | None:
        return None if self.signals.teacher is None else self.models[self.signals.teacher]

    def taskset(self, label: str) -> Taskset:
        return next(taskset for taskset in (*self.tasksets, *self.held_out) if taskset.label == label)

    def resolved(self, folder: Path) -> dict[str, Any]:
        """The config as run.json stores it: with every default, paths relative to `folder`, and keys masked."""
        values = self.model_dump(mode="json", by_alias=True)
        for key in ("tasksets", "held_out"):
            for section, taskset in zip(values[key], getattr(self, key), strict=True):
                # Set in the config, even to null, it would override the tasks' own system prompts.
                if "system_prompt" not in taskset.model_fields_set:
                    del section["system_prompt"]
                if taskset.label in self._own:
                    section["run"] = self._own[taskset.label][0].model_dump(mode="json", exclude_none=True)
        prefixes = {f"{path}{os.sep}" for path in (folder.absolute(), folder.resolve())}
        resolved: dict[str, Any] = masked(_relative(values, prefixes))
        return resolved


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A config from any release's run.json, as this release would have stored it. Format 1 had two more keys."""

    def kept(section: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in section.items() if key not in ("grader_failure", "never_ran")}

    values: dict[str, Any] = masked(dict(stored))
    lists = {name: [kept(each) for each in values[name]] for name in ("tasksets", "held_out") if name in values}
    return values | lists | {"run": kept(values.get("run", {}))}


def _relative(value: Any, prefixes: set[str]) -> Any:
    if isinstance(value, dict):
        return {key: _relative(item, prefixes) for key, item in value.items()}
    if isinstance(value, list):
        return [_relative(item, prefixes) for item in value]
    for prefix in prefixes:
        if isinstance(value, str) and len(prefix) > 2 and value.startswith(prefix):
            return value.removeprefix(prefix)
    return value
