"""One row, which knows where it came from."""

import json
import re
from functools import lru_cache
from typing import Any

import msgspec

from rollout_farm.errors import ConfigError


def column_key(name: str) -> str:
    """What the spellings of one header have in common: " Task-ID " is "task_id"."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").replace("\u200b", "").strip()).lower()


@lru_cache(maxsize=1024)
def _spellings(columns: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(key for key in columns if column_key(key) == column_key(name))


class Row(msgspec.Struct, frozen=True):
    values: dict[str, Any]
    where: str
    """Such as "tasks.csv, line 3"."""
    delimiter: str = ""
    """What separates its cells, which hints at the decimal mark."""
    flaw: str = ""
    """Why it could not be read. Asking for any column raises this, so that a taskset can refuse the row alone."""

    @property
    def place(self) -> str:
        """Such as "line 3": a name for a row that has no id."""
        return self.where.rpartition(", ")[2]

    def column(self, *names: str) -> str | None:
        """This row's spelling of the first of `names` that it has. "a.b" is the field `b` within the column `a`."""
        for name in names:
            if found := self._find(name):
                return found[0]
        return None

    def get(self, *names: str) -> Any:
        """None if it is absent, null, NaN or blank."""
        for name in names:
            if found := self._find(name):
                return filled(found[1])
        return None

    def _find(self, name: str) -> tuple[str, Any] | None:
        if self.flaw:
            raise self.error(self.flaw)
        if name in self.values:
            return name, self.values[name]
        matches = _spellings(tuple(self.values), name)
        if len(matches) > 1:
            raise self.error(f"both {matches[0]!r} and {matches[1]!r} could be the column {name!r}; rename one")
        if matches:
            return matches[0], self.values[matches[0]]
        outer, dot, field = name.rpartition(".")
        if not (dot and (found := self._find(outer))):
            return None
        inner = Row(_fields(found[1]), self.where)._find(field)
        return inner and (f"{found[0]}.{inner[0]}", inner[1])

    def require(self, *names: str) -> Any:
        if (value := self.get(*names)) is not None:
            return value
        if (column := self.column(*names)) is None:
            outer = {name.partition(".")[0] for name in names if "." in name}
            nested = [f"{key}.{field}" for key in outer for field in _fields(self.get(key))]
            found = ", ".join(map(repr, (*self.values, *nested)))
            raise self.error(f"there is no column {' or '.join(map(repr, names))}; the columns are {found:.300}")
        raise self.error(f"{column!r} is empty; fill it in or remove the row")

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")


def filled(value: Any) -> Any:
    """None for a cell that is null, NaN or blank."""
    return None if value != value or (isinstance(value, str) and not value.strip()) else value


def _fields(value: Any) -> dict[str, Any]:
    """Of an object or a list, which a CSV file holds as JSON text."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return {}
    if isinstance(value, list):
        return {str(at): item for at, item in enumerate(value)}
    return value if isinstance(value, dict) else {}
