"""Finds a stored rollout, with the config and the task that it ran under, and makes sure that it can be replayed."""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout_farm.config.config import Config, upgraded
from rollout_farm.config.patches import leaves, patched
from rollout_farm.config.source import Source, apply_override, read_source
from rollout_farm.engines.base import TEMPLATE_KEYS
from rollout_farm.engines.settings import Model
from rollout_farm.errors import ConfigError, counted
from rollout_farm.farm.origin import Origin
from rollout_farm.farm.plan import has_new_task
from rollout_farm.farm.resume.fingerprint import code_of
from rollout_farm.farm.resume.recheck import changes_between
from rollout_farm.farm.task_index import TaskIndex, new_tasks
from rollout_farm.harnesses.base import Harness
from rollout_farm.proxy.answerers import renderer_for
from rollout_farm.rollout.resuming import why_not_replayable
from rollout_farm.store.manifest import label_of, require_manifest
from rollout_farm.store.reader import Run
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.trace.outcome import Identity, Outcome

_TRAINING_SECTIONS = ("held_out", "signals", "serve", "shards", "advantages", "tree", "metrics", "forge", "optimize")


@dataclass(frozen=True, slots=True)
class Recorded:
    """A stored rollout that can be replayed."""

    outcome: Outcome
    task: Task
    end: Origin
    """Its last turn."""

    def check_turn(self, turn: int) -> None:
        if not 0 <= turn <= self.end.turn:
            raise ConfigError(
                f"there is no turn {turn}: the trace {self.end.trace_id} has {counted(self.end.turn, 'turn')}, "
                f"so --turn takes 0 to {self.end.turn}"
            )


def find_outcome(run: Run, start: str) -> Outcome:
    """That of the one trace whose id begins with `start`."""
    found = [each for each in run.outcomes("all") if start and each.identity.trace_id.startswith(start)]
    found = [each for each in found if each.identity.trace_id == start] or found
    if not found:
        raise ConfigError(f"{run.folder.uri} has no trace whose id starts with {start!r}; `rollout-farm view` has them")
    if len(found) > 1:
        raise ConfigError(f"the ids of {len(found):,} traces start with {start!r}; give more of it")
    [outcome], who = found, found[0].identity
    if not who.task_digest:
        raise ConfigError(
            f"the trace {who.trace_id} cannot be replayed: `rollout-farm proxy` recorded it, with no task"
        )
    if not outcome.lead:
        raise ConfigError(
            f"the trace {who.trace_id} cannot be replayed: it is of {who.agent!r}, not of the task's agent"
        )
    if outcome.receipt is None:
        raise ConfigError(f"the attempt {who.trace_id} left no trace to replay: {outcome.error}")
    return outcome


def source_of(run: Run, outcomes: Sequence[Outcome], folder: Path, file: Path | None = None) -> Source:
    """The config in `file`, or else the run's own with its paths from `folder`, for just the tasksets of `outcomes`."""
    source = read_source(file) if file else Source(_stored_values(run, outcomes[0]), folder)
    values, labels = source.values, {each.identity.taskset for each in outcomes}
    sections = [each for key in ("tasksets", "held_out") for each in _tables(values, key) if label_of(each) in labels]
    for label in sorted(labels - set(map(label_of, sections))):
        raise ConfigError(f"the config has no taskset {label!r} now; give one that has it, with --config")
    values = {key: value for key, value in values.items() if key not in (*_TRAINING_SECTIONS, "budget")}
    values["tasksets"] = sections
    values["judges"] = [
        each | {"tasksets": sorted(labels.intersection(each.get("tasksets") or labels))}
        for each in _tables(values, "judges")
        if labels.intersection(each.get("tasksets") or labels)
    ]
    return Source(values, source.folder)


def with_overrides(source: Source, overrides: Sequence[str]) -> Source:
    values = deepcopy(source.values)
    for override in overrides:
        apply_override(values, override)
    return Source(values, source.folder)


@contextmanager
def explaining_paths(folder: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if str(folder) not in str(error):
            raise
        raise ConfigError(f"{error} (run this in the folder of the run's config, or give --config)") from error


def replayable(run: Run, outcomes: Sequence[Outcome], config: Config, same_model: bool) -> list[Recorded]:
    """Raises ConfigError for the first that cannot be replayed under `config`. It runs users' code."""
    stored = run.config.get("model") or {}
    told = (None, None) if same_model else (stored.get("name"), _context_window(stored, config.model))
    found = {}
    for label in {each.identity.taskset for each in outcomes}:
        taskset, own = config.taskset(label), config.of(label)
        with closing(TaskIndex(taskset, config.run.seed, threading.Event())) as index:
            for outcome in (each for each in outcomes if each.identity.taskset == label):
                who, receipt = outcome.identity, outcome.receipt
                assert receipt is not None
                task = _task(run, who, index, config.run.seed)
                if reason := why_not_replayable(task, taskset, harness_of(own, who), config.program):
                    raise ConfigError(reason)
                end = Origin(who.trace_id, receipt.file, receipt.num_turns, run.folder.uri, *told)
                found[who.trace_id] = Recorded(outcome, task, end)
    return [found[each.identity.trace_id] for each in outcomes]


def is_same_model(run: Run, config: Config, folder: Path) -> bool:
    """Whether the stored tokens mean the same to the config's model."""
    was, now = run.config.get("model") or {}, config.resolved(folder)["model"] or {}
    return all(was.get(key, now.get(key)) == now.get(key) for key in ("name", "engine", *TEMPLATE_KEYS))


def harness_of(config: Config, who: Identity) -> Harness:
    for harness in config.harnesses:
        if harness.label == who.harness:
            return harness
    raise ConfigError(f"the trace {who.trace_id} was made under the harness {who.harness!r}, which the config lacks")


def edited_code(run: Run, config: Config, folder: Path) -> list[str]:
    """Warnings. A replay finds out for itself whether the world still is as it was."""
    changes = changes_between(require_manifest(run.folder), {"code": code_of(config, folder)})
    return [f"warning: {change.files} has changed since {run.folder.uri} was made" for change in changes]


def only_harnesses(source: Source, config: Config, labels: Collection[str]) -> Source:
    """Without the other harnesses, each of which would be installed and checked."""

    def kept(sections: Sequence[Any], harnesses: Sequence[Harness]) -> list[Any]:
        used = [section for section, each in zip(sections, harnesses, strict=True) if each.label in labels]
        return used or list(sections)

    values = deepcopy(source.values)
    if "harnesses" in values:
        values["harnesses"] = kept(values["harnesses"], config.harnesses)
    for section, taskset in zip(values["tasksets"], config.tasksets, strict=True):
        if isinstance(own := section.get("run"), dict) and own.get("harnesses"):
            own["harnesses"] = kept(own["harnesses"], config.of(taskset.label).harnesses)
    return Source(values, source.folder)


def _stored_values(run: Run, outcome: Outcome) -> dict[str, Any]:
    """With the changes that were sent to `serve` before the rollout's step."""
    values = {key: section for key, section in upgraded(run.config).items() if section is not None}
    run.history.refresh()
    step = run.history.step_of().get(outcome.identity.group_id) if run.history.changes else None
    for change in sorted(run.history.changes, key=lambda change: change.step):
        if not change.edited and (step is None or change.step <= step):
            values = patched(values, dict(leaves(change.settings)))
    return values


def _tables(values: dict[str, Any], key: str) -> list[dict[str, Any]]:
    sections = values.get(key) or []
    if not isinstance(sections, list) or not all(isinstance(each, dict) for each in sections):
        raise ConfigError(f"{key}: write each one under a [[{key}]] heading, with two brackets")
    return sections


def _task(run: Run, who: Identity, index: TaskIndex, seed: int) -> Task:
    task: Task | Refused | None
    if has_new_task(who.group_id):
        task = new_tasks(run.folder, index.taskset, seed, [who]).get(who.group_id)
    else:
        task = index.find(who.task_id)
    which = f"the task {who.task_id!r} of {who.taskset!r}"
    if task is None:
        raise ConfigError(f"{which} is no longer there; bring it back to replay its rollouts")
    if isinstance(task, Refused):
        raise ConfigError(f"{which} is now refused: {task.cause}")
    if task.digest() != who.task_digest:
        raise ConfigError(f"{which} has changed since the trace {who.trace_id} was made; undo the change to replay it")
    return task


def _context_window(stored: dict[str, Any], now: Model | None) -> int | None:
    """Of the model that made the trace, as far as it can be told without a server. Agents summarise by it."""
    with suppress(ConfigError):
        own = {key: value for key, value in stored.items() if key in ("name", "engine", "args", *TEMPLATE_KEYS)}
        if stored.get("context_window"):
            return int(stored["context_window"])
        model = now if now and now.name == stored.get("name") else Model.parse(own, Path.cwd())
        if model.context_window or not model.yields_tokens:
            return model.context_window
        flag = model.flag("--max-model-len") or ""
        return int(flag) if flag.isdecimal() else renderer_for(model).context_window
    return None
