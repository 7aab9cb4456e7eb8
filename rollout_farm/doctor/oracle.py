"""Runs one task of each taskset under `oracle`, which shows that a right answer earns its reward on this cluster."""

from collections.abc import Mapping, Sequence

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.config.taskset_run import without_own
from rollout_farm.doctor.findings import Findings
from rollout_farm.doctor.rehearsal import Rehearsal, small_source
from rollout_farm.errors import counted
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome

_FIX = "mend the tasks or their reward, with the logs that `rollout-farm view` shows of the rehearsal's run oracle-0"


async def check_oracle(
    source: Source,
    config: Config,
    tasks: Mapping[str, Sequence[Task]],
    output: str,
    findings: Findings,
    reporter: Reporter,
) -> dict[str, Task]:
    """Gives a task of each taskset that is worth a sampled rollout.

    A run sets a broken task aside, so where the first task fails, the next ones get their turn.
    """
    usable: dict[str, Task] = {}
    untried: dict[str, list[Task]] = {}
    failures: dict[str, list[Outcome]] = {label: [] for label in tasks}
    for label, own in tasks.items():
        taskset = config.taskset(label)
        solvable = [task for task in own if taskset.has_solution(task) or task.answer is not None]
        if solvable and not taskset.drives_model:
            untried[label] = solvable
        else:
            usable[label] = own[0]
            findings.skip("oracle", f"the first tasks of {label} have no solution for it to run")

    while turn := {label: own.pop(0) for label, own in untried.items() if own}:
        small = small_source(source, config, list(turn), f"{output}/oracle-{max(map(len, failures.values()))}")
        values = {key: value for key, value in small.values.items() if key not in ("signals", "program", "judges")}
        values |= {"tasksets": without_own(values["tasksets"], ("harnesses",)), "harnesses": [{"id": "oracle"}]}
        values["run"] |= {"group_size": 1}
        rehearsal = Rehearsal(Source(values, source.folder), "eval", turn, reporter)
        async with rehearsal.running():
            outcomes = await rehearsal.rollouts()
        for outcome in outcomes:
            task, earlier = turn[label := outcome.identity.taskset], failures[label]
            if outcome.reward is not None and outcome.reward >= config.run.pass_reward:
                findings.ok("oracle", f"the solution of {task.id!r} of {label} scores {outcome.reward:g}")
                for failed in earlier:
                    findings.warn("oracle", f"{_describe(failed)}; `rollout-farm validate` lists such tasks")
            elif outcome.status != "failed" and not config.taskset(label).has_solution(task):
                why = "its reward may want more than the bare answer, which is all that the task has"
                findings.skip("oracle", f"{_describe(outcome)}, but {why}")
            else:
                earlier.append(outcome)
                continue
            usable[label] = task
            del untried[label]

    for label in untried:
        tried = counted(len(failures[label]), "task")
        findings.problem("oracle", f"{_describe(failures[label][0])} (of {tried} tried, none passed)", _FIX)
    return usable


def _describe(outcome: Outcome) -> str:
    how = f"fails: {outcome.error}" if outcome.error else f"scores {outcome.reward}"
    return f"the solution of {outcome.identity.task_id!r} of {outcome.identity.taskset} {how}"
