"""Measures where failing traces were lost, by forking them all in one run."""

from collections.abc import Sequence
from typing import Any

from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError
from rollout_farm.farm.forks.fork import prepare_fork, why_no_search
from rollout_farm.farm.forks.recorded import source_of
from rollout_farm.forge.output import StepOutput
from rollout_farm.forge.runner import Runner
from rollout_farm.store.manifest import label_of
from rollout_farm.store.reader import open_run


async def lost_turns(
    runner: Runner, output: StepOutput, path: str, items: Sequence[dict[str, Any]], count: int
) -> dict[str, int | None]:
    """By trace. It writes the values of the turns that it tried to forks.jsonl."""
    run, ids = open_run(path), {item["id"] for item in items}
    mark = run.config["run"].get("pass_reward", 1.0)
    outcomes = [
        each
        for each in run.outcomes()
        if each.identity.trace_id in ids and each.identity.task_digest and not why_no_search(each, mark)
    ]
    try:
        if not outcomes:
            raise ConfigError(f"no failing trace of {path} has a task and a reward")
        outcomes.sort(key=lambda each: each.identity.trace_id)
        source = _with_keys(source_of(run, outcomes, runner.source.folder), runner)
        fork = prepare_fork(run, outcomes, source, None, count, str(runner.next_folder("fork")))
    except ConfigError as error:
        raise ConfigError(f"forge.mine.endings: {error}") from error
    for warning in fork.warnings:
        runner.say(warning)
    await runner.fork(fork)
    reports = [fork.report(each) for each in fork.plan.rollouts]
    output.write_rows("forks.jsonl", reports)
    return {report["trace_id"]: report["lost_at"] for report in reports}


def _with_keys(stored: Source, runner: Runner) -> Source:
    """The forge's own section for the same model or taskset goes first: it has today's address, and unmasked keys."""
    given, values, config = runner.source.values, dict(stored.values), runner.config(tasksets=None, judges=None)
    if config.model and config.resolved(stored.folder)["model"]["name"] == values.get("model", {}).get("name"):
        values["model"] = given["model"]
    own = {label_of(section): section for section in given.get("tasksets") or ()}
    values["tasksets"] = [own.get(label_of(section), section) for section in values["tasksets"]]
    return Source(values, stored.folder)
