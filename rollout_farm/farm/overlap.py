"""Finds the training tasks that give a held-out task away, whatever their ids."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import xxhash

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError, counted
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.source import iter_tasks
from rollout_farm.tasksets.task import Task

_SAMPLE_OF_ENDLESS = 1000


class HeldOutTasks:
    """Where the prompt is all that the agent gets, tasks with the same prompt are the same.

    Where it can find out more, as by a tool, many tasks may share a prompt. Two are then the same if all but their ids
    is, or if they have the same prompt and answer and that is enough to tell the held-out tasks apart.
    """

    def __init__(self, config: Config) -> None:
        self._names: dict[str, str] = {}
        for taskset in config.held_out:
            prompt_is_all = not config.program and _shows_only_prompts(taskset)
            contents: defaultdict[str, set[str]] = defaultdict(set)
            for task in _tasks(taskset, config):
                name, (content, prompt, answered) = f"{task.id!r} of {taskset.label!r}", _keys(task)
                self._names[content] = name
                if task.prompt and prompt_is_all and not task.sandbox:
                    self._names[prompt] = name
                elif task.prompt and task.answer is not None:
                    self._names[answered] = name
                    contents[answered].add(content)
            for answered in (key for key, different in contents.items() if len(different) > 1):
                del self._names[answered]

    def match(self, task: Task) -> str | None:
        """The name of the held-out task that `task` is the same as."""
        return next((self._names[key] for key in _keys(task) if key in self._names), None)


def refuse_overlap(config: Config) -> None:
    if not config.held_out:
        return
    held_out = HeldOutTasks(config)
    for taskset in config.tasksets:
        if same := [(task.id, name) for task in _tasks(taskset, config) if (name := held_out.match(task))]:
            raise ConfigError(
                f"the taskset {taskset.label!r} would train on {counted(len(same), 'held-out task')}: its task "
                f"{same[0][0]!r} is the same as {same[0][1]}. Give [[held_out]] tasks of its own, as with "
                'split = "test", or leave these out of the training tasks. If they only share a prompt and an answer, '
                "and are different tasks, give them different prompts"
            )


def _tasks(taskset: Taskset, config: Config) -> Iterator[Task]:
    endless = taskset.endless and taskset.limit is None
    tasks = iter_tasks(taskset, config.run.seed, may_be_empty=True, any_order=True)
    return islice(tasks, _SAMPLE_OF_ENDLESS if endless else None)


def _shows_only_prompts(taskset: Taskset) -> bool:
    hooks = Hooks(taskset)
    return not (hooks.has_tools or hooks.needs_sandbox or hooks.of("setup") or steers_attempts(taskset))


def steers_attempts(taskset: Taskset) -> bool:
    """Whether it does more with an attempt than its hooks show."""
    return type(taskset).conduct is not Taskset.conduct or type(taskset).attend is not Taskset.attend


def _keys(task: Task) -> tuple[str, str, str]:
    """Of all its content, of its prompt, and of its prompt and answer."""
    if isinstance(task.prompt, str):
        texts, images = [task.prompt], []
    else:
        texts = [message.text for message in task.prompt]
        images = [image.url for message in task.prompt for image in message.images]
    words = unicodedata.normalize("NFC", " ".join((task.system_prompt or "", *texts))).split()
    prompt = xxhash.xxh3_128_hexdigest(repr((words, images)).encode())
    return task.content(), prompt, f"{prompt} {task.answer}"
