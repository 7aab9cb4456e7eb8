"""A trainer's end of a run, on disk or in an object store.

feed = Feed("runs/first", rank=0)
for step in feed.steps():
    for batch in step.micro_batches(max_tokens=8192):
        ...
    feed.publish(step.number + 1, checkpoint_folder)
"""

import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from rollout_farm.errors import ConfigError, RunError
from rollout_farm.store.events import OfferRefused, SettingsChanged
from rollout_farm.store.exchange import Change, Offer, write_change, write_offer, write_release
from rollout_farm.store.folder import RunFolder
from rollout_farm.store.manifest import read_manifest
from rollout_farm.store.reader import Run
from rollout_farm.store.requests import DIFFERENT_REQUEST, read_request, write_request
from rollout_farm.store.weight_copies import with_copy
from rollout_farm.trainers.changes import change_of
from rollout_farm.trainers.heartbeat import Heartbeat
from rollout_farm.trainers.requests import request_of
from rollout_farm.trainers.step import Step
from rollout_farm.trainers.waiting import waiting

if TYPE_CHECKING:
    from rollout_farm.tasksets.task import Task

_log = logging.getLogger(__name__)


class Feed:
    """`rank=None` reads every rank's shard.

    No wait lasts longer than `timeout` seconds, or longer than `grace` once the farm has stopped, failed or died.
    """

    rank: int | None

    def __init__(
        self, run: str | os.PathLike[str], rank: int | None = 0, *, timeout: float = 3600, grace: float = 60
    ) -> None:
        if rank is not None and (type(rank) is not int or rank < 0):
            raise ConfigError(f"a rank is a whole number from 0, or None for all of them, not {rank!r}")
        self.rank, self.timeout, self._grace = rank, timeout, grace
        self._folder = RunFolder(run)
        self._poll = 0.05 if self._folder.local else 1.0
        self._unanswered: dict[int, int] = {}
        """By the number of the offer: its version."""
        self._open_requests: dict[int, int] = {}
        """By the number of the request: its step."""

    @cached_property
    def run(self) -> Run:
        """The reader. The first use waits for the run to appear."""
        for _ in waiting(f"a run to appear in {self._folder.uri}", self.timeout, self._poll):
            if read_manifest(self._folder):
                break
        return Run(self._folder)

    @property
    def ranks(self) -> int:
        """`shards.ranks`, which should be the trainer's number of data-parallel ranks."""
        return int(self.run.config["shards"]["ranks"])

    def steps(self, start: int | None = None) -> Iterator[Step]:
        """Each step from `start` on, or from the run's first, as it is committed, until the run has no more."""
        if start is None:
            self.run.history.refresh()
            start = self.run.history.first_step
        for number in itertools.count(start):
            if (step := self._step(number)) is None:
                return
            yield step

    def step(self, number: int) -> Step:
        """One step, once it is committed. It is an error if the run ends without it."""
        if (step := self._step(number)) is None:
            raise RunError(f"{self._folder.uri} ends before step {number}")
        return step

    def request(
        self,
        step: int,
        tasks: "Sequence[str | Task]",
        taskset: str | Sequence[str] | None = None,
        group_size: int | None = None,
        *,
        wait: bool = True,
    ) -> None:
        """Ask that `step` hold just these tasks, given by id or as new ones. Any rank may repeat it at any time.

        `taskset` names theirs, or that of each. Raises ConfigError if the farm refuses the request: at once, or with
        `wait=False` from a later call.
        """
        request, manifest = request_of(step, tasks, taskset, group_size), self._manifest()
        if manifest.get("command", "serve") != "serve" or manifest["config"]["serve"].get("tasks") != "requested":
            raise ConfigError(
                f'{self._folder.uri} takes no requests; that needs `serve`, and serve.tasks = "requested"'
            )
        (history := self.run.history).refresh()
        first = history.requests_answered
        if (accepted := history.requests.get(step)) and accepted.digest == request.digest():
            return
        if accepted:
            raise ConfigError(f"the farm refused the request for step {step}: {DIFFERENT_REQUEST}")
        self._open_requests[number := write_request(self.run.folder, request, first)] = step
        if wait and not self._wait_for(
            f"an answer to the request for step {step}", lambda: number not in self._open_requests
        ):
            del self._open_requests[number]
            raise ConfigError(f"{self._folder.uri} has finished, so it takes no request for step {step}")

    def publish(
        self,
        version: int,
        path: str | os.PathLike[str] | None = None,
        *,
        kind: Literal["checkpoint", "lora", "nccl"] = "checkpoint",
        transfer: Mapping[str, Any] | None = None,
        wait: bool = True,
    ) -> None:
        """Offer the weights that have been trained on `version` steps. One rank calls this, once they are saved.

        A run in a bucket is sent the files first. Raises ConfigError if the farm refuses them: at once, or with
        `wait=False` from a later call.
        """
        self._offer(
            version, path, kind=kind, transfer=dict(transfer) if isinstance(transfer, Mapping) else transfer or {}
        )
        if wait:
            self.wait_for_weights()

    def roll_back(
        self, step: int, path: str | os.PathLike[str], *, kind: Literal["checkpoint", "lora"] = "checkpoint"
    ) -> None:
        """Go on from the weights that were trained on `step` steps. One rank calls this, before any reads on.

        The steps from `step` on are made anew, and nothing that was sampled before this call is in them.
        """
        if not self._requests_answered():  # One that was answered after the rollback would outlive it.
            self._wait_for("the answers to earlier requests", self._requests_answered)
        number = self._offer(step, path, kind=kind, rolls_back=True)
        if not self._wait_for(f"the rollback to step {step}", lambda: number not in self._unanswered):
            raise RunError(f"{self._folder.uri} has finished; start `serve` again, and it rolls back to step {step}")

    def change(self, settings: Mapping[str, Any], step: int | None = None) -> int:
        """Change the run's settings from `step` on, or as soon as can be. Gives the first step that they hold for.

            feed.change({"sampling.temperature": 0.8, "tasksets.hard": {"id": "arithmetic", "digits": 3}})

        Raises ConfigError if the farm refuses the change. With a `step`, it may be repeated at any time.
        """
        change = change_of(settings, step)
        (history := self.run.history).refresh()
        if step is not None and SettingsChanged(step, change.settings, pinned=True) in history.changes:
            return step
        return self._send(change)

    def pause(self) -> None:
        """No group begins until `resume`, even if the farm restarts. Those under way go on."""
        self._send(Change(action="pause"))

    def resume(self) -> None:
        self._send(Change(action="resume"))

    def drain(self) -> None:
        """The farm finishes the groups under way, writes the steps that they fill, and exits."""
        self._send(Change(action="drain"))

    def wait_for_weights(self) -> None:
        """Return once the farm has taken all that was published, or has finished and needs none of it."""
        if self._unanswered:
            what = f"an answer to version {max(self._unanswered.values())} of the weights"
            self._wait_for(what, lambda: not self._unanswered)
            self._unanswered.clear()

    def release(self, before: int) -> None:
        """Say that this rank will not read the steps before `before` again, even after a restart."""
        if type(before) is not int or before < 0:
            raise ConfigError(f"a step is a whole number from 0, not {before!r}")
        for rank in range(self.ranks) if self.rank is None else [self.rank]:
            write_release(self.run.folder, rank, before)

    def _offer(self, version: int, path: str | os.PathLike[str] | None, **fields: Any) -> int:
        self._require_serve("weights")
        try:
            fields |= {"version": version, "path": "" if path is None else str(Path(path).absolute())}
            # An offer that the farm cannot parse would end the run.
            offer = msgspec.convert(msgspec.to_builtins(fields), Offer)
        except (TypeError, msgspec.ValidationError) as error:
            raise ConfigError(f"cannot publish version {version!r}: {error}") from None
        self._read_answers()
        model = self._manifest().get("config", {}).get("model") or {}
        offer = with_copy(self._folder, offer, own_replicas=not model.get("base_url"))
        self._unanswered[number := write_offer(self._folder, offer)] = version
        return number

    def _send(self, change: Change) -> int:
        self._require_serve("changes")
        number, history = write_change(self.run.folder, change), self.run.history

        def answered() -> bool:
            history.refresh()
            return number in history.change_answers

        if not self._wait_for("an answer to a change", answered):
            raise ConfigError(f"{self._folder.uri} has finished, so it takes no change")
        if refusal := history.change_answers[number].refusal:
            raise ConfigError(f"the farm refused the change: {refusal}")
        return history.change_answers[number].step

    def _requests_answered(self) -> bool:
        self.run.history.refresh()
        return read_request(self._folder, self.run.history.requests_answered) is None

    def _require_serve(self, what: str) -> None:
        if (command := self._manifest().get("command", "serve")) != "serve":
            raise ConfigError(f"{self._folder.uri} was made by `{command}`, and only `serve` takes {what}")

    def _step(self, number: int) -> Step | None:
        if type(number) is not int or number < 0:
            raise ConfigError(f"a step is a whole number from 0, not {number!r}")
        manifest = self._manifest()
        if self.rank is not None and self.rank >= self.ranks and "shards" not in manifest.get("changed", ()):
            raise ConfigError(f"{self._folder.uri} has shards.ranks = {self.ranks}, so it has no rank {self.rank}")
        if manifest.get("command") == "proxy":
            raise ConfigError(f"{self._folder.uri} was made by `proxy`, so it has no steps; `export` reads it")

        def committed() -> bool:
            return number in self.run.steps or number < self.run.pruned_before

        # `serve` outlives its last step in order to evaluate the last weights, which may be published after the loop.
        last = manifest["config"]["serve"]["steps"] if manifest.get("command") == "serve" else None
        if last is not None and number >= last and not committed():
            return None
        if self._wait_for(f"step {number}", committed):
            if self.rank is not None and self.rank >= (ranks := self.run.ranks(number)):
                raise ConfigError(f"step {number} was made with shards.ranks = {ranks}, so it has no rank {self.rank}")
            return Step(self.run, number, self.rank)
        if number == 0:
            raise ConfigError(f"{self._folder.uri} has no steps; `generate`, `serve` and `reshard` make them")
        return None

    def _wait_for(self, what: str, ready: Callable[[], bool]) -> bool:
        """False if the run finishes first."""
        heartbeat, what = Heartbeat(self._folder, self._grace), f"{what} of {self._folder.uri}"
        for _ in waiting(what, self.timeout, self._poll):
            try:
                # In this order: a farm commits all it has before it says that it has finished.
                finished, gone = heartbeat.finished(), None
            except RunError as error:
                finished, gone = False, error
            self._read_answers()
            if ready():
                return True
            if gone:
                raise RunError(f"while waiting for {what}: {gone}") from None
            if finished:
                break
        return False

    def _read_answers(self) -> None:
        if not (self._unanswered or self._open_requests):
            return
        (history := self.run.history).refresh()
        for number in sorted(number for number in self._open_requests if number < history.requests_answered):
            step = self._open_requests.pop(number)
            if reason := history.refused_requests.get(number):
                raise ConfigError(f"the farm refused the request for step {step}: {reason}")
        for offer in sorted(self._unanswered):
            if (answer := self.run.history.answers.get(offer)) is None:
                return
            version = self._unanswered.pop(offer)
            if isinstance(answer, OfferRefused):
                raise ConfigError(f"the farm refused version {version} of the weights: {answer.reason}")
            if answer.version > version:
                _log.warning("the farm keeps version %d, and ignores version %d", answer.version, version)

    def _manifest(self) -> dict[str, Any]:
        return read_manifest(self.run.folder) or {}
