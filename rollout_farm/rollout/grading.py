"""Watches an attempt's sandboxes while it is graded, for evidence of whose fault a failure is."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollout_farm.errors import Component, Failure, Unexplained
from rollout_farm.rollout.sandbox import Sandboxes
from rollout_farm.runtimes.base import Downloads
from rollout_farm.scoring import blame
from rollout_farm.scoring.repeating import repeated

T = TypeVar("T")


class Grading:
    """Of a live attempt, whose sandboxes have evidence to give."""

    def __init__(
        self, sandboxes: Sandboxes, outage_timeout: float, needed: Callable[[set[str]], Awaitable[set[str]]]
    ) -> None:
        """`needed` picks from some hosts those that the task's grader itself downloads from."""
        self._sandboxes, self._outage_timeout, self._needed = sandboxes, outage_timeout, needed
        self.downloads: dict[str, Downloads] = {}
        """By host, in the latest try that asked it for anything."""

    async def __call__(
        self, component: Component, grade: Callable[[], Awaitable[T]], falls_short: Callable[[T], bool]
    ) -> T:
        """A result that `falls_short` may be down to a download that failed."""
        sandboxes = self._sandboxes

        async def once() -> T:
            before, failure = await sandboxes.begin_watch(), None
            try:
                result = await grade()
            except (Exception, SystemExit) as error:
                failure = blame.of_exception(component, error)
            seen = await sandboxes.seen_since(before)
            self.downloads |= seen.downloads
            failure = blame.weighed(failure, seen, sandboxes.exposed)
            failed = {host for host, each in seen.downloads.items() if each.failures and not seen.over_limit}
            doubtful = isinstance(failure, Unexplained) if failure else falls_short(result)
            if failed and doubtful and (hosts := await self._needed(failed)):
                raise Failure("grader", f"a download that it needs failed: {seen.downloads[min(hosts)].fault}")
            if failure:
                raise failure
            return result

        return await repeated(once, self._outage_timeout, lambda: sandboxes.latest)
