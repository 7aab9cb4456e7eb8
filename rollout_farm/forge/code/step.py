"""The `code` step: draft tasks from a repository, find the tests that decide each, and validate them."""

import shutil
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

from pydantic import PositiveFloat, PositiveInt

from rollout_farm.errors import ConfigError, RunError, StorageError
from rollout_farm.forge.code.candidates import Candidate, from_commits, from_files, is_test
from rollout_farm.forge.code.folders import complete, write_draft
from rollout_farm.forge.code.history import History
from rollout_farm.forge.code.survey import Survey
from rollout_farm.forge.output import StepOutput, describe_drops
from rollout_farm.forge.runner import Runner
from rollout_farm.forge.step import Step
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.harbor.files import content_digest
from rollout_farm.trace.outcome import Outcome

_LARGEST_TREE = 256 << 20
_EXPECTED = {"oracle": (1, "reference_fails"), "noop": (0, "nothing_to_do"), "cheat": (0, "cheatable")}


class Code(Step):
    path: ConfigPath
    """The git repository of a Python project whose tests run under pytest. Only what is committed counts."""
    image: str
    """Every task runs in this image. It must have Python, pytest 7 or later and the project's dependencies, where any
    user can read them, but not the project itself.
    """
    ref: str = "HEAD"
    """Files are taken from this commit, and the search for commits goes back from it."""
    count: PositiveInt = 50
    """The step tries this many files, and as many commits. Raise it to add to a finished folder."""
    include: tuple[str, ...] = ("*",)
    """Only source files that match one of these patterns, such as "src/parser/*", become tasks."""
    tests: tuple[str, ...] = ()
    """These paths are given to pytest. By default it finds the tests itself."""
    test_timeout: PositiveFloat = 300
    """One run of the tests may take this many seconds. A task that is kept has had six runs."""

    async def forge(self, runner: Runner, output: StepOutput) -> None:
        config = runner.config(tasksets=None, judges=None)
        if not config.runtime.isolates:
            raise ConfigError('forge.code runs the repository\'s code, so it needs a [runtime] such as id = "docker"')
        drafts = output.folder / "drafts"
        try:
            items = self._draft(output, config.run.seed)
            keys = {"drafts": str(drafts), "image": self.image, "test_timeout": self.test_timeout}
            surveyed = {made.item["id"]: made.product for made in await runner.make("survey", Survey, items, keys)}
            for id, tests in surveyed.items():
                complete(drafts / id, **tests)
            kept = await _validated(runner, output, drafts, list(surveyed)) if surveyed else []
            with output.write_folder("tasks") as folder:
                for id in kept:
                    (drafts / id).rename(folder / id)
        except OSError as error:
            raise StorageError(f"cannot write the tasks in {output.folder}: {error}") from error
        finally:
            shutil.rmtree(drafts, ignore_errors=True)

        output.kept = len(kept)
        output.details["candidates"] = len(items)
        if kept:
            output.add_taskset({"id": "harbor", "path": output.folder / "tasks"})
        elif not runner.stopped:
            raise RunError(f"no task was kept ({describe_drops(output.dropped)}). {output.last_drop}".strip())

    def _draft(self, output: StepOutput, seed: int) -> list[dict[str, str]]:
        items = []
        history = History(self.path)
        with output.write_folder("drafts") as folder:
            for candidate in self._candidates(history, output, seed):
                if (size := sum(blob.size for blob in candidate.start.values())) > _LARGEST_TREE:
                    output.drop(candidate.id, "too_large", f"its files take {size >> 20} MiB")
                    continue
                write_draft(folder / candidate.id, candidate, history, self.image, self.tests, self.test_timeout)
                items.append({"id": candidate.id, "digest": content_digest(folder / candidate.id)})
        if not items:
            reasons = (
                describe_drops(output.dropped) or "no Python source file matches `include`, or there is one commit"
            )
            raise ConfigError(f"forge.code.path: nothing in {self.path} could become a task ({reasons})")
        return items

    def _candidates(self, history: History, output: StepOutput, seed: int) -> Iterator[Candidate]:
        def wanted(name: str) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in self.include)

        head = history.commit(self.ref)
        if not any(is_test(name) and name.endswith(".py") for name in history.tree(head)):
            raise ConfigError(
                f"forge.code.path: {self.path} has no tests at {self.ref}: no committed Python file is named "
                "test_*.py or *_test.py, or lies in a folder test or tests"
            )
        yield from islice(from_files(history, head, wanted, seed), self.count)
        yield from islice(from_commits(history, head, wanted, output.drop), self.count)


async def _validated(runner: Runner, output: StepOutput, drafts: Path, ids: list[str]) -> list[str]:
    """The drafts that get the expected reward under each scripted harness, run as Harbor tasks."""
    run = await runner.run(
        "validate",
        tasksets=[{"id": "harbor", "path": str(drafts), "only": runner.write_input({"id": id} for id in ids)}],
        harnesses=[{"id": name} for name in _EXPECTED],
        run={"group_size": 1},
        **dict.fromkeys(("judges", "program", "rewrites", "sampling")),
    )
    tried: defaultdict[str, dict[str, Outcome]] = defaultdict(dict)
    for outcome in run.outcomes():
        tried[outcome.identity.task_id][outcome.identity.harness] = outcome
    kept = []
    for id in (id for id in ids if len(tried[id]) == len(_EXPECTED)):
        for harness, (expected, reason) in _EXPECTED.items():
            if (outcome := tried[id][harness]).reward != expected:
                detail = outcome.error or f"`{harness}` scores {outcome.reward}"
                output.drop(id, "failed" if outcome.reward is None else reason, detail)
                break
        else:
            kept.append(id)
    return kept
