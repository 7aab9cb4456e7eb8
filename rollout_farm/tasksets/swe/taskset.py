"""The `swe` taskset: its keys, and the course of one attempt."""

import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt, field_validator

from rollout_farm.errors import Component, ConfigError, Failure, Unexplained
from rollout_farm.runtimes.base import Sandbox
from rollout_farm.runtimes.spec import SandboxSpec
from rollout_farm.settings import ConfigPath
from rollout_farm.tasksets.base import Attempt
from rollout_farm.tasksets.hooks import Score, metric, reward, shared_setup
from rollout_farm.tasksets.rows import RowTaskset
from rollout_farm.tasksets.swe.datasets import task_of
from rollout_farm.tasksets.swe.grading import GradedTask, Grading
from rollout_farm.tasksets.swe.instance import COLUMNS, Options, SweTask, id_of
from rollout_farm.tasksets.swe.repository import Repository, files_of_tests, script, tail
from rollout_farm.tasksets.task import Refused, Task
from rollout_farm.tasksets.toolbox import clip
from rollout_farm.trace.trace import Trace

_HISTORY_SEARCH = re.compile(
    r"\bgit\b[^|;&\n]{0,200}?(--all\b|--remotes|--lost-found|--unreachable|\b(reflog|fsck|cat-file|origin/))"
)
_HARMLESS = re.compile(r"\bgit (add|commit)\b")


class Swe(RowTaskset):
    image: str | None = None
    """Use this image in place of each row's own. It may name columns in braces, as in "mine/{instance_id}"."""
    workdir: str = "/testbed"
    """The repository is in this folder of the image, for rows that do not say and whose data set has no rule."""
    cpus: PositiveFloat | None = None
    """Each sandbox may use this many CPUs. By default the runtime's limit holds."""
    memory_mb: PositiveInt | None = None
    """Each sandbox may use this many megabytes of memory. By default the runtime's limit holds."""
    test_timeout: PositiveFloat = 1200
    """The tests may run for this many seconds."""
    log_parsers: ConfigPath | None = None
    """A checkout of github.com/SWE-rebench/SWE-rebench-V2, at a path that every node has. It is needed for the rows of
    that data set whose test logs only its own parsers can read.
    """
    instructions: str = (
        "Resolve the issue below by changing the repository in your working directory. "
        "Hidden tests will judge the result, and your changes to tests are discarded."
    )
    """This text stands before the row's problem statement. A row's hints are never shown."""

    @field_validator("log_parsers")
    @classmethod
    def _is_checkout(cls, folder: Path | None) -> Path | None:
        if folder and not (folder / "lib/agent/log_parsers.py").is_file():
            raise ValueError(f"{folder} has no lib/agent/log_parsers.py; name a checkout of SWE-rebench-V2")
        return folder

    def tasks(self) -> Iterator[SweTask | Refused]:
        sandbox = SandboxSpec(workdir=self.workdir, cpus=self.cpus, memory_mb=self.memory_mb)
        options = Options(self.image, sandbox, self.log_parsers)
        for row in self.rows(COLUMNS):
            try:
                task = task_of(row, options)
            except ConfigError as error:
                yield Refused((not row.flaw and id_of(row)) or row.where, str(error))
            else:
                yield task.model_copy(update={"prompt": f"{self.instructions}\n\n{task.prompt}".lstrip()})

    def configured_hooks(self) -> Mapping[str, Callable[..., Any]]:
        """What a subclass does to the sandbox comes before the repository is prepared, so that cannot be shared."""
        cls = type(self)
        is_first = not hasattr(cls, "setup") and cls.attend is Swe.attend and cls.conduct is Swe.conduct
        return {"prepare_repository": _prepare_for_agent} if is_first else {}

    async def conduct(self, attempt: Attempt) -> None:
        if "swe" not in attempt.state:
            await _prepare_for_agent(_task(attempt), attempt.state, attempt.sandbox)
        await attempt.run_agent(attempt.task.prompt, env={"PATH": _repository(attempt).path})

    @reward(isolated=False, timeout=inf)
    async def resolved(self, attempt: Attempt) -> Score:
        if "patch" not in attempt.state:  # It may be graded again, when the agent's sandbox is gone.
            try:
                attempt.state["patch"] = await _repository(attempt).diff()
            except OSError as error:
                return Score(0, {"patch_applied": 0}, f"No patch could be taken from the repository: {error}")
            attempt.logs["patch"] = attempt.state["patch"].decode(errors="replace")
            attempt.keep("patch.diff", attempt.state["patch"])
            await attempt.close_sandbox()
        task = _task(attempt)
        async with attempt.open_prepared(task.sandbox, "grading", partial(_prepare, task, "grader")) as (sandbox, made):
            repository = Repository(sandbox, *made)
            grading = Grading(repository, attempt.state["patch"], self.test_timeout, attempt.logs, self.log_parsers)
            return await task.grade(grading)

    @metric(isolated=False)
    def searched_history(self, trace: Trace) -> bool:
        """Whether the agent looked for commits beyond its own branch. It finds none, but the habit is worth knowing."""
        replies = (message for message in trace.messages if message.role == "assistant")
        texts = (text for reply in replies for text in (reply.text, *(call.arguments for call in reply.tool_calls)))
        return any(not _HARMLESS.match(found[0]) for text in texts for found in _HISTORY_SEARCH.finditer(text))

    def has_solution(self, task: Task) -> bool:
        return isinstance(task, SweTask) and bool(task.patch)

    async def solve(self, attempt: Attempt) -> None:
        if not (patch := _task(attempt).patch):
            raise Failure("harness", f"task {attempt.task.id!r} has no `patch` for the oracle", retry=False)
        if (result := await _repository(attempt).apply_trusted(patch, _task(attempt).patch_is_bug)).exit_code:
            raise Unexplained("grader", f"the reference patch does not apply: {tail(result)}")

    async def cheat(self, attempt: Attempt) -> None:
        result = await _repository(attempt).run(script("cheat.sh"), *files_of_tests(_task(attempt)))
        attempt.logs["cheat"] = clip(result.stdout + result.stderr)


async def _prepare(task: SweTask, blame: Component, sandbox: Sandbox) -> tuple[str, str]:
    repository = await Repository.prepare(sandbox, task, blame)
    return repository.snapshot, repository.path


@shared_setup
async def _prepare_for_agent(task: SweTask, state: dict[str, Any], sandbox: Sandbox) -> None:
    state["swe"] = await _prepare(task, "setup", sandbox)


def _task(attempt: Attempt) -> GradedTask:
    assert isinstance(attempt.task, GradedTask)
    return attempt.task


def _repository(attempt: Attempt) -> Repository:
    return Repository(attempt.sandbox, *attempt.state["swe"])
