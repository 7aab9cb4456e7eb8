"""The course of `optimize`. GEPA is seeded and its runs are kept, so a resumed search takes the same path for free."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from pydantic import PositiveInt

from rollout_farm.errors import ConfigError, RunError, counted
from rollout_farm.forge.optimize.search import Reflection, TaskResult, searcher
from rollout_farm.forge.output import StepOutput
from rollout_farm.forge.runner import Runner, Stopped
from rollout_farm.forge.step import Step
from rollout_farm.forge.stored_runs import item_of
from rollout_farm.judges.transcript import Exhibit, present, well_formed
from rollout_farm.store.reader import Run
from rollout_farm.tasksets.source import iter_tasks, system_prompt
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.outcome import Outcome

_BATCH = 4
"""How many tasks the writer sees for each new prompt."""
_FEEDBACK_CHARACTERS = 12_000


class Optimize(Step):
    evaluations: PositiveInt = 200
    """The search ends once prompts have been tried on this many tasks in all."""
    validation: PositiveInt = 32
    """Prompts are compared on this many tasks, up to a quarter of all. The writer never sees them."""
    writer: str | None = None
    """The model that writes the new prompts, as a name among `[models]`. By default it is `[model]`."""
    max_tokens: PositiveInt = 2048
    """Each reply of the writer may have this many tokens."""

    async def forge(self, runner: Runner, output: StepOutput) -> None:
        search, config = searcher(), runner.config(held_out=runner.source.values.get("held_out"))
        if len(config.tasksets) != 1:
            raise ConfigError(f"`optimize` takes one taskset, and the config has {len(config.tasksets)}")
        for each in (*config.tasksets, *config.held_out):
            if each.endless and not each.limit:
                raise ConfigError(f"taskset {each.label!r} is endless; give it a limit")
        taskset, seed = config.tasksets[0], config.run.seed
        seen = {_content(task) for each in config.held_out for task in iter_tasks(each, seed)}
        tasks: dict[str, Task] = {}
        for task in iter_tasks(taskset, seed):
            if _content(task) in seen:
                output.drop(task.id, "duplicate", "it repeats an earlier or a held-out task")
            else:
                seen.add(_content(task))
                tasks[task.id] = task
        if len(prompts := {system_prompt(taskset, task) or "" for task in tasks.values()}) > 1:
            raise ConfigError(
                "the tasks have system prompts of their own; set the taskset's system_prompt to begin from"
            )
        train, validation, held_out = self._split(list(tasks), seed, bool(config.held_out))
        first = prompts.pop()
        evaluator = _Evaluator(runner, tasks, validation, self)
        final = runner.source.values["held_out"] if config.held_out else [evaluator.section(held_out)]
        scores = output.details["held_out"] = {
            "before": await evaluator.held_out("before", first, final),
            "after": None,
        }

        def keep_best() -> str:
            best = max(evaluator.validated, key=evaluator.validated.__getitem__, default=first)
            output.kept = int(best != first)
            output.details["prompts"] = [
                {"prompt": text, "validation": mean} for text, mean in evaluator.validated.items()
            ]
            output.files.put("system_prompt.txt", best.encode())
            return best

        try:
            await search(
                first,
                evaluator.evaluate,
                evaluator.reflect,
                trainset=train,
                valset=validation,
                max_metric_calls=self.evaluations,
                reflection_minibatch_size=min(_BATCH, len(train)),
                perfect_score=config.run.pass_reward,
                seed=seed,
            )
        except (Stopped, RunError):  # Not for a refused resume, which must leave the earlier prompt as it is.
            keep_best()
            raise
        best = keep_best()
        scores["after"] = await evaluator.held_out("after", best, final) if best != first else scores["before"]

    def _split(self, ids: list[str], seed: int, has_held_out: bool) -> tuple[list[str], list[str], list[str]]:
        random.Random(seed).shuffle(ids)
        quarter = max(round(len(ids) / 4), 1)
        held = 0 if has_held_out else quarter
        end = held + min(self.validation, quarter)
        if end >= len(ids):
            tasks = counted(len(ids), "task leaves", "tasks leave")
            raise ConfigError(f"{tasks} none to learn from, beside those for validation and held out")
        if self.evaluations <= end - held:
            raise ConfigError("optimize.evaluations would all go on the first prompt; raise it, or lower `validation`")
        return ids[end:], ids[held:end], ids[:held]


def _content(task: Task) -> tuple[str, ...]:
    """The same for two tasks of which one gives the other away."""
    return (repr(task.prompt), task.answer) if task.answer else (task.model_copy(update={"id": "-"}).digest(),)


class _Evaluator:
    def __init__(self, runner: Runner, tasks: dict[str, Task], validation: list[str], settings: Optimize) -> None:
        self.validated: dict[str, float] = {}
        """Each prompt's mean score on the validation tasks."""
        self._runner, self._tasks, self._validation, self._settings = runner, tasks, validation, settings
        self._results: dict[tuple[str, str], TaskResult] = {}

    def section(self, ids: Sequence[str]) -> dict[str, Any]:
        only = self._runner.write_input({"id": id} for id in ids)
        return dict(self._runner.source.values["tasksets"][0], only=only, limit=len(ids))

    async def held_out(self, name: str, prompt: str, sections: list[dict[str, Any]]) -> dict[str, Any]:
        summary = (await self._run(f"held-out-{name}", prompt, sections)).summary or {}
        if summary["mean_reward"] is None:
            raise ConfigError("the taskset has no reward or judge, so there is nothing to optimize for")
        return {key: summary[key] for key in ("mean_reward", "interval", "scored", "failed")}

    async def evaluate(self, prompt: str, ids: Sequence[str]) -> list[TaskResult]:
        if new := [id for id in dict.fromkeys(ids) if (prompt, id) not in self._results]:
            run, scored = await self._run("evaluate", prompt, [self.section(new)]), defaultdict(list)
            for outcome in run.outcomes(logs=True):
                if outcome.lead and outcome.reward is not None:
                    scored[outcome.identity.task_id].append(outcome)
            for id in new:
                if not scored[id]:
                    raise RunError(
                        f"the task {id!r} failed, and a failure is no score; the same command tries it again"
                    )
                self._results[prompt, id] = self._result(run, scored[id])
        results = [self._results[prompt, id] for id in ids]
        if set(ids) == set(self._validation):
            self.validated[prompt] = fmean(result.score for result in results)
        return results

    async def reflect(self, prompt: str, feedback: Sequence[str]) -> str:
        """The same prompt again if the writer's reply cannot be read, which GEPA then finds no better."""
        item = {"id": "reflection", "prompt": prompt, "rollouts": feedback}
        keys = self._settings.model_dump(include={"writer", "max_tokens"})
        made = await self._runner.make("reflect", Reflection, [item], keys)
        if self._runner.stopped:
            raise Stopped
        return well_formed(made[0].product) if made else prompt

    async def _run(self, name: str, prompt: str, sections: list[dict[str, Any]]) -> Run:
        judges = self._runner.judges_of(
            *(each.label for each in self._runner.config(tasksets=sections, judges=None).tasksets)
        )
        run = await self._runner.run(
            name, tasksets=[each | {"system_prompt": prompt} for each in sections], judges=judges
        )
        if self._runner.stopped:
            raise Stopped
        return run

    def _result(self, run: Run, outcomes: list[Outcome]) -> TaskResult:
        worst = min(outcomes, key=lambda outcome: (outcome.reward, outcome.identity.rollout_id))
        grading = item_of(worst)["grading"] | {"right answer": self._tasks[worst.identity.task_id].answer}
        trace = run.trace(worst, tokens=False)
        exhibits = [Exhibit.of_trace("Transcript", trace)] if trace else []
        exhibits.append(Exhibit.of_text("Grading", json.dumps(grading, ensure_ascii=False)))
        return TaskResult(
            fmean(outcome.reward or 0 for outcome in outcomes), present(exhibits, _FEEDBACK_CHARACTERS)[0]
        )
