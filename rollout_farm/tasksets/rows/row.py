"""One row, which knows where it came from."""

import re
from dataclasses import dataclass
from typing import Any

from rollout_farm.errors import ConfigError


def column_key(name: str) -> str:
    """What the spellings of one header have in common: " Task-ID " is "task_id"."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").replace("\u200b", "").strip()).lower()


@dataclass(frozen=True, slots=True)
class Row:
    values: dict[str, Any]
    where: str
    """Such as "tasks.csv, line 3"."""
    decimal_comma_likely: bool = False
    """Spreadsheets separate cells by semicolons where the comma is the decimal mark."""

    def column(self, *names: str) -> str | None:
        """This row's spelling of the first of `names` that it has."""
        for name in names:
            if name in self.values:
                return name
            matches = [key for key in self.values if column_key(key) == column_key(name)]
            if len(matches) > 1:
                raise self.error(f"both {matches[0]!r} and {matches[1]!r} could be the column {name!r}; rename one")
            if matches:
                return matches[0]
        return None

    def get(self, *names: str) -> Any:
        """None if it is absent, null, NaN or blank."""
        column = self.column(*names)
        value = None if column is None else self.values[column]
        return None if value != value or (isinstance(value, str) and not value.strip()) else value

    def require(self, *names: str) -> Any:
        if (column := self.column(*names)) is None:
            found = ", ".join(map(repr, self.values))
            raise self.error(f"there is no column {' or '.join(map(repr, names))}; the columns are {found:.300}")
        if (value := self.get(column)) is None:
            raise self.error(f"{column!r} is empty; fill it in or remove the row")
        return value

    def error(self, problem: str) -> ConfigError:
        return ConfigError(f"{self.where}: {problem}")
