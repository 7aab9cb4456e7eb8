"""verifiers 0.1.3 to 0.1.7, where a rollout gives a completion beside its state, and a rubric takes each part by name.

Here the parts are kept in one record, which stands for the state of the later releases.
"""

# mypy: disable-error-code="import-not-found"

import asyncio
import functools
import inspect
import json
from typing import Any

import openai
import verifiers as vf

from . import watching
from .messages import Json

IS_OLDER = hasattr(vf.Rubric, "call_reward_func")
_PARTS = ("prompt", "completion", "answer", "state", "task", "info")


def watch(env: Any) -> None:
    """Only `is_completed` is shown the conversation so far, which is all that is left of a halted rollout."""
    if is_completed := getattr(env, "is_completed", None):

        @functools.wraps(is_completed)
        def watched(messages: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
            if seen := watching.current.get(None):
                seen.state.update(state=state, messages=messages)
            return is_completed(messages, state, *args, **kwargs)

        env.is_completed = watched


async def rollout(env: Any, row: Json, client: Any, model: str) -> Json:
    row = row | {"info": json.loads(row["info"])} if isinstance(row.get("info"), str) else row
    seen = watching.current.get()
    record: Json = {"answer": "", "task": "default", "info": {}, **row}
    seen.state = record
    generate = getattr(env, "a_generate", None) or env.generate
    try:
        made = await generate({key: [value] for key, value in row.items()}, client, model, score_rollouts=False)
    except (asyncio.CancelledError, openai.BadRequestError) as error:
        is_full = getattr(error, "code", None) == "context_length_exceeded"
        if "state" not in record or not (seen.halted or is_full):
            raise
        record.update(completion=record["messages"][len(record["prompt"]) :], prompt_too_long=is_full)
        record["stop_condition"] = "limit_reached"
    else:
        record.update({part: getattr(made, part)[0] for part in _PARTS}, stop_condition="is_completed")
        record["prompt_too_long"] = record["state"].get("prompt_too_long")
    record["is_completed"] = True
    return record


async def score(rubric: Any, records: list[Json], singly: bool) -> None:
    given = {part: [record[part] for record in records] for part in _PARTS}
    if "example_ids" in inspect.signature(rubric.score_rollouts).parameters:
        given["example_id"] = [record.get("example_id", 0) for record in records]
    if singly:
        scored = await rubric.score_rollout(**{part: values[0] for part, values in given.items()})
        records[0].update(reward=scored.reward, metrics=scored.metrics)
        return
    scored = await rubric.score_rollouts(**{f"{part}s": values for part, values in given.items()})
    for at, record in enumerate(records):
        record.update(reward=scored.reward[at], metrics={name: each[at] for name, each in scored.metrics.items()})
