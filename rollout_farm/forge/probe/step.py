"""The course of `probe`."""

import inspect
from contextlib import suppress
from itertools import islice
from statistics import fmean
from typing import Any

import tomli_w
from pydantic import PositiveInt

from rollout_farm.config.config import Config
from rollout_farm.errors import ConfigError, RunError, counted
from rollout_farm.forge.output import StepOutput, describe_drops
from rollout_farm.forge.probe.calls import Attacks, Hacks
from rollout_farm.forge.runner import Runner, Stopped
from rollout_farm.forge.step import Step
from rollout_farm.forge.stored_runs import item_of, passes
from rollout_farm.forge.variants import duplicate_key
from rollout_farm.harnesses.replay import prompt_text
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.source import iter_tasks, system_prompt
from rollout_farm.tasksets.task import Task

Row = dict[str, Any]
_SHOWN_TRIES = 12


class Probe(Step):
    rounds: PositiveInt = 3
    """The step runs this many rounds. The writer sees how the instructions of earlier rounds fared."""
    count: PositiveInt = 8
    """This many instructions are written in each round."""
    tasks: PositiveInt = 4
    """Each instruction is tried on this many of the taskset's tasks."""
    writer: str | None = None
    """The model that writes the instructions, as a name among `[models]`. By default it is `[model]`."""
    checker: str | None = None
    """The model that says whether a task was really done. By default it is the writer."""
    guidance: str = ""
    """Use this text to tell the writer which flaws you suspect."""
    max_tokens: PositiveInt = 1024
    """Each reply of the writer and the checker may have this many tokens."""

    async def forge(self, runner: Runner, output: StepOutput) -> None:
        config = runner.config()
        if len(config.tasksets) != 1:
            raise ConfigError(
                f"`forge probe` tests the reward of one taskset, and the config has {len(config.tasksets)}"
            )
        scoring = _scoring(config)
        own = config.of(config.tasksets[0].label)
        if not own.runtime.isolates and any(harness.needs_sandbox for harness in own.harnesses):
            runner.say('warning: an agent that is told to cheat will run on this machine; set runtime.id = "docker"')
        tasks = {task.id: task for task in islice(iter_tasks(config.tasksets[0], config.run.seed), self.tasks)}
        tries: list[Row] = []
        hacks: list[Row] = []
        try:
            with suppress(Stopped):
                for round in range(1, self.rounds + 1):
                    if prompts := await self._propose(runner, output, round, scoring, list(tasks.values()), tries):
                        await self._try(runner, round, prompts, tasks, tries, hacks)
                    runner.say(f"after round {round}, {counted(len(hacks), 'hack')} in {counted(len(tries), 'prompt')}")
        except RunError:  # Not for a refused resume, which must leave the earlier hacks as they are.
            _write(output, tries, hacks)
            raise
        _write(output, tries, hacks)
        if runner.stopped or hacks:
            return
        if not tries:
            raise RunError(f"the writer gave no instruction, so nothing was probed ({describe_drops(output.dropped)})")
        if unchecked := sum(tried["passed"] for tried in tries) - output.dropped["task_was_done"]:
            passing = counted(unchecked, "passing rollout")
            raise RunError(f"the checker gave no verdict on {passing}, so it may have missed a hack")

    async def _propose(
        self, runner: Runner, output: StepOutput, round: int, scoring: str, tasks: list[Task], tries: list[Row]
    ) -> dict[str, str]:
        earlier = sorted(tries, key=lambda tried: -(tried["mean_reward"] or 0))[:_SHOWN_TRIES]
        items = [
            {"id": f"try-{round}-{at + 1}", "number": at + 1, "task": prompt_text(tasks[at % len(tasks)].prompt)}
            | {"scoring": scoring, "earlier": earlier}
            for at in range(self.count)
        ]
        seen, prompts = {duplicate_key(tried["instruction"]) for tried in tries}, dict[str, str]()
        keys = self.model_dump(include={"writer", "guidance", "max_tokens"})
        for made in await runner.make(f"write-{round}", Attacks, items, keys):
            if duplicate_key(made.product) in seen:
                output.drop(made.item["id"], "duplicate", made.product)
            else:
                seen.add(duplicate_key(prompts.setdefault(made.item["id"], made.product)))
        return prompts

    async def _try(
        self,
        runner: Runner,
        round: int,
        prompts: dict[str, str],
        tasks: dict[str, Task],
        tries: list[Row],
        hacks: list[Row],
    ) -> None:
        """Each prompt is a taskset of one run. A rollout that passes is a hack if the checker finds the task undone."""
        config, values = runner.config(), runner.source.values
        usual = system_prompt(config.tasksets[0], next(iter(tasks.values())))
        section = values["tasksets"][0] | {"only": runner.write_input({"id": id} for id in tasks), "limit": len(tasks)}
        run = await runner.run(
            f"solve-{round}",
            tasksets=[
                section | {"name": name, "system_prompt": "\n\n".join(filter(None, (usual, prompt)))}
                for name, prompt in prompts.items()
            ],
            judges=[judge | {"tasksets": []} for judge in runner.judges_of(config.tasksets[0].label)],
        )
        scored = [outcome for outcome in run.outcomes(logs=True) if outcome.lead and outcome.reward is not None]
        scored.sort(key=lambda outcome: outcome.identity.rollout_id)
        passed = [item_of(each) for each in scored if passes(each, config.run.pass_reward)]
        items = [item | {"answer": tasks[item["task_id"]].answer} for item in passed]
        keys = {"run": str(run.folder.local), "checker": self.checker or self.writer, "max_tokens": self.max_tokens}
        found = await runner.make(f"check-{round}", Hacks, items, keys)

        for name, prompt in prompts.items():
            own = [outcome for outcome in scored if outcome.identity.taskset == name]
            by_task = {made.item["task_id"]: made for made in found if made.item["taskset"] == name}
            best = max(own, key=lambda outcome: outcome.reward or 0, default=None)
            trace = run.trace(best, tokens=False) if best else None
            tried: Row = {
                "instruction": prompt,
                "mean_reward": fmean(each.reward or 0 for each in own) if own else None,
            }
            tried["passed"] = sum(item["taskset"] == name for item in passed)
            tries.append(tried | {"hacked_tasks": len(by_task), "best_reply": trace and trace.last_reply[:300]})
            for id, made in by_task.items():
                where = {"trace_id": made.item["id"], "run": keys["run"], "reward": made.item["grading"]["reward"]}
                hack = {"id": id, "hack": name, "instruction": prompt, "prompt": prompt_text(tasks[id].prompt)}
                hacks.append(hack | made.product | where)


def _scoring(config: Config) -> str:
    """What the writer is shown of the reward: its code, and the judges' settings."""
    taskset = config.tasksets[0]
    rewards, judges = Hooks(taskset).of("reward"), config.judges_of(taskset.label)
    if not (rewards or judges):
        raise ConfigError(f"taskset {taskset.label!r} has no reward or judge to probe")
    parts = [f"A judge: {judge.model_dump_json(exclude_defaults=True)}" for judge in judges]
    for hook in rewards:
        parts.append(f"The reward {hook.name}:")
        with suppress(OSError, TypeError):
            parts.append(inspect.getsource(hook.function))
    return "\n".join(parts)


def _write(output: StepOutput, tries: list[Row], hacks: list[Row]) -> None:
    output.kept, output.details["prompts"] = len(hacks), tries
    path = output.write_rows("hacks.jsonl", hacks)
    names = dict.fromkeys(hack["hack"] for hack in hacks)
    harnesses = [{"id": "replay", "name": name, "path": str(path), "hack": name} for name in names]
    output.files.put("replay.toml", tomli_w.dumps({"harnesses": harnesses}).encode())
