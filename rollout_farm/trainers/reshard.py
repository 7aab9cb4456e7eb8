"""Rebuilds a run's samples from its traces, into a new run that needs nothing from the old one."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rollout_farm.config.sections import Shards
from rollout_farm.errors import ConfigError
from rollout_farm.scoring.advantages import Advantages
from rollout_farm.settings import Settings
from rollout_farm.store.arrow_file import copy_file
from rollout_farm.store.commits import Commit, Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.labels import copy_labels
from rollout_farm.store.manifest import read_manifest, shard_metadata, write_manifest, write_summary
from rollout_farm.store.reader import Run
from rollout_farm.store.samples import write_shard
from rollout_farm.store.scores import read_outcomes
from rollout_farm.store.signals import Signals
from rollout_farm.store.steps import StepPlan, is_shardable, plan_step, step_summary, with_advantages
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trainers.held_out import held_out_tasksets


class Layout(Settings):
    """The sections that decide what samples a run's traces give."""

    shards: Shards = Shards()
    advantages: Advantages = Advantages()
    signals: Signals = Signals()


def reshard(run: Run, output: RunFolder, layout: Layout) -> list[dict[str, Any]]:
    """Gives the new summary's `steps`."""
    manifest, summary = read_manifest(run.folder) or {}, run.summary or {}
    config = manifest["config"] | layout.model_dump(mode="json")
    if layout.signals.teacher != manifest["config"].get("signals", {}).get("teacher"):
        raise ConfigError("signals.teacher cannot change: a teacher scores tokens while the rollouts run")
    if output.local and run.folder.local and output.local.resolve().is_relative_to(run.folder.local.resolve()):
        raise ConfigError(f"--output {output.uri} is within the run itself; name a new folder")
    if (output.local and output.local.is_file()) or output.list():
        raise ConfigError(f"--output {output.uri} is not empty; name a new folder")

    # One reading of the journal, so that a live run is taken at one moment.
    commits = list(Journal(run.folder).read())
    groups = [group for group in _groups(run, commits) if is_shardable(group, layout.shards.min_group_size)]
    if not groups:
        raise ConfigError(
            f"{run.folder.uri} has no group to shard. That takes rewards, and tokens from the 'vllm' or 'local' "
            "engine; `export` needs neither"
        )
    size = layout.shards.groups_per_step
    steps = [groups[at : at + size] for at in range(0, len(groups), size)]
    plans = [_plan(number, step, layout) for number, step in enumerate(steps)]

    scores = tuple(file for commit in commits for file in commit.scores)
    traces = tuple(dict.fromkeys(file for commit in commits for file in commit.traces))
    for file in (*scores, *traces):
        copy_file(run.folder, output, file)
    copy_labels(run.folder, output)
    journal, metadata = Journal(output), shard_metadata(manifest | {"config": config})
    journal.append(scores=scores, traces=traces, note=_note(commits, plans))
    for plan in plans:
        journal.append(planned=(plan,))
        for rank in range(plan.ranks):
            write_shard(output, plan, rank, metadata, layout.signals)
        journal.append(steps=(plan.step,))
    rows = [step_summary(plan, step) for plan, step in zip(plans, steps, strict=True)]
    summary.pop("spending", None)
    write_summary(output, summary | {"steps": rows, "state": "finished"})
    config["run"] = config["run"] | {"output": output.uri}
    # Last, so that a folder left by an interruption is not taken for a run.
    ours = {"run_id": uuid.uuid4().hex[:16], "command": "reshard", "source": run.folder.uri, "config": config}
    write_manifest(output, manifest | ours)
    return rows


def _groups(run: Run, commits: Sequence[Commit]) -> Iterator[list[Outcome]]:
    """Those of the old steps in their order, and then the other whole groups that were not dropped."""
    members: dict[str, dict[str, Outcome]] = defaultdict(dict)
    held_out, run_again = held_out_tasksets(run), set(_run_again(commits))
    for file in (file for commit in commits for file in commit.scores):
        for outcome in read_outcomes(run.folder, file):
            if (who := outcome.identity).trace_id in run_again:
                continue
            earlier = members[who.group_id].get(who.rollout_id)
            if who.taskset not in held_out and (earlier is None or earlier.identity.attempt <= who.attempt):
                members[who.group_id][who.rollout_id] = outcome
    for commit in commits:
        for id in (id for plan in commit.planned for id in plan.group_ids):
            yield [outcome for _, outcome in sorted(members.pop(id, {}).items())]
        for id, fate in commit.note.get("dropped", {}).items():
            if fate != "too_few":
                members.pop(id, None)
    # The rollouts of an open group that have finished are its quickest, and no fair sample of it.
    size = run.config["run"].get("group_size", 1)
    for group in members.values():
        if len(group) >= size:
            yield [outcome for _, outcome in sorted(group.items())]


def _run_again(commits: Sequence[Commit]) -> list[str]:
    return [id for commit in commits for id in commit.note.get("run_again", ())]


def _note(commits: Sequence[Commit], plans: Sequence[StepPlan]) -> dict[str, Any]:
    """What the old run left out stays out, but for groups that had too few scores for its `min_group_size`."""
    taken = {id for plan in plans for id in plan.group_ids}
    dropped = {id: fate for commit in commits for id, fate in commit.note.get("dropped", {}).items() if id not in taken}
    return {key: value for key, value in {"dropped": dropped, "run_again": _run_again(commits)}.items() if value}


def _plan(number: int, groups: list[list[Outcome]], layout: Layout) -> StepPlan:
    scored = [with_advantages(group, layout.advantages.compute) for group in groups]
    return plan_step(number, scored, layout.shards.ranks)
