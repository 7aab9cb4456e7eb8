"""From the config of a verifiers v1 evaluation to one of ours. A key with no counterpart is named, never dropped."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from rollout_farm.errors import ConfigError
from rollout_farm.plugins import installed

Table = dict[str, Any]
# What verifiers takes where its config is silent.
_MODEL, _BASE_URL, _KEY = "deepseek/deepseek-v4-flash", "https://api.pinference.ai/api/v1", "PRIME_API_KEY"
_HARBOR_DATASETS = {
    "primeintellect/terminal-bench-2": "terminal-bench/terminal-bench-2",
    "harbor": "harbor/hello-world",
}
_HARNESSES = {"null": "chat", "bash": "bash", "claude_code": "claude-code"}
_SAME_KEYS = {
    "claude-code": ("skills", "disabled_tools"),
    "kimi-code": ("skills", "disabled_tools"),
    "pi": ("skills", "disabled_tools"),
    "codex": ("skills",),  # Its `disabled_tools` are Codex's features there, and tools here.
}
_RUNTIMES = {"podman": "docker", "apptainer": "bubblewrap"}
_ONLY_FOR_ITS_COMMAND = ("verbose", "v", "rich", "push", "serve", "dry_run", "clean", "resume", "run")
_ONLY_OF_AGENTS = {"harness", "runtime", "model", "client", "sampling", "max_turns"}


@dataclass
class Converted:
    config: Table = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What will differ from a run under verifiers."""


def convert(theirs: Mapping[str, Any], interpreter: Mapping[str, Any], name: str) -> Converted:
    """`interpreter` holds the taskset's `package` or `python`, if the user gave one. `name` is the run's."""
    try:
        return _Conversion(copy.deepcopy(dict(theirs)), dict(interpreter)).run(name)
    except (AttributeError, TypeError) as error:
        raise ConfigError(f"this is not a config of verifiers v1, as a value has the wrong type: {error}") from None


class _Conversion:
    """It takes each key out of `theirs` as it is used."""

    def __init__(self, theirs: Table, interpreter: Table) -> None:
        self._theirs, self._interpreter, self._made = theirs, interpreter, Converted()
        self._env: Table = theirs.get("env", {})
        self._agents = {
            role: each
            for role, each in self._env.items()
            if role == "agent" or (role != "taskset" and isinstance(each, dict) and each.keys() & _ONLY_OF_AGENTS)
        }

    def run(self, name: str) -> Converted:
        theirs, ours = self._theirs, self._made.config
        id = self._env.get("taskset", {}).pop("id", None)
        if not isinstance(id, str):
            raise ConfigError("this is not a config of verifiers v1, as it has no env.taskset.id")
        client = theirs.get("client", {})
        client.pop("type", None)
        ours["model"] = policy = _model(_take(theirs, "model", "m") or _MODEL, client, theirs.get("sampling", {}), {})
        ours["sampling"] = _sampling(theirs.get("sampling", {}))
        self._convert_runtime()
        is_harbor = id in _HARBOR_DATASETS and not (self._interpreter or self._env.get("id"))
        taskset = self._harbor(id) if is_harbor else self._verifiers(id, policy)
        select = theirs.get("select", {})
        limit = _take(theirs, "num_tasks", "n") or _take(select, "limit", "n")
        if shuffle := _take(theirs, "shuffle", "s") or _take(select, "shuffle", "s"):
            self._made.notes.append("`shuffle` draws other tasks than verifiers does")
        ours["tasksets"] = [taskset | _given(limit=limit, shuffle=shuffle)]
        ours["run"] = _given(
            output=f"{_take(theirs, 'output_dir', 'o') or 'outputs'}/{theirs.get('run', {}).get('name', name)}",
            group_size=_take(theirs, "num_rollouts", "group_size", "rollouts_per_example", "r"),
            concurrency=_take(theirs, "max_concurrent", "c"),
            seed=_take(select, "seed"),
        )
        _take(theirs, *_ONLY_FOR_ITS_COMMAND)
        if left := list(_keys_in(theirs)):
            raise ConfigError(f"these keys have no counterpart here: {', '.join(left)}. Remove them, and convert again")
        self._made.config = {section: values for section, values in ours.items() if values}
        return self._made

    def _convert_runtime(self) -> None:
        kinds = {each.get("runtime", {}).pop("type", None) for each in self._agents.values()} - {None}
        if len(kinds) > 1:
            raise ConfigError(f"its agents have different runtimes ({', '.join(sorted(kinds))}), and a run has one")
        for kind in kinds:
            if (ours := _RUNTIMES.get(kind, kind)) not in installed("runtimes"):
                raise ConfigError(
                    f"there is no runtime {kind!r}; use one of {', '.join(sorted(installed('runtimes')))}"
                )
            self._made.config["runtime"] = {"id": ours}
            self._made.notes += [f"the runtime {ours!r} stands in for {kind!r}"] * (ours != kind)
        if not kinds:
            self._made.notes.append("sandboxes are local, where verifiers has Prime's; see [runtime]")

    def _convert_harness(self, agent: Table) -> None:
        """One of ours in place of verifiers' of that name. Any other stays for verifiers to run."""
        id = agent.get("harness", {}).get("id", "bash")
        if (ours := _HARNESSES.get(id, id.replace("_", "-"))) in installed("harnesses"):
            _take(harness := agent.get("harness", {}), "id")
            keys = {key: _take(harness, key) for key in ("version", *_SAME_KEYS.get(ours, ()))}
            self._made.config["harnesses"] = [_given(id=ours, **keys)]
            self._made.notes += ["our `bash` has its own system prompt, and no `edit` tool"] * (ours == "bash")
            if left := list(_keys_in(harness)):
                raise ConfigError(f"our harness {ours!r} has no counterpart of {', '.join(left)}. Remove that first")

    def _harbor(self, id: str) -> Table:
        taskset, agent = self._env["taskset"], self._agents.get("agent", {})
        self._convert_harness(agent)
        self._made.config["limits"] = _given(
            max_turns=_take(agent, "max_turns"),
            max_tokens=_take(agent, "max_output_tokens"),
            timeout=_take(agent.get("timeout", {}), "rollout"),
        )
        if _take(taskset, "ignore_timeouts") is not False:
            self._made.notes.append("each task's own time limits hold, as under Harbor; verifiers ignores them")
        dataset = _take(taskset, "dataset") or _HARBOR_DATASETS[id]
        scale, names = _take(taskset, "timeout_multiplier"), _take(taskset, "tasks")
        include = names and [f"*/{name}" if "/" in dataset and "/" not in name else name for name in names]
        return _given(id="harbor", dataset=dataset, timeout_multiplier=scale, include=include)

    def _verifiers(self, id: str, policy: Table) -> Table:
        models = {}
        for role, agent in self._agents.items():
            if "model" in agent or "client" in agent:
                name = _take(agent, "model") or policy["name"]
                models[role] = _model(name, agent.pop("client", {}), agent.get("sampling", {}), policy)
        self._made.config["models"] = models
        named = [each for each in self._agents.values() if "harness" in each]
        if len(named) == len(self._agents) == 1:
            self._convert_harness(named[0])
        elif len(self._agents) > 1:
            self._convert_harness({})  # For those that name none.
        else:
            self._made.notes.append("the harness is `chat`, where verifiers has `bash`; see [[harnesses]]")
        interpreter = self._interpreter or {"package": f"hub:{id}"}
        if not self._interpreter and "/" not in id:
            raise ConfigError(
                f"say where {id!r} comes from: --package ./FOLDER, or --python with verifiers' interpreter"
            )
        args, rest = self._env.pop("taskset"), _pruned(self._theirs.pop("env"))
        roles = {role: role for role in models}
        return _given(id="verifiers", env=id, **interpreter, args=args, env_config=rest, models=roles)


def _model(name: str, client: Table, sampling: Table, fallback: Table) -> Table:
    base_url = _take(client, "base_url") or fallback.get("base_url", _BASE_URL)
    key = _take(client, "api_key_var") or fallback.get("api_key_env", _KEY)
    if left := list(_keys_in(client)):
        raise ConfigError(f"a client's {', '.join(left)} has no counterpart here. Remove that, and convert again")
    effort = _take(sampling, "reasoning_effort") or fallback.get("reasoning_effort")
    return _given(name=name, engine="endpoint", base_url=base_url, api_key_env=key, reasoning_effort=effort)


def _sampling(theirs: Table) -> Table:
    most = _take(theirs, "max_tokens", "max_completion_tokens")
    return _given(**{key: _take(theirs, key) for key in ("temperature", "top_p", "top_k")}, max_tokens=most)


def _take(table: Table, *aliases: str) -> Any:
    values = [table.pop(alias) for alias in aliases if alias in table]
    return values[0] if values else None


def _given(**values: Any) -> Table:
    return {key: value for key, value in values.items() if value is not None and value != {}}


def _pruned(table: Table) -> Table:
    return _given(**{key: _pruned(value) if isinstance(value, dict) else value for key, value in table.items()})


def _keys_in(table: Table) -> Iterator[str]:
    for key, value in table.items():
        yield from (f"{key}.{inner}" for inner in _keys_in(value)) if isinstance(value, dict) else [key]
