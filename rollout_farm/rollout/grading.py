"""Watches an attempt's sandboxes while it is graded, for evidence of whose fault a failure is."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from rollout_farm.errors import Component, Failure, Unexplained
from rollout_farm.rollout.sandbox import Sandboxes
from rollout_farm.runtimes.base import Downloads
from rollout_farm.scoring import blame
from rollout_farm.scoring.repeating import repeated

T = TypeVar("T")


class Mirrors(Protocol):
    """What controls show of the hosts that a task's grader downloads from."""

    async def needed_hosts(self, hosts: set[str]) -> set[str]:
        """Those of `hosts` that the grader needs, whatever the agent did."""

    async def downloads_work(self) -> bool:
        """Whether a control that begins now gets all that it asks for."""


class _DownloadFailed(Failure):
    pass


class Grading:
    """Of a live attempt, whose sandboxes have evidence to give."""

    def __init__(self, sandboxes: Sandboxes, outage_timeout: float, mirrors: Mirrors) -> None:
        self._sandboxes, self._outage_timeout, self._mirrors = sandboxes, outage_timeout, mirrors
        self.downloads: dict[str, Downloads] = {}
        """By host, in the latest try that asked it for anything."""

    async def __call__(
        self, component: Component, grade: Callable[[], Awaitable[T]], falls_short: Callable[[T], bool]
    ) -> T:
        """A result that `falls_short` may be down to a download that failed."""
        sandboxes, mirrors_were_up = self._sandboxes, False

        async def once() -> T:
            before, failure = await sandboxes.begin_watch(), None
            try:
                result = await grade()
            except (Exception, SystemExit) as error:
                failure = blame.of_exception(component, error)
            seen = await sandboxes.seen_since(before)
            self.downloads |= seen.downloads
            failure = blame.with_evidence(failure, seen, sandboxes.exposed)
            failed = {host for host, each in seen.downloads.items() if each.failures and not seen.over_limit}
            doubtful = isinstance(failure, Unexplained) if failure else falls_short(result)
            hosts = await self._mirrors.needed_hosts(failed) if failed and doubtful else None
            # The agent's own code can make a download fail, so in the end the host must also fail a control.
            if hosts and not (mirrors_were_up and await self._mirrors.downloads_work()):
                raise _DownloadFailed("grader", f"a download that it needs failed: {seen.downloads[min(hosts)].fault}")
            if failure:
                raise failure
            return result

        try:
            return await repeated(once, self._outage_timeout, lambda: sandboxes.latest)
        except _DownloadFailed:
            if not (mirrors_were_up := await self._mirrors.downloads_work()):
                raise
        return await repeated(once, 0, lambda: sandboxes.latest)
