"""Generated sums, for a first run and for checking that training works. Nothing is downloaded."""

import operator
import random
from collections.abc import Iterator
from typing import Literal

import xxhash
from pydantic import Field, PositiveInt

from rollout_farm.errors import ConfigError, counted
from rollout_farm.tasksets import answers
from rollout_farm.tasksets.base import Taskset
from rollout_farm.tasksets.hooks import reward
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.trace import Trace

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# So many draws in a row that give nothing new mean that the split is used up.
_MOST_REPEATS = 200_000


class Arithmetic(Taskset):
    count: PositiveInt = 16
    """The taskset has this many tasks."""
    digits: int = Field(default=2, ge=1, le=100)
    """Each of the two operands has at most this many digits."""
    operations: tuple[Literal["+", "-", "*"], ...] = Field(default=("+",), min_length=1)
    """Each task uses one of these operations."""
    split: Literal["train", "test"] = "train"
    """A fifth of all pairs of operands belongs to "test", in either order and whatever the other keys say. No pair is
    in both splits.
    """
    seed: int = 0
    """The seed from which the operands are drawn."""

    def tasks(self) -> Iterator[Task]:
        draw = random.Random(self.seed)
        seen: set[str] = set()
        misses = 0
        while len(seen) < self.count:
            a, b, sign = draw.randrange(10**self.digits), draw.randrange(10**self.digits), draw.choice(self.operations)
            held_out = xxhash.xxh3_64_intdigest(f"{min(a, b)} {max(a, b)}".encode()) % 5 == 0
            if (name := f"{a}{sign}{b}") not in seen and held_out == (self.split == "test"):
                seen.add(name)
                misses = 0
                yield Task(id=name, prompt=f"What is {a} {sign} {b}?", answer=str(_OPERATIONS[sign](a, b)))
            elif (misses := misses + 1) > _MOST_REPEATS:
                sums = counted(len(seen), "sum")
                raise ConfigError(f"the {self.split} split has only {sums}; lower `count` or raise `digits`")

    @reward(isolated=False)
    def correct(self, task: Task, trace: Trace) -> bool:
        return answers.number(task, trace)
