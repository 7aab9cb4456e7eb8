"""How models write tool calls. A new format is one class, and one entry point in `rollout_farm.tool_formats`."""

from pathlib import Path

from rollout_farm.plugins import installed, load_class
from rollout_farm.tokens.formats.base import ToolFormat


def load_format(name: str, folder: Path = Path()) -> ToolFormat:
    return load_class("tool_formats", ToolFormat, name, folder)(name)  # type: ignore[type-abstract]


def installed_formats() -> list[ToolFormat]:
    """Ours come first, so that installing another never changes what probing finds for a model that we know."""
    formats = map(load_format, sorted(installed("tool_formats")))
    return sorted(formats, key=lambda each: not type(each).__module__.startswith(f"{__name__}."))
