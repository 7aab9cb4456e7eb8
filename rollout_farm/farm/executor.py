"""Where a driver's work runs. `RayExecutor` is the executor of every run, and `InProcess` needs no Ray."""

from collections.abc import Collection, Mapping
from typing import Any, Protocol

from rollout_farm.engines.settings import Model
from rollout_farm.farm.messages import Assignment, Report
from rollout_farm.farm.proxy_host import Engines
from rollout_farm.farm.replica_pool import Launcher
from rollout_farm.farm.scheduler.dispatch import Dispatcher
from rollout_farm.farm.scheduler.placement import Actor
from rollout_farm.store.steps import StepPlan


class Listener(Protocol):
    """The driver, as an executor sees it."""

    def hear(self, report: Report) -> None: ...

    def worker_died(self, worker: Actor, running: Collection[str], cause: str) -> None:
        """`running` are the traces whose tasks' own code the worker was in."""

    def fail(self, error: BaseException) -> None: ...

    def say(self, news: str) -> None: ...

    def wake(self) -> None: ...


class Executor(Protocol):
    @property
    def models(self) -> Mapping[str, Model]:
        """The models to serve, by the keys of `Config.engines`."""

    @property
    def replica_key(self) -> str | None:
        """The API key of replicas that were started before the driver, if there may be any."""

    async def start(self, dispatcher: Dispatcher, listener: Listener) -> None:
        """Raises ConfigError if the work can never run here. Workers and proxies join `dispatcher.placement`."""

    def launcher(self, role: str) -> Launcher:
        """What starts the replicas of one of `models`."""

    def set_engines(self, engines: Engines) -> None:
        """Tell every proxy, present and future, where the models are and which weights they hold."""

    async def engines_heard(self) -> None:
        """Wait until every proxy knows of the engines as they are now."""

    def send(self, worker: Actor, assignment: Assignment) -> None: ...

    def release(self, proxy: Actor, attempt_id: str) -> None:
        """Tell a proxy, if it is alive, that an attempt is committed."""

    def resize(self, now: float) -> None:
        """Start and stop workers and proxies to suit the jobs that wait."""

    def expect_steps(self, expected: bool) -> None:
        """Say whether it is worth having a shard writer ready."""

    def expect_sandboxes(self, values: dict[str, Any], tasksets: set[str]) -> None:
        """These tasksets will use sandboxes under a changed config, so its runtimes may have some to remove."""

    def set_manifest(self, manifest: Mapping[str, Any]) -> None:
        """What the shards written from now on say of their run."""

    async def write_shard(self, plan: StepPlan, rank: int) -> None: ...

    async def halt(self) -> None:
        """Cancel the jobs under way, and pass on each worker's last report."""

    async def close(self) -> None:
        """Wait until nothing that it started is left."""
