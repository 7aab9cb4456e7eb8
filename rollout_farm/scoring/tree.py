"""Shares out the advantages of a tree's endings among its segments.

A segment runs from one fork to the next, or to an ending. An ending's value is its advantage, and a fork's is the mean
of the values of the segments that leave it. A segment gets the value at its end minus that at its start.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean

from rollout_farm.trace.outcome import Outcome


@dataclass(slots=True)
class Segments:
    """The advantage of each turn that one rollout sampled itself."""

    shared: dict[int, float] = field(default_factory=dict)
    """The turns that other rollouts go on from."""
    own: dict[int, float] = field(default_factory=dict)


def segments_of(members: Sequence[Outcome], advantages: Sequence[float]) -> list[Segments] | None:
    """None if no member branches off another. One whose parent is not among them counts as a root."""
    places = {member.identity.trace_id: at for at, member in enumerate(members)}
    forks: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
    roots = []
    for at, who in enumerate(member.identity for member in members):
        if who.parent in places and who.parent_turn is not None:
            forks[places[who.parent]].setdefault(who.parent_turn, []).append(at)
        else:
            roots.append(at)
    if not forks:
        return None

    values: dict[int, list[float]] = {}
    """By member: the value at each of its forks, and at its ending. A branch begins later than its parent."""
    for at in sorted(range(len(members)), key=lambda at: -(members[at].identity.parent_turn or 0)):
        values[at] = [advantages[at]]
        for turn in sorted(forks[at], reverse=True):
            values[at].insert(0, mean([values[at][0], *(values[branch][0] for branch in forks[at][turn])]))

    # The roots are compared with each other, and keep what the estimator gave the group as a whole.
    starts = dict.fromkeys(roots, mean(values[at][0] for at in roots) - mean(advantages))
    for at in range(len(members)):
        for turn, value in zip(sorted(forks[at]), values[at], strict=False):
            starts |= dict.fromkeys(forks[at][turn], value)
    found = []
    for at, member in enumerate(members):
        segments, begun, before = Segments(), member.identity.parent_turn or 0, starts[at]
        last = member.receipt.num_turns if member.receipt else 0
        for end, value in zip([*sorted(forks[at]), last], values[at], strict=True):
            turns = segments.shared if end in forks[at] else segments.own
            turns |= dict.fromkeys(range(begun + 1, end + 1), value - before)
            begun, before = end, value
        found.append(segments)
    return found
