"""Digests of the user's own code, for each part of a config that has some. They are kept in run.json.

Each file has two. `checkable` covers what only `tasks` and the hooks that take just the task and the trace use: after a
change there, the stored run shows whether it matters. `acting` covers the rest, whose effects cannot be had again.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from rollout_farm.config.config import Config
from rollout_farm.farm.resume.definitions import Definition, Definitions, is_dynamic
from rollout_farm.farm.resume.modules import Module, find_modules
from rollout_farm.farm.resume.packages import data_files, named_by, source_trees
from rollout_farm.settings import Settings
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import Hook, Hooks
from rollout_farm.user_code import import_root

_REFERENCE = re.compile(r"(.{1,200}\.py|\w+(?:\.\w+)*):(\w+)")
_KEYS_OF_CODE = ("id", "reward", "function", "estimator")


class _Entry(NamedTuple):
    """Where the farm enters the user's code. Without a name, that is anywhere in the file."""

    module: Module
    name: str = ""


def code_of(config: Config, folder: Path) -> dict[str, Any]:
    harnesses = config.harnesses_in_use
    parts: dict[str, Any] = {
        **{f"taskset {each.label}": each for each in (*config.tasksets, *config.held_out)},
        **{f"harness {each.label}": [h for h in harnesses if h.label == each.label] for each in harnesses},
        **{f"judge {each.label}": each for each in config.judges},
        "program": config.program,
        "rewrites": config.rewrites,
        "advantages": [each.advantages for each in (config, *config.per_taskset.values())],
        "tool formats": [model.tool_format for model in config.engines.values()],
    }
    entries = {name: list(_entries(part, folder.absolute(), "id")) for name, part in parts.items()}
    code = {name: _fingerprint(parts[name], found, folder.resolve()) for name, found in entries.items() if found}
    for judge in config.judges:
        # What a judge is told is as much a part of it as its code.
        if isinstance(file := getattr(judge, "source_file", None), Path) and file.is_file():
            files = code.setdefault(f"judge {judge.label}", {"files": {}, "weights": {}})["files"]
            files[file.name] = {"acting": xxhash.xxh3_64_hexdigest(file.read_bytes()), "checkable": ""}
    return code


def _checkable_hooks(hooks: Hooks) -> list[Hook]:
    return [hook for hook in (*hooks.of("reward"), *hooks.of("metric")) if set(hook.wants) <= {"task", "trace"}]


def _fingerprint(part: object, entries: list[_Entry], folder: Path) -> dict[str, Any]:
    hooks = Hooks(part) if isinstance(part, Taskset) else None
    trees = source_trees([entry.module for entry in entries], folder)
    code = Definitions(trees, {hook.name for hook in hooks.of("tool")} if hooks else ())
    whole_files = {module.name for module, name in entries if not name or not code.named(module.name, name)}
    entered = {each for module, name in entries for each in code.named(module.name, name)}
    entered |= {each for each in code.all if each.file in whole_files}
    methods = {member for each in entered for member in each.members}

    checkable: set[Definition] = set()
    helpers: set[Definition] = set()
    if hooks:
        names = {hook.name for hook in _checkable_hooks(hooks)}
        checkable = {each for each in methods if each.name in (*names, "tasks")}
        checkable |= {each for each in entered if each.name in names}
        ours = {name for cls in type(part).__mro__ if not _file_of(cls) for name in vars(cls)}
        helpers = {each for each in methods if each.name not in (*ours, *hooks.named)}

    first = [*entered - checkable, *code.run_on_import()]
    used = code.used_by([*first, *checkable], helpers)
    first += filter(_is_task_class, used)  # Any hook may call a task's methods.
    # What nothing names may be called all the same: a method by a library, and anything by `getattr`.
    first += [each for each in code.all if each not in used] if is_dynamic(used) else list(helpers - used)
    acting = code.used_by(first, checkable | helpers)
    files = {
        module.name: {"acting": code.digest(acting, module.name), "checkable": code.digest(used - acting, module.name)}
        for module in trees
    }
    data = data_files(trees, folder)
    files |= {name: {"acting": "", "checkable": digest} for name, digest in named_by(used - acting, data).items()}
    files |= {name: {"acting": digest, "checkable": ""} for name, digest in named_by(acting, data).items()}
    weights = {hook.name: hook.role.weight for hook in hooks.of("reward")} if hooks else {}
    return {"files": files, "weights": weights}


def _is_task_class(each: Definition) -> bool:
    return isinstance(each.node, ast.ClassDef) and any(ast.unparse(base).endswith("Task") for base in each.node.bases)


def _entries(value: object, folder: Path, key: str = "") -> Iterator[_Entry]:
    if isinstance(value, Settings):
        yield from (_Entry(module, cls.__name__) for cls in type(value).__mro__ if (module := _file_of(cls)))
        yield from map(_Entry, _programs(value, folder))
        for name, item in value:
            yield from _entries(item, folder, name)
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _entries(item, folder, key)
    elif isinstance(value, str) and (found := _REFERENCE.fullmatch(value)):
        source, name = found.groups()
        if source.endswith(".py"):
            yield from (_Entry(module, name) for module in _script(folder / source, folder))
        elif key in _KEYS_OF_CODE:
            yield from (_Entry(module, name) for module in find_modules(source)[-1:])


def _file_of(cls: type) -> Module | None:
    """None for a class of ours, or of what ours are built on."""
    if cls.__module__.startswith("_rollout_farm_"):  # The config named its file.
        return next(_script(Path(sys.modules[cls.__module__].__file__ or "")), None)
    return None if cls in Settings.__mro__ else next(reversed(find_modules(cls.__module__)), None)


def _programs(section: Settings, folder: Path) -> Iterator[Module]:
    """The user's Python files that a built-in runs in another process."""
    match dict(section):
        case {"id": "verifiers", "env": str(env)}:
            stem = env.rpartition("/")[2].partition("@")[0].replace("-", "_")
            names = (f"{stem}.py", f"{stem}/__init__.py")
            yield from (Module(name, folder / name) for name in names if (folder / name).is_file())
        case {"id": "command", "command": command, "path": path}:
            for word in re.split(r"[\s;&|]+", command) if isinstance(command, str) else command:
                file = re.sub(r"\$\{?ROLLOUT_FARM_PATH\}?", lambda _: str(path), re.sub("[\"']", "", word))
                yield from _script(Path(file)) if re.fullmatch(r"/.{1,250}\.py", file) else ()


def _script(path: Path, folder: Path | None = None) -> Iterator[Module]:
    """With the config's `folder`, a file in a package is named as a module of that package."""
    if (file := path.resolve()).is_file():
        root = import_root(file, folder.resolve()) if folder else file.parent
        yield Module(file.relative_to(root).as_posix(), file)
