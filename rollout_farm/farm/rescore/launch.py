"""From a stored run to a new one: check it, take the new folder, mark what is left, and write the steps."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rollout_farm.config.config import Config
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, StorageError
from rollout_farm.farm.launch import adopt, manifest_of
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.rescore.engines import check_models
from rollout_farm.farm.rescore.job import Job
from rollout_farm.farm.rescore.marking import Marker
from rollout_farm.farm.rescore.order import config_to_store, left_out, source_for
from rollout_farm.farm.rescore.results import Results
from rollout_farm.farm.rescore.stock import Stock
from rollout_farm.farm.resume.edited_code import refuse_changed_code
from rollout_farm.farm.run_context import RunContext, check_output
from rollout_farm.scoring.scorer import Scorer
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.labels import copy_labels
from rollout_farm.store.lease import Lease
from rollout_farm.store.manifest import read_manifest, write_manifest, write_summary
from rollout_farm.store.reader import Run


async def rescore(
    run: Run, output: RunFolder, file: Path | None, overrides: Sequence[str], reporter: Reporter
) -> dict[str, Any]:
    """Gives the new run's summary, whose `state` is "finished", or "stopped" by SIGINT, SIGTERM or the budget."""
    _refuse_overlap(run.folder, output)
    check_output(output)
    source = source_for(run, output, file, overrides)
    with _explaining_paths(source.folder):
        config = Config.load(source)
    manifest = await asyncio.to_thread(_manifest, run, output, config, source)
    await refuse_changed_code(config, source.folder, manifest, reporter.say)
    for key in left_out(run, source):
        reporter.say(f"warning: {key} was stored masked, and is left out; if scoring needs it, add {key}=VALUE")
    stock = await asyncio.to_thread(Stock, run, manifest.get("source_commits"))
    if not stock.groups:
        raise ConfigError(f"{run.folder.uri} holds no rollout yet")
    manifest["source_commits"] = stock.commits
    with _explaining_paths(source.folder):
        tasks = await asyncio.to_thread(stock.tasks, config)
    async with Scorer(source.folder, config.limits.reward_timeout) as scorer:
        marker = Marker(config, run.config, scorer)
        marker.check((outcome for group in stock.groups.values() for outcome in group), tasks)
        await check_models(config)
        for remark in marker.remarks():
            reporter.say(remark)
        async with Lease(output):
            write_manifest(output, manifest := adopt(output, manifest))
            results, state = await asyncio.to_thread(Results, stock, output, config), "failed"
            await asyncio.to_thread(copy_labels, run.folder, output)
            try:
                if results.owed:
                    run_context = RunContext.issue(manifest["run_id"], source, output)
                    await Job(config, stock, tasks, marker, results, reporter).run(run_context)
                if not results.owed:
                    await asyncio.to_thread(results.write_steps, manifest)
                state = "stopped" if results.owed else "finished"
            finally:
                summary = results.summary() | {"state": state}
                with suppress(*(StorageError,) if state == "failed" else ()):
                    write_summary(output, summary)
    return summary


@contextmanager
def _explaining_paths(folder: Path) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        if str(folder) not in str(error):
            raise
        hint = "the stored config's relative paths start from the folder of --config, or else the current one"
        raise ConfigError(f"{error} ({hint})") from error


def _refuse_overlap(old: RunFolder, new: RunFolder) -> None:
    outer, inner = (f"{folder.local.resolve() if folder.local else folder.uri}/" for folder in (old, new))
    if inner.startswith(outer):
        raise ConfigError(f"--output {new.uri} is within the run itself; name a new folder")


def _manifest(run: Run, output: RunFolder, config: Config, source: Source) -> dict[str, Any]:
    old, earlier = read_manifest(run.folder) or {}, read_manifest(output) or {}
    manifest = manifest_of(config, source, "rescore", old.get("fingerprint", {}))
    manifest |= {"config": config_to_store(old["config"], config, source.folder)}
    manifest |= {"source": run.folder.uri, "source_run_id": old.get("run_id")}
    if earlier and (earlier.get("command"), earlier.get("source_run_id")) != ("rescore", old.get("run_id")):
        raise ConfigError(f"--output {output.uri} holds another run; name a new folder")
    # A live run has grown since, and the new one goes on with what it began on.
    return adopt(output, manifest) | {"source_commits": earlier.get("source_commits")}
