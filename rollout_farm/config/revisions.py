"""A run's settings from step to step: its config, and the changes in its journal laid over that in order."""

import json
from bisect import bisect_right
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from rollout_farm.config.config import Config
from rollout_farm.config.patches import Key, leaves, patched
from rollout_farm.config.source import Source
from rollout_farm.store.events import SettingsChanged

_ROLLOUT_SECTIONS = ("harnesses", "runtime", "sampling", "limits")


@dataclass(eq=False)
class Revision:
    """One set of settings. Every rollout of a group runs under the same one."""

    id: str
    """Empty for the one that the command began with, which every worker has loaded."""
    values: dict[str, Any]
    folder: Path
    config: Config
    _digests: dict[str, str] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads the plug-ins itself."""
        return {"id": self.id, "values": self.values if self.id else {}}

    @property
    def source(self) -> Source:
        return Source(self.values, self.folder)

    def digest(self, taskset: str) -> str:
        """Of all that decides how the taskset's groups are run. Empty if it is not in this revision."""
        if not self._digests:
            stored = self.config.resolved(self.folder)
            shared = {name: stored[name] for name in _ROLLOUT_SECTIONS} | {"group_size": self.config.run.group_size}
            for label, section in zip(self.config.per_taskset, (*stored["tasksets"], *stored["held_out"]), strict=True):
                own = {key: value for key, value in (section.get("run") or {}).items() if key != "advantages"}
                text = json.dumps([shared, own], sort_keys=True)
                self._digests[label] = xxhash.xxh3_64_hexdigest(text.encode())
        return self._digests.get(taskset, "")


class Revisions:
    """`config` is the loaded `source`, as the user gave it. `first` is the step at which this command begins."""

    def __init__(
        self, config: Config, source: Source | None = None, changes: Sequence[SettingsChanged] = (), first: int = 0
    ) -> None:
        self.given = Revision("", source.values if source else {}, source.folder if source else Path(), config)
        self.changes = sorted(changes, key=lambda change: change.step)
        self._steps = [change.step for change in self.changes]
        self._loaded: dict[int, Revision] = {}
        """By how many of the changes they have."""
        self._first: Revision | None = None
        self.first = self._first = self.at(first)

    def at(self, step: int) -> Revision:
        """Raises ConfigError if the changes up to `step` do not make a valid config."""
        count = bisect_right(self._steps, step)
        if count not in self._loaded:
            self._loaded.setdefault(count, self._load(self.changes[:count]))
        return self._loaded[count]

    def since(self, step: int) -> list[Revision]:
        """That of `step`, and those that are to come."""
        return [self.at(each) for each in dict.fromkeys([step, *(later for later in self._steps if later > step)])]

    def plus(self, change: SettingsChanged, now: int) -> "Revisions":
        """The revisions from the step `now` to that of `change` stay the same objects."""
        at = bisect_right(self._steps, change.step)
        more = self.with_changes([*self.changes[:at], change, *self.changes[at:]])
        kept = range(bisect_right(self._steps, now), at + 1)
        more._loaded = {count: revision for count, revision in dict(self._loaded).items() if count in kept}
        return more

    def with_changes(self, changes: Sequence[SettingsChanged]) -> "Revisions":
        other = copy(self)
        other.changes, other._steps, other._loaded = list(changes), [each.step for each in changes], {}
        return other

    @property
    def changed_sections(self) -> list[str]:
        """Those that a change has touched, for the run or for one of its tasksets."""
        keys = (key for change in self.changes for key, _ in leaves(change.settings))
        return sorted({key[3] if key[0] == "tasksets" and key[2:3] == ("run",) and key[3:] else key[0] for key in keys})

    def _load(self, changes: Sequence[SettingsChanged]) -> Revision:
        given, settings = self.given, _live_settings(changes)
        values = patched(given.values, settings) if settings else given.values
        if self._first and values == self._first.values:
            return self._first
        config = Config.load(Source(values, given.folder)) if settings else given.config
        id = xxhash.xxh3_64_hexdigest(repr(values).encode(errors="replace")) if self._first else ""
        return Revision(id, values, given.folder, config)


def _live_settings(changes: Sequence[SettingsChanged]) -> dict[Key, Any]:
    """In the order in which to set them. An edit is in the config already, so it only undoes what it overlaps."""
    settings: dict[Key, Any] = {}
    for change in changes:
        for key, value in leaves(change.settings):
            # A taskset that has been written into the config is as it stands there.
            scope = key[:2] if change.edited and key[::2] == ("tasksets", "id") else key
            for old in list(settings):
                if old[: len(scope)] == scope or (change.edited and key[: len(old)] == old):
                    del settings[old]
            if not change.edited:
                settings[key] = value
    return settings
