"""A committed step, as one rank sees it."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import pyarrow as pa

from rollout_farm.errors import ConfigError
from rollout_farm.store.reader import Run
from rollout_farm.store.requests import read_groups
from rollout_farm.trace.outcome import role_of
from rollout_farm.trainers.packing import Overlong, Packing
from rollout_farm.trainers.padding import check_pad_to
from rollout_farm.trainers.sample import Sample

if TYPE_CHECKING:
    from rollout_farm.trainers.dataset import MicroBatches


@dataclass(frozen=True, slots=True)
class RequestedGroup:
    position: int
    """Of its task in the request."""
    taskset: str
    harness: str
    task_id: str
    group_id: str
    rollouts: list[list[Sample]]
    """One for each member: its samples, with the final branch last. A member that failed has none."""


class Step:
    number: int
    rank: int | None
    ranks: int

    def __init__(self, run: Run, number: int, rank: int | None) -> None:
        self.run, self.number, self.rank = run, number, rank
        self.ranks = run.ranks(number)

    def __repr__(self) -> str:
        return f"Step({self.run.folder.uri!r}, {self.number}, rank={self.rank})"

    @cached_property
    def samples(self) -> pa.Table:
        """This rank's shard, or without a rank the whole step."""
        return self.run.samples(self.number, self.rank)

    @cached_property
    def _whole(self) -> pa.Table:
        return self.run.samples(self.number, unpack=False)

    def micro_batches(self, max_tokens: int, overlong: Overlong = "error", pad_to: int = 1) -> "MicroBatches":
        """A torch dataset of this rank's samples, packed into rows of up to `max_tokens`, a multiple of `pad_to`."""
        from rollout_farm.trainers.dataset import MicroBatches

        if self.rank is None:
            raise ConfigError("micro-batches are one rank's: give the Feed a rank")
        packing = Packing(self.run, self.number, self.rank, max_tokens, overlong)
        check_pad_to(pad_to, max_tokens)
        return MicroBatches(packing, self.rank, pad_to)

    def groups(self, by: Literal["role", "agent"] = "role") -> list[list[list[Sample]]]:
        """The samples of every rank: by group, then rollout, then branch, with a rollout's final branch last.

        With several agents, each role is a group, and each agent's trace a rollout. By "agent", "solver#1" and
        "solver#2" are apart too, so that no group is larger than `run.group_size`.
        """
        if by not in ("role", "agent"):
            raise ConfigError(f"groups are by 'role' or by 'agent', not {by!r}")
        found: dict[tuple[str, str], dict[str, list[Sample]]] = defaultdict(lambda: defaultdict(list))
        samples = Sample.all_of(self._whole)
        order = ("group_id", "agent", "rollout_id", "is_final_branch", "branch")
        for sample in sorted(samples, key=lambda sample: [sample[column] for column in order]):
            name = sample["agent"] if by == "agent" else role_of(sample["agent"])
            found[sample["group_id"], name][sample["trace_id"]].append(sample)
        return [list(rollouts.values()) for rollouts in found.values()]

    def requested(self) -> list[RequestedGroup]:
        """The samples of every rank, in the order of the request: a group for each task under each of its harnesses."""
        history = self.run.history
        if (accepted := history.requests.get(self.number)) is None:
            raise ConfigError(f"step {self.number} of {self.run.folder.uri} was not requested; use `groups`")
        members: dict[str, list[Sample]] = defaultdict(list)
        samples = Sample.all_of(self._whole)
        for sample in sorted(samples, key=lambda each: (each["agent"], each["is_final_branch"], each["branch"])):
            members[sample["rollout_id"]].append(sample)
        groups = []
        for id, asked in zip(history.plan(self.number).group_ids, read_groups(self.run.folder, accepted), strict=True):
            rollouts = [members[f"{id}-{at}"] for at in range(asked.size)]
            groups.append(RequestedGroup(asked.position, asked.taskset, asked.harness, asked.task_id, id, rollouts))
        return groups
