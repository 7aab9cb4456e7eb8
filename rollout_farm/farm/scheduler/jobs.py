"""The three kinds of work that a worker can be given. Each has an `id`, and the `identity` of a rollout of its task."""

from dataclasses import dataclass

from rollout_farm.farm.origin import Origin
from rollout_farm.farm.plan import Group, Regrade
from rollout_farm.rollout.review import GroupReview
from rollout_farm.trace.outcome import Identity


@dataclass(frozen=True, slots=True)
class AttemptJob:
    """One attempt at one rollout."""

    identity: Identity
    group: Group
    seed: int
    attempts_left: int
    origin: Origin | None = None

    @property
    def id(self) -> str:
        return self.identity.attempt_id

    @property
    def work(self) -> Identity:
        return self.identity


@dataclass(frozen=True, slots=True)
class ReviewJob:
    """Runs the controls for a group's held rollouts, and ranks them."""

    id: str
    group: Group
    seed: int
    work: GroupReview

    @property
    def identity(self) -> Identity:
        return self.work.held[0].identity


@dataclass(frozen=True, slots=True)
class RegradeJob:
    """Gives a stored group new scores."""

    id: str
    group: Group
    seed: int
    work: Regrade

    @property
    def identity(self) -> Identity:
        return self.group.stored[0].identity


Job = AttemptJob | ReviewJob | RegradeJob
