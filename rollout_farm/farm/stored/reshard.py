"""`rollout-farm reshard`: rebuilds a run's samples from its traces, into a new run that needs nothing from the old."""

import asyncio
import uuid
from pathlib import Path
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.config.prices import PriceList
from rollout_farm.config.sections import Shards
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.budget import BudgetMeter
from rollout_farm.farm.stored.old_run import OldRun, refuse_output_within
from rollout_farm.farm.stored.output import open_output, stored_group
from rollout_farm.farm.task_source import IteratorSource, not_closed
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.settings import Settings
from rollout_farm.store.arrow_file import copy_file
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import GroupsDropped, RunAgain
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.held_out import held_out_tasksets
from rollout_farm.store.labels import copy_labels
from rollout_farm.store.manifest import own_settings, read_manifest, write_manifest
from rollout_farm.store.reader import Run
from rollout_farm.store.signals import Signals
from rollout_farm.store.steps import is_shardable


class SampleSettings(Settings):
    """The sections that decide what samples a run's traces give."""

    shards: Shards = Shards()
    advantages: Advantages = Advantages()
    signals: Signals = Signals()


async def reshard(run: Run, folder: RunFolder, settings: SampleSettings, reporter: Reporter) -> dict[str, Any]:
    """Gives the new run's summary."""
    manifest, old_summary = read_manifest(run.folder) or {}, run.summary or {}
    if settings.signals.teacher != manifest["config"].get("signals", {}).get("teacher"):
        raise ConfigError("signals.teacher cannot change: a teacher scores tokens while the rollouts run")
    refuse_output_within(run, folder)
    if (folder.local and folder.local.is_file()) or folder.list():
        raise ConfigError(f"--output {folder.uri} is not empty; name a new folder")
    old, held_out = await asyncio.to_thread(OldRun, run), held_out_tasksets(run)
    for label in sorted(old.without_kept_ids - held_out):
        raise ConfigError(
            f"{label!r} was evaluated under top_p or top_k without the ids that they kept, so training on it would "
            "be biased; run `generate` in place of `eval`, or use `export`, which needs no logprobs"
        )
    if not (trained := _groups_to_shard(old, held_out, settings.shards.min_group_size)):
        raise ConfigError(
            f"{run.folder.uri} has no group to shard. That takes rewards, and tokens from the 'vllm' or 'local' "
            "engine; `export` needs neither"
        )

    own = {
        label: Advantages.parse(settings.advantages.model_dump() | keys, Path.cwd(), f"the advantages of {label!r}")
        for label, keys in own_settings(manifest["config"], "advantages").items()
    }
    section = manifest["config"]["run"] | {"output": folder.uri}
    manifest["config"] |= settings.model_dump(mode="json") | {"run": section}
    manifest |= {"run_id": uuid.uuid4().hex[:16], "command": "reshard", "source": run.folder.uri}
    # The driver's config names no taskset and no model, so none of the user's code but the estimator is needed.
    section = {key: section[key] for key in ("output", "group_size", "pass_reward") if key in section}
    source = Source({"run": section, "harnesses": [{"id": "noop"}]}, Path.cwd())
    config = (
        Config.load(source).model_copy(update={"shards": settings.shards}).with_advantages(settings.advantages, own)
    )
    async with open_output(config, source, manifest, reporter) as output:
        await asyncio.to_thread(_copy, old, output.folder, trained)
        run_state, output.summary = RunState(config, "generate"), old_summary
        run_state.meter = BudgetMeter(config.budget, PriceList.of(manifest["config"], source.folder))
        run_state.held_out_labels = held_out
        old.plan_into(run_state)
        await output.replay(run_state)
        groups = (stored_group(outcomes, trains=id in trained) for id, outcomes in old.groups.items())
        await output.drive("generate", IteratorSource(not_closed(groups, run_state)))
    # Last, so that a folder left by an interruption is not taken for a run.
    write_manifest(folder, manifest)
    return output.summary


def _groups_to_shard(old: OldRun, held_out: set[str], min_group_size: int) -> set[str]:
    """What the old run left out stays out, but for groups that had too few scores for its own `min_group_size`."""
    stepped, dropped = old.history.step_of(), old.history.dropped
    return {
        id
        for id, group in old.groups.items()
        if id in stepped or (old.is_whole(id) and dropped.get(id, "too_few") == "too_few")
        if group[0].identity.taskset not in held_out and is_shardable(group, min_group_size)
    }


def _copy(old: OldRun, folder: RunFolder, trained: set[str]) -> None:
    """All but the steps, as one commit. The files are copied as they are, which is far quicker than encoding them."""
    history = old.history
    scores, traces = tuple(file.path for file in history.score_files), tuple(history.trace_files)
    for file in (*scores, *traces):
        copy_file(old.run.folder, folder, file)
    copy_labels(old.run.folder, folder)
    dropped = GroupsDropped({id: reason for id, reason in history.dropped.items() if id not in trained})
    Journal(folder).append(scores=scores, traces=traces, events=[dropped, RunAgain(tuple(sorted(history.run_again)))])
