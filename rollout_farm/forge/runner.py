"""Starts the runs of one `forge` command. They share its config and its budget."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

from rollout_farm.config.budget import Budget
from rollout_farm.config.config import Config
from rollout_farm.config.prices import PriceList
from rollout_farm.config.source import Source
from rollout_farm.config.taskset_run import without_own
from rollout_farm.errors import ConfigError, RunError, counted
from rollout_farm.farm.forks.fork import Fork
from rollout_farm.farm.launch import OwnPlan, adopt, launch, manifest_of
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.resume.recheck import changes_between
from rollout_farm.farm.run_context import refuse_throwaway_output
from rollout_farm.farm.scheduler.budget import BudgetMeter
from rollout_farm.forge.item_taskset import Dropped, ItemResult, ItemTaskset, product_of
from rollout_farm.forge.output import StepOutput
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import Interrupted
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.reader import Run, open_run
from rollout_farm.store.scores import read_outcomes
from rollout_farm.store.traces import receipt_of
from rollout_farm.tasksets.source import iter_tasks
from rollout_farm.trace.outcome import Outcome

_TRAINING_SECTIONS = ("held_out", "signals", "serve", "shards", "advantages", "metrics")
_POLICY_SECTIONS = ("judges", "program", "rewrites", "sampling")
_LEAST_BUDGET = {"calls": 1, "tokens": 1, "dollars": 1e-9}


class Stopped(Exception):
    """No more runs may begin. It ends the step, so write what is kept in a `finally` or before the next run."""


class Runner:
    def __init__(self, source: Source, output: StepOutput, reporter: Reporter) -> None:
        refuse_throwaway_output(output.files)
        if not isinstance(source.values.get("run", {}), dict):
            raise ConfigError("run: write it as a [run] section")
        self.source = source
        self.say = reporter.say
        self.stopped = False
        """The latest run is unfinished, because of the budget or a signal."""
        self._output, self._reporter = output, reporter
        self._runs: list[Path] = []
        self._spending: dict[Path, dict[str, float]] = {}
        self._budget_spent = False
        self._budget = self.config(tasksets=None, judges=None).budget.model_dump(exclude_none=True)

    def config(self, **sections: Any) -> Config:
        """The user's config, as `run` would change it by `sections`."""
        return Config.load(self._source(self._output.folder, sections))

    def judges_of(self, *labels: str) -> list[dict[str, Any]]:
        """The user's `[[judges]]` sections for those tasksets.

        Without rankings: every group has a best rollout and the same mean, whatever the task or the prompt.
        """
        sections = self.source.values.get("judges")
        return [
            section | {"tasksets": [label for label in judge.tasksets if label in labels]}
            for section, judge in zip(sections or (), self._full_config.judges if sections else (), strict=True)
            if not judge.ranks_groups and (not judge.tasksets or set(judge.tasksets) & set(labels))
        ]

    def write_input(self, rows: Iterable[Mapping[str, Any]]) -> str:
        """The path of a JSONL file for a run to read. It is named by its content, so a refused resume harms nothing."""
        data = b"".join(json.dumps(row).encode() + b"\n" for row in rows)
        name = f"inputs/{xxhash.xxh3_64_hexdigest(data)}.jsonl"
        self._output.files.put(name, data)
        return str(self._output.folder / name)

    async def run(self, name: str, **sections: Any) -> Run:
        """An `eval` of the user's config, with `sections` in place of its own. None removes one; `run` is merged.

        The run may be unfinished, as `stopped` says. Asking for another one after that raises Stopped.
        """
        if self.stopped:
            raise Stopped
        source = self._source(folder := self.next_folder(name), sections)
        config = Config.load(source)
        try:
            if not self._is_built_on(folder, config, source):
                await self._launch(folder, config, source)
        except ConfigError as error:
            raise ConfigError(str(error).replace("the run a new run.output", "a new --output")) from error
        self._runs.append(folder)
        return open_run(folder)

    def next_folder(self, name: str) -> Path:
        return self._output.folder / "runs" / f"{len(self._runs) + 1:03}-{name}"

    async def fork(self, fork: Fork) -> None:
        """As `run`, for a fork whose output is the `next_folder`."""
        if self.stopped:
            raise Stopped
        config = Config.load(fork.source)
        await self._launch(folder := Path(config.run.output), config, fork.source, fork.plan)
        self._runs.append(folder)

    async def make(
        self,
        name: str,
        kind: type[ItemTaskset],
        items: Sequence[dict[str, Any]],
        keys: Mapping[str, Any],
        **sections: Any,
    ) -> list[ItemResult]:
        """One rollout of `kind`, with the fields `keys`, for each item. Each item has an "id" of its own.

        Gives what was made, in the order of the items, and records each drop in the output.
        """
        if not items:
            return []
        # The id is stored in run.json, so moving or renaming the class would keep earlier folders from resuming.
        taskset = {"id": f"{kind.__module__}:{kind.__name__}", "name": name, "path": self.write_input(items), **keys}
        ours = dict.fromkeys(_POLICY_SECTIONS) | {"tasksets": [taskset], "harnesses": [{"id": "noop"}]}
        settings = {"group_size": 1} | sections.get("run", {})
        run = await self.run(name, **ours | sections | {"run": settings})
        outcomes = {outcome.identity.task_id: outcome for outcome in run.outcomes(logs=True) if outcome.lead}
        made = []
        for item in items:
            try:
                if outcome := outcomes.get(item["id"]):
                    made.append(ItemResult(item, product_of(outcome), outcome.metrics))
            except Dropped as drop:
                self._output.drop(item["id"], drop.reason, drop.detail)
        return made

    def usage(self) -> dict[str, Any]:
        return {
            "runs": [str(folder.relative_to(self._output.folder)) for folder in self._runs],
            "spent": self._spent(),
            "budget_spent": self._budget_spent,
        }

    @cached_property
    def _full_config(self) -> Config:
        return self.config(**{key: self.source.values.get(key) for key in ("held_out", "judges")})

    def _source(self, folder: Path, sections: Mapping[str, Any]) -> Source:
        values = self.source.values | dict.fromkeys(_TRAINING_SECTIONS) | dict(sections)
        if "judges" not in sections and values.get("judges"):
            values["judges"] = self.judges_of(*(taskset.label for taskset in self._full_config.tasksets))
        if isinstance(values.get("tasksets"), list):
            values["tasksets"] = without_own(values["tasksets"], {"advantages", *sections, *sections.get("run", {})})
        values["run"] = self.source.values.get("run", {}) | sections.get("run", {}) | {"output": str(folder)}
        return Source({key: value for key, value in values.items() if value is not None}, self.source.folder)

    async def _launch(self, folder: Path, config: Config, source: Source, plan: OwnPlan | None = None) -> None:
        elsewhere = self._spent(but=folder)
        left = {key: limit - elsewhere.get(key, 0) for key, limit in self._budget.items()} if config.engines else {}
        if min(left.values(), default=1) <= 0 and not any(self._spending.get(folder, {}).values()):
            self.stopped = self._budget_spent = True
            raise Stopped
        self.say(f"forge: {folder.name}")
        budget = {key: max(limit, _LEAST_BUDGET[key]) for key, limit in left.items()}
        try:
            source = Source(source.values | {"budget": budget}, source.folder)
            summary = await launch(source, "eval", self._reporter, plan=plan)
        finally:
            self._spending.pop(folder, None)
        self.stopped = summary["state"] != "finished"
        self._budget_spent = self.stopped and bool(summary.get("budget_spent"))
        if summary["failed"] > config.run.max_failed * summary["planned"]:
            raise RunError(
                f"{summary['failed']} of {counted(summary['planned'], 'rollout')} of {folder.name} failed, which is "
                f"over run.max_failed ({config.run.max_failed:g}); the same command runs them again. "
                f"One said: {summary['failed_tasks'][0]['error']:.400}"
            )

    def _is_built_on(self, folder: Path, config: Config, source: Source) -> bool:
        """Whether a later run rests on this one as it is. Its failures then stay, or that run's tasks would change."""
        number = int(folder.name.partition("-")[0])
        if not (folder / "run.json").exists() or not any(folder.parent.glob(f"{number + 1:03}-*/run.json")):
            return False
        manifest = adopt(RunFolder(folder), manifest_of(config, source, "eval", {}))
        if any(changes_between(read_manifest(RunFolder(folder)) or {}, manifest)):
            return False
        run = open_run(folder)
        ran = {(outcome.identity.taskset, outcome.identity.task_digest) for outcome in run.outcomes()}
        due = {(each.label, task.digest()) for each in config.tasksets for task in iter_tasks(each, config.run.seed)}
        return ran == due and (run.summary or {}).get("state") == "finished"

    def _spent(self, but: Path | None = None) -> dict[str, float]:
        """What all the runs in the folder have spent, even those that this command has yet to reach."""
        for manifest in self._output.folder.glob("runs/*/run.json"):
            if manifest.parent not in self._spending:
                run = open_run(manifest.parent)
                values = run.config | {"prices": self.source.values.get("prices", {})}
                self._spending[manifest.parent] = spent_in(run, PriceList.of(values, self.source.folder))
        runs = [spent for folder, spent in self._spending.items() if folder != but]
        keys = ("calls", "tokens", "dollars") if self.source.values.get("prices") else ("calls", "tokens")
        return {key: sum(spent[key] for spent in runs) for key in keys}


def spent_in(run: Run, price_list: PriceList) -> dict[str, float]:
    """With its interrupted attempts, and those that a killed command left in its proxies' logs."""
    logged = [Outcome(who, "unscored", receipt=receipt_of(trace, "")) for who, trace in run.running()]
    events = (event for commit in Journal(run.folder).outlines() for event in commit.events)
    lost = (read_outcomes(run.folder, event.file) for event in events if isinstance(event, Interrupted))
    traces = {each.identity.trace_id: each for each in chain(logged, *lost, run.outcomes("all")) if each.receipt}
    meter = BudgetMeter(Budget(), price_list)
    for outcome in traces.values():
        meter.pay(outcome)
    return dict(meter.as_dict()["spent"])
