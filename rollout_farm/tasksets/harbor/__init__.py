"""Tasks in Harbor's format, such as Terminal-Bench."""

from rollout_farm.tasksets.harbor.taskset import Harbor

__all__ = ["Harbor"]
