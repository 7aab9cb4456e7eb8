"""Which replicas take a new version of the weights. It has no Ray, sockets or clock inside.

New weights empty a replica's cache, so it must read the context of each of its agents again. Where agents live through
several steps, doing that at every step would take a third of the engines' time. The replicas then take turns.
"""

import math
from collections.abc import Mapping

from rollout_farm.config.config import Config
from rollout_farm.farm.scheduler.policy import RunPolicy
from rollout_farm.farm.scheduler.slots import Admission


class Rotation:
    """`held` is the version that each serving replica holds, by its URL."""

    def __init__(self, config: Config, policy: RunPolicy, admission: Admission) -> None:
        self._policy, self._admission = policy, admission
        self._step_size = config.shards.groups_per_step * config.largest_group
        serve = config.serve
        limits = (serve.steps_ahead, math.inf if serve.replica_lag is None else serve.replica_lag)
        self._most_lag = 0 if policy.takes_requests else min(limits)

    def takers(self, version: int, held: Mapping[str, int]) -> list[str]:
        """The replicas that take a new version: one at least, and any that would otherwise be too far behind.

        Those furthest behind go first, while they have no more agents together than a step has rollouts. So the context
        of a rollout is read again about once.
        """
        takers: list[str] = []
        allowed = self._step_size
        for url in sorted(held, key=lambda url: (held[url], self._admission.agents_on(url))):
            agents = self._admission.agents_on(url)
            if not takers or agents <= max(allowed, 0) or version - held[url] > self._most_lag:
                takers.append(url)
                allowed -= agents
        return takers

    def overdue(self, version: int, held: Mapping[str, int]) -> list[str]:
        """The replicas that should take the present version after all: idle ones, and any that holds groups up."""
        self.note(held)
        behind = [url for url, each in held.items() if each < version]
        blocking = self._policy.oldest_held if behind and self._policy.held_up_by_lag() else None
        return [url for url in behind if held[url] == blocking or not self._admission.agents_on(url)]

    def note(self, held: Mapping[str, int]) -> None:
        """Call it after every update. Staleness is counted from the replica that is furthest behind."""
        self._policy.oldest_held = min(held.values(), default=None)
