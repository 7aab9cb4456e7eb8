"""The comparison itself: its figures, and the cells and notes that the command and the page both show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from rollout_farm.errors import counted
from rollout_farm.farm.report.dollars import describe_dollars, in_dollars, unpriced
from rollout_farm.view.compare.intervals import ENOUGH_TASKS, SAME, interval, mean_interval, verdict
from rollout_farm.view.compare.pairing import Block, Entry, blocks_of, scored
from rollout_farm.view.compare.sides import Side

Row = dict[str, Any]
Means = Mapping[tuple[str, str], float]
"""By taskset and task."""
_SUMMED = ("rollouts", "failed", "newly_failing_tasks", "changed_tasks", "missing_tasks")


def compare(sides: Sequence[Side], by_id: bool = False) -> dict[str, Any]:
    results: list[Row] = []
    notes = [note for side in sides for note in _about_run(side, sides[0])]
    whole: list[tuple[Block, list[Row], set[str]]] = []
    for block in blocks_of(sides, by_id):
        paired, first = block.paired(), block.entries[0]
        rows = [
            {"run": entry.side.name, "taskset": block.taskset, "harness": entry.harness, "baseline": first.side.name}
            | _figures(_means(block, entry, tasks), None if entry is first else _means(block, first, tasks))
            | _counts(block, entry)
            for entry, tasks in zip(block.entries, paired, strict=True)
        ]
        results += rows
        notes += _about_block(block, rows, len(sides))
        is_of_one_version = not any(block.taskset in side.trained_on for side in sides)
        if [entry.side for entry in block.entries] == list(sides) and all(paired) and is_of_one_version:
            whole.append((block, rows, paired[0]))
    results += _overall(sides, whole) if len(whole) > 1 else ()
    if any(row["verdict"] == "too few tasks" for row in results):
        notes.append(f"A verdict needs at least {ENOUGH_TASKS} paired tasks.")
    return {"runs": list(map(_run, sides)), "results": results, "notes": list(dict.fromkeys(notes))}


def _run(side: Side) -> dict[str, Any]:
    return {
        "name": side.name,
        "uri": side.index.run.folder.uri,
        "model": (side.index.config.get("model") or {}).get("name"),
        "finished": side.is_finished,
        "version": side.version,
        "versions": side.versions,
        "spent": side.spent["spent"],
    }


def _means(block: Block, entry: Entry, tasks: set[str]) -> Means:
    return {(block.taskset, id): fmean(entry.scores[id].rewards) for id in sorted(tasks)}


def _figures(own: Means, baseline: Means | None) -> Row:
    means = list(own.values())
    changes = [own[task] - mean for task, mean in (baseline or {}).items()]
    return {
        "paired_tasks": len(means),
        "mean_reward": fmean(means) if means else None,
        "interval": mean_interval(means),
        "change": fmean(changes) if changes else None,
        "change_interval": interval(changes),
        "better": sum(change > SAME for change in changes) if changes else None,
        "worse": sum(change < -SAME for change in changes) if changes else None,
        "verdict": "not paired" if not means else "baseline" if baseline is None else verdict(changes),
    }


def _newly_failing(block: Block, entry: Entry) -> set[str]:
    return {id for id in scored(block.entries[0]) - scored(entry) if id in entry.scores and entry.scores[id].failed}


def _counts(block: Block, entry: Entry) -> Row:
    """Over all of the run's own tasks, paired or not. A training run's dollars went on far more than is compared."""
    pair, spent = (block.taskset, entry.harness), entry.side.spent
    costs = [row["dollars"] or 0 for row in spent["spent_on"] if (row["taskset"], row["harness"]) == pair]
    return {
        "tasks": len(entry.scores),
        "rollouts": sum(score.rollouts for score in entry.scores.values()),
        "failed": sum(score.failed for score in entry.scores.values()),
        "newly_failing_tasks": len(_newly_failing(block, entry)),
        "changed_tasks": len(block.changed(entry)),
        "missing_tasks": len(block.entries[0].scores.keys() - entry.scores.keys()),
        "dollars": sum(costs) if "dollars" in spent["spent"] and not entry.side.is_training else None,
    }


def _overall(sides: Sequence[Side], whole: Sequence[tuple[Block, list[Row], set[str]]]) -> Iterator[Row]:
    """Over the blocks that every run has. A task counts once, however many harnesses it ran under."""
    baseline = None
    for at, side in enumerate(sides):
        found: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        for block, _, tasks in whole:
            for task, mean in _means(block, block.entries[at], tasks).items():
                found[task].append(mean)
        means, rows = {task: fmean(each) for task, each in found.items()}, [rows[at] for _, rows, _ in whole]
        yield (
            {"run": side.name, "taskset": None, "harness": None, "baseline": sides[0].name}
            | _figures(means, baseline)
            | {"tasks": len({(block.taskset, id) for block, _, _ in whole for id in block.entries[at].scores})}
            | {key: sum(row[key] for row in rows) for key in _SUMMED}
            | {"dollars": None if rows[0]["dollars"] is None else sum(row["dollars"] for row in rows)}
        )
        baseline = baseline or means


def _about_run(side: Side, first: Side) -> Iterator[str]:
    name = side.name
    if not side.scores:
        yield f"{name} has no rollouts."
    elif not side.is_finished and not side.is_training:
        yield f"{name} has not finished, and the tasks that end first may be the easier ones."
    if side.version is not None and not name.endswith(f"@{side.version}"):
        yield f"{name}: the held-out scores are those of version {side.version}."
    if side.trained_on:
        tasksets = ", ".join(sorted(side.trained_on))
        yield f"{name} trained on {tasksets}: each task has its latest group, so the scores are of many versions."
    if _scoring_judges(side) != _scoring_judges(first):
        yield f"{name} has other judges than {first.name}, so their rewards may not mean the same."
    if side.is_training and (dollars := describe_dollars(side.spent)):
        yield f"{name}: the whole run spent {dollars}."
    elif "dollars" in side.spent["spent"] and (missing := unpriced(side.spent["spent_on"])):
        yield f"{name} has no price for {', '.join(missing)}."


def _scoring_judges(side: Side) -> list[object]:
    """What each judge that adds to the reward asks, and whom."""
    config, keys = side.index.config, ("id", "weight", "questions", "instructions")
    names = {role: model["name"] for role, model in config.get("models", {}).items()}
    own = [(config.get("model") or {}).get("name")]
    return [
        (*map(judge.get, keys), list(map(names.get, judge.get("models", ()))) or own)
        for judge in config.get("judges", ())
        if judge.get("weight")
    ]


def _about_block(block: Block, rows: Sequence[Row], runs: int) -> Iterator[str]:
    where, first = f"{block.taskset} under {block.harness}", block.entries[0]
    if len(rows) < runs:
        yield f"{where} is only in {', '.join(row['run'] for row in rows)}."
    for entry, row in zip(block.entries, rows, strict=True):
        start, baseline = f"{row['run']}, {where}:", row["baseline"]
        if failing := _newly_failing(block, entry):
            tasks, mean = counted(len(failing), "task"), fmean(_means(block, first, failing).values())
            yield f"{start} {tasks} had only failures, which the means leave out; {baseline} scored {mean:.3f} there."
        if changed := row["changed_tasks"]:
            tasks = counted(changed, "task differs", "tasks differ")
            fate = "paired by id" if block.by_id else "which the means leave out"
            yield f"{start} {tasks} from {baseline}'s, {fate}."
        if missing := row["missing_tasks"]:
            yield f"{start} it lacks {counted(missing, 'task')} that {baseline} has."


def cells(results: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """The headings and the lines of the table."""
    headings = ["taskset", "harness", "run", "tasks", "mean reward (95%)", "change (95%)", "up", "down", "verdict"]
    has_dollars = any(row["dollars"] is not None for row in results)
    lines = [
        [
            "all" if row["taskset"] is None else row["taskset"],
            row["harness"] or "",
            row["run"],
            f"{row['paired_tasks']:,} of {row['tasks']:,}",
            _with_interval(row["mean_reward"], row["interval"], ""),
            _with_interval(row["change"], row["change_interval"], "+"),
            *("-" if row[key] is None else f"{row[key]:,}" for key in ("better", "worse")),
            row["verdict"],
            f"{row['failed']:,} of {row['rollouts']:,}",
            *(["-" if row["dollars"] is None else in_dollars(row["dollars"])] if has_dollars else []),
        ]
        for row in results
    ]
    return [*headings, "failed", *(["dollars"] if has_dollars else [])], lines


def _with_interval(value: float | None, ends: Sequence[float] | None, sign: str) -> str:
    if value is None:
        return "-"
    return f"{value:{sign}z.3f}" + (f" ({ends[0]:{sign}z.3f} to {ends[1]:{sign}z.3f})" if ends else "")
