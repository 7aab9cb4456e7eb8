"""Users' code and ours raise ordinary exceptions. The stage in which one is raised says which component failed."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from rollout_farm.errors import Component, Failure
from rollout_farm.scoring import blame


@contextmanager
def blaming(component: Component) -> Iterator[None]:
    """Any exception that names no other component becomes a Failure of this one."""
    try:
        yield
    except Failure:
        raise
    except (Exception, SystemExit) as error:
        raise blame.of_exception(component, error) from error


class Stages:
    def __init__(self) -> None:
        self.timing: dict[str, float] = {}

    @asynccontextmanager
    async def __call__(self, name: str, component: Component, seconds: float | None = None) -> AsyncIterator[None]:
        """Time the stage `name`, and blame `component` for what goes wrong in it."""
        started, deadline = time.monotonic(), asyncio.timeout(seconds)
        try:
            with blaming(component):
                async with deadline:
                    yield
        except Failure as failure:
            if deadline.expired():
                raise Failure(component, f"not done after {seconds:g} s (limits.{name}_timeout)") from failure
            raise
        finally:
            self.timing[name] = self.timing.get(name, 0) + time.monotonic() - started
