"""What a worker has set up for each taskset and harness, under each revision of the run's settings."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import replace
from pathlib import Path

import aiohttp

from rollout_farm.config.config import Config
from rollout_farm.config.revisions import Revision
from rollout_farm.config.source import Source
from rollout_farm.engines.settings import Sampling
from rollout_farm.rollout.context import RolloutContext
from rollout_farm.rollout.controls import Controls
from rollout_farm.rollout.running_tasks import RunningTasks
from rollout_farm.rollout.shared_setups import SharedSetups
from rollout_farm.runtimes.base import Owner, Runtime
from rollout_farm.runtimes.isolated import IsolatedRuntime
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hooks

_REVISIONS_KEPT = 32
_ByLabels = dict[tuple[str, str], RolloutContext]


class Contexts(_ByLabels):
    """By the labels of taskset and harness: those of the config that the command began with. See `under`."""

    def __init__(self, folder: Path, owner: Owner, http: aiohttp.ClientSession, stack: AsyncExitStack) -> None:
        self._folder, self._owner, self._http, self._stack = folder, owner, http, stack
        self._running_tasks = stack.enter_context(closing(RunningTasks(owner)))
        self._shared_setups = SharedSetups()
        stack.push_async_callback(self._shared_setups.aclose)
        self._controls: list[tuple[object, Controls]] = []
        """By a runtime's settings, as a control speaks only for the runtime that it ran in."""
        self._scorers: dict[float, Scorer] = {}
        self._tasksets: dict[str, tuple[Taskset, Hooks]] = {}
        """A taskset's own keys never change within a command, and its object may hold servers or data."""
        self._revised: OrderedDict[str, _ByLabels] = OrderedDict()
        self._making = asyncio.Lock()
        self._denied: set[str] = set()

    async def under(self, revision: Revision | None) -> _ByLabels:
        if revision is None or not revision.id:
            return self
        if revision.id not in self._revised:
            async with self._making:
                if revision.id not in self._revised:
                    config = await asyncio.to_thread(Config.load, Source(revision.values, self._folder))
                    self._revised[revision.id] = _denying(await self.make(config), self._denied)
                    if len(self._revised) > _REVISIONS_KEPT:
                        self._revised.popitem(last=False)
        return self._revised[revision.id]

    def deny(self, addresses: frozenset[str]) -> None:
        if new := set(addresses) - self._denied:
            self._denied |= new
            for made in (self, *self._revised.values()):
                made.update(_denying(made, new))

    async def make(self, config: Config) -> _ByLabels:
        """It installs every harness on this node."""
        mounts = {id(harness): await harness.install() for harness in config.harnesses_in_use}
        shared = [mount for harness in config.agents_harnesses for mount in await harness.install()]
        # Tokens to train on must not depend on what a harness asks for, even where the config is silent.
        default_sampling = Sampling() if config.model and config.model.yields_tokens else None
        made, held_out = {}, {taskset.label for taskset in config.held_out}
        for label, own in config.per_taskset.items():
            if label not in self._tasksets:
                taskset = config.taskset(label)  # Finding its hooks may install and load an environment.
                self._tasksets[label] = taskset, await asyncio.to_thread(Hooks, taskset)
            for harness in own.harnesses:
                made[label, harness.label] = RolloutContext(
                    taskset=self._tasksets[label][0],
                    hooks=self._tasksets[label][1],
                    harness=harness,
                    mounts=tuple(dict.fromkeys((*mounts[id(harness)], *shared))),
                    runtime=own.runtime,
                    scorer=await self._scorer(own.limits.reward_timeout),
                    limits=own.limits,
                    sampling=own.sampling or default_sampling,
                    http=self._http,
                    owner=self._owner,
                    running_tasks=self._running_tasks,
                    controls=self._controls_in(own.runtime),
                    pass_reward=config.run.pass_reward,
                    judges=config.judges_of(label),
                    program=config.program,
                    shared_setups=self._shared_setups,
                    group_size=1 if label in held_out else own.run.group_size,
                )
        return made

    async def _scorer(self, timeout: float) -> Scorer:
        if timeout not in self._scorers:
            self._scorers[timeout] = await self._stack.enter_async_context(Scorer(self._folder, timeout))
        return self._scorers[timeout]

    def _controls_in(self, runtime: Runtime) -> Controls:
        settings = runtime.model_dump()
        if not (controls := next((each for known, each in self._controls if known == settings), None)):
            self._controls.append((settings, controls := Controls()))
        return controls


@asynccontextmanager
async def contexts(config: Config, folder: Path, owner: Owner, http: aiohttp.ClientSession) -> AsyncIterator[Contexts]:
    async with AsyncExitStack() as stack:
        made = Contexts(folder, owner, http, stack)
        made.update(await made.make(config))
        yield made


def _denying(contexts: _ByLabels, addresses: set[str]) -> _ByLabels:
    def denying(context: RolloutContext) -> RolloutContext:
        if not (addresses and isinstance(context.runtime, IsolatedRuntime)) or context.runtime.is_remote:
            return context
        runtime = context.runtime.model_copy(update={"deny": (*context.runtime.deny, *sorted(addresses))})
        return replace(context, runtime=runtime)

    return {labels: denying(context) for labels, context in contexts.items()}
