"""Posts a run's groups to an Atropos server, as one of its environments.

The server cannot tell a repeated group from a new one. So a group is marked as sent before it is posted, in the run
folder, and is never posted again if the server may have got it.
"""

import statistics
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

import httpx
import numpy as np

from rollout_farm.errors import ConfigError, RunError, describe
from rollout_farm.store.format import encode_checked, read_record
from rollout_farm.trainers.feed import Feed
from rollout_farm.trainers.packing import Overlong, check_overlong, tokens_kept
from rollout_farm.trainers.sample import Sample, final_branch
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
    """Loss tokens in branches other than a rollout's final one, or lost under `overlong`."""


def post_groups(
    feed: Feed,
    url: str,
    *,
    name: str = "rollout-farm",
    weight: float = 1.0,
    queued_batches: int = 3,
    overlong: Overlong = "error",
) -> Posted:
    """Run until the farm has no more steps. Called again with the same `name`, it goes on where it stopped."""
    check_overlong(overlong)
    if queued_batches < 1:
        raise ConfigError(f"queued_batches is at least 1, not {queued_batches!r}")
    folder, path = feed.run.folder, f"atropos/{quote(name, safe='')}.json"
    sent = read_record(folder, path) or {"step": 0, "groups": 0}
    size, posted = feed.run.config["run"]["group_size"], Posted()
    with httpx.Client(base_url=url, timeout=_REQUEST_SECONDS) as http:
        server = _Server(http, feed.timeout)
        server.register(name, weight, size)
        try:
            for step in feed.steps(sent["step"]):
                first = sent["groups"] if step.number == sent["step"] else 0
                for at, group in list(enumerate(step.groups(by="agent")))[first:]:
                    body, left_out = _scored_data(group, size, server.max_tokens, overlong)
                    server.wait_for_room(queued_batches * server.batch_size // size)
                    folder.put(path, encode_checked({"step": step.number, "groups": at + 1}))
                    try:
                        confirmed = server.post(body)
                    except RunError:
                        folder.put(path, encode_checked({"step": step.number, "groups": at}))
                        raise
                    posted.groups += confirmed
                    posted.unconfirmed += not confirmed
                    posted.left_out_tokens += left_out
                folder.put(path, encode_checked({"step": step.number + 1, "groups": 0}))
                feed.release(step.number + 1)
        finally:
            server.disconnect()
    return posted


def _scored_data(
    group: list[list[Sample]], size: int, max_tokens: int, overlong: Overlong
) -> tuple[dict[str, Any], int]:
    """One sequence for each rollout, since Atropos's trainers take each sequence as a member of the baseline."""
    rows, left_out = [], 0
    for rollout in group:
        sample, whole_mask, elsewhere = final_branch(rollout)
        sample.refuse_images("Atropos")
        kept = tokens_kept(sample, whole_mask, max_tokens, overlong)
        left_out += elsewhere + int(whole_mask[kept:].sum())
        if not kept:
            rows.append(_filler(sample["reward"]))
            continue
        ids, mask = sample.array("token_ids")[:kept], whole_mask[:kept]
        labels = np.where(mask, ids, _NO_LABEL)
        logprobs = np.where(mask, sample.array("logprobs")[:kept], _NO_LOGPROB)
        advantages = np.where(mask, sample["advantage"], 0.0)
        rows.append((ids.tolist(), labels.tolist(), logprobs.tolist(), advantages.tolist(), sample["reward"]))
    # The server holds a short group back until others add up to a whole one. A filler with the mean moves no baseline.
    mean = statistics.mean(row[-1] for row in rows)
    rows += [_filler(mean)] * (size - len(rows))
    keys = ("tokens", "masks", "inference_logprobs", "advantages", "scores")
    body: dict[str, Any] = dict(zip(keys, zip(*rows, strict=True), strict=True))
    temperatures = [span["temperature"] for span in group[0][-1]["spans"] if span["temperature"]]
    return body | {"generation_params": {"temperature": temperatures[0] if temperatures else 1.0}}, left_out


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
                self._identity = {"env_id": reply["env_id"]}
                return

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
