"""The `[tree]` section: which rollouts of a group begin from the turns of another."""

from pydantic import Field, PositiveInt, field_validator

from rollout_farm.settings import Settings


class Tree(Settings):
    turns: tuple[PositiveInt, ...] = ()
    """A training group branches after each of these turns. By default every rollout begins at the task's start."""
    width: int = Field(2, ge=2)
    """At each of those turns, a rollout goes on in this many ways."""

    @field_validator("turns")
    @classmethod
    def _in_order(cls, turns: tuple[int, ...]) -> tuple[int, ...]:
        if list(turns) != sorted(set(turns)):
            raise ValueError(f"give each turn once, in rising order, as in {sorted(set(turns))}")
        return turns

    @property
    def endings(self) -> int:
        """Of one whole tree. A larger group holds several."""
        return int(self.width ** len(self.turns))

    def parent(self, place: int) -> tuple[int, int] | None:
        """For the rollout at a place in its group: the earlier place that it branches off, and after which turn."""
        stride = 1
        for turn in reversed(self.turns):
            if past := place % (stride := stride * self.width):
                return place - past, turn
        return None
