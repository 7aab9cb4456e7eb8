"""The new run of a rescore: its commits, its steps and its summary. Every method blocks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.farm.report.summary import Tally
from rollout_farm.farm.rescore.stock import Stock
from rollout_farm.farm.scheduler.budget import BudgetMeter
from rollout_farm.store.commits import Journal
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_summary, shard_metadata
from rollout_farm.store.samples import write_shard
from rollout_farm.store.scores import read_outcomes, slim
from rollout_farm.store.signals import Signals
from rollout_farm.store.steps import StepPlan, is_shardable, plan_step, step_summary, with_advantages
from rollout_farm.trace.outcome import Outcome, every_agent


class Results:
    def __init__(self, stock: Stock, output: RunFolder, config: Config) -> None:
        self._stock, self._output, self._config, self._journal = stock, output, config, Journal(output)
        self._size = int(stock.run.config["run"]["group_size"])
        self._held_out = {taskset.label for taskset in config.held_out}
        self.owed = dict.fromkeys(stock.groups)
        self.planned, self.finished = sum(map(len, stock.groups.values())), 0
        self.tally = Tally(config.run.pass_reward, self._size)
        self.meter, self.budget_spent = BudgetMeter(config.budget), False
        self._groups: dict[str, list[Outcome]] = {}
        self._copied: set[str] = set()
        self._plans: dict[int, StepPlan] = {}
        self._written: set[int] = set()
        self._old_files = {o.receipt.file for each in stock.groups.values() for o in every_agent(each) if o.receipt}
        for who, size in ((group[0].identity, len(group)) for group in stock.groups.values()):
            if who.taskset not in self._held_out:
                self.tally.plan(who.taskset, who.harness, size)
        # The summary also knows what went on groups that were never committed.
        spent = [list((read_summary(output) or {}).get("spent", {}).values()) or [0, 0]]
        for commit in self._journal.read():
            self._count([outcome for file in commit.scores for outcome in read_outcomes(output, file)])
            self._copied.update(commit.traces)
            self._plans.update((plan.step, plan) for plan in commit.planned)
            self._written.update(commit.steps)
            spent += [commit.note["spent"]] if "spent" in commit.note else []
        self.meter.spent = max(spent)

    def commit(self, file: str, outcomes: Sequence[Outcome]) -> None:
        """`file` holds whole groups."""
        traces = {outcome.receipt.file for outcome in every_agent(outcomes) if outcome.receipt}
        for old in traces & self._old_files - self._copied:
            self._stock.copy(old, self._output)
        note: dict[str, Any] = {"spent": list(self.meter.spent)}
        if stale := {outcome.identity.group_id for outcome in outcomes} & self._stock.stale:
            note["dropped"] = dict.fromkeys(sorted(stale), "stale")
        self._journal.append(scores=(file,), traces=tuple(sorted(traces - self._copied)), note=note)
        self._copied |= traces
        self._count(outcomes)

    def write_steps(self, manifest: Mapping[str, Any]) -> None:
        """The same steps whichever command writes them, as their groups are in the old run's order."""
        shards, metadata = self._config.shards, shard_metadata(manifest)
        signals = Signals.model_validate(manifest["config"].get("signals", {}))
        groups = [self._groups[id] for id in self._stock.groups if self._is_for_training(id)]
        for step, start in enumerate(range(0, len(groups), shards.groups_per_step)):
            if step not in self._plans:
                members = groups[start : start + shards.groups_per_step]
                scored = [with_advantages(group, self._config.advantages.compute) for group in members]
                (self._plans[step],) = self._journal.append(planned=(plan_step(step, scored, shards.ranks),)).planned
            if step not in self._written:
                for rank in range(shards.ranks):
                    write_shard(self._output, self._plans[step], rank, metadata, signals)
                self._journal.append(steps=(step,))
                self._written.add(step)

    def summary(self) -> dict[str, Any]:
        plans = [self._plans[step] for step in sorted(self._written)]
        return self.tally.as_dict() | {
            "spent": dict(zip(("calls", "tokens"), self.meter.spent, strict=True)),
            "budget_spent": self.budget_spent,
            "steps": [step_summary(plan, [self._groups[id] for id in plan.group_ids]) for plan in plans],
        }

    def _is_for_training(self, id: str) -> bool:
        # The rollouts of an open group that have finished are its quickest, and no fair sample of it.
        group = self._groups[id]
        if len(group) < self._size or id in self._stock.stale or group[0].identity.taskset in self._held_out:
            return False
        return is_shardable(group, self._config.shards.min_group_size)

    def _count(self, outcomes: Sequence[Outcome]) -> None:
        groups: defaultdict[str, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            groups[outcome.identity.group_id].append(slim(outcome))
        for id, group in groups.items():
            self._groups[id] = group
            self.owed.pop(id, None)
            self.finished += len(group)
            if group[0].identity.taskset not in self._held_out:
                self.tally.add(group)
