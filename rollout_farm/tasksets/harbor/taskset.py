"""The `harbor` taskset: its keys and its tasks."""

from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from fnmatch import fnmatchcase
from math import inf
from pathlib import Path
from typing import Self

from pydantic import PositiveFloat, PrivateAttr, ValidationInfo, field_validator, model_validator

from rollout_farm.errors import ConfigError, Failure
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.settings import ConfigPath, beside_config
from rollout_farm.tasksets.base import Attempt, Taskset
from rollout_farm.tasksets.harbor.files import content_digest, scratch_folder
from rollout_farm.tasksets.harbor.hub import PRIVATE
from rollout_farm.tasksets.harbor.manifest import read_manifest
from rollout_farm.tasksets.harbor.plan import Overrides, make_plan
from rollout_farm.tasksets.harbor.sources import (
    PUBLIC_REGISTRY,
    Entry,
    Origin,
    checkout,
    folder_entries,
    hub_entries,
    registry_entries,
)
from rollout_farm.tasksets.harbor.stages import Progress, StageRunner
from rollout_farm.tasksets.harbor.task import HarborTask
from rollout_farm.tasksets.harbor.variables import HostVariables
from rollout_farm.tasksets.hooks import Score, reward
from rollout_farm.tasksets.task import Refused, Task

_OVERRIDES = ("image", "force_build", "timeout_multiplier", "verifier_timeout", "ignore_keys", "reward_key")


class Harbor(Taskset):
    path: ConfigPath | None = None
    """Take the tasks from this folder, which is one task or a folder of them."""
    git: str | None = None
    """Take the tasks from this repository, at `ref` and in `subfolder`."""
    ref: str = "HEAD"
    """The branch, tag or commit of `git`."""
    subfolder: str = "."
    """The tasks are in this folder of `git`."""
    dataset: str | None = None
    """Take the tasks of a registry's entry, "name" or "name@version". With a slash it is a data set of Harbor's hub:
    "org/name", or with "@" a tag, a revision or "sha256:DIGEST". A private one takes `HARBOR_API_KEY` on every node, as
    Harbor's stored login is not read. A data set's own metric.py is not run.
    """
    registry: str | None = None
    """The path or URL of a registry.json. By default it is the one in `git`, or else Harbor's own."""
    include: tuple[str, ...] = ()
    """Take only tasks whose ids match one of these patterns, such as "git-*". An id is the folder's name, the
    registry's name for the task, or the hub's "org/name".
    """
    exclude: tuple[str, ...] = ()
    """Leave out the tasks whose ids match one of these patterns."""
    host_env: tuple[str, ...] = ()
    """Tasks may ask for these variables of the host, as ${NAME}, and for no others."""
    image: str | None = None
    """Every task runs in this image, in place of its own environment."""
    force_build: bool = False
    """Build a task's Dockerfile even if it names a `docker_image`."""
    timeout_multiplier: PositiveFloat = 1
    """The time that tasks allow for building, for the agent and for the verifier is multiplied by this."""
    verifier_timeout: PositiveFloat | None = None
    """Grading may take this many seconds, in place of each task's own limit."""
    ignore_keys: tuple[str, ...] = ()
    """Run tasks without these keys of task.toml, such as "environment.gpus"."""
    reward_key: str | None = None
    """This key of reward.json is the reward, and the others are metrics. By default it is "reward", or without that the
    mean of all keys.
    """

    _localized: dict[str, HarborTask] = PrivateAttr(default_factory=dict)

    @field_validator("git", "registry")
    @classmethod
    def _relative_to_config(cls, value: str | None, info: ValidationInfo) -> str | None:
        return value if value is None or ":" in value else str(beside_config(Path(value), info))

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if bool(self.path) == bool(self.git or self.dataset):
            raise ValueError("give one of `path` (a folder), `git` (a repository) and `dataset` (a registry's entry)")
        if self.registry and (self.git or not self.dataset):
            raise ValueError("`registry` goes with `dataset`, and not with `git`")
        if not self.git and (self.ref, self.subfolder) != ("HEAD", "."):
            raise ValueError("`ref` and `subfolder` go with `git`")
        return self

    def tasks(self) -> Iterator[HarborTask | Refused]:
        entries = list(self._entries())
        for pattern in self.include:
            if not any(fnmatchcase(entry.name, pattern) for entry in entries):
                raise ConfigError(f"include = {pattern!r} matches none of {', '.join(e.name for e in entries):.300}")
        for entry in entries:
            included = any(fnmatchcase(entry.name, pattern) for pattern in self.include or ["*"])
            if included and not any(fnmatchcase(entry.name, pattern) for pattern in self.exclude):
                try:
                    yield self._load(entry)
                except ConfigError as error:
                    yield Refused(entry.name, str(error))

    def _entries(self) -> Iterator[Entry]:
        home = Origin(path=".")
        if self.git:
            home = Origin(path=self.subfolder, git=self.git, commit=checkout(self.git, self.ref).name)
        if not self.dataset:
            return folder_entries(home, self._base)
        if "/" in self.dataset and not (self.git or self.registry):
            return hub_entries(self.dataset)
        registry = str(home.folder(self._base) / "registry.json") if self.git else self.registry or PUBLIC_REGISTRY
        return registry_entries(self.dataset, registry, None if "://" in registry else home)

    @property
    def _base(self) -> Path:
        return self.path or Path(self.registry or ".").parent

    @property
    def _variables(self) -> HostVariables:
        return HostVariables(self.host_env)

    def _load(self, entry: Entry) -> HarborTask:
        if (origin := entry.origin) is None:
            raise ConfigError(f"Harbor's hub does not show this task; {PRIVATE}")
        try:
            if origin.git:
                origin = origin.model_copy(update={"commit": checkout(origin.git, origin.commit or "HEAD").name})
            folder = origin.folder(self._base)
            manifest = read_manifest(folder, self.ignore_keys)
            overrides = Overrides(self.image, self.force_build, self.timeout_multiplier, self.verifier_timeout)
            plan = make_plan(folder, manifest, overrides, self._variables)
            files_digest = content_digest(folder)
        except (ConfigError, OSError) as error:
            raise ConfigError(str(error)) from None
        changed = [key for key in _OVERRIDES if getattr(self, key) != Harbor.model_fields[key].default]
        return HarborTask(
            id=entry.name,
            prompt=plan.stages[0].instruction,
            info={"name": manifest.task.name if manifest.task else entry.name, "metadata": manifest.metadata},
            sandbox=plan.sandbox_plan.spec,
            origin=origin,
            files_digest=files_digest,
            overrides=", ".join(f"{key} = {getattr(self, key)!r}" for key in changed),
            plan=plan,
        )

    def secrets(self) -> Mapping[str, str]:
        return self._variables.secrets()

    def further_sandboxes(self, task: Task) -> list[SandboxSpec]:
        assert isinstance(task, HarborTask)
        return [stage.grading.separate.spec for stage in task.plan.stages if stage.grading.separate]

    def localize(self, task: Task) -> HarborTask:
        assert isinstance(task, HarborTask)
        local = self._localized.get(task.id)
        if local is None or local.files_digest != task.files_digest:
            try:
                local = self._localized[task.id] = self._load(Entry(task.id, task.origin))
            except ConfigError as error:
                raise Failure("setup", f"this node cannot load task {task.id!r}: {error}") from error
        if local.files_digest != task.files_digest:
            raise Failure("setup", f"the files in {local.plan.folder} are not those that the run began with", False)
        spec = local.plan.sandbox_plan.spec
        return task.model_copy(
            update={"plan": local.plan, "sandbox": spec.model_copy(update={"env": self._variables.resolve(spec.env)})}
        )

    @asynccontextmanager
    async def attend(self, attempt: Attempt) -> AsyncIterator[None]:
        async with scratch_folder() as folder:
            attempt.state["harbor"] = Progress(folder)
            yield

    async def conduct(self, attempt: Attempt) -> None:
        await self._runner(attempt).run()

    @reward(isolated=False, timeout=inf)
    async def verifier(self, attempt: Attempt) -> Score:
        return await self._runner(attempt).score(self.reward_key, self.floor)

    def has_solution(self, task: Task) -> bool:
        assert isinstance(task, HarborTask)
        return all((stage.solution / "solve.sh").is_file() for stage in task.plan.stages)

    async def solve(self, attempt: Attempt) -> None:
        await self._runner(attempt).solve()

    async def cheat(self, attempt: Attempt) -> None:
        await self._runner(attempt).cheat()

    def _runner(self, attempt: Attempt) -> StageRunner:
        return StageRunner(attempt, self._variables)
