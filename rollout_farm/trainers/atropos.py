"""Posts a run's groups to an Atropos server, as one of its environments.

The server cannot tell a repeated group from a new one. So a group is marked as sent before it is posted, in the run
folder, and is never posted again if the server may have got it.
"""

import os
import statistics
from bisect import bisect_left
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import httpx
import numpy as np

from rollout_farm.errors import ConfigError, RunError, describe
from rollout_farm.store.format import encode_checked, read_record
from rollout_farm.trainers.atropos_weights import CheckpointWatcher
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.link import Link
from rollout_farm.trainers.packing import Overlong, check_overlong, tokens_kept
from rollout_farm.trainers.sample import Sample
from rollout_farm.trainers.waiting import waiting

# Atropos's values at the positions that take no loss.
_NO_LABEL, _NO_LOGPROB = -100, 1.0
_POLL_SECONDS = 0.25
_REQUEST_SECONDS = 120


@dataclass(slots=True)
class Posted:
    groups: int = 0
    unconfirmed: int = 0
    """Further groups, which were sent but got no answer."""
    left_out_tokens: int = 0
    """Loss tokens lost under `overlong`."""


def post_groups(
    feed: Feed,
    url: str,
    *,
    name: str = "rollout-farm",
    weight: float = 1.0,
    queued_batches: int = 3,
    overlong: Overlong = "error",
    weights: str | os.PathLike[str] | None = None,
) -> Posted:
    """Run until the farm has no more steps. Called again with the same `name`, it goes on where it stopped.

    The trainer's checkpoints are published from `weights`, by default the `checkpoint_dir` that it registered.
    """
    check_overlong(overlong)
    if queued_batches < 1:
        raise ConfigError(f"queued_batches is at least 1, not {queued_batches!r}")
    link, posted = Link(feed, "Atropos"), Posted()
    place, size = _Place(feed, name), link.config["run"]["group_size"]
    with httpx.Client(base_url=url, timeout=_REQUEST_SECONDS) as http, ExitStack() as stack:
        server = _Server(http, feed.timeout)
        server.register(name, weight, size)
        stack.callback(server.disconnect)
        watcher = stack.enter_context(_watcher(link, server, place, weights)) if link.takes_weights else None
        for step in feed.steps(place.step):
            groups = step.groups(by="agent")
            link.check((sample for group in groups for rollout in group for sample in rollout), None)
            layers = [layer for group in groups for layer in _layers(group)]
            for layer in layers[place.groups :]:
                body, left_out = _scored_data(layer, size, server.max_tokens, overlong)
                server.wait_for_room(queued_batches * server.batch_size // size)
                place.move(1)
                try:
                    confirmed = server.post(body)
                except RunError:
                    place.move(-1)
                    raise
                posted.groups += confirmed
                posted.unconfirmed += not confirmed
                posted.left_out_tokens += left_out
            place.end_step()
            feed.release(place.step)
            if watcher:
                watcher.check()
        if watcher and link.steps and link.config.get("held_out"):
            watcher.wait_for(link.steps)
    return posted


class _Place:
    """How far posting has come: `groups` into `step`."""

    def __init__(self, feed: Feed, name: str) -> None:
        self._folder, self._path = feed.run.folder, f"atropos/{quote(name, safe='')}.json"
        feed.run.history.refresh()
        record = read_record(self._folder, self._path) or {"step": feed.run.history.first_step, "groups": 0}
        self.step: int = record["step"]
        self.groups: int = record["groups"]
        self.starts: list[int] = record.get("starts", [0] * (self.step + 1))
        """By step: how many groups were posted before it."""

    def move(self, groups: int) -> None:
        self.groups += groups
        self._folder.put(self._path, encode_checked({"step": self.step, "groups": self.groups, "starts": self.starts}))

    def end_step(self) -> None:
        self.starts.append(self.starts[-1] + self.groups)
        self.step, self.groups = self.step + 1, 0
        self.move(0)


def _watcher(link: Link, server: "_Server", place: _Place, weights: str | os.PathLike[str] | None) -> CheckpointWatcher:
    trainer, per_batch = server.trainer, server.batch_size // link.config["run"]["group_size"]
    first, taken = trainer["starting_step"], place.starts[-1] + place.groups - server.queued()

    def version_of(batches: int) -> int:
        """The steps of which the trainer has had a group, as its batches need not end where they do."""
        return min(bisect_left(place.starts, taken + (batches - first) * per_batch), place.step + bool(place.groups))

    # It has a feed of its own, as it runs on a thread.
    own = Link(Feed(link.feed.run.folder.uri, None, timeout=link.feed.timeout), link.name)
    watcher = CheckpointWatcher(own, Path(weights or trainer["checkpoint_dir"]), trainer["num_steps"], version_of)
    most, (batches, folder) = (link.lead + 1) * link.config["shards"]["groups_per_step"], watcher.newest() or (0, "")
    link.refuse(
        (batches > first, f"delete {folder}, which is an earlier trainer's"),
        (
            not 0 < trainer["checkpoint_interval"] * per_batch <= most,
            f"have it save after {most} groups at most, which is when the farm waits for weights",
        ),
    )
    return watcher


def _layers(group: list[list[Sample]]) -> list[list[Sample | float]]:
    """Atropos takes each sequence as a member of the baseline, so a rollout's further branches go in further groups.

    All have the same scores, and so the same baseline: a rollout that has no more branches leaves its reward.
    """
    return [
        [rollout[-1 - at] if at < len(rollout) else rollout[-1]["reward"] for rollout in group]
        for at in range(max(map(len, group)))
    ]


def _scored_data(
    layer: list[Sample | float], size: int, max_tokens: int, overlong: Overlong
) -> tuple[dict[str, Any], int]:
    if len(layer) > size:
        raise ConfigError(f"a group has {len(layer)} rollouts, but Atropos takes one size: keep to run.group_size")
    rows, left_out, temperature = [], 0, 1.0
    for sample in layer:
        if not isinstance(sample, Sample):
            rows.append(_filler(sample))
            continue
        sample.refuse_images("Atropos")
        whole_mask, advantages = sample.weighted_advantages()
        kept = tokens_kept(sample, whole_mask, max_tokens, overlong)
        left_out += int(whole_mask[kept:].sum())
        temperature = next((span["temperature"] for span in sample["spans"] if span["temperature"]), temperature)
        if not kept:
            rows.append(_filler(sample["reward"]))
            continue
        ids, mask = sample.array("token_ids")[:kept], whole_mask[:kept]
        labels = np.where(mask, ids, _NO_LABEL)
        logprobs = np.where(mask, sample.array("logprobs")[:kept], _NO_LOGPROB)
        rows.append((ids.tolist(), labels.tolist(), logprobs.tolist(), advantages[:kept].tolist(), sample["reward"]))
    # The server holds a short group back until others add up to a whole one. A filler with the mean moves no baseline.
    mean = statistics.mean(row[-1] for row in rows)
    rows += [_filler(mean)] * (size - len(rows))
    keys = ("tokens", "masks", "inference_logprobs", "advantages", "scores")
    body: dict[str, Any] = dict(zip(keys, zip(*rows, strict=True), strict=True))
    return body | {"generation_params": {"temperature": temperature}}, left_out


def _filler(score: float) -> tuple[Any, ...]:
    return [0, 0], [_NO_LABEL] * 2, [_NO_LOGPROB] * 2, [0.0] * 2, score


class _Server:
    def __init__(self, http: httpx.Client, timeout: float) -> None:
        self._http, self._timeout, self._name = http, timeout, f"Atropos at {http.base_url}"

    def register(self, name: str, weight: float, group_size: int) -> None:
        for _ in waiting(f"a trainer to register with {self._name} and ask for a batch", self._timeout, _POLL_SECONDS):
            info = self._request("GET", "/info")
            if info.get("batch_size", -1) < 0:
                continue
            self.batch_size, self.max_tokens = int(info["batch_size"]), int(info["max_token_len"])
            if self.batch_size % group_size:
                raise ConfigError(
                    f"the trainer's batch_size ({self.batch_size}) is no multiple of run.group_size ({group_size}), "
                    "so our groups cannot fill a batch"
                )
            fields = {"desired_name": name, "weight": weight, "group_size": group_size}
            reply = self._request("POST", "/register-env", fields | {"max_token_length": self.max_tokens})
            if "env_id" in reply:
                self._identity, self.trainer = {"env_id": reply["env_id"]}, reply
                return

    def queued(self) -> int:
        """Groups that are in no batch yet."""
        return int(self._request("GET", "/status").get("queue_size", 0))

    def wait_for_room(self, groups: int) -> None:
        for _ in waiting(f"the trainer to take a batch from {self._name}", self._timeout, _POLL_SECONDS):
            if self._request("GET", "/status-env", self._identity).get("self_queue_size", groups) < groups:
                return

    def post(self, group: dict[str, Any]) -> bool:
        """False if the server may or may not have the group. Raises RunError if it surely has not."""
        try:
            response = self._http.post("/scored_data", json=group | self._identity)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise RunError(f"cannot reach {self._name}: {describe(error)}") from None
        except httpx.TransportError:
            return False
        if not (response.is_success or response.is_server_error):
            raise RunError(f"{self._name} refused a group with {response.status_code}: {response.text:.300}")
        return response.is_success

    def disconnect(self) -> None:
        with suppress(httpx.TransportError):
            self._http.post("/disconnect-env", json=self._identity, timeout=5)

    def _request(self, method: str, route: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """Empty while the server cannot be reached."""
        try:
            return dict(self._http.request(method, route, json=body).raise_for_status().json())
        except httpx.UnsupportedProtocol:
            raise ConfigError(f"{self._name}: give an http(s) URL, such as 'http://127.0.0.1:8000'") from None
        except httpx.TransportError:
            return {}
        except (httpx.HTTPStatusError, ValueError, TypeError) as error:
            raise RunError(f"{route} of {self._name} failed: {describe(error).splitlines()[0]}") from None
