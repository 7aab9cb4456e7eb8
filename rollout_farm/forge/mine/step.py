"""The course of `mine`."""

import random
from collections import defaultdict
from itertools import zip_longest
from typing import Any
from urllib.parse import quote

import tomli_w
from pydantic import Field, PositiveInt

from rollout_farm.errors import RunError, counted
from rollout_farm.forge.item_taskset import ItemResult
from rollout_farm.forge.mine.hindsight import Answers, Distil, Hindsight, rubric_of
from rollout_farm.forge.mine.lost_turns import lost_turns
from rollout_farm.forge.output import StepOutput, describe_drops
from rollout_farm.forge.runner import Runner
from rollout_farm.forge.step import Step
from rollout_farm.forge.stored_runs import RunPath, item_of, passes
from rollout_farm.forge.variants import duplicate_key
from rollout_farm.judges.transcript import well_formed
from rollout_farm.store.held_out import held_out_tasksets
from rollout_farm.store.reader import open_run

Row = dict[str, Any]
_TRACES_PER_CALL = 40
_LEAST_TRACES = 2


class Mine(Step):
    path: RunPath
    """The finished run to read, as a folder or an s3:// or gs:// URI."""
    count: PositiveInt = 100
    """The judges read this many failing traces, and the questions are also tried on as many passing ones."""
    judges: tuple[str, ...] = ()
    """Each of these models reads every failing trace. They are names among `[models]`, and by default `[model]` reads
    alone.
    """
    writer: str | None = None
    """The model that words the questions. By default it is the first judge."""
    checker: str | None = None
    """The cheap model that is to answer the questions as a rubric. By default it is the writer."""
    questions: PositiveInt = 8
    """At most this many questions are tried."""
    guidance: str = ""
    """Use this text to tell the judges which failures matter to you."""
    max_tokens: PositiveInt = 1024
    """Each reply of a model may have this many tokens."""
    endings: int = Field(0, ge=0)
    """Above 0, `fork` searches each failing trace for the turn at which it was lost, and samples this many endings from
    each turn that it tries.
    """

    async def forge(self, runner: Runner, output: StepOutput) -> None:
        failing, passing = self._traces(runner)
        lost_at = await lost_turns(runner, output, self.path, failing, self.endings) if self.endings else {}
        judges = self.judges or (None,)
        writer = self.writer or judges[0]
        reading = {"run": self.path, "max_tokens": self.max_tokens}

        found = await runner.make("read", Hindsight, failing, reading | {"judges": judges, "guidance": self.guidance})
        findings = [_identity(made.item) | made.product for made in found]
        if self.endings:
            findings = [row | {"lost_at": lost_at.get(row["trace_id"])} for row in findings]
            agreed = [row["turn"] == row["lost_at"] for row in findings if row["lost_at"]]
            output.details["lost_turns"] = {"compared": len(agreed), "judges_agree": sum(agreed)}
        output.write_rows("findings.jsonl", findings)
        questions = await self._distil(runner, found, writer)
        items = [*(made.item for made in found), *passing] if questions else []
        checker = self.checker or writer
        answered = await runner.make("check", Answers, items, reading | {"checker": checker, "questions": questions})
        if runner.stopped:
            return

        kept = self._gate(output, questions, answered, {item["id"] for item in passing})
        output.kept = len(kept)
        output.details["questions"] = [{key: row[key] for key in row if key != "traces"} for row in kept]
        if not kept:
            raise RunError(
                f"no failure recurs in the {counted(len(failing), 'trace')} read ({describe_drops(output.dropped)})"
            )
        rubric = rubric_of([row["question"] for row in kept], checker, self.max_tokens)
        output.files.put("rubric.toml", tomli_w.dumps({"judges": [rubric]}).encode())
        _write_seeds(output, kept, {row["trace_id"]: row.get("lost_at") or row["turn"] for row in findings})

    def _traces(self, runner: Runner) -> tuple[list[Row], list[Row]]:
        """Traces without a reward, as from `proxy`, count as failing until the judges find nothing wrong."""
        run = open_run(self.path)
        mark, held_out = run.config.get("run", {}).get("pass_reward", 1.0), held_out_tasksets(run)
        piles: dict[bool, list[str]] = {False: [], True: []}
        for outcome in (outcome for outcome in run.outcomes() if outcome.identity.taskset not in held_out):
            if outcome.lead and outcome.status != "failed" and outcome.receipt and outcome.receipt.num_turns:
                piles[passes(outcome, mark)].append(outcome.identity.trace_id)
        if not piles[False]:
            raise RunError(f"{self.path} has no trace in which an agent fell short, so there is nothing to mine")
        order = random.Random(runner.config(tasksets=None, judges=None).run.seed)
        failing, passing = (order.sample(sorted(pile), min(self.count, len(pile))) for pile in piles.values())
        chosen = {*failing, *passing}
        items = {o.identity.trace_id: item_of(o) for o in run.outcomes(logs=True) if o.identity.trace_id in chosen}
        return [items[id] for id in failing], [items[id] for id in passing]

    async def _distil(self, runner: Runner, found: list[ItemResult], writer: str | None) -> list[str]:
        batches = [found[at : at + _TRACES_PER_CALL] for at in range(0, len(found), _TRACES_PER_CALL)]
        items = [
            {
                "id": f"batch-{number}",
                "mistakes": [f["mistake"] for m in batch for f in m.product["findings"] if f["turn"]],
            }
            for number, batch in enumerate(batches, 1)
        ]
        keys = {"writer": writer, "count": self.questions, "max_tokens": self.max_tokens}
        lists = [made.product for made in await runner.make("distil", Distil, items, keys)]
        unique: dict[str, str] = {}
        for question in (question for rank in zip_longest(*lists) for question in rank if question):
            unique.setdefault(duplicate_key(question), well_formed(question))
        return list(unique.values())[: self.questions]

    def _gate(
        self, output: StepOutput, questions: list[str], answered: list[ItemResult], passing: set[str]
    ) -> list[Row]:
        failures = [made for made in answered if made.item["id"] not in passing]
        controls = [made for made in answered if made.item["id"] in passing]
        kept = []
        for at, question in enumerate(questions):
            hits = [made.item for made in failures if made.product[at]]
            in_passing = sum(made.product[at] for made in controls) / len(controls) if controls else None
            if len(hits) < _LEAST_TRACES:
                output.drop(
                    question, "not_recurring", f"it found {len(hits)} of {counted(len(failures), 'failing trace')}"
                )
            elif (in_failing := len(hits) / len(failures)) <= (in_passing or 0):
                output.drop(
                    question, "as_common_in_passes", f"{in_failing:.0%} of failing, {in_passing:.0%} of passing"
                )
            else:
                kept.append({"question": question, "in_failing": in_failing, "in_passing": in_passing, "traces": hits})
        return sorted(kept, key=lambda row: -row["in_failing"])


def _identity(item: Row) -> Row:
    return {"trace_id": item["id"], "taskset": item["taskset"], "task_id": item["task_id"]}


def _write_seeds(output: StepOutput, kept: list[Row], turns: dict[str, int]) -> None:
    seeds: defaultdict[str, dict[str, Row]] = defaultdict(dict)
    for row in kept:
        for item in row["traces"]:
            seed = seeds[item["taskset"]].setdefault(item["task_id"], {"id": item["task_id"], "failures": []})
            seed["failures"].append({"question": row["question"], "trace_id": item["id"], "turn": turns[item["id"]]})
    output.details["seeds"] = {
        label: output.write_rows(f"seeds-{quote(label, safe='')}.jsonl", rows.values()).name
        for label, rows in seeds.items()
    }
