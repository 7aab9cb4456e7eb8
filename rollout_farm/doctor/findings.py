"""What the checks have found. Every check ends with at least one finding, so that none is passed over in silence."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

from rollout_farm.errors import FarmError, describe

CHECKS = (
    *("config", "tasks", "model", "cluster", "versions", "gpus", "disks", "storage", "images"),
    *("oracle", "replicas", "rollout", "logprobs", "weights"),
)
Kind = Literal["ok", "warning", "problem", "skipped"]


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    kind: Kind
    text: str
    fix: str = ""
    nodes: tuple[str, ...] = ()


class Findings:
    def __init__(self) -> None:
        self.all: list[Finding] = []

    def ok(self, check: str, text: str) -> None:
        self.add(Finding(check, "ok", text))

    def warn(self, check: str, text: str) -> None:
        self.add(Finding(check, "warning", text))

    def problem(self, check: str, text: str, fix: str) -> None:
        self.add(Finding(check, "problem", text, fix))

    def skip(self, check: str, why: str) -> None:
        self.add(Finding(check, "skipped", why))

    def add(self, finding: Finding) -> None:
        """What several nodes have in common is one finding."""
        for at, known in enumerate(self.all):
            if replace(known, nodes=()) == replace(finding, nodes=()):
                self.all[at] = replace(known, nodes=(*known.nodes, *finding.nodes))
                return
        self.all.append(finding)

    @contextmanager
    def trying(self, check: str, fix: str) -> Iterator[None]:
        """An error inside is a problem of `check`, and the other checks go on."""
        try:
            yield
        except (FarmError, OSError) as error:
            self.problem(check, describe(error), fix)

    def problems(self, *checks: str) -> list[Finding]:
        """Of these checks, or of all."""
        return [each for each in self.all if each.kind == "problem" and each.check in (checks or CHECKS)]

    def passed(self, check: str) -> bool:
        return any(each.kind == "ok" and each.check == check for each in self.all)

    def skip_rest(self, why: str, checks: Iterable[str] = CHECKS) -> None:
        """Those of `checks` that have no finding yet."""
        for check in checks:
            if all(each.check != check for each in self.all):
                self.skip(check, why)

    def without(self, secrets: Iterable[str]) -> list[Finding]:
        """In the order of the checks, with `secrets` blanked."""
        found = sorted(self.all, key=lambda each: CHECKS.index(each.check))
        for secret in sorted(secrets, key=len, reverse=True):
            found = [replace(each, text=each.text.replace(secret, "[key]")) for each in found]
        return found
