"""How many agents a replica should have, going by its cache and its queue. It has no Ray, sockets or clock inside.

An agent needs its context in the cache between its calls too. Once the contexts no longer fit, each is evicted just
before it is wanted, and the engine does little but read prompts again. So the limit is the lower of two numbers: how
many contexts fit, and a ceiling that rises while the engine keeps up and falls while requests stand in its queue.
"""

import math
from dataclasses import dataclass

from rollout_farm.engines.load import Load

_CACHE_SHARE = 0.9
"""Of the cache, for the agents' contexts. The rest is for their growth."""
_FEWEST, _MOST_AT_FIRST, _MOST = 8, 128, 1024
_FALL_RATE = 3
"""The ceiling falls this many times as fast as it rises, so it settles where there is a queue a quarter of the time."""
_LARGEST_STEP = 0.25
"""In doublings, for one reading."""
_FIRST_LIFETIME = 60
_MOST_GROWTH = 8
"""How many times longer the contexts of a run's first agents are taken to become, at most."""
_SHARED_CALLS = 8
"""With more calls than this for each agent of ours, a replica is taken to have other clients."""


def reading_seconds(replicas: int) -> float:
    """Between two readings of one replica's load."""
    return max(replicas / 64, 1)


@dataclass(slots=True)
class AgentStats:
    """What this run's agents are like, over about the last two generations of them.

    Short agents end first, so their mean would mislead. These figures count the agents that are still running too.
    """

    running: int = 0
    finished: int = 0
    _counted_at: float = 0
    _seconds_lived: float = 0
    _recently_ended: float = 0
    _token_seconds: float = 0
    _agent_seconds: float = 0

    def tokens(self, guess: float) -> float:
        """The cache that one holds on average over its life. While few have ended, it may yet grow to `guess`."""
        seen = self._token_seconds / self._agent_seconds if self._agent_seconds else 0
        share_running = self.running / max(self.running + self.finished, 1)
        return seen + max(min(guess, _MOST_GROWTH * seen) - seen, 0) * share_running**2

    def lifetime(self, now: float) -> float:
        """In seconds. Until some have ended, they may live several times as long as they have."""
        lived = self._seconds_lived + self.running * (now - self._counted_at)
        least = _FIRST_LIFETIME if 8 * self.finished <= self.running else 1e-3
        return max(lived / max(self._recently_ended, self.running / 4, 1), least)

    def observe(self, agents: int, tokens: float, seconds: float) -> None:
        self._token_seconds += tokens * seconds
        self._agent_seconds += agents * seconds

    def started(self, now: float) -> None:
        self._count(1, now)

    def ended(self, now: float, generation: int) -> None:
        self._count(-1, now)
        kept = 1 - 1 / (2 * max(generation, _FEWEST))
        self.finished, self._recently_ended = self.finished + 1, self._recently_ended * kept + 1
        self._seconds_lived *= kept
        self._token_seconds *= kept
        self._agent_seconds *= kept

    def _count(self, change: int, now: float) -> None:
        self._seconds_lived += self.running * (now - self._counted_at)
        self.running, self._counted_at = self.running + change, now


class Capacity:
    def __init__(self, load: Load, context_window: int, stats: AgentStats, now: float) -> None:
        # Nothing is known yet of the agents, so each is taken to fill a quarter of its window.
        self._guess = context_window / 4
        self._ceiling = min(max(load.cache_tokens / self._guess, _FEWEST), _MOST_AT_FIRST)
        self.limit = int(self._ceiling)
        self.excess = 0
        """How many agents too many it has for their contexts to stay in the cache."""
        self._stats, self._read_at, self._tokens = stats, now, 0.0

    def observe(self, load: Load, agents: int, most_agents: int, now: float) -> None:
        """`most_agents` is the most that it has had since the last reading."""
        stats, seconds, self._read_at = self._stats, now - self._read_at, now
        step, calls = min(seconds / stats.lifetime(now), _LARGEST_STEP), load.running + load.waiting
        if agents:
            # The gauge leaves out the agents that wait or are running a tool, whose contexts are about as long.
            needed = load.used_tokens / max(load.running, 1) * max(agents, calls)
            stats.observe(agents, needed, seconds)
            self._tokens += (needed / agents - self._tokens) * min(20 * step, 1)

        enough = load.running + max(load.running / 4, 2)
        if calls > enough:
            self._ceiling = max(min(self._ceiling, self.limit + 1) / 2 ** (_FALL_RATE * step), enough, _FEWEST)
        elif most_agents >= int(self._ceiling):
            self._ceiling *= 2**step
        self._ceiling = min(self._ceiling, _MOST)

        # Young agents are charged what they will grow to.
        fitting = _CACHE_SHARE * load.cache_tokens / max(self._tokens, stats.tokens(self._guess), 1)
        if calls > _SHARED_CALLS * agents > 0:
            # Our few are then charged for the others' contexts, and rounding down would keep them few for good.
            fitting = math.ceil(fitting)
        self.limit = max(int(min(fitting, self._ceiling)), 1)
        # Only one that is between calls can be taken off: a call that has begun stays where it is.
        self.excess = max(min(int(agents - load.cache_tokens / max(self._tokens, 1)), agents - calls), 0)
