"""Issues to fix in real repositories: rows of ScaleSWE and SWE-bench."""

from rollout_farm.tasksets.swe.taskset import Swe

__all__ = ["Swe"]
