"""Decides whether the scores that a run holds still stand after the user's code has changed."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import isclose
from pathlib import Path
from typing import Any, cast

from rollout_farm.config.config import Config
from rollout_farm.errors import Failure, counted
from rollout_farm.farm.task_index import new_tasks, task_key
from rollout_farm.judges.base import Case, Consult
from rollout_farm.scoring.pipeline import Pipeline
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.store.reader import Run
from rollout_farm.tasksets.source import iter_tasks
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Identity, Outcome

_AT_ONCE = 32
_NO_JUDGES = cast(Consult, None)


@dataclass(frozen=True, slots=True)
class Change:
    part: str
    """Such as "taskset sums"."""
    files: str
    checkable: bool


def changes_between(stored: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[Change]:
    """Both are manifests. The first release stored no digests, so nothing is known to have changed since.

    A file that only one of them has says nothing: an import that came or went shows in the file that has it.
    """
    for part, old in stored.get("code", {}).items():
        if (new := now["code"].get(part)) is None or old == new:
            continue
        both = [(name, old["files"][name], digests) for name, digests in new["files"].items() if name in old["files"]]
        if acting := [name for name, was, digests in both if was["acting"] != digests["acting"]]:
            yield Change(part, ", ".join(acting), checkable=False)
        elif edited := [name for name, was, digests in both if was != digests]:
            yield Change(part, ", ".join(edited), checkable=old["weights"] == new["weights"])


async def why_scores_differ(
    run: Run,
    outcomes: Sequence[Outcome],
    changes: Sequence[Change],
    config: Config,
    folder: Path,
    say: Callable[[str], None],
) -> str | None:
    """None if the code as it is now would have given `outcomes`, which are those of `run` that did not fail."""
    for change in sorted(changes, key=lambda change: change.checkable):
        kind, _, label = change.part.partition(" ")
        if not (affected := [each for each in outcomes if _was_involved(kind, label, each)]):
            continue
        if kind == "advantages":
            if has_steps(run):
                return f"{change.files} has changed since it gave the stored steps their advantages"
        elif not change.checkable:
            held = counted(sum(each.lead for each in affected) or len(affected), "stored rollout")
            return f"{change.files} has changed in a way that may alter {held}, which cannot be checked"
        else:
            say(f"{change.files} has changed, so the stored scores of {label!r} are checked against it")
            async with Scorer(folder, config.of(label).limits.reward_timeout) as scorer:
                if difference := await _Recheck(run, config, label, scorer).first_difference(affected):
                    return f"{change.files} has changed, and {difference}"
    return None


def has_steps(run: Run) -> bool:
    """Planned ones too, and those that were pruned."""
    run.history.refresh()
    return bool(run.history.plans)


def _was_involved(kind: str, label: str, outcome: Outcome) -> bool:
    if kind == "judge":
        return label in outcome.rewards or outcome.component == "judge"
    return {"taskset": outcome.identity.taskset, "harness": outcome.identity.harness}.get(kind, label) == label


class _Recheck:
    def __init__(self, run: Run, config: Config, label: str, scorer: Scorer) -> None:
        self._run, self._config, self._taskset = run, config, config.taskset(label)
        self._pipeline = Pipeline(self._taskset, (), scorer, outage_timeout=0)
        self._hooks = self._pipeline.replayable
        self._is_whole_reward = not (self._pipeline.live_only_rewards or config.judges_of(label) or config.program)

    async def first_difference(self, outcomes: Sequence[Outcome]) -> str | None:
        graded = list(filter(self._depends_on_hooks, outcomes))
        tasks = await asyncio.to_thread(self._tasks, [each.identity for each in graded])
        for start in range(0, len(graded), _AT_ONCE):
            batch = graded[start : start + _AT_ONCE]
            found = await asyncio.gather(
                *(self._difference(each, tasks.get(task_key(each.identity))) for each in batch)
            )
            for outcome, difference in zip(batch, found, strict=True):
                if difference:
                    return f"on the task {outcome.identity.task_id!r} {difference}"
        return None

    def _depends_on_hooks(self, outcome: Outcome) -> bool:
        if outcome.floored:
            return any(hook.title in mishap.cause for hook in self._hooks for mishap in outcome.mishaps)
        return any(hook.name in outcome.rewards or hook.name in outcome.metrics for hook in self._hooks)

    def _tasks(self, of: Sequence[Identity]) -> dict[str, Task]:
        taskset, wanted = self._taskset, set(map(task_key, of))
        found = new_tasks(self._run.folder, taskset, self._config.run.seed, of)
        reach = 2 * len(wanted) + 100_000 if taskset.endless else None
        for at, task in enumerate(iter_tasks(taskset, self._config.run.seed) if wanted - found.keys() else ()):
            if task.id in wanted:
                found[task.id] = task
            if len(found) == len(wanted) or at == reach:
                break
        return found

    async def _difference(self, old: Outcome, task: Task | None) -> str | None:
        trace = await asyncio.to_thread(self._run.trace, old, False)
        if task is None or trace is None:
            return "nothing can be checked, as it is gone"
        try:
            new = await self._pipeline.score_again(old, Case(task, trace), _NO_JUDGES, 0)
        except Failure as failure:
            return f"it cannot be checked now: {failure.message:.300}"
        if new.floored:
            return None if old.floored else f"it now fails: {new.blame and new.blame.evidence:.300}"
        if old.floored:
            same = self._is_whole_reward and isclose(new.reward or 0, old.reward or 0, abs_tol=1e-9)
            return None if same else "a rollout that has the floor would now get another reward"
        for was, now in ((old.rewards, new.rewards), (old.metrics, new.metrics)):
            for name in now:
                if name in was and not isclose(was[name], now[name], abs_tol=1e-9):
                    return f"{name!r} was {was[name]:g} and would now be {now[name]:g}"
        return None
