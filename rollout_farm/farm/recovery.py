"""Keeps what an interrupted attempt has paid for: its calls count, and the next attempt goes on from its turns.

A lost attempt's turns leave its proxy's log as ordinary traces, which an `Interrupted` event commits. Only then, or
once an attempt's own traces are committed, is the proxy told to drop its records.
"""

import asyncio
import json
import uuid
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import xxhash

from rollout_farm.config.config import Config
from rollout_farm.farm.messages import Order, Report
from rollout_farm.farm.plan import requested_step
from rollout_farm.farm.run_state import RunState
from rollout_farm.farm.scheduler.jobs import AttemptJob, Job
from rollout_farm.farm.scheduler.placement import Actor
from rollout_farm.scoring.blame import doubts_in
from rollout_farm.store.commits import Journal
from rollout_farm.store.events import Interrupted, TakenUp
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.scores import read_outcomes, write_outcomes
from rollout_farm.store.traces import receipt_of, to_row, write_traces
from rollout_farm.store.turns import Logged, delete_log, log_names, read_log
from rollout_farm.trace.outcome import Identity, Outcome, every_agent

Commit = Callable[..., Awaitable[None]]
_SECTIONS = ("tasksets", "held_out", "harnesses", "runtime", "sampling", "limits", "judges", "program", "rewrites")
_MOST_EXCUSED = 20
"""A rollout that has been in so many dead proxies may be what kills them."""


def settings_digest(manifest: Mapping[str, Any]) -> str:
    """Of all that must be the same for one command to go on with the uncommitted work of another."""
    config = manifest.get("given") or manifest.get("config", {})  # Under `serve`, "config" follows the live changes.
    parts = [manifest.get(name) for name in ("command", "fingerprint", "code")] + list(map(config.get, _SECTIONS))
    keys = ("model", "name"), ("model", "engine"), ("proxy", "history"), ("run", "seed")
    parts += [(config.get(section) or {}).get(key) for section, key in keys]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True).encode())


def replay_with_turns(folder: RunFolder, journal: Journal, run_state: RunState) -> None:
    """Fold the commits, and then commit what a killed command left in its proxies' logs. run.json is still its."""
    names = log_names(folder)
    run_state.unpaid = {each.identity.trace_id for name in names for each in read_log(folder, name)}
    run_state.replay(folder, journal)
    for name in names:
        if lost := _store(folder, read_log(folder, name, lambda who: who.trace_id in run_state.unpaid)):
            event = Interrupted(_write(folder, "interrupted/", lost), settings_digest(read_manifest(folder) or {}))
            run_state.committed(journal.append(events=[event]))
            run_state.count_interrupted(lost, event.settings)
        delete_log(folder, name)


def _store(folder: RunFolder, found: Iterable[Logged]) -> list[Outcome]:
    """Gives an outcome for each trace that has made a call of its own, once the trace is in a file."""
    file, rows, lost = f"traces/interrupted-{uuid.uuid4().hex}.arrow", [], []
    for each in found:
        receipt = receipt_of(each.trace, file) if each.trace else each.receipt
        if receipt and receipt.calls > (receipt.replayed_calls or 0):
            rows += [to_row(each.identity, each.trace)] if each.trace else []
            lost.append(Outcome(each.identity, "unscored", receipt=receipt))
    if rows:
        write_traces(folder, file, rows)
    return lost


def _write(folder: RunFolder, start: str, outcomes: Sequence[Outcome]) -> str:
    write_outcomes(folder, file := f"{start}{uuid.uuid4().hex}.arrow", outcomes)
    return file


class Recovery:
    """The driver's part. It also stores the outcomes that wait for their group's ranking, in `held/`."""

    def __init__(self, config: Config, folder: RunFolder, run_state: RunState, settings: str) -> None:
        self._config, self._folder, self._run_state, self._settings = config, folder, run_state, settings
        self._hosts: defaultdict[str, list[Actor]] = defaultdict(list)
        """By uncommitted attempt: its proxy, and then those of its reviews."""
        self._logs: dict[Actor, set[str]] = {}
        """By proxy: its uncommitted attempts."""
        self._lost_here: set[str] = set()
        self._replays: dict[str, str] = {}
        """By uncommitted attempt: the trace that goes on from recorded turns. A fresh start has another."""
        self._taken_up: Counter[str] = Counter()
        self._to_hold: list[Outcome] = []
        self._held_earlier: dict[str, Outcome] = {}
        self._held_in: dict[str, str] = {}
        self._held_files: dict[str, set[str]] = {}
        """The file of each held attempt, and the uncommitted attempts of each file."""

    def read_held(self) -> None:
        """Call it before any group is admitted."""
        run_state = self._run_state
        for file in self._folder.list("held"):
            same = file.startswith(f"held/{self._settings}-")
            for outcome in read_outcomes(self._folder, file, logs=True) if same else ():
                who = outcome.identity
                last = run_state.open_earlier.get(who.group_id, {}).get(who.rollout_id)
                is_owed = who.group_id not in run_state.closed_earlier and who.attempt_id not in self._held_in
                if is_owed and who.attempt == (last.identity.attempt if last else 0) + 1 and self._is_recent(outcome):
                    self._held_earlier[who.attempt_id] = outcome
                    self._note_held(file, who)
            if file not in self._held_files:
                self._folder.delete(file)

    def held_for(self, job: Job) -> Outcome | None:
        """The outcome that an earlier command got for this attempt, which then need not run."""
        held = self._held_earlier.pop(job.id, None) if isinstance(job, AttemptJob) else None
        if held and not _same_start(held.identity, job.identity):
            self._held_files[self._held_in.pop(job.id)].discard(job.id)
            return None
        return held

    def prepare(self, order: Order, job: Job, proxy: Actor) -> Order:
        """`order`, with the turns to go on from if there are any."""
        who = job.identity
        self._hosts[who.attempt_id].append(proxy)
        self._logs.setdefault(proxy, set()).add(who.attempt_id)
        if not isinstance(job, AttemptJob) or who.rollout_id not in self._run_state.interrupted_rollouts:
            return order
        lost, settings = self._run_state.interrupted_rollouts[who.rollout_id]
        if settings != self._settings or not _same_start(lost.identity, who):
            self._taken_up["changed"] += 1
        elif lost.identity.trace_id not in self._lost_here and not self._is_recent(lost):
            self._taken_up["stale"] += 1
        else:
            self._replays[who.attempt_id] = who.trace_id
            return replace(order, lost=lost)
        del self._run_state.interrupted_rollouts[who.rollout_id]
        return order

    def hear(self, report: Report) -> None:
        self._taken_up.update(report.taken_up)
        self._to_hold += (each for each in report.held if not doubts_in(each))

    async def settle(
        self,
        outcomes: Sequence[Outcome],
        proxies: Collection[Actor],
        commit: Commit,
        release: Callable[[Actor, str], None],
    ) -> list[Identity]:
        """Take committed outcomes. Gives those that died with their proxy, which use up no attempt."""
        await self._store_held()
        ids = {each.identity.attempt_id: each for each in outcomes}
        # A third job means that a review was made twice, maybe because the first was lost.
        # A replay that was given up may have paid for side calls and consultations.
        partial = [
            id
            for id, outcome in ids.items()
            if self._replays.pop(id, outcome.identity.trace_id) != outcome.identity.trace_id
            or not all(each.receipt for each in every_agent([outcome]))
            or len(self._hosts.get(id, ())) > 2
        ]
        lost = await self._commit_lost(
            partial, {each.identity.trace_id for each in every_agent(outcomes) if each.receipt}, commit
        )
        spent, excused = {each.identity.attempt_id for each in lost}, []
        for id, outcome in ids.items():
            hosts = self._hosts.pop(id, [])
            interrupted = outcome.component == "proxy" and outcome.retry and not outcome.receipt
            died = interrupted and (id in spent or any(proxy not in proxies for proxy in hosts))
            excused += [outcome.identity] if died and outcome.identity.attempt <= _MOST_EXCUSED else []
            for proxy in set(hosts):
                self._logs[proxy].remove(id)
                release(proxy, id)
            if file := self._held_in.pop(id, None):
                self._held_files[file].remove(id)
        if outcomes:
            await self._delete([each for each, owed in self._logs.items() if not owed and each not in proxies])
        return excused

    async def close(self, commit: Commit, finished: bool) -> None:
        """Once the proxies have ended: commit the turns of the attempts that were cancelled."""
        await self._store_held()
        await self._commit_lost(list(self._hosts), (), commit)
        if finished or self._run_state.rollback is not None:
            self._held_files = {file: set() for file in self._held_files}
        await self._delete(list(self._logs))

    async def _commit_lost(self, attempt_ids: Collection[str], paid: Collection[str], commit: Commit) -> list[Outcome]:
        ids, folder, lost = set(attempt_ids), self._folder, []

        def store(name: str) -> list[Outcome]:
            return _store(
                folder, read_log(folder, name, lambda who: who.attempt_id in ids and who.trace_id not in paid)
            )

        for name in {_log_of(proxy) for id in ids for proxy in self._hosts.get(id, ())}:
            lost += await asyncio.to_thread(store, name)
        events: list[Interrupted | TakenUp] = [TakenUp(dict(self._taken_up))] if self._taken_up else []
        self._taken_up.clear()
        if lost:
            events.append(Interrupted(await asyncio.to_thread(_write, folder, "interrupted/", lost), self._settings))
        if events:
            await commit(events=events)
        self._run_state.count_interrupted(lost, self._settings)
        self._lost_here.update(each.identity.trace_id for each in lost)
        return lost

    async def _store_held(self) -> None:
        heard, self._to_hold = self._to_hold, []
        if new := [each for each in heard if each.identity.attempt_id not in self._held_in]:
            file = await asyncio.to_thread(_write, self._folder, f"held/{self._settings}-", new)
            for outcome in new:
                self._note_held(file, outcome.identity)

    def _note_held(self, file: str, who: Identity) -> None:
        self._held_in[who.attempt_id] = file
        self._held_files.setdefault(file, set()).add(who.attempt_id)

    async def _delete(self, proxies: Iterable[Actor]) -> None:
        """The logs of proxies that have ended, and the files of held outcomes that are all committed."""
        for proxy in proxies:
            del self._logs[proxy]
            await asyncio.to_thread(delete_log, self._folder, _log_of(proxy))
        for file in [file for file, owed in self._held_files.items() if not owed]:
            del self._held_files[file]
            await asyncio.to_thread(self._folder.delete, file)

    def _is_recent(self, outcome: Outcome) -> bool:
        """Whether an earlier command's work is of the present settings, and of weights that a step may still take."""
        run_state, who = self._run_state, outcome.identity
        version, bound = outcome.receipt.policy_start if outcome.receipt else None, self._config.serve.max_staleness
        requested = requested_step(who.group_id)
        # Only an edit of the config can change the settings of a step that has been requested.
        if any(each.step >= (version or 0) and (each.edited or requested is None) for each in run_state.changes):
            return False
        if version is None or version == run_state.version:
            return True
        step = requested or run_state.next_step + 1
        return who.taskset not in run_state.held_out_labels and (bound is None or version + bound >= step)


def _same_start(one: Identity, other: Identity) -> bool:
    return (one.task_digest, one.parent, one.parent_turn) == (other.task_digest, other.parent, other.parent_turn)


def _log_of(proxy: Actor) -> str:
    assert proxy.address is not None
    return proxy.address.turn_log
