"""Keeps the stream of a command that has ended for the next, where a new one is dear, as Docker's is.

They are kept only while an agent is at work, so no grader's command goes to a shell that the agent has had beside it.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from rollout_farm.runtimes.jobs import ShellJob

_SETTLE_SECONDS = 0.25
"""A shell that takes longer to end is taken to be relaying for a background process, and is left to that."""


class IdleShells:
    """At most one for each user."""

    def __init__(self) -> None:
        self._keepers = 0
        self._shells: dict[str | None, tuple[ShellJob, asyncio.Task[bool]]] = {}

    @property
    def are_kept(self) -> bool:
        return self._keepers > 0

    @contextmanager
    def kept(self) -> Iterator[None]:
        self._keepers += 1
        try:
            yield
        finally:
            self._keepers -= 1
            while self._shells:
                self._shells.popitem()[1][0].close()

    def give(self, user: str | None, job: ShellJob) -> None:
        if self.are_kept and user not in self._shells:
            self._shells[user] = job, asyncio.create_task(_settle(job))
        else:
            job.close()

    async def take(self, user: str | None) -> ShellJob | None:
        if user not in self._shells:
            return None
        job, settling = self._shells.pop(user)
        try:
            return job if await settling and not job.has_ended else None
        except asyncio.CancelledError:
            job.close()
            raise


async def _settle(job: ShellJob) -> bool:
    try:
        async with asyncio.timeout(_SETTLE_SECONDS):
            await job.until_shell_exits()
    except TimeoutError:
        job.close()
        return False
    return True
