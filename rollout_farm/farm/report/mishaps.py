"""What went wrong in a run that its rewards do not show, by cause, in bounded memory."""

import textwrap
from collections.abc import Iterable
from typing import Any, get_args, get_type_hints

from rollout_farm.trace.outcome import Mishap, Outcome, every_agent

KINDS: tuple[str, ...] = get_args(get_type_hints(Mishap)["kind"])

_CAUSES_OF_A_KIND = 20
_TRACEBACK_CHARACTERS = 4000


class Mishaps:
    def __init__(self) -> None:
        self._causes: dict[str, dict[tuple[str, str], dict[str, Any]]] = {kind: {} for kind in KINDS}

    def add(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in every_agent(outcomes):
            taskset, task_id = outcome.identity.taskset, outcome.identity.task_id
            where = {"taskset": taskset, "task_id": task_id}
            for mishap in outcome.mishaps:
                causes, key = self._causes[mishap.kind], (taskset, mishap.cause[:300])
                if key in causes:
                    causes[key]["count"] += mishap.count
                elif len(causes) < _CAUSES_OF_A_KIND:
                    first = where | {"trace_id": outcome.identity.trace_id, "traceback": _end_of(mishap.traceback)}
                    causes[key] = {"kind": mishap.kind, "cause": key[1], "count": mishap.count, **first}

    def as_dict(self) -> dict[str, Any]:
        return {"mishap_causes": [dict(cause) for causes in self._causes.values() for cause in causes.values()]}


def indented(traceback: str) -> str:
    """Set off from the margin, where it would pass for the command's own."""
    return textwrap.indent(_end_of(traceback).rstrip(), "    ")


def _end_of(traceback: str) -> str:
    return traceback if len(traceback) <= _TRACEBACK_CHARACTERS else f"[...]{traceback[5 - _TRACEBACK_CHARACTERS :]}"
