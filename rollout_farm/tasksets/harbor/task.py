"""A Harbor task, which is known by the content of its files and not by where they lie."""

from typing import ClassVar

import xxhash

from rollout_farm.tasksets.harbor.plan import Plan
from rollout_farm.tasksets.harbor.sources import Origin
from rollout_farm.tasksets.task import Task


class HarborTask(Task):
    origin: Origin
    files_digest: str
    overrides: str
    """The config's changes to it, in words."""
    plan: Plan
    """How to run the task, with the paths of the node that loaded or localized it."""

    needs_shell: ClassVar[bool] = True

    @property
    def expected_seconds(self) -> float | None:
        return sum(stage.timeout or 0 for stage in self.plan.stages) or None

    def content(self) -> str:
        return self.files_digest

    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(f"{self.id}\0{self.files_digest}\0{self.overrides}".encode())
