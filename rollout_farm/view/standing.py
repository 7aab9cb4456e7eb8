"""What can still change of a stored trace: whether it is trained on, its labels, and the traces beside it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollout_farm.store.steps import is_trainable
from rollout_farm.store.text import escape
from rollout_farm.trace.outcome import Outcome
from rollout_farm.view.detail import outcome_of
from rollout_farm.view.forks import forks
from rollout_farm.view.index import Index
from rollout_farm.view.labelling import labels_of, takes_label
from rollout_farm.view.snapshot import Snapshot

_DROPPED = {
    "too_few": "too few of its group were scored",
    "equal_rewards": "its group's rewards were all equal",
    "stale": "its group was sampled by weights that were too old",
    "changed": "a change of the config dropped its group",
    "rolled_back": "its step was rolled back",
}


def standing(index: Index, trace_id: str, runs: Mapping[str, Index]) -> dict[str, Any] | None:
    """None if no such trace has been committed. `runs` are all that are being viewed, by their id in an address."""
    snapshot = index.snapshot
    if not snapshot.equals("trace_id", trace_id).any():
        return None
    outcome = outcome_of(index, trace_id)
    who, never = outcome.identity, _why_never_trained(snapshot, outcome)
    group = snapshot.last_leads & snapshot.equals("group_id", escape(who.group_id))
    return {
        "file": snapshot.score_file(trace_id),
        "step": None if never else snapshot.step_of.get(who.group_id),
        "never_trained": never,
        "labels": labels_of(index, trace_id) if takes_label(outcome) else None,
        "rollout": snapshot.records(np.flatnonzero(snapshot.equals("rollout_id", escape(who.rollout_id)))),
        "group": snapshot.records(np.flatnonzero(group)),
        "forks": forks(index, who, runs),
    }


def _why_never_trained(snapshot: Snapshot, outcome: Outcome) -> str | None:
    who = outcome.identity
    if outcome.status == "failed":
        return "the attempt failed"
    if not (snapshot.last & snapshot.equals("trace_id", who.trace_id)).any():
        return "another attempt takes its place"
    if not outcome.trainable:
        return "this agent is not being trained"
    if outcome.flagged:
        return "a judge held it back"
    if outcome.status == "unscored":
        return "it has no reward"
    if not is_trainable(outcome):
        return "it has no token that could take loss"
    reason = snapshot.dropped.get(who.group_id)
    return reason and _DROPPED.get(reason, f"its group was dropped as {reason}")
