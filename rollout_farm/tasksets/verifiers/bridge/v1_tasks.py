"""What a v1 task asks of a harness and of a sandbox."""

# mypy: disable-error-code="import-not-found"

import inspect
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.session import hook_boundary
from verifiers.v1.utils.decorators import discover_decorated

from .messages import Json

_uses_runtime: dict[type, bool] = {}


def listed(task: Any, runtime: Any, needs_sandbox: bool) -> Json:
    """`runtime` is the config that verifiers has resolved for it."""
    answer = getattr(task.data, "answer", None)
    needs = {"needed": needs_sandbox or uses_runtime(task), "container": task.NEEDS_CONTAINER}
    return {
        "prompt": messages_of(task.data.prompt),
        "system_prompt": task.data.system_prompt,
        "answer": answer if isinstance(answer, str) else None,
        "sandbox": sandbox_of(runtime) | needs | ({"image": task.data.image} if task.data.image else {}),
        "skills": bool(task.data.skills),
    }


def sandbox_of(runtime: Any) -> Json:
    return {
        "needed": True,
        "container": False,
        "image": None if runtime.image == type(runtime).model_fields["image"].default else runtime.image,
        "workdir": runtime.workdir,
        "resources": {name: getattr(runtime, name, None) for name in ("cpu", "memory", "gpu")},
        "network_allow": runtime.allow,
        "network_block": runtime.block,
    }


def uses_runtime(task: Any) -> bool:
    if (kind := type(task)) not in _uses_runtime:
        hooks = [*task.hooks("reward"), *task.hooks("metric"), *(judge.score for judge in task.plugged_judges())]
        for name in ("setup", "finalize"):
            hooks += [getattr(task, name)] if getattr(kind, name) is not getattr(vf.Task, name) else []
        _uses_runtime[kind] = any("runtime" in inspect.signature(hook).parameters for hook in hooks)
    return _uses_runtime[kind]


def intercepts(task: Any) -> bool:
    boundaries = (hook_boundary(stop, allow_trace=True) for stop in task.hooks("stop"))
    return bool(discover_decorated(task, "intercept")) or any(each is not vf.Trace for each in boundaries)


def messages_of(prompt: Any) -> list[Json]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    return [message.model_dump(mode="json") for message in prompt or ()]
