"""The `evolve` step: rounds of writing harder variants, solving them and gating them."""

import json
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, get_args

from pydantic import PositiveInt

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.forge.item_taskset import Dropped
from rollout_farm.forge.output import StepOutput, describe_drops
from rollout_farm.forge.pass_rates import PassRateStep
from rollout_farm.forge.runner import Runner, Stopped
from rollout_farm.forge.variants import Reward, Variants, duplicate_key
from rollout_farm.tasksets.hooks import Hooks
from rollout_farm.tasksets.numbers import parse_number
from rollout_farm.tasksets.source import iter_tasks, system_prompt

Row = dict[str, Any]
_POOL = "pool.jsonl"


class Evolve(PassRateStep):
    rounds: PositiveInt = 3
    """The step runs this many rounds. Raise it to go on from a finished folder."""
    count: PositiveInt = 32
    """This many variants are written in each round."""
    writer: str | None = None
    """The model that writes the variants, as a name among `[models]`. By default it is `[model]`."""
    checker: str | None = None
    """The model that confirms each answer. By default it is the writer."""
    guidance: str = ""
    """Use this text to tell the writer what kind of variants you want."""
    max_tokens: PositiveInt = 2048
    """Each reply of the writer and the checker may have this many tokens."""
    reward: Reward | None = None
    """The variants are scored with this reward, and `[[judges]]` play no part. By default it is that of the seeds, if
    those are a table.
    """

    async def forge(self, runner: Runner, output: StepOutput) -> None:
        self.group_size(runner)
        parents, reward = self._seeds(runner)
        seen = {duplicate_key(seed["prompt"]) for seed in parents}
        kept: list[Row] = []
        rounds = output.details["rounds"] = []
        _add_to_pool(output, parents)
        with suppress(Stopped):
            for round in range(1, self.rounds + 1):
                dropped_before = output.dropped.copy()
                variants = await self._write(runner, output, round, parents, reward, seen)
                fit, easy = await self._solve(runner, output, round, variants, reward)
                kept += fit
                _add_to_pool(output, fit)
                dropped = output.dropped - dropped_before
                rounds.append({"round": round, "kept": len(fit), "dropped": dict(dropped)})
                if runner.stopped:
                    break
                runner.say(f"round {round} kept {len(fit) or 'no task'}; dropped {describe_drops(dropped) or 'none'}")
                parents = [*easy, *fit] or _rotated(parents, self.count)

        output.kept = len(kept)
        path = output.write_rows("tasks.jsonl", kept)
        if kept:
            output.add_taskset({"id": "table", "path": path, "reward": reward})
        elif not runner.stopped:
            raise RunError(f"no round kept a task ({describe_drops(output.dropped)}); dropped.jsonl has each one")

    def _seeds(self, runner: Runner) -> tuple[list[Row], Reward]:
        config = runner.config()
        if not config.tasksets:
            raise ConfigError("the config has no [[tasksets]] section, which `forge evolve` takes its seeds from")
        seeds: list[Row] = []
        for taskset in config.tasksets:
            hooks = Hooks(taskset)
            for task in iter_tasks(taskset, config.run.seed):
                where = f"the task {task.id!r} of {taskset.label!r}"
                if hooks.has_tools or hooks.needs_sandbox or task.sandbox or (taskset.endless and not taskset.limit):
                    raise ConfigError(f"{where} cannot be a seed: its taskset has tools, a sandbox or no end")
                if not isinstance(task.prompt, str) or task.answer is None:
                    raise ConfigError(f"{where} cannot be a seed: it needs a prompt of plain text, and an answer")
                seed: Row = {"id": f"{taskset.label}/{task.id}", "prompt": task.prompt, "answer": task.answer}
                seeds.append(seed | {"system_prompt": system_prompt(taskset, task), "round": 0})
        rewards: set[Any] = {self.reward or str(getattr(taskset, "reward", None)) for taskset in config.tasksets}
        if len(rewards) > 1 or not rewards <= set(get_args(Reward)):
            raise ConfigError(f"forge.evolve.reward is required for these seeds: {', '.join(get_args(Reward))}")
        for seed in seeds if rewards == {"number"} else ():
            if parse_number(seed["answer"]) is None:
                raise ConfigError(f"the answer of the seed {seed['id']!r} is not a number; choose another `reward`")
        return seeds, rewards.pop()

    async def _write(
        self, runner: Runner, output: StepOutput, round: int, parents: list[Row], reward: Reward, seen: set[str]
    ) -> list[Row]:
        items = [
            parent | {"id": f"round-{round}-{number}", "parent": parent["id"], "round": round}
            for number, parent in enumerate(islice(cycle(parents), self.count), 1)
        ]
        keys = self.model_dump(include={"writer", "count", "guidance", "max_tokens"})
        keys |= {"checker": self.checker or self.writer, "reward": reward}
        variants = []
        for made in await runner.make(f"write-{round}", Variants, items, keys):
            if (key := duplicate_key(made.product["prompt"])) in seen:
                output.drop(made.item["id"], "duplicate", made.product["prompt"])
            else:
                seen.add(key)
                variants.append(made.item | made.product)
        return variants

    async def _solve(
        self, runner: Runner, output: StepOutput, round: int, variants: list[Row], reward: Reward
    ) -> tuple[list[Row], list[Row]]:
        """The variants whose pass rate is in the band, and those that are too easy."""
        if not variants or runner.stopped:
            return [], []
        table = {"id": "table", "path": runner.write_input(variants), "reward": reward}
        counts = await self.count_passes(runner, f"solve-{round}", tasksets=[table], judges=None)
        fit, easy = [], []
        for variant in variants:
            try:
                if count := counts.get(("table", variant["id"])):
                    self.check_pass_rate(count)
                    fit.append(variant | {"pass_rate": count.pass_rate})
            except Dropped as drop:
                output.drop(variant["id"], drop.reason, f"{drop.detail}: {variant['prompt']}")
                easy += [variant] if drop.reason in ("always_solved", "too_easy") else []
        return fit, easy


def _rotated(parents: list[Row], by: int) -> list[Row]:
    """The seeds in their next order: after a round that kept nothing, the unused ones go first."""
    return parents[by % len(parents) :] + parents[: by % len(parents)]


def _add_to_pool(output: StepOutput, rows: list[Row]) -> None:
    """A row that a live run may have read is never changed or removed, whatever a later command finds."""
    stored = output.files.get(_POOL) if any(output.folder.glob("runs/*")) else None
    pool = [json.loads(line) for line in (stored or b"").splitlines()]
    known = {row["id"] for row in pool}
    if new := [row for row in rows if row["id"] not in known]:
        output.write_rows(_POOL, pool + new)
