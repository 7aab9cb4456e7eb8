"""`rollout-farm rescore`: gives a stored run's groups new scores, and then cuts them into steps in their old order.

A trace has one score for good. So a group on which the new scoring fails is committed only at the end, and only if such
failures are within `run.max_failed`. Otherwise the same command tries it again.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, RunError, counted
from rollout_farm.farm.launch import adopt, manifest_of, on_signals
from rollout_farm.farm.plan import Group
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.resume.edited_code import refuse_changed_code
from rollout_farm.farm.run_context import check_output
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.stored.judges import JudgesExecutor, JudgesMeter, check_models
from rollout_farm.farm.stored.old_run import OldRun, refuse_output_within
from rollout_farm.farm.stored.output import OutputRun, open_output, stored_group
from rollout_farm.farm.stored.rescore_config import config_to_store, masked_keys, source_for
from rollout_farm.farm.stored.rescorer import Rescorer
from rollout_farm.farm.task_source import IteratorSource, not_closed
from rollout_farm.proxy.client import ProxyClient
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.store.arrow_file import copy_file
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.labels import copy_labels
from rollout_farm.store.manifest import read_manifest, read_summary, write_manifest
from rollout_farm.store.reader import Run
from rollout_farm.trace.outcome import Outcome, every_agent

_CONCURRENCY = 64
"""Rollouts at once, unless `run.concurrency` says otherwise."""


async def rescore(
    run: Run, folder: RunFolder, file: Path | None, overrides: Sequence[str], reporter: Reporter
) -> dict[str, Any]:
    """Gives the new run's summary, whose `state` is "finished", or "stopped" by SIGINT, SIGTERM or the budget."""
    refuse_output_within(run, folder)
    check_output(folder)
    source = source_for(run, folder, file, overrides)
    with _explaining_paths(source.folder):
        config = Config.load(source)
    manifest = await asyncio.to_thread(_manifest, run, folder, config, source)
    await refuse_changed_code(config, source.folder, manifest, reporter.say)
    for key in masked_keys(run, source):
        reporter.say(f"warning: {key} was stored masked, and is left out; if scoring needs it, add {key}=VALUE")
    old = await asyncio.to_thread(OldRun, run, manifest.get("source_commits"))
    if not old.groups:
        raise ConfigError(f"{run.folder.uri} holds no rollout yet")
    manifest["source_commits"] = old.history.commits
    with _explaining_paths(source.folder):
        tasks = await asyncio.to_thread(old.tasks, config)
    # The driver counts jobs, and here a job is a whole group.
    jobs = -(-(config.run.concurrency or _CONCURRENCY) // config.largest_group)
    config = config.model_copy(update={"run": config.run.model_copy(update={"concurrency": jobs})})
    async with AsyncExitStack() as stack:
        timeouts = {each.limits.reward_timeout for each in (config, *config.per_taskset.values())}
        scorers = {each: await stack.enter_async_context(Scorer(source.folder, each)) for each in timeouts}
        rescorer = Rescorer(config, old, tasks, scorers)
        rescorer.check()
        await check_models(config)
        async with open_output(config, source, manifest, reporter) as output:
            write_manifest(output.folder, adopt(folder, manifest))
            for remark in rescorer.remarks():
                output.log.say(remark)
            await asyncio.to_thread(copy_labels, run.folder, output.folder)
            with on_signals(output.stop):
                output.stopping = not await _Rescore(config, old, rescorer, output).run()
    return output.summary


class _Rescore:
    def __init__(self, config: Config, old: OldRun, rescorer: Rescorer, output: OutputRun) -> None:
        self._config, self._old, self._rescorer, self._output = config, old, rescorer, output
        self._meter = JudgesMeter(config, old)
        self._rollouts = sum(map(len, old.groups.values()))
        self._failed_groups: list[list[Outcome]] = []
        self._failures: list[Outcome] = []
        self._copied: set[str] = set()
        """The old run's trace files that the output has."""
        self._copying = asyncio.Lock()

    async def run(self) -> bool:
        """Score, commit the groups that failed, and cut the steps. Gives whether it got through all three."""
        if not await self._score():
            return False
        failed = (self._group(outcomes) for outcomes in self._failed_groups)
        if self._failed_groups and not await self._output.drive("eval", IteratorSource(failed)):
            return False
        run_state = await self._replay()
        groups = (self._group(outcomes) for outcomes in self._old.groups.values())
        return await self._output.drive("generate", IteratorSource(not_closed(groups, run_state)))

    async def _replay(self) -> RunState:
        run_state = RunState(self._config, "generate")
        run_state.meter = self._meter
        self._old.plan_into(run_state)
        await self._output.replay(run_state)
        return run_state

    async def _score(self) -> bool:
        """Commit the groups that no earlier command has, but for those on which the new scoring fails."""
        output, groups = self._output, self._old.groups
        await self._replay()
        # The summary also knows what was spent on groups that were never committed.
        self._meter.catch_up(read_summary(output.folder) or {})
        committed = output.count_committed()
        if committed >= groups.keys():
            return True
        self._copied = {file for id in committed for file in _trace_files(groups[id])}
        owed = (self._group(outcomes, regrade=True) for id, outcomes in groups.items() if id not in committed)
        source = IteratorSource(takewhile(lambda _: not self._too_many_failed, owed))
        with self._meter.enforced():
            async with JudgesExecutor(self._config, output) as executor:
                finished = await output.drive("eval", source, executor)
        if self._too_many_failed:
            first = self._failures[0]
            raise RunError(
                f"the new scoring failed on {len(self._failures)} of {counted(self._rollouts, 'rollout')}, "
                f"which is over run.max_failed ({self._config.run.max_failed:g}); the same command tries again. "
                f"On {first.identity.task_id!r}: {first.error:.400}"
            )
        return finished

    def _group(self, outcomes: list[Outcome], regrade: bool = False) -> Group:
        """New rewards can make a group fit for a step that was not, but bring back no stale or abandoned one."""
        id, held_out = outcomes[0].identity.group_id, {each.label for each in self._config.held_out}
        trains = self._old.is_whole(id) and outcomes[0].identity.taskset not in held_out | self._old.without_kept_ids
        dropped = self._old.history.dropped.get(id)
        dropped = dropped if dropped in ("stale", "changed", "rolled_back") else None
        return stored_group(outcomes, partial(self._regrade, id) if regrade else None, trains, dropped)

    async def _regrade(self, id: str, proxy: ProxyClient) -> list[Outcome]:
        if self._too_many_failed:
            return []
        async with self._copying:
            for file in _trace_files(self._old.groups[id]) - self._copied:
                await asyncio.to_thread(copy_file, self._old.run.folder, self._output.folder, file)
                self._copied.add(file)
        outcomes, failures = await self._rescorer.rescore(id, proxy)
        for outcome in outcomes:
            self._meter.pay(outcome)
        if failures:
            self._failed_groups.append(outcomes)
            self._failures += failures
        return [] if failures else outcomes

    @property
    def _too_many_failed(self) -> bool:
        return len(self._failures) > self._config.run.max_failed * self._rollouts


def _trace_files(outcomes: Sequence[Outcome]) -> set[str]:
    return {outcome.receipt.file for outcome in every_agent(outcomes) if outcome.receipt}


@contextmanager
def _explaining_paths(folder: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if str(folder) not in str(error):
            raise
        hint = "the stored config's relative paths start from the folder of --config, or else the current one"
        raise ConfigError(f"{error} ({hint})") from error


def _manifest(run: Run, output: RunFolder, config: Config, source: Source) -> dict[str, Any]:
    old, earlier = read_manifest(run.folder) or {}, read_manifest(output) or {}
    manifest = manifest_of(config, source, "rescore", old.get("fingerprint", {}))
    manifest |= {"config": config_to_store(old["config"], config, source.folder)}
    manifest |= {"source": run.folder.uri, "source_run_id": old.get("run_id")}
    if earlier and (earlier.get("command"), earlier.get("source_run_id")) != ("rescore", old.get("run_id")):
        raise ConfigError(f"--output {output.uri} holds another run; name a new folder")
    # A live run has grown since, and the new one goes on with what it began on.
    return adopt(output, manifest) | {"source_commits": earlier.get("source_commits")}
