"""Finds what a config names: an entry point, `file.py:Name` or `package.module:Name`."""

import traceback
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any, Literal, TypeVar

from rollout_farm.errors import ConfigError, describe
from rollout_farm.settings import Settings
from rollout_farm.user_code import import_source

Group = Literal["tasksets", "harnesses", "runtimes", "dialects", "programs", "judges", "engines", "tool_formats"]
Plugin = TypeVar("Plugin", bound=Settings)
T = TypeVar("T")


@cache
def installed(group: Group) -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in _entry_points().select(group=f"rollout_farm.{group}")}


@cache
def _entry_points() -> Any:
    """Reads a file of every installed package, so once for all groups."""
    return entry_points()


def load_plugin(group: Group, id: str, folder: Path) -> Any:
    if ":" in id:
        return load_object(id, folder)
    if id not in installed(group):
        names = ", ".join(sorted(installed(group)))
        raise ConfigError(f"{id!r} is not among the installed {group} ({names}); name your own as 'file.py:Class'")
    try:
        return installed(group)[id].load()
    except Exception as error:
        raise ConfigError(f"the plug-in {id!r} failed to load: {describe(error)}") from error


def load_class(group: Group, base: type[T], id: str, folder: Path) -> type[T]:
    plugin = load_plugin(group, id, folder)
    problem = f"{id!r} is not a complete subclass of rollout_farm.{base.__name__}"
    if not (isinstance(plugin, type) and issubclass(plugin, base)):
        raise ConfigError(problem)
    if missing := getattr(plugin, "__abstractmethods__", ()):
        raise ConfigError(f"{problem}: it lacks {', '.join(sorted(missing))}")
    return plugin


def load_section(group: Group, base: type[Plugin], values: dict[str, Any], folder: Path, where: str) -> Plugin:
    """The plug-in that a config section names by `id`, set up with the section's keys."""
    name = values.get("id")
    if not name or not isinstance(name, str):
        raise ConfigError(f"{where}.id is required: the name of a {base.__name__.lower()}, or 'file.py:Class'")
    try:
        plugin = load_class(group, base, name, folder)
    except ConfigError as error:
        raise ConfigError(f"{where}.id: {error}") from error
    return plugin.parse(values, folder, where)


def load_object(reference: str, folder: Path) -> Any:
    """The object that `reference` names. Files and packages are looked for in `folder`."""
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise ConfigError(f"{reference!r} should look like 'file.py:name' or 'package.module:name'")
    try:
        module = import_source(source, folder)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(_why_not_imported(source, error)) from error
    if not hasattr(module, name):
        raise ConfigError(f"{source} defines no {name!r}")
    return getattr(module, name)


def _why_not_imported(source: str, error: BaseException) -> str:
    name = Path(source).name if source.endswith(".py") else f"{source.rpartition('.')[2]}.py"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(name)]
    line = f", line {frames[-1].lineno}," if frames else ""
    needs_package = isinstance(error, ImportError) and "no known parent package" in str(error)
    advice = "; for relative imports, put it in a folder beside the config, with an __init__.py" * needs_package
    return f"{source}{line} failed to import: {describe(error)}{advice}"
