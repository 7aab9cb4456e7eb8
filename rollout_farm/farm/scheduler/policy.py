"""How the commands differ in what they admit, what they drop and when they end. It has no Ray, sockets or clock."""

from collections.abc import Iterable

from msgspec.structs import replace

from rollout_farm.config.config import Config
from rollout_farm.errors import RunError
from rollout_farm.farm.plan import Group, Mode
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.alarm import lacks_image
from rollout_farm.farm.scheduler.steps import ConfigAt, RequestPlanner, ServePlanner, StepPlanner
from rollout_farm.store.events import Drop
from rollout_farm.store.steps import oldest_version
from rollout_farm.trace.outcome import Outcome

_LOOK_AHEAD = 256
_STEPS_OF_DROPS = 20
BYTES_PER_TOKEN = 9
"""About what a shard's columns of ids, logprobs and masks take."""


class RunPolicy:
    """`eval` and `generate`: every group runs once, and the run ends when the last has been dealt with."""

    has_trainer = False
    takes_requests = False

    def __init__(self, config: Config, planner: StepPlanner | None) -> None:
        self.planner = planner
        """None where no steps are written."""
        self._step_size = config.shards.groups_per_step
        self.oldest_held: int | None = None
        """The version of the replica that is furthest behind, once that is known."""

    def sampling_version(self, newest: int) -> int:
        """The oldest version that may sample a group which begins now."""
        return newest if self.oldest_held is None else min(self.oldest_held, newest)

    def held_up_by_lag(self) -> bool:
        """Whether a group could begin if only every replica had the newest weights."""
        return False

    @property
    def wants_steps(self) -> bool:
        return True

    def ended(self, drained: bool) -> bool:
        """Whether no more groups will begin. `drained` says that every group of the task source is whole."""
        return drained

    def to_fetch(self, upcoming: int) -> int:
        """How many groups to take from the task source, when so many wait to begin."""
        return -(-_LOOK_AHEAD // self._step_size) * self._step_size if upcoming < _LOOK_AHEAD else 0

    def holding_for(self) -> str | None:
        """Why no more groups may begin, if that is so."""
        return None

    def idle_for(self) -> str | None:
        """What the task source waits for while it gives no group."""
        return None

    def skips(self, group: Group) -> bool:
        return False

    def resumed(self, group: Group, earlier: Iterable[Outcome]) -> list[Outcome]:
        """What earlier commands did of a group, as it counts now."""
        return list(earlier)

    def observe(self, group: list[Outcome]) -> None:
        """Take a group that has become whole."""

    def accepted(self) -> None:
        """A group has been found fit for a step."""

    def dropped(self, group: list[Outcome], reason: Drop) -> bool:
        """Whether it is closed for good. One that lacks scores stays open, so that the next command can complete it."""
        return reason == "equal_rewards" and all(outcome.status != "failed" for outcome in group)

    def check(self) -> None:
        """Raise RunError if going on is useless."""


class _TrainerPolicy(RunPolicy):
    """`serve`: groups come without end, at the trainer's pace, until the last step if there is one."""

    has_trainer = True

    def __init__(self, config: Config, run_state: RunState, planner: StepPlanner) -> None:
        super().__init__(config, planner)
        self._serve, self._run_state = config.serve, run_state

    @property
    def wants_steps(self) -> bool:
        return self._serve.steps is None or self._run_state.next_step < self._serve.steps

    def ended(self, drained: bool) -> bool:
        return not self.wants_steps

    def holding_for(self) -> str | None:
        run_state = self._run_state
        if run_state.draining or run_state.paused:
            return "the groups under way, as it is draining" if run_state.draining else "`resume`, as it is paused"
        steps = run_state.steps_from(run_state.version)
        unread = sum(step["tokens"] * BYTES_PER_TOKEN + step.get("expert_bytes", 0) for step in steps)
        return self._new_weights if unread > self._serve.max_unread_mb * 2**20 else None

    @property
    def _new_weights(self) -> str:
        return f"the trainer's weights after version {self._run_state.version}"


class RequestPolicy(_TrainerPolicy):
    """The trainer chooses the tasks, and nothing is skipped or dropped. The task source does the pacing."""

    takes_requests = True

    def __init__(self, config: Config, run_state: RunState) -> None:
        super().__init__(config, run_state, RequestPlanner(_config_at(run_state), run_state.next_step))

    def to_fetch(self, upcoming: int) -> int:
        return 0 if upcoming or self.holding_for() else 1

    def idle_for(self) -> str | None:
        run_state = self._run_state
        if (step := run_state.next_step) not in run_state.requests:
            return f"the trainer's request for step {step}"
        return self._new_weights if step > run_state.version + self._serve.steps_ahead else None

    def resumed(self, group: Group, earlier: Iterable[Outcome]) -> list[Outcome]:
        """A rollout runs again if `max_staleness` has been lowered since, and it is now too old for its step."""
        if (bound := self._serve.max_staleness) is None or group.step is None:
            return list(earlier)
        versions = ((outcome, oldest_version([outcome])) for outcome in earlier)
        return [
            outcome if version is None or version + bound >= group.step else replace(outcome, status="failed")
            for outcome, version in versions
        ]


class ServePolicy(_TrainerPolicy):
    """The farm chooses the tasks."""

    planner: ServePlanner

    def __init__(self, config: Config, run_state: RunState) -> None:
        super().__init__(config, run_state, ServePlanner(_config_at(run_state), run_state.next_step))
        self._drops_in_a_row = 0

    def to_fetch(self, upcoming: int) -> int:
        """It looks only a little ahead, so that the curriculum acts on recent rewards."""
        return 0 if upcoming or self.holding_for() else self.planner.size

    def holding_for(self) -> str | None:
        return super().holding_for() or (None if self._has_room() else self._new_weights)

    def held_up_by_lag(self) -> bool:
        return not self._has_room() and self.planner.has_room(self._run_state.version)

    def _has_room(self) -> bool:
        return self.planner.has_room(self.sampling_version(self._run_state.version))

    def skips(self, group: Group) -> bool:
        """So too one that was drawn under settings which have changed since."""
        run_state = self._run_state
        outdated = group.revision and group.revision is not run_state.revisions.at(run_state.next_step)
        return outdated or (group.taskset, group.task.id) in run_state.set_aside

    def observe(self, group: list[Outcome]) -> None:
        for outcome in group:
            if outcome.blame and outcome.blame.on == "task":
                self._run_state.set_aside[outcome.identity.taskset, outcome.identity.task_id] = outcome.blame.evidence

    def accepted(self) -> None:
        self._drops_in_a_row = 0

    def dropped(self, group: list[Outcome], reason: Drop) -> bool:
        self._drops_in_a_row += not lacks_image(group[0])  # The alarm counts those.
        return True

    def check(self) -> None:
        if self._drops_in_a_row >= max(_STEPS_OF_DROPS * self.planner.size, 100):
            raise RunError(
                f"the last {self._drops_in_a_row} groups were all dropped, so there is nothing to train on; "
                "`spending` in summary.json says why"
            )


def _config_at(run_state: RunState) -> ConfigAt:
    return lambda step: run_state.revisions.at(step).config


def policy_for(config: Config, mode: Mode, run_state: RunState) -> RunPolicy:
    policy: RunPolicy
    if mode == "serve":
        policy = (RequestPolicy if config.serve.tasks == "requested" else ServePolicy)(config, run_state)
    else:
        policy = RunPolicy(config, StepPlanner(lambda _: config, run_state.next_step) if mode == "generate" else None)
    if policy.planner:
        policy.planner.baselines.update(run_state.baselines)
    return policy
