"""The groups of a fork: one for each turn that is measured. A search chooses each from the rewards of the last."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.farm.forks.recorded import Recorded
from rollout_farm.farm.forks.search import Search, TurnValue
from rollout_farm.farm.plan import Group, group_id
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.policy import RunPolicy
from rollout_farm.store.reader import open_run
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome


class ForkPlan(RunPolicy):
    """The `OwnPlan` of launch.py: the task source, and the policy through which it hears of whole groups."""

    def __init__(self, config: Config, rollouts: Sequence[Recorded], turns: Sequence[int] | None) -> None:
        """Without `turns`, it searches."""
        super().__init__(config, None)
        self.rollouts, self._turns, self._run = rollouts, turns, config.run
        self.searches = turns is None
        self.values: defaultdict[str, dict[int, TurnValue]] = defaultdict(dict)
        """By the id of the forked trace, and by turn."""
        self._begun: set[tuple[str, int]] = set()

    @property
    def tasks(self) -> dict[str, list[Task]]:
        found: defaultdict[str, dict[str, Task]] = defaultdict(dict)
        for each in self.rollouts:
            found[each.outcome.identity.taskset][each.task.id] = each.task
        return {label: list(tasks.values()) for label, tasks in found.items()}

    @property
    def manifest(self) -> dict[str, Any]:
        return {"source": self.rollouts[0].end.run, "forked": [each.end.trace_id for each in self.rollouts]}

    @property
    def policy(self) -> RunPolicy:
        return self

    async def begin(self, run_state: RunState) -> "ForkSource":
        self._run_state, groups = run_state, defaultdict[str, list[Outcome]](list)
        for outcome in await asyncio.to_thread(lambda: list(open_run(self._run.output).outcomes())):
            if outcome.lead and outcome.identity.group_id in run_state.closed_earlier:
                groups[outcome.identity.group_id].append(outcome)
        for group in groups.values():
            run_state.tally.plan(group[0].identity.taskset, group[0].identity.harness, len(group))
            self.observe(group)
        return ForkSource(self)

    def observe(self, group: list[Outcome]) -> None:
        parent, turn = group[0].identity.parent, group[0].identity.parent_turn
        assert parent is not None and turn is not None
        self.values[parent][turn] = TurnValue.of(turn, group, self._run.pass_reward)

    def search(self, rollout: Recorded) -> Search:
        return Search.after(self.values[rollout.end.trace_id], rollout.end.turn)

    def unmeasured(self) -> list[tuple[Recorded, int]]:
        """The turns that are known to be wanted."""
        return [
            (each, turn)
            for each in self.rollouts
            for turn in ([self.search(each).next_turn] if self._turns is None else dict.fromkeys(self._turns))
            if turn is not None and turn not in self.values[each.end.trace_id]
        ]

    def new_groups(self) -> list[Group]:
        groups, size = [], self._run.group_size
        for rollout, turn in self.unmeasured():
            who = rollout.outcome.identity
            if (who.trace_id, turn) not in self._begun:
                self._begun.add((who.trace_id, turn))
                self._run_state.tally.plan(who.taskset, who.harness, size)
                # Seeds follow from the id, and an ending must not get those of a rollout of the forked run.
                id, origin = group_id(who.taskset, who.harness, who.trace_id, turn), replace(rollout.end, turn=turn)
                groups.append(Group(id, who.taskset, who.harness, rollout.task, who.task_digest, size, origin=origin))
        return groups


class ForkSource:
    def __init__(self, plan: ForkPlan) -> None:
        self._plan = plan

    @property
    def ended(self) -> bool:
        return not self._plan.unmeasured()

    async def take(self, count: int) -> list[Group]:
        return self._plan.new_groups()
