"""How a `serve` run is taken up: under the changes in its journal, after an edit of its config, or at a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rollout_farm.config.config import Config, upgraded
from rollout_farm.config.masking import masked
from rollout_farm.config.patches import difference, leaves
from rollout_farm.config.revisions import Revisions
from rollout_farm.config.source import Source
from rollout_farm.engines.weights import Weights, check_weights
from rollout_farm.errors import ConfigError, RunError
from rollout_farm.farm.run_state import RunState
from rollout_farm.store.commits import Journal, has_results
from rollout_farm.store.events import OfferAccepted, RolledBack, SettingsChanged
from rollout_farm.store.exchange import Offer, read_change, read_offer, take_back_releases, write_offer
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.samples import delete_step
from rollout_farm.store.state import History
from rollout_farm.store.weight_copies import with_copy


def stored_revisions(output: RunFolder, given: Config, source: Source) -> Revisions:
    """The config with the run's live changes laid over it, but for the keys that have been edited since."""
    if read_change(output, 0) is None:  # Most runs have none, and are spared a second reading of the journal.
        return Revisions(given, source)
    (history := History(output)).refresh()
    step = max(history.planned_ranks, default=history.first_step - 1) + 1
    edits = _edit_events(_edit(output, given, source), step, history.changes)
    try:
        revisions = Revisions(given, source, [*history.changes, *edits], step)
        revisions.since(step)
    except ConfigError as error:
        raise ConfigError(
            f"cannot resume {output.uri}: the changes that were sent to it do not fit the config as it is now: {error}"
        ) from None
    return revisions


def take_up(output: RunFolder, journal: Journal, run_state: RunState, say: Callable[[str], None]) -> dict[str, Any]:
    """Commit what follows from the config, once `run_state` is replayed. Gives more keys for the manifest."""
    revisions = run_state.revisions
    given, is_new = revisions.given, not has_results(output)
    if is_new and (offer := _first_weights(given.config)):
        # Every replica's node has the folder `model.name` already.
        if given.config.serve.checkpoint and given.config.model:
            offer = with_copy(output, offer, own_replicas=not given.config.model.base_url)
        roll_back(output, journal, run_state, write_offer(output, offer))
    edit = {} if is_new else _edit(output, given.config, given.source)
    dropped = run_state.drop_outdated(edited=bool(edit))
    if edit:
        first, *later = _edit_events(edit, run_state.next_step, run_state.changes)
        run_state.committed(journal.append(events=[first, dropped]))
        for event in later:  # A commit holds one event of a kind.
            run_state.committed(journal.append(events=[event]))
        say(f"changed from step {run_state.next_step} on: {', '.join('.'.join(key) for key, _ in leaves(edit)):.300}")
    elif dropped.reasons:
        run_state.committed(journal.append(events=[dropped]))
    if any(not change.edited for change in run_state.changes) and revisions.changes != run_state.changes:
        raise RunError(f"another driver changed {output.uri} while this one started; run the command again")
    run_state.revisions = revisions.with_changes(run_state.changes)
    return {"given": _as_given(given.source), "changed": run_state.revisions.changed_sections}


def roll_back(output: RunFolder, journal: Journal, run_state: RunState, number: int) -> int:
    """Go on from the weights of the offer `number`, while nothing else commits. Gives their step."""
    offer = read_offer(output, number)
    assert offer is not None
    abandoned = [step for step in run_state.planned_ranks if step >= offer.version]
    take_back_releases(output, offer.version)
    accepted = OfferAccepted(number, offer.version, restored=True, adapter=offer.kind == "lora")
    run_state.committed(journal.append(events=[RolledBack(offer.version), accepted]))
    for step in abandoned:
        delete_step(output, step)
    return offer.version


def _first_weights(config: Config) -> Offer | None:
    serve, model = config.serve, config.model
    if model is None or not (serve.first_step or serve.checkpoint):
        return None
    folder = (serve.checkpoint or Path(model.name)).absolute()
    offer = Offer(serve.first_step, "lora" if (folder / "adapter_config.json").is_file() else "checkpoint", str(folder))
    try:
        check_weights(Weights(offer.version, offer.kind, offer.path), model)
    except ConfigError as error:
        raise ConfigError(f"serve.checkpoint should name the weights of step {serve.first_step}: {error}") from None
    return offer


def _edit(output: RunFolder, given: Config, source: Source) -> dict[str, Any]:
    """How the config differs from that of the last command, as a patch."""
    if not (manifest := read_manifest(output)):
        return {}
    if "given" in manifest:
        return difference(manifest["given"], _as_given(source))
    was, now = upgraded(manifest["config"]), given.resolved(source.folder)  # An earlier release made the run.
    return difference(_without_output(was), _without_output(now))


def _edit_events(edit: dict[str, Any], step: int, earlier: list[SettingsChanged]) -> list[SettingsChanged]:
    """An edit holds from `step`, and also wins over the live changes that are still waiting behind requested steps."""
    waiting = {change.step for change in earlier if change.step > step and not (change.pinned or change.edited)}
    return [SettingsChanged(each, edit, edited=True) for each in (step, *sorted(waiting))] if edit else []


def _as_given(source: Source) -> dict[str, Any]:
    values = {name: section for name, section in source.values.items() if name not in ("forge", "optimize")}
    return _without_output(masked(to_jsonable_python(values)))


def _without_output(values: dict[str, Any]) -> dict[str, Any]:
    return values | {"run": {key: value for key, value in values["run"].items() if key != "output"}}
