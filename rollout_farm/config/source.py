"""Reads a config file, and applies `KEY=VALUE` overrides to it."""

import json
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollout_farm.documents import flaw_in
from rollout_farm.errors import ConfigError
from rollout_farm.text_files import read_text

# Characters that are pasted in from a web page or a word processor and are hard to see, each with our advice.
_PASTED = {
    "=\\s*[\u201c\u2018]": "use straight quotes",
    "\u00a0": "replace its no-break spaces with plain ones",
    r"\A\s*```": "remove the ``` lines",
}


@dataclass(frozen=True, slots=True)
class Source:
    """A config before validation. It is what travels to other nodes, each of which loads the plug-ins itself."""

    values: dict[str, Any]
    folder: Path


def read_source(path: Path, overrides: Sequence[str] = ()) -> Source:
    try:
        text = read_text(path)
        values = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        hint = "".join(f"; {advice}" for pattern, advice in _PASTED.items() if re.search(pattern, text))
        raise ConfigError(f"{path} cannot be parsed: {error}{hint}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} should hold an object with sections such as 'model'")
    if flaw := flaw_in(values):
        raise ConfigError(f"{path}: {flaw}")
    for override in overrides:
        apply_override(values, override)
    return Source(values, path.absolute().parent)


def parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    parts = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(parts):
        raise ConfigError(f"{override!r} should look like KEY=VALUE, such as run.group_size=8")
    try:
        return parts, _value_of(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"cannot set {key!r:.80}: {error}") from None


def apply_override(values: dict[str, Any], override: str) -> None:
    key, (parts, value) = override.partition("=")[0], parse_override(override)
    try:
        _set(values, parts, value, key)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"cannot set {key!r:.80}: {error}") from None
    if flaw := flaw_in(values):
        raise ConfigError(f"cannot set {key!r:.80}: {flaw}")


def _value_of(text: str) -> Any:
    try:
        return None if text == "null" else tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _set(holder: Any, parts: list[str], value: Any, key: str) -> None:
    name, *rest = parts
    place: Any = name
    if isinstance(holder, list):
        if not name.isdecimal():  # `tasksets.limit=8` applies to every taskset.
            for item in holder:
                _set(item, parts, value, key)
            return
        if (place := int(name)) >= len(holder):
            raise ConfigError(f"cannot set {key}: there are only {len(holder)}, and they are counted from 0")
    elif not isinstance(holder, dict):
        raise ConfigError(f"cannot set {key}: what comes before {name!r} is not a section")
    elif rest:
        holder.setdefault(name, {})
    if rest:
        _set(holder[place], rest, value, key)
    else:
        holder[place] = value
