"""`${NAME}` in a task. It gets only the host's variables that the config allows, and they stay out of the logs."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rollout_farm.errors import ConfigError, Failure

_REFERENCE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}")
# Hiding a value such as "1" would ruin a log, and protect nothing.
_SHORTEST_SECRET = 6


@dataclass(frozen=True, slots=True)
class HostVariables:
    allowed: tuple[str, ...]

    def check(self, key: str, values: Mapping[str, str], embedded: bool = False) -> None:
        for name, value in values.items():
            for found in _references(value, embedded):
                if found[1] not in self.allowed and found[2] is None:
                    raise ConfigError(
                        f"{key}.{name} asks for the host's variable {found[1]}; add it to `host_env` to allow that"
                    )

    def resolve(self, values: Mapping[str, str], embedded: bool = False) -> dict[str, str]:
        """In `env`, Harbor fills in only a value that is one reference. In headers, references are `embedded`."""
        return {
            name: _REFERENCE.sub(self._value, value) if _references(value, embedded) else value
            for name, value in values.items()
        }

    def secrets(self) -> dict[str, str]:
        return {name: value for name in self.allowed if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET}

    def redact(self, text: str) -> str:
        for name, value in sorted(self.secrets().items(), key=lambda secret: -len(secret[1])):
            text = text.replace(value, f"${{{name}}}")
        return text

    def _value(self, found: re.Match[str]) -> str:
        value = os.environ.get(found[1], found[2]) if found[1] in self.allowed else found[2]
        if value is None:
            raise Failure("setup", f"the task needs the variable {found[1]}, which is not set on this node", False)
        return value


def _references(value: str, embedded: bool) -> Iterable[re.Match[str]]:
    return [found for found in _REFERENCE.finditer(value) if embedded or found[0] == value]
