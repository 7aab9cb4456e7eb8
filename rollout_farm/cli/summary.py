"""The table and the remarks at the end of a run."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rollout_farm.errors import RunError, counted
from rollout_farm.terminal import printable, say

_SHOWN_FAILURES = 5
_MISHAPS = {
    "tool_exception": ("tool exception", "tool exceptions"),
    "crash": ("crash", "crashes"),
    "cut_off": ("cut-off reply", "cut-off replies"),
    "floor": ("floor", "floors"),
    "grader_exception": ("grader exception", "grader exceptions"),
}


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Plain columns that are never cut or wrapped, so they read the same in a job's log."""
    lines = [list(headings), *([" ".join(printable(str(cell)).split()) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_summary(summary: Mapping[str, Any], output: str) -> None:
    results = list(summary["results"])
    if len(results) > 1:
        results.append({**summary, "taskset": "all", "harness": ""})
    ks = list(summary["pass_at_k"])
    ks = list(dict.fromkeys(ks[:1] + ks[-1:]))
    headings = ["taskset", "harness", "planned", "scored", "failed", "mean reward (95%)", *(f"pass@{k}" for k in ks)]
    kinds = [kind for kind, count in summary.get("mishaps", {}).items() if count]
    headings += ["branches", *(_MISHAPS[kind][1] for kind in kinds)]
    table = [[*_row(result, ks), *(result["mishaps"][kind] for kind in kinds)] for result in results]
    if any(map(_set_aside, results)):
        headings.insert(2, "tasks")
        for row, result in zip(table, results, strict=True):
            row.insert(2, _tasks(result))
    print_table(headings, table)
    print_set_aside(summary)
    if any(row["fate"] != "trained" for row in summary.get("spending", ())):
        say("")
        keys = ("taskset", "fate", "rollouts", "output_tokens", "sandbox_seconds", "mean_output_tokens", "mean_reward")
        rows = ([_number(row[key]) for key in keys] for row in summary["spending"])
        print_table([key.removeprefix("sandbox_").replace("_", " ") for key in keys], rows)
        if any(row["fate"] == "truncated" for row in summary["spending"]):
            say("truncated rollouts reached a limit, such as sampling.max_tokens, and are in the steps too")
    say("")
    print_mishaps(summary)
    for remark in _remarks(summary):
        say(remark)
    if steps := summary.get("steps"):
        say(describe_steps(steps))
    print_dollars(summary)
    say(f"the run is in {output}")


def print_dollars(report: Mapping[str, Any]) -> None:
    from rollout_farm.farm.report.dollars import describe_dollars

    if words := describe_dollars(report):
        say(f"spent {words}")


def print_set_aside(summary: Mapping[str, Any]) -> None:
    tasks = summary.get("set_aside", ())
    for task in tasks[:_SHOWN_FAILURES]:
        evidence = " ".join(task["evidence"].split())
        say(f"set aside, and in no mean: {task['taskset']} {task['task_id']!r}: {evidence:.400}")
    if len(tasks) > _SHOWN_FAILURES:
        say("summary.json lists more tasks under set_aside")


def _set_aside(result: Mapping[str, Any]) -> int:
    return int(result.get("refused_tasks", 0) + result.get("broken_tasks", 0))


def _tasks(result: Mapping[str, Any]) -> str:
    """How many the score is about."""
    total, aside = result["tasks"], _set_aside(result)
    return f"all but {aside:,}" if total is None else f"{total - aside:,} of {total:,}"


def print_mishaps(summary: Mapping[str, Any]) -> None:
    """Of each kind: the count, the commonest causes, and the first traceback."""
    from rollout_farm.farm.report.mishaps import indented

    printed = {""}
    for kind, nouns in _MISHAPS.items():
        if not (causes := [cause for cause in summary.get("mishap_causes", ()) if cause["kind"] == kind]):
            continue
        total = sum(results.get("mishaps", {}).get(kind, 0) for results in (summary, *summary.get("held_out", ())))
        say(f"{counted(total, *nouns)}:")
        for cause in sorted(causes, key=lambda cause: -cause["count"])[:_SHOWN_FAILURES]:
            say(f"  {cause['count']:,} in {cause['taskset']}: {' '.join(cause['cause'].split())}")
        # A floor has the traceback of the grader's exception that led to it.
        if (first := next((each for each in causes if each["traceback"]), causes[0]))["traceback"] not in printed:
            printed.add(first["traceback"])
            say(f"  the first, on {first['taskset']} {first['task_id']!r}:\n{indented(first['traceback'])}")


def describe_steps(steps: Sequence[Mapping[str, Any]]) -> str:
    samples, tokens = (counted(sum(step[f"{noun}s"] for step in steps), noun) for noun in ("sample", "token"))
    return f"{counted(len(steps), 'step holds', 'steps hold')} {samples} of {tokens} in all"


def raise_if_stopped(summary: Mapping[str, Any]) -> None:
    if summary["budget_spent"]:
        raise RunError("the [budget] is spent; with a larger one, the same command goes on from here")
    if summary["state"] == "stopped":
        raise RunError("stopped before the end; the same command goes on from here")


def _row(result: Mapping[str, Any], ks: Sequence[str]) -> list[object]:
    mean = _number(result["mean_reward"])
    if interval := result["interval"]:
        mean += f" ({interval[0]:.3f} to {interval[1]:.3f})"
    counts = [result[key] for key in ("taskset", "harness", "planned", "scored", "failed")]
    return [*counts, mean, *(_number(result["pass_at_k"].get(k)) for k in ks), _number(result["branches_per_rollout"])]


def _remarks(summary: Mapping[str, Any]) -> Iterable[str]:
    for task in summary["failed_tasks"][:_SHOWN_FAILURES]:
        yield f"{task['failed']} failed on {task['taskset']} {task['task_id']!r}: {task['error']:.400}"
    if summary["failed"]:
        causes = ", ".join(f"{component} {count}" for component, count in summary["failures"].items())
        yield f"failures by component: {causes}; summary.json lists the tasks"
    if summary["unscored"]:
        yield f"{counted(summary['unscored'], 'rollout is', 'rollouts are')} unscored, as the taskset has no reward"
    if summary["untrainable"]:
        rollouts = counted(summary["untrainable"], "rollout gives", "rollouts give")
        yield f"warning: {rollouts} no samples, as the engine's tokens were defective"
    for result in summary["results"]:
        rewards = result["rewards"].values()
        if (
            result["scored"] > 1
            and result["harness"] not in ("noop", "cheat")
            and not any(rewards)
            and not result["mean_reward"]
        ):
            yield (
                f"warning: the mean reward of {result['taskset']} under {result['harness']} is 0; "
                "if you did not expect that, try `rollout-farm validate`"
            )


def _number(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
