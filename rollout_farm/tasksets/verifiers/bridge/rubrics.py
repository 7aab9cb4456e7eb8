"""Scores the states of a `load_environment` environment, one at a time or as a group.

A group's rollouts ran in several bridges. Each leaves a note of its state and of what the functions for single rollouts
gave it. One bridge then runs the whole rubric on the notes, and those functions are not called again.
"""

import base64
import inspect
import pickle
import zlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from typing import Any

from . import older, watching
from .messages import Fault, Json, plain

_CONTAINERS = ("Rubric", "RubricGroup", "EnvGroupRubric")
_LARGEST_NOTE = 4 << 20


class Scorer:
    def __init__(self, rubric: Any) -> None:
        self._rubric, rubrics = rubric, list(_rubrics(rubric))
        self._functions = [] if older.IS_OLDER else [function for each in rubrics for function in each.funcs]
        by_group = "score_rollouts" if older.IS_OLDER else "score_group"
        self._only_by_group = any(
            _overrides(each, by_group) and not _overrides(each, "score_rollout") for each in rubrics
        )
        self.scores_groups = self._only_by_group or any(rubric._is_group_func(each) for each in self._functions)
        # By default verifiers scores a group. One rollout is a group of one, unless a rubric has its own way with it.
        self._singly = not self.scores_groups and any(_overrides(each, "score_rollout") for each in rubrics)

    async def score(self, state: Any) -> Json:
        """Where the group counts too, its part is 0 so far."""
        seen = watching.Observed(state, awaits_group=True)
        if not self._only_by_group:
            await self._score([state], seen)
        scored = {"reward": 0.0, "metrics": {}} if self._only_by_group else _result(state)
        return scored | ({"note": self._note(state, seen)} if self.scores_groups else {})

    async def score_group(self, notes: list[str]) -> list[Json]:
        seen, states = watching.Observed(), []
        for note in notes:
            kind, parts, values = pickle.loads(zlib.decompress(base64.b64decode(note)))
            states.append(state := kind({key: pickle.loads(part) for key, part in parts.items()}))
            seen.values |= {(id(state), id(self._functions[at])): value for at, value in values.items()}
        await self._score(states, seen)
        return list(map(_result, states))

    async def _score(self, states: list[Any], seen: watching.Observed) -> None:
        watching.current.set(seen)
        try:
            if older.IS_OLDER:
                await older.score(self._rubric, states, self._singly)
            else:
                score = self._rubric.score_rollout if self._singly else self._rubric.score_group
                limit = {"score_sem": nullcontext()} if "score_sem" in inspect.signature(score).parameters else {}
                await score(states[0] if self._singly else states, **limit)
        except Exception as error:
            raise Fault.of("grader", error, "the rubric") from error
        if seen.fault:
            raise seen.fault

    def _note(self, state: Any, seen: watching.Observed) -> str:
        parts: dict[str, bytes] = {}
        for key, value in dict.items(state):
            with suppress(Exception):  # Clients and the like cannot travel. A reward that reads one will say so.
                parts |= {} if key == "client" else {key: pickle.dumps(value)}
        keys = {at: (id(state), id(function)) for at, function in enumerate(self._functions)}
        values = {at: seen.values[key] for at, key in keys.items() if key in seen.values}
        note = base64.b64encode(zlib.compress(pickle.dumps((type(state), parts, values)))).decode()
        if len(note) > _LARGEST_NOTE:
            raise Fault("grader", f"its state takes {len(note):,} bytes, and a group's reward can be given 4 MB of it")
        return note


def _result(state: Any) -> Json:
    return {"reward": float(state["reward"]), "metrics": plain(state.get("metrics") or {})}


def _rubrics(rubric: Any) -> Iterator[Any]:
    yield rubric
    for part in (*getattr(rubric, "rubrics", ()), *(env.rubric for env in getattr(rubric, "env_map", {}).values())):
        yield from _rubrics(part)


def _overrides(rubric: Any, method: str) -> bool:
    return getattr(rubric, method).__qualname__.rpartition(".")[0] not in _CONTAINERS
