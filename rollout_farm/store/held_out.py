"""Finds a run's held-out rollouts, which must stay out of all training data."""

from rollout_farm.store.manifest import label_of
from rollout_farm.store.reader import Run


def held_out_tasksets(run: Run) -> set[str]:
    """Their labels, from the stored config and without loading any taskset's code."""
    return {label_of(section) for section in run.config.get("held_out", ())}
