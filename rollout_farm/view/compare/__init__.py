"""Compares runs task by task, for `rollout-farm compare` and the viewer alike."""
