"""Decides whether a command may go on with a stored run."""

from collections.abc import Iterator, Mapping
from typing import Any

from rollout_farm.config.config import Config, upgraded
from rollout_farm.config.patches import CHANGEABLE, by_label, difference, leaves
from rollout_farm.errors import ConfigError, counted
from rollout_farm.tasksets.source import iter_tasks

# What may differ between two commands of one run, as it changes how the data is made and not what it is. The tasks'
# own content is compared one by one, so where they are read from and how many are taken may change too.
_MODEL = (
    "base_url api_key_env timeout retries replicas gpus tensor_parallel pipeline_parallel labels executable args env "
    "max_batch start_timeout hang_timeout"
)
_MAY_CHANGE = {
    *(f"{section}.{key}" for section in ("model", "models.*") for key in _MODEL.split()),
    *(f"{section}.*.{key}" for section in ("tasksets", "held_out") for key in ("path", "only", "limit", "weight")),
    *(f"run.{key}" for key in ("output", "concurrency", "attempts", "max_failed", "pass_reward")),
    *(f"limits.{key}" for key in ("timeout", "setup_timeout", "outage_timeout", "tool_timeout", "reward_timeout")),
    *(f"proxy.{key}" for key in ("rollouts", "max_request_mb", "seal_after")),
    "harnesses.*.path",
    "harnesses.*.command_timeout",
    "budget",
    "prices",
    "metrics",
    "runtime",
    "serve",
    "workers",
}
_LISTS = ("tasksets", "held_out", "harnesses", "judges", "models")
# Their keys are the user's own, so that one more is a change too.
_TABLES = {"template_args", "echo", "env", "headers", "config", "args", "reset"}


def check_same_run(stored: Mapping[str, Any], now: Mapping[str, Any], uri: str) -> None:
    """Both are manifests. A key that the stored run lacks is from a later release, whose default changes nothing."""
    kinds = {manifest["command"].replace("generate", "eval") for manifest in (stored, now)}
    changes = [f"it was made by `{stored['command']}`"] if len(kinds) > 1 else []
    if not changes and stored.get("forked") != now.get("forked"):
        changes.append(f"it is a fork of {stored['forked'][0]}" if "forked" in stored else "it is not a fork")
    old, new = upgraded(stored["config"]), now["config"]
    if kinds == {"serve"}:
        old, new = _fixed_in_serve(old, new)
    changes = changes or list(_changes(old, new, ()))
    for key in ("first_step", "checkpoint") if kinds == {"serve"} else ():
        if (value := now["config"]["serve"].get(key)) and value != stored["config"].get("serve", {}).get(key):
            changes.append(f"serve.{key} is for a new run, and this one goes back with `rollout-farm roll-back`")
    for key, was in stored.get("fingerprint", {}).items():
        if not changes and key in ("tokenizer", "template") and now["fingerprint"].get(key, was) != was:
            changes.append(f"the model's {key} has changed")
    if changes:
        refusal = fork_refusal if "forked" in now else _refusal
        raise ConfigError(refusal(uri, "; ".join(changes[:5])))


def check_same_tasks(config: Config, digests: dict[tuple[str, str], str], uri: str) -> None:
    """Every task that the run has results for must still be there, unchanged. Empties `digests`."""
    for taskset in (*config.tasksets, *config.held_out):
        label = taskset.label
        wanted = {task_id for name, task_id in digests if name == label}
        # An endless taskset is searched far enough to hold the tasks that ran, and those that were in flight.
        reach = 2 * len(wanted) + 100_000 if taskset.endless else None
        for at, task in enumerate(iter_tasks(taskset, config.run.seed, any_order=True) if wanted else ()):
            if task.id in wanted and digests[label, task.id] != task.digest():
                raise ConfigError(_refusal(uri, f"the task {task.id!r} of {label!r} has changed"))
            wanted.discard(task.id)
            if not wanted or at == reach:
                break
        if wanted:
            raise ConfigError(_refusal(uri, f"the task {min(wanted)!r} of {label!r} has been changed or removed"))
    digests.clear()


def _fixed_in_serve(*configs: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Each config without what `serve` may change from step to step, and with the tasksets that all have."""
    shared = [
        label for label in by_label(configs[-1])["tasksets"] if all(label in by_label(c)["tasksets"] for c in configs)
    ]
    for config in configs:
        tasksets, held_out = by_label(config)["tasksets"], config.get("held_out", ())
        yield {name: section for name, section in config.items() if (name,) not in CHANGEABLE} | {
            "run": {key: value for key, value in config["run"].items() if ("run", key) not in CHANGEABLE},
            "tasksets": [tasksets[label] | {"run": None, "name": label} for label in shared],
            "held_out": [section | {"run": None} for section in held_out],
        }


def _changes(was: Any, now: Any, path: tuple[str, ...]) -> Iterator[str]:
    general = ["*" if at == 1 and path[0] in _LISTS else part for at, part in enumerate(path)]
    if was == now or ".".join(general) in _MAY_CHANGE:
        return
    if general in (["tasksets", "*", "run"], ["held_out", "*", "run"]):
        for own, value in leaves(difference({"limits": {}} | (was or {}), {"limits": {}} | (now or {}))):
            if not {own[0], ".".join(own)} & _MAY_CHANGE:
                yield f"{'.'.join((*path, *own))} has changed, and is now {value!r:.80}"
    elif isinstance(was, list) and isinstance(now, list) and len(path) == 1:
        if len(was) != len(now):
            yield f"it has {counted(len(was), f'[[{path[0]}]] section')}, not {len(now)}"
        for at, (one, other) in enumerate(zip(was, now, strict=False)):
            yield from _changes(one, other, (*path, str(at)))
    elif isinstance(was, dict) and isinstance(now, dict) and not _TABLES.intersection(path[-1:]):
        for key in (*was, *({"system_prompt", "run", "reasoning_effort"} & (now.keys() - was.keys()))):
            yield from _changes(was.get(key), now.get(key), (*path, key))
    else:
        yield f"{'.'.join(path)} was {was!r:.80} and is now {now!r:.80}"


def fork_refusal(uri: str, reason: str) -> str:
    """In the terms of `fork`, whose options set the keys of [run], and which has no --fresh."""
    reason = reason.replace("run.group_size", "--count")
    return f"cannot resume {uri}: {reason}. Undo the change, or give the fork a new --output"


def _refusal(uri: str, reason: str) -> str:
    return f"cannot resume {uri}: {reason}. Undo the change, add --fresh, or give the run a new run.output"
