"""The `calibrate` step: keep the tasks that the model solves some of the time."""

import json
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.forge.item_taskset import Dropped
from rollout_farm.forge.output import StepOutput, describe_drops
from rollout_farm.forge.pass_rates import PassRateStep
from rollout_farm.forge.rows import row_of
from rollout_farm.forge.runner import Runner
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.corpus import Corpus
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.pool import Pool
from rollout_farm.tasksets.source import iter_tasks
from rollout_farm.tasksets.table import Table
from rollout_farm.tasksets.task import Task

_SELECTION_KEYS = ("limit", "shuffle", "only")
_FILE_KEYS = ("encoding", "sheet", "decimal", "dataset", "split", "subset", "revision")


class Calibrate(PassRateStep):
    async def forge(self, runner: Runner, output: StepOutput) -> None:
        config = runner.config()
        for taskset in config.tasksets:
            if not (Hooks(taskset).has_rewards or config.judges_of(taskset.label) or config.program):
                raise ConfigError(f"taskset {taskset.label!r} has no reward, so it has no pass rate")
        counts = await self.count_passes(runner, "solve")
        rates = Counter(count.pass_rate for count in counts.values() if count.error is None)
        output.details["tasks_by_pass_rate"] = {f"{rate:.4g}": count for rate, count in sorted(rates.items())}

        several = len(config.tasksets) > 1
        for taskset, section in zip(config.tasksets, runner.source.values["tasksets"], strict=True):
            kept = []
            for task in iter_tasks(taskset, config.run.seed):
                try:
                    if count := counts.get((taskset.label, task.id)):
                        self.check_pass_rate(count)
                        kept.append((task, count.pass_rate))
                except Dropped as drop:
                    output.drop(f"{taskset.label}/{task.id}" if several else task.id, drop.reason, drop.detail)
            output.kept += len(kept)
            name = f"tasks-{quote(taskset.label, safe='')}.jsonl" if several else "tasks.jsonl"
            section = _write(output, name, taskset, section, kept)
            if kept:
                output.add_taskset(section)
        if not (output.kept or runner.stopped):
            raise RunError(f"no task lies in the band ({describe_drops(output.dropped)})")


def _write(
    output: StepOutput, name: str, taskset: Taskset, section: dict[str, Any], kept: list[tuple[Task, float]]
) -> dict[str, Any]:
    """Gives the section that runs the tasks: the rows of a table themselves, or a list of any other taskset's ids."""
    section = {key: value for key, value in section.items() if key not in _SELECTION_KEYS and value is not None}
    section |= {key: path for key in section if isinstance(path := getattr(taskset, key, None), Path)}
    if (rows := _rows(taskset, kept)) is not None:
        section = {key: value for key, value in section.items() if key not in _FILE_KEYS}
        return section | {"path": output.write_rows(name, rows)}
    only = output.write_rows(name, ({"id": task.id, "pass_rate": rate} for task, rate in kept))
    return section | {"only": only} | ({"limit": len(kept)} if taskset.endless else {})


def _rows(taskset: Taskset, kept: list[tuple[Task, float]]) -> list[dict[str, Any]] | None:
    # A subclass may read its rows in a way of its own.
    if not isinstance(taskset, Table) or type(taskset) not in (Table, Corpus, Pool):
        return None
    columns = taskset.prompt_column or "prompt", taskset.answer_column, taskset.id_column or "id"
    rows = [row_of(task, *columns) | {"pass_rate": rate} for task, rate in kept]
    try:
        json.dumps(rows)
    except TypeError:  # Parquet also holds dates and bytes, which a reward would get back as something else.
        return None
    return rows
