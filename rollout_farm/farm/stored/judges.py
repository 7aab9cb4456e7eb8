"""What the judges of a rescore need: their models, an executor that serves them, and a budget."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

from rollout_farm.config.config import Config
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError
from rollout_farm.farm.in_process import InProcess
from rollout_farm.farm.preflight import Survey, check_model
from rollout_farm.farm.replica_pool import Launcher
from rollout_farm.farm.run_context import on_cluster
from rollout_farm.farm.scheduler.budget import BudgetMeter
from rollout_farm.farm.stored.old_run import OldRun
from rollout_farm.farm.stored.output import OutputRun
from rollout_farm.trace.outcome import Outcome


def judges_models(config: Config) -> dict[str, Model]:
    """The models that the judges consult, by the keys of `Config.engines`."""
    names = {name for judge in config.judges for name in judge.model_names()}
    if None in names and config.model is None:
        raise ConfigError("a judge names no `models`, and the run had no [model]")
    return {role: config.engine(role) for role in sorted("policy" if n is None else f"models.{n}" for n in names)}


async def check_models(config: Config) -> None:
    for role, model in judges_models(config).items():
        await check_model(model, role.replace("policy", "model"), not on_cluster(), Survey())


class JudgesExecutor(InProcess):
    """Judges in this process. A model with no `base_url` gets its replicas from Ray, as the GPUs may be elsewhere."""

    def __init__(self, config: Config, output: OutputRun) -> None:
        super().__init__(config, output.run_context, output.manifest, judges_models(config))
        self._log, self._stack = output.log, ExitStack()
        self._on_ray: dict[str, Launcher] = {}

    async def __aenter__(self) -> Self:
        if not (ours := {role: model for role, model in self.models.items() if not model.base_url}):
            return self
        from rollout_farm.farm.ray import connect as cluster
        from rollout_farm.farm.ray.replica_launcher import RayLauncher

        self._log.say(f"starting {', '.join(model.name for model in ours.values())}")
        with ExitStack() as stack:
            stack.enter_context(cluster.actors_output(self._log.workers.write))
            stack.enter_context(cluster.connected())
            nodes, gpus = await asyncio.to_thread(cluster.nodes), 0
            for role, model in ours.items():
                launcher = RayLauncher(
                    model, role, self._run_context, self._config.workers.pending_timeout, self._log.say
                )
                gpus += launcher.reserve(nodes, gpus)
                self._on_ray[role] = launcher.launch
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._stack.close()

    def launcher(self, role: str) -> Launcher:
        return self._on_ray.get(role) or super().launcher(role)


class JudgesMeter(BudgetMeter):
    """Charges only the new judges' calls, each once. Its room is in groups, as each job is a whole group."""

    def __init__(self, config: Config, old: OldRun) -> None:
        super().__init__(config.budget, config.price_list)
        self._old, self._has_judges, self._enforced = old, bool(config.judges), False
        self._paid: set[str] = set()

    @contextmanager
    def enforced(self) -> Iterator[None]:
        """Outside this block nothing is judged, so a spent budget stops nothing."""
        self._enforced = self._has_judges
        yield
        self._enforced = False

    def pay(self, outcome: Outcome) -> None:
        new = [
            each for each in outcome.others if each.receipt and each.receipt.file not in self._old.history.trace_files
        ]
        unpaid = tuple(each for each in new if each.identity.trace_id not in self._paid)
        self._paid.update(each.identity.trace_id for each in unpaid)
        super().pay(Outcome(outcome.identity, "unscored", others=unpaid))

    def room(self, under_way: int, unpaid: Iterable[Outcome] = ()) -> int | None:
        rollouts = super().room(0) if self._enforced else None
        return None if rollouts is None else max(-(-rollouts // self._old.largest_group) - under_way, 0)
