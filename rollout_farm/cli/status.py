"""`status`: how a run is going, from its files alone."""

import time
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from rollout_farm.cli.arguments import RunPath
from rollout_farm.cli.summary import print_dollars, print_mishaps, print_set_aside, print_summary, print_table
from rollout_farm.errors import counted
from rollout_farm.terminal import say

_STAGES = {
    "setup": "setting up",
    "waiting": "waiting for a slot",
    "agent": "with the agent",
    "grading": "being graded",
    "review": "in review",
}


def status(run: RunPath, json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False) -> None:
    """Say what is queued, running, failing and awaited."""
    from rollout_farm.store.folder import RunFolder
    from rollout_farm.store.format import encode_record
    from rollout_farm.store.status import read_status

    folder = RunFolder(run)
    found = read_status(folder)
    if json:
        print(encode_record(found).decode(), end="")
    else:
        print_status(found, folder.uri)


def print_status(found: Mapping[str, Any], uri: str) -> None:
    state, progress, summary = found["state"], found["progress"], found["summary"]
    say(_headline(found))
    live = progress and state in ("running", "dead")
    for line in _progress(progress, state == "running") if live else ():
        say(line)
    if live:
        print_dollars(found)
    if failed := found["failed_attempts"]:
        say(f"failed attempts, retried or not: {', '.join(f'{part} {count}' for part, count in failed.items())}")
    if live and found["latest_failures"]:
        keys = ("taskset", "task_id", "attempt", "component", "error")
        rows = ([failure[key] for key in keys] for failure in found["latest_failures"])
        print_table(("taskset", "task", "attempt", "component", "latest errors"), rows)
    if live and summary:
        print_set_aside(summary)
        print_mishaps(summary)
    for news in found["news"] if live else ():
        say(f"said: {' '.join(news.split())}")
    if not live and summary and "results" in summary:
        print_summary(summary, uri)


def _headline(found: Mapping[str, Any]) -> str:
    command, host = f"`{found['command']}`", found["host"] or "an unknown host"
    age = "" if found["time"] is None else f", as of {_span(time.time() - found['time'])} ago"
    match found["state"]:
        case "running":
            return f"running: {command} on {host}{age}"
        case "dead":
            return f"dead: the driver of {command} on {host} has fallen silent{age}; the same command resumes it"
        case "failed":
            return f"failed: {command}{age}" + (f": {found['error']}" if found["error"] else "")
        case "stopped":
            cause = " by its [budget]" if (found["summary"] or {}).get("budget_spent") else ""
            return f"stopped{cause}: {command}{age}"
    return f"{found['state']}: {command}{age}"


def _progress(progress: Mapping[str, Any], running: bool) -> Iterator[str]:
    planned, stages = progress["planned"], progress["stages"]
    finished = progress["finished"]
    done = counted(finished if planned is None else planned, "rollout has", "rollouts have")
    done = f"{done} ended" if planned is None else f"{finished:,} of {done} ended"
    reward = "" if progress["mean_reward"] is None else f", mean reward {progress['mean_reward']:.3f}"
    yield f"{done}: {progress['failed']} failed{reward}"
    if progress["steps"] or progress["version"]:
        steps = counted(progress["steps"], "step is", "steps are")
        yield f"{steps} written; the weights are version {progress['version']}"
    if not running:
        return
    where = ", ".join(f"{stages[stage]} {words}" for stage, words in _STAGES.items() if stages.get(stage))
    actors = f"{counted(progress['workers'], 'worker')} and {counted(progress['proxies'], 'proxy', 'proxies')}"
    yield f"{progress['running']} running{f' ({where})' if where else ''}, on {actors}"
    rest = "" if planned is None else f", {max(planned - finished - sum(stages.values()), 0)} not begun"
    yield f"{stages.get('queued', 0)} queued, {stages.get('storing', 0)} being stored{rest}"
    if progress["waiting_for"]:
        yield f"waiting for {progress['waiting_for']}"


def _span(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
