"""Stops a run in which nearly everything fails, or one bug in the user's code strikes nearly every rollout.

A bug is *suspected* as soon as all that has been seen looks like one, and the groups that it struck wait outside the
steps. It is *likely* once enough has been seen. Broken rollouts end sooner than sound ones, so even then the run only
begins no more, and stops if those under way bring nothing better. Floors are no sign of a bug: a control has passed.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from rollout_farm.config.sections import RunSettings
from rollout_farm.errors import RunError
from rollout_farm.farm.report.mishaps import indented
from rollout_farm.trace.outcome import Mishap, Outcome, every_agent

_NEARLY_ALL = 0.9
# A broken task fails its whole group at once, which says nothing of the other tasks.
_TASKS = 8
_GROUPS_WITHOUT_IMAGES = 200
"""In a row. They fail at once, and a data set's missing images may well be listed together."""

Pair = tuple[str, str]
"""A taskset and a harness."""


class _Symptom(NamedTuple):
    cause: str
    tool: str | None = None


_BROKEN_GRADER = _Symptom("")


def symptoms(outcome: Outcome) -> dict[_Symptom, Mishap]:
    """Those of its mishaps that a bug in the user's code would cause."""
    mishaps = [mishap for each in every_agent([outcome]) for mishap in each.mishaps]
    if outcome.status == "failed":
        raised = next((mishap for mishap in mishaps if mishap.kind == "grader_exception"), None)
        return {_BROKEN_GRADER: raised} if raised else {}
    return {_Symptom(m.cause, m.broken_tool): m for m in mishaps if m.kind == "crash" or m.broken_tool}


def lacks_image(outcome: Outcome) -> bool:
    """Whether its task is set aside because its image does not exist, may not be read or does not build."""
    return outcome.component == "image" and outcome.blame is not None and outcome.blame.on == "task"


class _Window:
    """The symptoms of the latest rollouts of one pair."""

    def __init__(self, size: int) -> None:
        self.size, self.any_scored = size, False
        self.examples: dict[_Symptom, Mishap] = {}
        self.suspected: set[_Symptom] = set()
        self._recent: deque[Collection[_Symptom]] = deque()
        self._counts: Counter[_Symptom] = Counter()
        self._tool_totals: Counter[_Symptom] = Counter()

    def add(self, found: dict[_Symptom, Mishap]) -> None:
        self._recent.append(tuple(found))
        self._counts.update(tuple(found))
        self._tool_totals.update(symptom for symptom in found if symptom.tool)
        if len(self._recent) > self.size:
            self._counts -= Counter(self._recent.popleft())
        self.examples = {symptom: self.examples.get(symptom) or found[symptom] for symptom in self._counts}

    def update_suspected(self, working_tools: Collection[str]) -> None:
        self.suspected = {
            symptom
            for symptom, count in self._counts.items()
            if (symptom.tool not in working_tools if symptom.tool else count >= _NEARLY_ALL * len(self._recent))
        }

    def likely(self, at_end: bool) -> list[_Symptom]:
        """At the end of the plan no more evidence can come, so less will do."""
        enough = min(max(len(self._recent) / 2, 2), _TASKS) if at_end else self.size
        return sorted(
            (
                each
                for each in self.suspected
                if (self._tool_totals[each] if each.tool else len(self._recent)) >= enough
            ),
            key=lambda symptom: symptom.cause,
        )

    def describe(self, symptom: _Symptom) -> str:
        if symptom.tool:
            return (
                f"the tool {symptom.tool!r} has never returned, and has raised in {self._tool_totals[symptom]} rollouts"
            )
        what = "the grader raised" if symptom == _BROKEN_GRADER else "the agent crashed in the same way"
        return f"{what} in {self._counts[symptom]} of the last {len(self._recent)} rollouts"


class Alarm:
    def __init__(self, run: RunSettings) -> None:
        self.failed_earlier: set[str] = set()
        """Groups that an earlier command could not finish. A resume brings them together, however few they were."""
        self._max_failed, self._size = run.max_failed, max(32, _TASKS * run.group_size)
        self._errors: deque[str | None] = deque(maxlen=self._size)
        self._failed = 0
        self._windows: defaultdict[Pair, _Window] = defaultdict(lambda: _Window(self._size))
        self._working_tools: defaultdict[str, set[str]] = defaultdict(set)
        self._without_images: defaultdict[Pair, dict[str, str]] = defaultdict(dict)
        """The error of each such group since the last rollout that did not fail."""

    def allow_for(self, group_size: int) -> None:
        """A taskset, a change or a request may bring larger groups than `run.group_size`."""
        if _TASKS * group_size > self._size:
            self._size = _TASKS * group_size
            self._errors = deque(self._errors, maxlen=self._size)
            for window in self._windows.values():
                window.size = self._size

    def observe(self, outcome: Outcome) -> None:
        """Take a rollout's last outcome. Raises RunError if it alone stops the run."""
        identity, failed = outcome.identity, outcome.status == "failed"
        if outcome.component == "account":
            raise RunError(f"{outcome.error}; once that is mended, the same command goes on from here")
        if outcome.blame and outcome.blame.on == "grader":
            bug = symptoms(outcome)[_BROKEN_GRADER]
            raise RunError(
                f"{identity.taskset} has a bug, which struck on task {identity.task_id!r}: {bug.cause}\n"
                f"{indented(bug.traceback)}\nMend it, and the same command goes on from here"
            )
        if failed and self._max_failed == 0:
            raise RunError(f"task {identity.task_id!r} failed, and run.max_failed is 0: {outcome.error}")
        if self._max_failed == 1:
            return
        window = self._windows[_pair(outcome)]
        if failed and window.any_scored and identity.group_id in self.failed_earlier:
            return
        if lacks_image(outcome):
            self._without_images[_pair(outcome)][identity.group_id] = outcome.error or ""
            return
        if not failed:
            self._without_images.pop(_pair(outcome), None)
        self._failed += failed - (len(self._errors) == self._size and self._errors[0] is not None)
        self._errors.append((outcome.error or "") if failed else None)
        window.any_scored |= not failed
        if (found := symptoms(outcome)) or not failed:
            window.add(found)
        working = self._working_tools[identity.taskset]
        working.update(tool for each in every_agent([outcome]) for tool in each.tools_returned)
        for (taskset, _), each in self._windows.items():
            if taskset == identity.taskset:
                each.update_suspected(working)

    def suspects(self, group: Iterable[Outcome]) -> bool:
        """Whether a suspected bug has struck any reward of it."""
        return any(
            window.suspected & symptoms(outcome).keys()
            for outcome in group
            if outcome.status != "failed" and (window := self._windows.get(_pair(outcome))) and window.suspected
        )

    def triggered(self, at_end: bool = False) -> bool:
        """Whether the run will stop, unless the rollouts under way bring something better."""
        if self._failing or self._refused_everything(at_end):
            return True
        return any(window.suspected and window.likely(at_end) for window in self._windows.values())

    def raise_if_confirmed(self, under_way: Collection[Pair], at_end: bool) -> None:
        """Raise RunError for a likely bug, or for failures, on which nothing `under_way` could still bear."""
        for pair, window in self._windows.items():
            for symptom in () if pair in under_way else window.likely(at_end):
                example = window.examples[symptom]
                raise RunError(
                    f"{pair[0]} under {pair[1]}: {window.describe(symptom)}, which looks like a bug: {example.cause}\n"
                    f"{indented(example.traceback)}\n"
                    "Mend it, and the same command runs them again. If it is the model's doing, set run.max_failed = 1"
                )
        for pair in (each for each in self._refused_everything(at_end) if each not in under_way):
            errors = list(self._without_images[pair].values())
            raise RunError(
                f"none of the last {len(errors)} groups of {pair[0]} could get its image. The last: {errors[-1]}\n"
                "If only these tasks' images are missing, set run.max_failed = 1 to go on past them"
            )
        if self._failing and not under_way:
            error = Counter(error for error in self._errors if error is not None).most_common(1)[0][0]
            raise RunError(f"{self._failed} of the last {self._size} rollouts failed, most often with: {error}")

    def start_over(self, outcomes: Iterable[Outcome]) -> list[Outcome]:
        """Forget the likely bugs, which may have been mended since. Gives those of `outcomes` that they struck."""
        likely = {pair: set(found) for pair, window in self._windows.items() if (found := window.likely(at_end=True))}
        for pair in likely:
            del self._windows[pair]
        return [outcome for outcome in outcomes if likely.get(_pair(outcome), set()) & symptoms(outcome).keys()]

    def _refused_everything(self, at_end: bool) -> list[Pair]:
        return [
            pair
            for pair, groups in self._without_images.items()
            if len(groups) >= (_TASKS if at_end and not self._windows[pair].any_scored else _GROUPS_WITHOUT_IMAGES)
        ]

    @property
    def _failing(self) -> bool:
        return len(self._errors) == self._size and self._failed >= _NEARLY_ALL * self._size


def _pair(outcome: Outcome) -> Pair:
    return outcome.identity.taskset, outcome.identity.harness
