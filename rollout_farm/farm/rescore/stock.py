"""The rollouts of the run that is scored again, by group, as they stood after some number of its commits."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError
from rollout_farm.store.arrow_file import copy_file
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.reader import Run
from rollout_farm.store.scores import read_outcomes
from rollout_farm.tasksets.source import iter_tasks
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome
from rollout_farm.trace.trace import Trace


class Stock:
    """Every method blocks."""

    def __init__(self, run: Run, commits: int | None) -> None:
        self.run = run
        self.commits = 0
        self.stale: set[str] = set()
        """The groups that `serve` dropped for their age."""
        last: defaultdict[str, dict[str, tuple[Outcome, str]]] = defaultdict(dict)
        stepped: list[str] = []
        for commit in islice(Journal(run.folder).read(), commits):
            self.commits += 1
            for file in commit.scores:
                for outcome in read_outcomes(run.folder, file):
                    last[outcome.identity.group_id][outcome.identity.rollout_id] = outcome, file
            stepped += (id for plan in commit.planned for id in plan.group_ids)
            self.stale.update(id for id, fate in commit.note.get("dropped", {}).items() if fate == "stale")
        members = {id: [last[id][rollout] for rollout in sorted(last[id])] for id in dict.fromkeys((*stepped, *last))}
        self.groups = {id: [outcome for outcome, _ in each] for id, each in members.items() if each}
        """Each rollout's last attempt, without text. The groups of the old steps come first, in their order."""
        self._files = {outcome.identity.trace_id: file for each in members.values() for outcome, file in each}
        self._read = lru_cache(4)(self._read_file)

    def whole(self, id: str) -> list[Outcome]:
        """A group with its logs and verdicts."""
        return [self._read(self._files[each.identity.trace_id])[each.identity.trace_id] for each in self.groups[id]]

    def _read_file(self, file: str) -> dict[str, Outcome]:
        return {outcome.identity.trace_id: outcome for outcome in read_outcomes(self.run.folder, file, logs=True)}

    def copy(self, file: str, output: RunFolder) -> None:
        copy_file(self.run.folder, output, file)

    def tasks(self, config: Config) -> dict[tuple[str, str], Task]:
        """By taskset and id. A task's answer and info may have changed, but not what the agent was asked."""
        wanted: defaultdict[str, dict[str, Outcome]] = defaultdict(dict)
        for outcome in (outcome for group in self.groups.values() for outcome in group if outcome.receipt):
            known = wanted[outcome.identity.taskset]
            if outcome.identity.task_id not in known or known[outcome.identity.task_id].status == "failed":
                known[outcome.identity.task_id] = outcome
        tasksets = {taskset.label: taskset for taskset in (*config.tasksets, *config.held_out)}
        found = {}
        for label, outcomes in wanted.items():
            if label not in tasksets and not any(outcome.identity.task_digest for outcome in outcomes.values()):
                continue  # What `rollout-farm proxy` recorded came from no task.
            if label not in tasksets:
                raise ConfigError(f"the run has rollouts of the taskset {label!r}; keep it, or give it that `name`")
            reach = 2 * len(outcomes) + 100_000 if tasksets[label].endless else None
            for task in islice(iter_tasks(tasksets[label], config.run.seed), reach):
                if task.id in outcomes:
                    self._check_prompt(task, outcomes.pop(task.id))
                    found[label, task.id] = task
                if not outcomes:
                    break
            for id in outcomes:
                raise ConfigError(f"the run has rollouts of the task {id!r}, which the taskset {label!r} now lacks")
        return found

    def _check_prompt(self, task: Task, outcome: Outcome) -> None:
        if task.digest() == outcome.identity.task_digest or outcome.status == "failed":
            return
        trace = self.run.trace(outcome, tokens=False)
        asked: Sequence[str] = [task.prompt] if isinstance(task.prompt, str) else [each.text for each in task.prompt]
        if trace and not all(any(text.strip() in message.text for message in trace.messages) for text in asked):
            label = outcome.identity.taskset
            raise ConfigError(f"the task {task.id!r} of {label!r} now has a prompt that its rollouts never saw")


def task_of(outcome: Outcome, trace: Trace) -> Task:
    """For a trace that no taskset made: all that came before the first reply."""
    first = next((call.node for call in trace.calls if call.node is not None and call.kind == "main"), None)
    prompt = tuple(trace.messages[trace.nodes[index].message] for index in trace.path(first)[:-1])
    return Task(id=outcome.identity.task_id, prompt=prompt)
