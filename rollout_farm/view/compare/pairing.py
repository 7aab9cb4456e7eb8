"""Sets like beside like: one taskset under one harness, on the tasks that every run has scored."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollout_farm.view.compare.sides import Scores, Side


class Entry(NamedTuple):
    side: Side
    harness: str
    scores: Scores


@dataclass(slots=True)
class Block:
    """The runs that have one taskset under one harness. The first is the baseline."""

    taskset: str
    entries: list[Entry]
    by_id: bool
    """Whether tasks of one id are paired though their content differs."""

    @property
    def harness(self) -> str:
        return " / ".join(dict.fromkeys(entry.harness for entry in self.entries))

    def changed(self, entry: Entry) -> set[str]:
        """The tasks whose content is not as in the baseline."""
        first = self.entries[0].scores
        return {id for id, score in entry.scores.items() if id in first and first[id].digest != score.digest}

    def shared(self, entry: Entry) -> set[str]:
        """The tasks that both it and the baseline have scored."""
        both = scored(entry) & scored(self.entries[0])
        return both if self.by_id else both - self.changed(entry)

    def paired(self) -> list[set[str]]:
        """For each entry, the tasks of its mean. One that shares none with the baseline takes none from the others."""
        shared = [self.shared(entry) for entry in self.entries]
        common = shared[0].intersection(*filter(None, shared))
        return [common if own else own for own in shared]


def scored(entry: Entry) -> set[str]:
    return {id for id, score in entry.scores.items() if score.rewards}


def blocks_of(sides: Sequence[Side], by_id: bool) -> Iterator[Block]:
    for taskset in sorted({taskset for side in sides for taskset in side.scores}):
        own = [side for side in sides if taskset in side.scores]
        # Where no run has a second harness, the harness may be the very thing that is being compared.
        one_each = all(len(side.scores[taskset]) == 1 for side in own)
        entries: defaultdict[str, list[Entry]] = defaultdict(list)
        for side in own:
            for harness, scores in side.scores[taskset].items():
                entries["" if one_each else harness].append(Entry(side, harness, scores))
        for _, each in sorted(entries.items()):
            baseline = next((entry for entry in each if scored(entry)), each[0])
            yield Block(taskset, sorted(each, key=lambda entry: entry is not baseline), by_id)
