"""The `traces` step: each distinct request in captured traffic becomes a row, with its secrets redacted."""

from typing import Any

import xxhash
from pydantic import Field

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.forge.item_taskset import Dropped
from rollout_farm.forge.output import StepOutput, describe_drops
from rollout_farm.forge.runner import Runner
from rollout_farm.forge.traces.duplicates import NearDuplicates, plain
from rollout_farm.forge.traces.redaction import MARK, Redactor
from rollout_farm.forge.traces.traffic import FromTraffic, Request, requests_in


class Traces(FromTraffic):
    similarity: float = Field(0.8, ge=0.6, le=1)
    """Two prompts are near duplicates if they have at least this share of their five-character pieces in common (the
    Jaccard index). It may be from 0.6 to 1, which merges only exact duplicates.
    """

    async def forge(self, runner: Runner, output: StepOutput) -> None:
        redactor, duplicates = self.redactor(), NearDuplicates(self.similarity)
        rows: dict[str, dict[str, Any]] = {}
        for request in (request for trace in self.traces() for request in requests_in(trace)):
            try:
                row = self._row(request, redactor)
            except Dropped as drop:
                output.drop(request.id, drop.reason)
                continue
            prompt = row["prompt"]
            text = plain(prompt if isinstance(prompt, str) else "\n".join(turn["content"] for turn in prompt))
            id = xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))
            if id in rows:
                output.drop(request.id, "duplicate", f"of {id}")
            elif self.similarity < 1 and (match := duplicates.match_or_add(id, text)):
                id = match[0]
                output.drop(request.id, "near_duplicate", f"of {id}, by {match[1]:.2f}")
            rows.setdefault(id, {"id": id, **row, "seen": 0})["seen"] += 1

        if not (rows or output.dropped):
            raise ConfigError(f"forge.traces.path: {self.path} has no answered request; the proxy stores idle traces")
        output.kept = len(rows)
        output.details["of_subagents"] = sum(row["origin"] == "subagent" for row in rows.values())
        output.details["redacted"] = sum(MARK in str(row) for row in rows.values())
        path = output.write_rows("tasks.jsonl", rows.values())
        if not rows:
            raise RunError(f"no request can stand as a task ({describe_drops(output.dropped)})")
        output.add_taskset({"id": "table", "path": path, "reward": "none"})

    def _row(self, request: Request, redactor: Redactor) -> dict[str, Any]:
        if request.follows_up:
            raise Dropped("follow_up")
        if any(message.images for message in request.messages):
            raise Dropped("has_image")
        turns = redactor.value(request.turns)
        if not turns[-1]["content"].replace(MARK, "").strip():
            raise Dropped("only_a_secret")
        row = {"prompt": turns[0]["content"] if len(turns) == 1 else turns}
        if request.system_prompt:
            row["system_prompt"] = redactor.text(request.system_prompt)
        origin = "subagent" if request.by_agent else "user"
        return row | {"reply": redactor.text(request.reply), "origin": origin, "request": request.id}
