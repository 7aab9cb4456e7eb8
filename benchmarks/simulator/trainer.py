"""The trainer, and the way of its weights to the engines. `Rotation` and `Switching` are the farm's own."""

from collections import deque
from dataclasses import dataclass

from benchmarks.simulator import workload
from rollout_farm.engines.switching import Switching
from rollout_farm.farm.scheduler.rotation import Rotation


@dataclass(frozen=True)
class Updates:
    """How weights travel. By default they are at the replicas as soon as they are trained, as in the workload."""

    upload_seconds: float = 0
    """The trainer stands still meanwhile, as in `Feed.publish`."""
    fetch_seconds: float = 0
    """The replica serves meanwhile."""
    pause_seconds: float = workload.UPDATE_SECONDS
    trainer_waits: bool = True
    """Whether it begins its next step only once the farm has taken the version."""
    together: bool = False
    """Every replica pauses for every version at the same time, as with NCCL."""
    keep_cache: bool = False
    """The farm has no such setting, as logprobs would then be those of no one version."""


class Trainer:
    def __init__(self, farm, config, updates):
        self._farm, self._updates, self._run_state = farm, updates, farm.run_state
        self._rotation = Rotation(config, farm.schedule.policy, farm.dispatcher.admission)
        self.held = {str(replica): 0 for replica in range(len(farm.engines))}
        self._trained, self._training = 0, False
        self._offers = deque()
        self._switching, self._version = None, 0
        """The update under way, and what it brings."""

    def turn(self):
        run_state = self._run_state
        waits = self._updates.trainer_waits and run_state.version < self._trained
        if not (self._training or waits) and self._trained < run_state.steps_written:
            self._training = True
            self._farm.after(workload.TRAINING_SECONDS + self._updates.upload_seconds, self._publish)
        if not self._switching and (overdue := self._rotation.overdue(run_state.version, self.held)):
            self._update(run_state.version, overdue)

    def _publish(self):
        self._trained, self._training = self._trained + 1, False
        self._offers.append(self._trained)
        self._answer()

    def _answer(self):
        if self._offers and not self._switching:
            version = self._offers.popleft()
            self._update(version, self.held if self._updates.together else self._rotation.takers(version, self.held))

    def _update(self, version, urls):
        replicas = sorted(map(int, urls))
        self._switching, self._version = Switching(replicas, self._farm.now), version
        self._farm.after(self._updates.fetch_seconds, self._fetched, replicas)

    def _fetched(self, replicas):
        for replica in replicas:
            takes_turn = bool(self._farm.engines[replica].running) and not self._updates.together
            self._switching.fetched(replica, self._farm.now, takes_turn)
        self._load_due()

    def _load_due(self):
        farm, updates = self._farm, self._updates
        for replica in self._switching.due(farm.now):
            farm.pause(replica, updates.pause_seconds, updates.keep_cache)
            self.held[str(replica)] = self._version
            farm.after(updates.pause_seconds, self._switched, replica)

    def _switched(self, replica):
        self._switching.switched(replica, self._farm.now)
        self._load_due()
        if self._switching.finished(self._farm.now):
            self._switching = None
            self._rotation.note(self.held)
            if self._version > self._run_state.version:
                self._run_state.version = self._version
                self._farm.mark()
            self._answer()
