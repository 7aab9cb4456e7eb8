"""Answers what is sent to a running `serve`: other settings, a pause, the end of one, and a drain."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

from rollout_farm.config.patches import CHANGEABLE, leaves
from rollout_farm.config.revisions import Revision, Revisions
from rollout_farm.errors import ConfigError, describe
from rollout_farm.farm.executor import Executor
from rollout_farm.farm.readiness import check_revision, set_refused_aside
from rollout_farm.farm.resume.fingerprint import code_of
from rollout_farm.farm.run_state import RunState
from rollout_farm.store.events import ChangeAnswered, Event, SettingsChanged
from rollout_farm.store.exchange import Change, read_change
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest, write_manifest
from rollout_farm.tasksets.base import Taskset

_NEWS = {
    "pause": "paused: no group begins until `rollout-farm resume`",
    "resume": "no longer paused",
    "drain": "draining: the groups under way end, and then this command does",
}


class ChangeWatcher:
    def __init__(
        self,
        output: RunFolder,
        run_state: RunState,
        executor: Executor,
        commit: Callable[..., Awaitable[None]],
        say: Callable[[str], None],
    ) -> None:
        self._output, self._run_state, self._executor = output, run_state, executor
        self._commit, self._say = commit, say
        self._in_manifest = run_state.revision

    async def run(self) -> None:
        run_state, poll = self._run_state, 0.1 if self._output.local else 1
        if run_state.paused:
            self._say(_NEWS["pause"])
        await self._prepare(run_state.revision, run_state.revisions.since(run_state.next_step))
        while True:
            if self._in_manifest is not run_state.revision:
                await self._store_manifest(run_state.revisions)
            number = run_state.changes_answered
            if (change := await asyncio.to_thread(read_change, self._output, number)) is None:
                await asyncio.sleep(poll)
            elif change.action:
                await self._commit(events=[ChangeAnswered(number, run_state.next_step, change.action)])
                run_state.draining |= change.action == "drain"
                self._say(_NEWS[change.action])
            elif refusal := await self._take(number, change):
                await self._commit(events=[ChangeAnswered(number, run_state.next_step, refusal=refusal)])
                self._say(f"a change is refused: {refusal}")

    async def _take(self, number: int, change: Change) -> str | None:
        """Commit it, or say why it is impossible. Checking new tasks may take long, and the run goes on meanwhile."""
        run_state = self._run_state
        if any(
            each.pinned and (each.step, each.settings) == (change.step, change.settings) for each in run_state.changes
        ):
            await self._commit(events=[ChangeAnswered(number, change.step or 0)])
            return None
        try:
            event, revisions = await self._revised(change)
            await self._prepare(run_state.revisions.at(event.step), revisions.since(event.step))
        except Exception as error:  # It may be of a user's code, and would then end every later command too.
            return str(error) if isinstance(error, ConfigError) else f"checking it raised {describe(error):.300}"
        async with run_state.answering:
            try:
                await self._store_manifest(revisions)
                while event.step != self._step_of(change):
                    event, revisions = await self._revised(change)
            except ConfigError as error:
                return str(error)
            events: list[Event] = [ChangeAnswered(number, event.step)]
            both = zip(revisions.since(event.step), run_state.revisions.since(event.step), strict=True)
            if is_news := event.pinned or any(new.values != old.values for new, old in both):
                # Nothing waits from here to the commit, so none that is made under the new settings comes before it.
                run_state.revisions = revisions
                events.append(event)
            await self._commit(events=events)
        if is_news:
            keys = ", ".join(".".join(key) for key, _ in leaves(event.settings))
            self._say(f"changed from step {event.step} on: {keys:.300}")
        return None

    def _step_of(self, change: Change) -> int:
        run_state = self._run_state
        first = max(run_state.next_step, max(run_state.requests, default=-1) + 1)
        if change.step is not None and change.step < first:
            fixed = "made" if change.step < run_state.next_step else "requested, or a later one is"
            raise ConfigError(f"step {change.step} is already {fixed}; the first that can still change is {first}")
        return first if change.step is None else change.step

    async def _revised(self, change: Change) -> tuple[SettingsChanged, Revisions]:
        event = SettingsChanged(self._step_of(change), change.settings, pinned=change.step is not None)
        revisions = self._run_state.revisions.plus(event, self._run_state.next_step)
        await asyncio.to_thread(self._check, event, revisions, self._run_state.tally.tasksets)
        return event, revisions

    def _check(self, event: SettingsChanged, revisions: Revisions, have_run: set[str]) -> None:
        for key, _ in leaves(event.settings):
            if not any(key[: len(allowed)] == allowed for allowed in CHANGEABLE):
                allowed = ", ".join(map(".".join, CHANGEABLE))
                raise ConfigError(f"{'.'.join(key)} cannot change while the farm runs; these can: {allowed}")
        if not isinstance(sections := event.settings.get("tasksets", {}), dict):
            raise ConfigError(
                "a change names each taskset, as in tasksets.NAME.weight, or tasksets.NAME.id for a new one"
            )
        present = [each.label for each in self._run_state.revisions.at(event.step).config.tasksets]
        for label, section in sections.items():
            if not isinstance(section, dict | None):
                raise ConfigError(f"tasksets.{label} should be a table of keys, or null to remove it")
            removes_again = section is None and self._earlier(label)
            if label not in present and not (removes_again or (section and section.get("id"))):
                raise ConfigError(f"there is no taskset {label!r} among {', '.join(present)}; a new one needs an id")
            if section and section.get("name", label) != label:
                raise ConfigError(f"tasksets.{label}.name cannot be another name")
        for revision in revisions.since(event.step):
            for taskset in (each for each in revision.config.tasksets if each.label in sections):
                earlier = self._earlier(taskset.label)
                if _own_keys(earlier) != _own_keys(taskset) if earlier else taskset.label in have_run:
                    raise ConfigError(
                        f"the taskset {taskset.label!r} can change only its weight and its `run` table; "
                        "for other tasks, add a taskset with a new name"
                    )
            for role in revision.config.engines.keys() - self._executor.models.keys():
                raise ConfigError(f"it needs [{role}], which this command has not started; restart with that config")

    def _earlier(self, label: str) -> Taskset | None:
        """The taskset that has, has had or will have this name."""
        revisions = self._run_state.revisions
        steps = (each.step for each in revisions.changes if label in (each.settings.get("tasksets") or ()))
        for step in (self._run_state.next_step, -1, *steps):
            with suppress(ConfigError):  # The config may have been edited since.
                for taskset in revisions.at(step).config.tasksets:
                    if taskset.label == label:
                        return taskset
        return None

    async def _prepare(self, present: Revision, coming: Sequence[Revision]) -> None:
        """Raises ConfigError, with nothing changed, if one of `coming` could not run."""
        steps = [(before, after) for before, after in pairwise((present, *coming)) if before is not after]
        surveys = [await check_revision(before, after) for before, after in steps]
        for (_, revision), found in zip(steps, surveys, strict=True):
            set_refused_aside(revision.config, "serve", found, self._run_state)
            if found.sandboxed:
                self._executor.expect_sandboxes(revision.values, found.sandboxed)
            for warning in found.warnings:
                self._say(f"warning: {warning}")

    async def _store_manifest(self, revisions: Revisions) -> None:
        """run.json has the settings of the next step."""
        revision = self._in_manifest = revisions.at(self._run_state.next_step)

        def store() -> dict[str, Any]:
            manifest = read_manifest(self._output) or {}
            manifest["config"] = revision.config.resolved(revision.folder)
            manifest["code"] = code_of(revision.config, revision.folder) | manifest["code"]
            write_manifest(self._output, manifest := manifest | {"changed": revisions.changed_sections})
            return manifest

        self._executor.set_manifest(await asyncio.to_thread(store))


def _own_keys(taskset: Taskset) -> dict[str, Any]:
    return taskset.model_dump(exclude={"weight", "name"}, warnings=False)
