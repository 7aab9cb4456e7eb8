"""Makes sure that a config can run here, at the start of a command and when its settings change."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollout_farm.config.config import Config
from rollout_farm.config.revisions import Revision
from rollout_farm.engines.settings import Sampling
from rollout_farm.errors import ConfigError, counted
from rollout_farm.farm.plan import Mode
from rollout_farm.farm.preflight import Survey, check_mode, check_truncation, survey
from rollout_farm.farm.run_context import on_cluster
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.sizes import refuse_too_large
from rollout_farm.tasksets.task import Task


async def check_ready(
    config: Config, folder: Path, mode: Mode, starts_models: bool = True, tasks: Mapping[str, Sequence[Task]] = {}
) -> Survey:
    found = await survey(config, folder, mode, starts_models and not on_cluster(), tasks)
    for runtime in () if on_cluster() else config.runtimes_of(found.sandboxed):
        await runtime.probe()
    refuse_too_large(config, found)
    for label, refused in found.refused.items():
        if refused:
            some = counted(len(refused), "refused task")
            found.warnings.append(f"{label} runs without {some}, which `rollout-farm check` lists")
    return found


async def check_revision(before: Revision, after: Revision) -> Survey:
    """It goes through the tasks of just those tasksets that are new, or run in a new way."""
    config, old = after.config, _ways(before.config)
    if not config.tasksets:
        raise ConfigError("it would leave no taskset")
    check_mode(config, "serve", found := Survey())
    check_mode(before.config, "serve", known := Survey())
    assert config.model is not None
    if _samplings(config) - _samplings(before.config):
        await check_truncation(config, config.model)
    if labels := {label for label, way in _ways(config).items() if old.get(label) != way}:
        tasksets = tuple(each for each in config.tasksets if each.label in labels) or config.tasksets
        # Its servers are in use, and may be between two versions of the weights.
        config = config.model_copy(
            update={"tasksets": tasksets, "model": config.model.model_copy(update={"base_url": ()})}
        )
        # On a thread, as listing tasks blocks.
        found = await asyncio.to_thread(lambda: asyncio.run(_check_and_install(config, after.folder)))
    found.warnings = [warning for warning in found.warnings if warning not in known.warnings]
    return found


async def _check_and_install(config: Config, folder: Path) -> Survey:
    found = await check_ready(config, folder, "serve", starts_models=False)
    for harness in () if on_cluster() else config.harnesses_in_use:
        await harness.install()
    return found


def _samplings(config: Config) -> set[Sampling | None]:
    return {own.sampling for own in config.per_taskset.values()}


def _ways(config: Config) -> dict[str, object]:
    """By taskset: the settings that bear on which of its tasks can run."""
    return {
        label: ([harness.model_dump() for harness in own.harnesses], own.runtime.model_dump(), own.run.group_size > 1)
        for label, own in config.per_taskset.items()
    }


def set_refused_aside(config: Config, mode: Mode, found: Survey, run_state: RunState) -> None:
    for label, refusals in found.refused.items():
        count, grows = found.tasks[label], mode == "serve" and config.taskset(label).grows
        run_state.tally.set_aside.totals[label] = None if count is None or grows else count + len(refusals)
        for refused in refusals:
            # Under `serve`, another harness or runtime may refuse a task that ran before.
            if mode != "serve" and (label, refused.id) in run_state.task_digests:
                raise ConfigError(
                    f"cannot resume {config.run.output}: it has results for the task {refused.id!r} of {label!r}, "
                    f"which is now refused: {refused.cause}. Mend that, add --fresh, or give the run a new run.output"
                )
            run_state.refuse(label, refused)
