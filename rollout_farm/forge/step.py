"""The interface of a step, and the functions that load one and run it."""

import importlib
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm.ray.session import kept_up
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.forge.output import StepOutput
from rollout_farm.forge.runner import Runner, Stopped
from rollout_farm.settings import Settings
from rollout_farm.store.lease import Lease

STEPS = ("docs", "code", "traces", "world", "calibrate", "evolve", "mine", "probe")
"""Each is the class of the same name, capitalised, in the module of that name beside this one."""


class Step(Settings, ABC):
    """One `[forge.STEP]` section. A subclass's fields are its config keys."""

    @abstractmethod
    async def forge(self, runner: Runner, output: StepOutput) -> None:
        """Do the whole step. A resumed command calls it again from the top, so it must ask for the same runs."""


def step_class(name: str) -> type[Step]:
    step: type[Step] = getattr(importlib.import_module(f"rollout_farm.forge.{name}"), name.capitalize())
    return step


def load_step(name: str, source: Source) -> Step:
    sections = source.values.get("forge", {})
    if not isinstance(sections, dict) or not all(isinstance(section, dict) for section in sections.values()):
        raise ConfigError("forge: write each step's keys under a heading of its own, such as [forge.docs]")
    for each in (name, *sections):
        if each not in STEPS:
            raise ConfigError(f"{each!r} is not a step of forge; the steps are {', '.join(STEPS)}")
    return step_class(name).parse(sections.get(name, {}), source.folder.absolute(), f"forge.{name}")


async def run_step(name: str, source: Source, folder: Path, reporter: Reporter) -> dict[str, Any]:
    return await run_loaded_step(load_step(name, source), name, source, folder, reporter)


async def run_loaded_step(step: Step, name: str, source: Source, folder: Path, reporter: Reporter) -> dict[str, Any]:
    """Gives the report, whose `state` is "finished", or "stopped" by the budget or a signal."""
    output = StepOutput(folder.absolute(), name)
    runner = Runner(source, output, reporter)
    output.claim()
    async with Lease(output.files):
        try:
            with kept_up(), suppress(Stopped):
                await step.forge(runner, output)
        except RunError as error:
            output.close("failed", runner.usage() | {"error": str(error)})
            raise
        return output.close("stopped" if runner.stopped else "finished", runner.usage())
