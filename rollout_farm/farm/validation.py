"""Tests the tasks themselves: the solution should pass, and neither doing nothing nor cheating should."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from urllib.parse import quote

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.config.taskset_run import without_own
from rollout_farm.errors import RunError
from rollout_farm.farm.launch import launch
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.reader import open_run
from rollout_farm.trace.outcome import Outcome

_HARNESSES = ("oracle", "noop", "cheat")
_LEFT_OUT = ("signals", "held_out", "program", "judges", "budget", "metrics")


@dataclass(frozen=True, slots=True)
class Flaw:
    taskset: str
    task_id: str
    kind: str
    detail: str


@dataclass(frozen=True, slots=True)
class Validation:
    tasks: int
    flaws: list[Flaw]
    output: str
    """The run that holds every attempt, with its logs."""
    sound: int
    lists: dict[str, str]
    """For each taskset that has sound tasks, the file that names them, for `only`."""


async def validate(source: Source, reporter: Reporter) -> Validation:
    run = Config.load(source).run
    output = f"{run.output.rstrip('/')}-validate-{time.strftime('%Y%m%d-%H%M%S')}"
    values = {key: value for key, value in source.values.items() if key not in _LEFT_OUT}
    tasksets = (*values.get("tasksets", ()), *source.values.get("held_out", ()))
    values["tasksets"] = without_own(tasksets, ("harnesses", "group_size"))
    values["harnesses"] = [{"id": name} for name in _HARNESSES]
    values["run"] = values["run"] | {"output": output, "group_size": 1, "max_failed": 1}
    summary = await launch(Source(values, source.folder), "eval", reporter)
    if summary["state"] != "finished":
        raise RunError("stopped before every task was validated")

    by_task: defaultdict[tuple[str, str], dict[str, Outcome]] = defaultdict(dict)
    for outcome in open_run(output).outcomes():
        if not outcome.lead:
            continue
        by_task[outcome.identity.taskset, outcome.identity.task_id][outcome.identity.harness] = outcome
    flaws = [Flaw(*task, *flaw) for task, tried in sorted(by_task.items()) for flaw in _flaws(tried, run.pass_reward)]
    sound = sorted(by_task.keys() - {(flaw.taskset, flaw.task_id) for flaw in flaws})
    refused = (task for task in summary["set_aside"] if task["refused"])
    flaws += [Flaw(task["taskset"], task["task_id"], "refused", task["evidence"]) for task in refused]
    return Validation(summary["tasks"], flaws, output, len(sound), _write_lists(RunFolder(output), sound))


def _write_lists(folder: RunFolder, tasks: list[tuple[str, str]]) -> dict[str, str]:
    files = {}
    for label, own in groupby(tasks, key=lambda task: task[0]):
        name = f"sound-{quote(label, safe='')}.jsonl"
        folder.put(name, "".join(json.dumps({"id": task_id}) + "\n" for _, task_id in own).encode())
        files[label] = f"{folder.uri}/{name}"
    return files


def _flaws(tried: dict[str, Outcome], pass_reward: float) -> list[tuple[str, str]]:
    oracle, noop, cheat = (tried[name] for name in _HARNESSES)
    flaws = []
    if oracle.reward is None or oracle.reward < pass_reward:
        flaws.append(("unsolvable", oracle.error or f"its solution scores {oracle.reward}"))
    if noop.reward is not None and noop.reward >= pass_reward:
        flaws.append(("free", f"doing nothing scores {noop.reward:g}"))
    elif cheat.reward is not None and cheat.reward > (noop.reward or 0):
        flaws.append(("cheatable", f"cheating scores {cheat.reward:g}"))
    if oracle.status != "failed" and (broken := next((o for o in (noop, cheat) if o.status == "failed"), None)):
        flaws.append(("ungradable", f"under {broken.identity.harness}: {broken.error}"))
    return flaws
