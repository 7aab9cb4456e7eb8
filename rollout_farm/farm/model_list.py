"""Evaluates a list of models under one config, each into an ordinary run below `run.output`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollout_farm.config.config import Config
from rollout_farm.config.prices import short_name
from rollout_farm.config.source import Source
from rollout_farm.errors import ConfigError, FarmError, counted
from rollout_farm.farm.launch import launch
from rollout_farm.farm.preflight import refuse_policy_as_judge
from rollout_farm.farm.ray.session import kept_up
from rollout_farm.farm.report.progress import Reporter
from rollout_farm.farm.resume.fresh import set_aside
from rollout_farm.store.commits import has_results
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest


def sources_for(source: Source, models: Sequence[str]) -> dict[str, Source]:
    """The config of each model, by the name of its run. All are validated before any is run."""
    sources: dict[str, Source] = {}
    for model in models:
        name, own = _with_model(source, model)
        config = Config.load(own)
        if not config.uses_model:
            raise ConfigError("nothing in this config calls [model], so every model would score the same")
        refuse_policy_as_judge(config, "so each model would judge itself")
        # A run's folder depends on its own model alone, so that the list may grow or change its order.
        folder = re.sub(r"[^\w.=+-]+", "--", name).strip(".-") or "model"
        if folder in sources:
            raise ConfigError(f"two of the models would share the run {folder!r}; name {model!r} only once")
        called = {key: each for key, each in own.values.get("models", {}).items() if f"models.{key}" in config.engines}
        run = own.values["run"] | {"output": f"{config.run.output.rstrip('/')}/{folder}"}
        sources[folder] = Source(own.values | {"models": called, "run": run}, own.folder)
    if read_manifest(RunFolder(config.run.output)) is not None:
        raise ConfigError(f"{config.run.output} is a run, and cannot also hold one for each model; change run.output")
    return sources


def _with_model(source: Source, model: str) -> tuple[str, Source]:
    sections, shared = (source.values.get(key, {}) for key in ("models", "model"))
    if isinstance(sections, dict) and model in sections:
        return model, Source(source.values | {"model": sections[model]}, source.folder)
    # A folder is where the shell finds it, as for any command.
    is_folder = any(Path(model).glob("*.json"))
    name = short_name(str(Path(model).absolute()) if is_folder else model, source.folder)
    section = shared | {"name": name} if isinstance(shared, dict) else shared
    return name, Source(source.values | {"model": section}, source.folder)


async def evaluate_each(
    sources: Mapping[str, Source], reporter: Reporter, fresh: bool, keep_scores: bool
) -> tuple[list[str], dict[str, str]]:
    """Gives the runs that have results, and by name what went wrong. Only a signal keeps later models from running."""
    outputs = {name: source.values["run"]["output"] for name, source in sources.items()}
    for name, source in sources.items() if fresh else ():
        if place := await set_aside(outputs[name], source.folder):
            reporter.say(f"the earlier run of {name} is now at {place}")
    problems = dict.fromkeys(sources, "it was not reached")
    with kept_up():
        for at, (name, source) in enumerate(sources.items(), 1):
            reporter.say(f"model {at} of {len(sources)}: {name}")
            try:
                summary = await launch(source, "eval", reporter, keep_scores=keep_scores)
            except FarmError as error:
                problems[name] = str(error)
                reporter.say(f"{name} failed: {error}")
                continue
            if summary["budget_spent"]:
                problems[name] = "its [budget] is spent"
            elif summary["state"] == "stopped":
                problems[name] = "it was stopped before the end"
                break
            elif summary["failed"] > Config.load(source).run.max_failed * summary["planned"]:
                failed = f"{summary['failed']:,} of {counted(summary['planned'], 'rollout')} failed"
                problems[name] = f"{failed}. One said: {summary['failed_tasks'][0]['error']:.400}"
            else:
                del problems[name]
    return [output for output in outputs.values() if has_results(RunFolder(output))], problems
