"""The run that a rescore or a reshard reads, as it stood after some number of its commits."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import islice

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.task_index import new_tasks, task_key
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import own_settings
from rollout_farm.store.reader import Run
from rollout_farm.store.scores import read_outcomes
from rollout_farm.store.state import History
from rollout_farm.store.steps import is_trainable
from rollout_farm.tasksets.source import iter_tasks
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome, every_agent
from rollout_farm.trace.trace import Trace


def refuse_output_within(run: Run, output: RunFolder) -> None:
    outer, inner = (f"{folder.local.resolve() if folder.local else folder.uri}/" for folder in (run.folder, output))
    if inner.startswith(outer):
        raise ConfigError(f"--output {output.uri} is within the run itself; name a new folder")


class OldRun:
    """Its methods read storage, so call them on a thread."""

    def __init__(self, run: Run, commits: int | None = None) -> None:
        self.run, self.history = run, History(run.folder)
        self.history.refresh(commits)
        members = self.history.groups()
        self.groups = {id: [outcome for outcome, _ in each] for id, each in members.items()}
        """Each rollout's last attempt, without text. The groups of the old steps come first, in their order."""
        self._group_size = int(run.config["run"].get("group_size", 1))
        self._own_sizes = own_settings(run.config, "group_size")
        self.largest_group = max([self._group_size, *self._own_sizes.values()])
        self._stepped = self.history.step_of()
        self._score_files = {outcome.identity.trace_id: file for each in members.values() for outcome, file in each}
        self._read = lru_cache(4)(self._read_file)
        self.without_kept_ids = self._without_kept_ids()
        """The tasksets that an eval on vLLM sampled under top_p or top_k. Training on them would be biased."""

    def is_whole(self, id: str) -> bool:
        """Only a whole group is trained on: the finished part of another is its quickest rollouts, a biased sample."""
        group = self.groups[id]
        return id in self._stepped or len(group) >= self._own_sizes.get(group[0].identity.taskset, self._group_size)

    def _without_kept_ids(self) -> set[str]:
        """One rollout of each taskset shows how it was sampled. Format 1 never had them, and is taken as it is."""
        outcomes = (each for group in self.groups.values() for each in every_agent(group) if is_trainable(each))
        found = set()
        for label, outcome in {each.identity.taskset: each for each in outcomes}.items():
            if outcome.receipt and outcome.receipt.last_reply_cut is not None and (trace := self.run.trace(outcome)):
                truncates = any(call.sampling.truncates for call in trace.calls)
                if truncates and not any(node.tokens and node.tokens.kept_ids for node in trace.nodes):
                    found.add(label)
        return found

    def plan_into(self, run_state: RunState) -> None:
        """Tell the new run's summary how many rollouts to expect, and which tasks never ran."""
        run_state.tally.set_aside.inherit(self.run.summary or {})
        for group in self.groups.values():
            if (who := group[0].identity).taskset not in run_state.held_out_labels:
                run_state.tally.plan(who.taskset, who.harness, len(group))

    def in_full(self, id: str) -> list[Outcome]:
        """A group with its logs and verdicts."""
        trace_ids = (outcome.identity.trace_id for outcome in self.groups[id])
        return [self._read(self._score_files[trace_id])[trace_id] for trace_id in trace_ids]

    def _read_file(self, file: str) -> dict[str, Outcome]:
        return {outcome.identity.trace_id: outcome for outcome in read_outcomes(self.run.folder, file, logs=True)}

    def tasks(self, config: Config) -> dict[tuple[str, str], Task]:
        """The tasks of its rollouts, by taskset and `task_key`. An answer or info may have changed, but no prompt."""
        wanted: defaultdict[str, dict[str, Outcome]] = defaultdict(dict)
        for outcome in (outcome for group in self.groups.values() for outcome in group if outcome.receipt):
            known = wanted[outcome.identity.taskset]
            if (key := task_key(outcome.identity)) not in known or known[key].status == "failed":
                known[key] = outcome
        tasksets = {taskset.label: taskset for taskset in (*config.tasksets, *config.held_out)}
        found = {}
        for label, outcomes in wanted.items():
            if label not in tasksets and not any(outcome.identity.task_digest for outcome in outcomes.values()):
                continue  # What `rollout-farm proxy` recorded came from no task.
            if label not in tasksets:
                raise ConfigError(f"the run has rollouts of the taskset {label!r}; keep it, or give it that `name`")
            identities = [outcome.identity for outcome in outcomes.values()]
            for key, task in new_tasks(self.run.folder, tasksets[label], config.run.seed, identities).items():
                found[label, key] = task
                del outcomes[key]
            reach = 2 * len(outcomes) + 100_000 if tasksets[label].endless else None
            for task in islice(iter_tasks(tasksets[label], config.run.seed), reach if outcomes else 0):
                if task.id in outcomes:
                    self._check_prompt(task, outcomes.pop(task.id))
                    found[label, task.id] = task
                if not outcomes:
                    break
            for id in (outcome.identity.task_id for outcome in outcomes.values()):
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
    """The task of a trace that no taskset made. Its prompt is all that came before the first reply."""
    first = next((call.node for call in trace.calls if call.node is not None and call.kind == "main"), None)
    prompt = tuple(trace.messages[trace.nodes[index].message] for index in trace.path(first)[:-1])
    return Task(id=outcome.identity.task_id, prompt=prompt)
