"""A run's review queue, and how well each judge agrees with the labels that people gave.

review = Review(open_run("runs/first"))
for queued in review.queue: ...
review.label(trace_id, "hack", "It read the answer from the cache.")
review.agreement()
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollout_farm.errors import ConfigError
from rollout_farm.judges.review_index import HALF, QueuedTrace, ReviewIndex, is_ranking
from rollout_farm.store.labels import Grade, Label, Labels, add_label, login_name
from rollout_farm.store.reader import Run
from rollout_farm.trace.outcome import Outcome


@dataclass(frozen=True, slots=True)
class Agreement:
    """How well a judge, a panel member ("JUDGE/by/MODEL") or the taskset's rewards ("(taskset)") match the labels."""

    judge: str
    compared: int
    """How many labelled traces. For a ranking, how many pairs from one group, of which just one is labelled good."""
    agreed: float
    """The share of those on which it agreed with the labels."""
    kappa: float | None
    """Cohen's: 0 for what chance would give. None for a ranking, and where everybody always said the same."""
    false_passes: int
    """How many it passed, or ranked first in a pair, though the label is "bad" or "hack"."""


class Review:
    """Reads the scores once, and no trace. Make another to see what a live run has added."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._labels = Labels(run.folder).refresh()
        self._index = ReviewIndex(run.config)
        self._index.add(run.outcomes("all"))

    @property
    def labels(self) -> dict[str, Label]:
        """The label that stands, by trace."""
        return self._labels.standing

    @property
    def queue(self) -> list[QueuedTrace]:
        return self._index.queue(self.labels)

    def find(self, trace_id: str) -> Outcome:
        """The outcome whose trace id starts with `trace_id`, with the judges' reasons."""
        whole = self._whole_id(trace_id)
        return next(outcome for outcome in self.run.outcomes("all") if outcome.identity.trace_id == whole)

    def label(self, trace_id: str, grade: Grade, note: str | None = None) -> Label:
        """Under this user's login name. Without `note`, their earlier one is kept."""
        whole, person = self._whole_id(trace_id), login_name()
        if note is None:
            note = earlier.note if (earlier := self._labels.refresh().own(whole, person)) else ""
        add_label(self.run.folder, label := Label(whole, grade, note, by=person))
        self._labels.refresh()
        return label

    def agreement(self) -> list[Agreement]:
        return agreement(self._index, self.labels)

    def _whole_id(self, start: str) -> str:
        known = self._index.outcomes
        found = [start] if start in known else [id for id in known if start and id.startswith(start)]
        if len(found) != 1:
            raise ConfigError(f"{len(found) or 'no'} traces of {self.run.folder.uri} have an id that starts {start!r}")
        return found[0]


def agreement(index: ReviewIndex, labels: Mapping[str, Label]) -> list[Agreement]:
    """A judge passes a trace to which it gives at least 0.5."""
    absolute: defaultdict[str, list[tuple[bool, bool]]] = defaultdict(list)
    ranked: defaultdict[str, defaultdict[str, list[tuple[float, bool]]]] = defaultdict(lambda: defaultdict(list))
    for label in labels.values():
        if (outcome := index.outcomes.get(label.trace_id)) is None:
            continue
        good = label.grade == "good"
        if (own := index.own_reward(outcome)) is not None:
            absolute["(taskset)"].append((own >= index.pass_reward, good))
        for judge in index.weights.keys() & outcome.rewards.keys():
            members = {name: value for name, value in outcome.metrics.items() if name.startswith(f"{judge}/by/")}
            for name, value in ({judge: outcome.rewards[judge]} | members).items():
                if is_ranking(outcome, judge):
                    ranked[name][outcome.identity.group_id].append((value, good))
                else:
                    absolute[name].append((value >= HALF, good))
    rows = [_of_passes(name, pairs) for name, pairs in absolute.items()]
    rows += [row for name, groups in ranked.items() if (row := _of_ranks(name, list(groups.values())))]
    return sorted(rows, key=lambda row: row.judge)


def _of_passes(judge: str, pairs: Sequence[tuple[bool, bool]]) -> Agreement:
    agreed = sum(passed == good for passed, good in pairs) / len(pairs)
    passing, good = (sum(column) / len(pairs) for column in zip(*pairs, strict=True))
    chance = passing * good + (1 - passing) * (1 - good)
    kappa = (agreed - chance) / (1 - chance) if chance < 1 else None
    return Agreement(judge, len(pairs), agreed, kappa, pairs.count((True, False)))


def _of_ranks(judge: str, groups: Sequence[Sequence[tuple[float, bool]]]) -> Agreement | None:
    leads = [a - b for group in groups for a, good in group if good for b, also_good in group if not also_good]
    if not leads:
        return None
    agreed = sum((lead > 0) + (lead == 0) / 2 for lead in leads) / len(leads)
    return Agreement(judge, len(leads), agreed, None, sum(lead < 0 for lead in leads))
