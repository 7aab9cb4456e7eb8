"""With `serve.tasks = "requested"`: answers the trainer's requests, and is the source of their groups."""

import asyncio
import heapq
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError, RunError, describe
from rollout_farm.farm.overlap import HeldOutTasks
from rollout_farm.farm.plan import Group, requested_group_id
from rollout_farm.farm.preflight import check_tasks
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.sizes import refuse_too_large
from rollout_farm.farm.task_index import TaskIndex
from rollout_farm.store.events import RequestAccepted, RequestRefused
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.requests import (
    DIFFERENT_REQUEST,
    AcceptedGroup,
    Request,
    RequestedTask,
    accepted_request,
    read_groups,
    read_request,
    write_groups,
)
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.task import Refused, Task

_MOST_ROLLOUTS = 1_000_000
"""In one request. The driver holds a job for each."""


class RequestSource:
    """A step's tasks are loaded only when its groups may begin, so requests made far ahead cost no memory."""

    ended = False

    def __init__(self, config: Config, folder: Path, output: RunFolder, run_state: RunState) -> None:
        self._config, self._folder, self._output, self._run_state = config, folder, output, run_state
        self._due = sorted(step for step in run_state.requests if step >= run_state.next_step)
        """A heap of the accepted steps whose groups have not been given out."""
        self._indexes: dict[str, TaskIndex] = {}
        self._finding, self._stopping = threading.Lock(), threading.Event()
        self._loaded: Config | None = None
        """The settings whose tasksets were last read ahead."""
        self._held_out: tuple[Config, HeldOutTasks] | None = None

    async def take(self, count: int) -> list[Group]:
        """All the groups of the earliest step that the weights are new enough for."""
        if (
            self._loaded is None
            or not self._due
            or self._due[0] > self._run_state.version + self._config.serve.steps_ahead
        ):
            return []
        return await asyncio.to_thread(self._groups_of, self._run_state.requests[heapq.heappop(self._due)])

    async def run(self, commit: Callable[..., Awaitable[None]], say: Callable[[str], None]) -> None:
        """Answer each request as it comes."""
        run_state, poll = self._run_state, 0.05 if self._output.local else 0.5
        try:
            while True:
                if (config := run_state.revisions.at(run_state.next_step).config) is not self._loaded:
                    await asyncio.to_thread(self._load, config)
                number = run_state.requests_answered
                if (request := await asyncio.to_thread(read_request, self._output, number)) is None:
                    await asyncio.sleep(poll)
                    continue
                async with run_state.answering:
                    answer = await asyncio.to_thread(self._answer, number, request)
                    is_new = request.step not in run_state.requests
                    await commit(events=[answer])
                    if isinstance(answer, RequestRefused):
                        say(f"the request for step {request.step} is refused: {answer.reason}")
                    elif is_new:  # The commit has woken the driver, whose turn comes once this task next waits.
                        heapq.heappush(self._due, request.step)
        finally:
            self._stopping.set()
            await asyncio.to_thread(self._close)

    def _load(self, config: Config) -> None:
        for taskset in config.tasksets:
            with self._finding:
                self._index(taskset).load()
        if config.held_out:
            self._held_out_of(config)
        self._loaded = config

    def _close(self) -> None:
        with self._finding:
            while self._indexes:
                self._indexes.popitem()[1].close()

    def _answer(self, number: int, request: Request) -> RequestAccepted | RequestRefused:
        step, last = request.step, self._config.serve.steps
        if (earlier := self._run_state.requests.get(step)) and earlier.digest == request.digest():
            return RequestAccepted(number, step, earlier.digest, earlier.groups)
        try:
            if earlier:
                raise ConfigError(DIFFERENT_REQUEST)
            if step < self._run_state.next_step:
                raise ConfigError(f"it is made already; the next step is {self._run_state.next_step}")
            if last is not None and step >= last:
                raise ConfigError(f"serve.steps is {last}, so the last step is {last - 1}")
            groups = self._plan(request, self._run_state.revisions.at(step).config)
        except ConfigError as error:
            return RequestRefused(number, str(error))
        except Exception as error:  # Of a user's code. The request stays, so it would end every later command too.
            return RequestRefused(number, f"checking its tasks raised {describe(error):.300}")
        return RequestAccepted(number, step, request.digest(), write_groups(self._output, step, groups))

    def _plan(self, request: Request, config: Config) -> list[AcceptedGroup]:
        with self._finding:
            found = [self._find(asked, config) for asked in request.tasks]
        groups = []
        for position, (taskset, task) in enumerate(found):
            own = config.of(taskset.label)
            size, digest = request.group_size or own.run.group_size, task.digest()
            if size == 1 and taskset.label in config.ranked_tasksets:
                raise ConfigError(f"the rollouts of a group of {taskset.label!r} are scored together, so 1 is too few")
            if config.held_out and (same := self._held_out_of(config).match(task)):
                raise ConfigError(f"the task {task.id!r} is the same as the held-out task {same}")
            groups += [
                AcceptedGroup(position, taskset.label, harness.label, task.id, digest, size)
                for harness in own.harnesses
            ]
        if (rollouts := sum(group.size for group in groups)) > _MOST_ROLLOUTS:
            raise ConfigError(f"it is for {rollouts:,} rollouts, and a step holds {_MOST_ROLLOUTS:,} at most")
        for taskset in config.tasksets:
            if tasks := {task.digest(): task for of, task in found if of is taskset}:
                self._check(config, taskset, list(tasks.values()))
        return groups

    def _check(self, config: Config, taskset: Taskset, tasks: list[Task]) -> None:
        """As the tasks of the config are checked before a run."""
        survey = check_tasks(config, taskset, tasks)
        with suppress(ConfigError):  # It says that none is left, and the line below says why.
            refuse_too_large(config, survey)
        for refused in survey.refused[taskset.label]:
            raise _cannot_run(taskset, refused)

    def _held_out_of(self, config: Config) -> HeldOutTasks:
        if self._held_out is None or self._held_out[0] is not config:
            self._held_out = config, HeldOutTasks(config)
        return self._held_out[1]

    def _find(self, asked: RequestedTask, config: Config) -> tuple[Taskset, Task]:
        tasksets = [each for each in config.tasksets if asked.taskset in (None, each.label)]
        names = ", ".join(repr(each.label) for each in tasksets or config.tasksets)
        if not tasksets:
            raise ConfigError(f"the run does not train on a taskset {asked.taskset!r}; it has {names}")
        if asked.fields is not None:
            if len(tasksets) > 1:
                raise ConfigError(f"the new task {asked.id!r} needs a taskset to score it; name one of {names}")
            try:
                return tasksets[0], self._index(tasksets[0]).make(asked.fields, asked.class_name, self._folder)
            except ConfigError as error:
                raise ConfigError(f"the new task {asked.id!r} does not suit the taskset {names}: {error}") from None
        indexes = [self._index(each) for each in tasksets]
        if len(indexes) > 1 and any(index.endless for index in indexes):
            raise ConfigError(
                f"an endless taskset may have any id, so name the taskset of {asked.id!r}: one of {names}"
            )
        found = [(index.taskset, task) for index in indexes if (task := index.find(asked.id))]
        if not found:
            raise ConfigError(f"there is no task {asked.id!r} in {names}")
        if len(found) > 1:
            names = " and ".join(repr(taskset.label) for taskset, _ in found)
            raise ConfigError(f"{names} each have a task {asked.id!r}; name its taskset")
        if isinstance(task := found[0][1], Refused):
            raise _cannot_run(found[0][0], task)
        return found[0][0], task

    def _index(self, taskset: Taskset) -> TaskIndex:
        if (index := self._indexes.get(taskset.label)) and index.taskset is not taskset:
            if _listing(index.taskset) != _listing(taskset):
                self._indexes.pop(taskset.label).close()
            index.taskset = taskset
        if taskset.label not in self._indexes:
            self._indexes[taskset.label] = TaskIndex(taskset, self._config.run.seed, self._stopping)
        return self._indexes[taskset.label]

    def _groups_of(self, accepted: RequestAccepted) -> list[Group]:
        step, request, groups = accepted.step, accepted_request(self._output, accepted), []
        config = (revision := self._run_state.revisions.at(step)).config
        for each in read_groups(self._output, accepted):
            asked = request.tasks[each.position]
            try:
                with self._finding:
                    _, task = self._find(RequestedTask(asked.id, each.taskset, asked.fields, asked.class_name), config)
                if asked.fields is None and task.digest() != each.task_digest:
                    raise ConfigError(f"the task {task.id!r} of {each.taskset!r} has changed")
                if each.harness not in (harness.label for harness in config.of(each.taskset).harnesses):
                    raise ConfigError(f"the harness {each.harness!r} is gone")
            except ConfigError as error:
                raise RunError(f"step {step} cannot be made as it was requested: {error}. Undo that change") from None
            id = self._run_state.unused_id(requested_group_id(each, step, is_new=asked.fields is not None))
            digest = task.digest()
            groups.append(Group(id, each.taskset, each.harness, task, digest, each.size, step=step, revision=revision))
        return groups


def _listing(taskset: Taskset) -> dict[str, object]:
    """The settings that may bear on its tasks."""
    return taskset.model_dump(exclude={"weight"}, warnings=False)


def _cannot_run(taskset: Taskset, refused: Refused) -> ConfigError:
    return ConfigError(f"the task {refused.id!r} of {taskset.label!r} cannot be run: {refused.cause}")
