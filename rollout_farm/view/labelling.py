"""A trace's labels as its page shows them, and the one thing that the viewer writes."""

import json
import threading
from typing import Any

import msgspec

from rollout_farm.errors import ConfigError
from rollout_farm.store.labels import Grade, Label, add_label, login_name
from rollout_farm.trace.outcome import Outcome
from rollout_farm.view.detail import outcome_of
from rollout_farm.view.index import Index

_WRITING = threading.Lock()


class _Request(msgspec.Struct):
    trace_id: str
    grade: Grade | None
    note: str = ""
    by: str = ""
    replaces: float | None = None
    """The time of this person's label that the page showed."""


def takes_label(outcome: Outcome) -> bool:
    """As in the review queue: not a lost trace, and not a judge's own."""
    return outcome.receipt is not None and bool(outcome.lead or outcome.rewards)


def labels_of(index: Index, trace_id: str) -> dict[str, Any]:
    labels = index.all_labels
    return {"held": labels.held(trace_id), "history": labels.history.get(trace_id, []), "login": login_name()}


def store_label(index: Index, body: bytes) -> Label:
    try:
        given = msgspec.convert(json.loads(body), _Request)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"that is not a label: {error}") from None
    if not takes_label(outcome_of(index, given.trace_id)):
        raise ConfigError("only the trace of an agent with a score of its own takes a label")
    label = Label(given.trace_id, given.grade, given.note, by=given.by.strip() or login_name())
    with _WRITING:
        own = index.all_labels.refresh().own(label.trace_id, label.by)
        if own and own.time != given.replaces:
            raise ConfigError(f"{own.by or 'someone'} has just labelled this trace {own.grade}, on another page")
        add_label(index.run.folder, label)
        index.all_labels.refresh()
    return label
