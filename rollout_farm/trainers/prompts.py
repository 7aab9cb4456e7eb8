"""Turns the rows that a trainer has drawn from its own dataset into a request."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import msgspec

from rollout_farm.errors import ConfigError
from rollout_farm.tasksets.cells import prompt_of, text_of
from rollout_farm.tasksets.rows import Row
from rollout_farm.tasksets.task import Task
from rollout_farm.trainers.feed import Feed


@dataclass(frozen=True, slots=True)
class Prompt:
    """With a `task_id` in `info`, it stands for that task of the farm's. A `taskset` there says whose it is."""

    prompt: Any
    answer: Any
    info: Mapping[str, Any]


def request_prompts(feed: Feed, step: int, prompts: Sequence[Prompt], group_size: int) -> None:
    tasks = [_task(prompt, f"row {at} of the trainer's batch for step {step}") for at, prompt in enumerate(prompts)]
    named = [name for prompt in prompts if (name := prompt.info.get("taskset"))]
    if 0 < len(named) < len(prompts):
        raise ConfigError(f"only some rows of the trainer's batch for step {step} have a `taskset`: give each one")
    feed.request(step, tasks, named or None, group_size)


def _task(prompt: Prompt, where: str) -> str | Task:
    if (id := prompt.info.get("task_id")) is not None:
        return str(id)
    asked = prompt.prompt
    task = Task(
        id="-",
        prompt=prompt_of(Row({}, where), list(map(_with_image_urls, asked)) if isinstance(asked, list) else asked),
        answer=None if prompt.answer is None else text_of(prompt.answer),
        info=msgspec.to_builtins(dict(prompt.info), enc_hook=_plain),
    )
    # A restarted trainer must make the same request.
    return task.model_copy(update={"id": task.content()})


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _with_image_urls(message: Any) -> Any:
    """Trainers hold an image as transformers does: a part whose `image` is a PIL image, a file or a URL."""
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": [_image_part(part["image"]) if _is_image(part) else part for part in parts]}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image" and part.get("image") is not None


def _image_part(image: Any) -> dict[str, str]:
    if not (isinstance(image, str) and image.startswith(("data:", "http:", "https:"))):
        if isinstance(image, str):
            image = import_module("PIL.Image").open(image.removeprefix("file://"))
        image.convert("RGB").save(file := io.BytesIO(), "PNG")
        image = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": image}
