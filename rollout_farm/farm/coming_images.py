"""A worker's part in pulling ahead: it brings the images of coming groups to its node, and keeps them there."""

import asyncio
import pickle
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress

from rollout_farm.farm.contexts import Contexts
from rollout_farm.farm.messages import ComingGroup
from rollout_farm.rollout.context import sandbox_spec
from rollout_farm.runtimes.images.pulling import patiently

_AT_ONCE = 3
"""Fewer than the threads that pull, so that an image which is needed now never waits behind these."""


class ComingImages:
    def __init__(self, contexts: Contexts) -> None:
        self._contexts, self._turn = contexts, asyncio.Semaphore(_AT_ONCE)
        self._keeping: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def update(self, groups: Mapping[str, ComingGroup | None]) -> None:
        for id, group in groups.items():
            if earlier := self._keeping.pop(id, None):
                earlier.cancel()
            if group:
                task = self._keeping[id] = asyncio.create_task(self._keep(group))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        self.update(dict.fromkeys(self._keeping))
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep(self, group: ComingGroup) -> None:
        with suppress(Exception):  # The group's own rollouts meet the same fault, and report it.
            context = (await self._contexts.under(group.revision))[group.taskset, group.harness]
            task = await asyncio.to_thread(context.taskset.localize, pickle.loads(group.task))
            if spec := sandbox_spec(task, context.hooks, context.harness, context.runtime, context.program):
                async with AsyncExitStack() as stack:
                    await patiently(
                        lambda: stack.enter_async_context(context.runtime.keep_images(spec, context.owner, self._turn))
                    )
                    await asyncio.Future()
