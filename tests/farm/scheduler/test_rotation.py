"""Busy replicas take new weights in turn, and no promise about staleness is broken by that."""

import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from rollout_farm.farm.scheduler.rotation import Rotation
from tests.farm.scheduler.test_scheduler import Simulation

STEP = 16
"""The rollouts of a step in `Simulation`."""


def rotation_of(simulation, agents):
    return Rotation(simulation.config, simulation.schedule.policy, SimpleNamespace(agents_on=agents.get))


def takers(agents, versions=6, **serve):
    rotation = rotation_of(Simulation("serve", serve=serve), dict(zip("abc", agents, strict=True)))
    held, found = dict.fromkeys("abc", 0), []
    for version in range(1, versions + 1):
        found.append("".join(sorted(rotation.takers(version, held))))
        held |= dict.fromkeys(found[-1], version)
    return " ".join(found)


@pytest.mark.parametrize(
    ("agents", "serve", "expected"),
    [
        ([5, 5, 6], {}, "abc abc abc abc abc abc"),
        ([9 * STEP] * 3, {}, "a b c a b c"),
        ([STEP, STEP, 0], {}, "ac bc ac bc ac bc"),
        ([STEP] * 3, {"replica_lag": 1}, "a bc a bc a bc"),
        ([STEP] * 3, {"max_staleness": 1, "replica_lag": 5}, "a bc a bc a bc"),
        ([STEP] * 3, {"replica_lag": 0}, "abc abc abc abc abc abc"),
        ([STEP] * 3, {"max_staleness": 0}, "abc abc abc abc abc abc"),
        ([STEP] * 3, {"tasks": "requested"}, "abc abc abc abc abc abc"),
    ],
)
def test_a_version_interrupts_about_a_step_of_agents(agents, serve, expected):
    assert takers(agents, **serve) == expected


def test_a_replica_that_has_become_idle_catches_up():
    rotation = rotation_of(Simulation("serve"), {"a": 0, "b": 1, "c": 0})
    assert rotation.overdue(2, {"a": 1, "b": 0, "c": 2}) == ["a"]


class Lagging(Simulation):
    """Four replicas are always busy, and the one that is furthest behind samples every rollout."""

    def __init__(self, publish_every, **serve):
        chance = random.Random(0)
        lengths = {}
        seconds = lambda job: lengths.setdefault(job.group.id, chance.choice([1, 1, 2, 15]))  # noqa: E731
        super().__init__("serve", seconds=seconds, train=1e9, serve={"steps": 40} | serve)
        self.held, self.publish_every, self.most_lag = dict.fromkeys("abcd", 0), publish_every, 0
        self.rotation = rotation_of(self, dict.fromkeys("abcd", STEP))

    def tick(self):
        super().tick()
        run_state = self.run_state
        if run_state.steps_written >= (version := run_state.version + self.publish_every(run_state.version)):
            self.held |= dict.fromkeys(self.rotation.takers(version, self.held), version)
            run_state.version = version
        else:
            self.held |= dict.fromkeys(self.rotation.overdue(run_state.version, self.held), run_state.version)
        self.rotation.note(self.held)
        self.most_lag = max(self.most_lag, run_state.version - min(self.held.values()))

    def ended(self, job, outcome):
        return replace(outcome, receipt=replace(outcome.receipt, policy_start=min(self.held.values())))


@pytest.mark.parametrize("bound", [1, 3, 8])
@pytest.mark.parametrize("irregular", [False, True])
def test_the_bound_holds_and_no_group_is_dropped_or_left_waiting(bound, irregular):
    """A trainer may read all the steps that its last weights allow before it publishes again."""
    simulation = Lagging(lambda version: bound + 1 if irregular and version % 3 == 2 else 1, max_staleness=bound)
    trained = simulation.run(until=1000).trained()
    assert len(simulation.plans) == 40 and simulation.most_lag
    assert max(step - outcome.receipt.policy_start for step, outcome, _ in trained) <= bound
    assert len(trained) == len(simulation.started)
