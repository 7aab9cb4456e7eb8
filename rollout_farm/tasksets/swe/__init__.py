"""Issues to fix in real repositories: the rows of SWE-bench and the data sets like it."""

from rollout_farm.tasksets.swe.taskset import Swe

__all__ = ["Swe"]
