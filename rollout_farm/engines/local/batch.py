"""Continuous batching: each step decodes a token for every running job, and reads a bounded piece of new prompts."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from rollout_farm.engines.local.cache import Attention, Cache, Feed, capacity_for
from rollout_farm.engines.local.job import Job
from rollout_farm.engines.local.network import Network
from rollout_farm.engines.local.sampling import sample

PREFILL_TOKENS = 512
_SHORTEST_REUSE = 16
_MOST_RETIRED = 256


@dataclass(frozen=True, slots=True, eq=False)
class _Retired:
    """A finished job's cache, for the next turn of its rollout."""

    scope: tuple[object, ...]
    tokens: list[int]
    states: list[torch.Tensor]
    experts: list[torch.Tensor]


class Batch:
    """Not thread-safe. Jobs are served oldest first; those for which there is no room wait, or give up their row."""

    def __init__(self, network: Network, max_jobs: int) -> None:
        self.jobs: list[Job] = []
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self._network = network
        self._max_jobs = max_jobs
        self._cache = Cache(network.examples)
        self._retired: deque[_Retired] = deque()
        # A pool may have twice the rows in use, and the machine has other work.
        self.room = network.free_bytes() // 5 // self._cache.bytes_per_token
        """In tokens."""

    def forget(self) -> None:
        """Drop all that was computed. Jobs carry on from their tokens."""
        self._cache = Cache(self._network.examples)
        self._retired.clear()
        for job in self.jobs:
            job.row, job.computed = None, 0

    def step(self, label: str) -> list[Job]:
        """Returns the jobs that finished."""
        for job in [job for job in self.jobs if job.result.done()]:
            self._remove(job)
        if feeds := self._schedule():
            self._compute(feeds, label)
        finished = [job for job in feeds if job.completion.finish]
        for job in finished:
            self._retire(job)
            self._remove(job)
        return finished

    def _schedule(self) -> dict[Job, Feed]:
        running, used = [], 0
        for count, job in enumerate(self.jobs):
            used += capacity_for(len(job.tokens))
            if count == 0 or (count < self._max_jobs and used <= self.room):
                running.append(job)
            else:
                self._release(job)

        feeds: dict[Job, Feed] = {}
        reading: list[Job] = []
        budget, offset = PREFILL_TOKENS, 0
        for job in running:
            # The members of a group let the first read their prompt, and then copy it.
            if job.row is None and (not budget or any(job.tokens == other.tokens for other in reading)):
                continue
            new = job.row is None
            job.row = self._cache.fit(job.row, len(job.tokens))
            if new:
                self._reuse_prefix(job)
            if (count := len(job.tokens) - job.computed) > 1:
                count = min(count, budget)
                budget -= count
                reading.append(job)
            if count:
                feeds[job] = Feed(job.row, job.computed, job.computed + count, offset)
                offset += count
        return feeds

    def _reuse_prefix(self, job: Job) -> None:
        if job.completion.prompt_logprobs is not None:
            return
        sources: list[tuple[Job | _Retired, int]] = [(other, other.computed) for other in self.jobs]
        sources += [(other, len(other.tokens)) for other in self._retired]
        best, length = None, _SHORTEST_REUSE - 1
        for other, available in sources:
            if other.scope == job.scope and (most := min(available, len(job.tokens) - 1)) > length:
                shared = _shared_length(job.tokens, other.tokens, length + 1, most)
                best, length = (other, shared) if shared else (best, length)
        if best is None:
            return
        assert job.row is not None
        if isinstance(best, _Retired):
            job.row.write([state[:, :length] for state in best.states])
        elif best.row:
            job.row.write(best.row.read(length))
        job.computed = length
        job.experts += best.experts[len(job.experts) : length]
        if not job.completion.ids:
            job.completion.cached_tokens = length

    def _compute(self, feeds: dict[Job, Feed], label: str) -> None:
        network = self._network
        sampling = [job for job, feed in feeds.items() if feed.end == len(job.tokens)]
        scoring = [(job, positions) for job, feed in feeds.items() if (positions := _unscored(job, feed))]
        keep = [feeds[job].packed.stop - 1 for job in sampling]
        keep += [feeds[job].offset + at - feeds[job].start for job, positions in scoring for at in positions]
        with ExitStack() as hooks:
            self._adapt(feeds, hooks)
            self._embed_images(feeds, hooks)
            chosen = hooks.enter_context(network.recording_experts())
            logits = network.forward(
                [token for job, feed in feeds.items() for token in job.tokens[feed.start : feed.end]],
                [position for feed in feeds.values() for position in range(feed.start, feed.end)],
                keep,
                Attention(list(feeds.values()), network.device),
            )

        experts = torch.stack(chosen, 1).to("cpu", torch.int16) if chosen else None
        for job, feed in feeds.items():
            job.computed = feed.end
            self.prompt_tokens += max(0, min(feed.end, len(job.completion.prompt)) - feed.start)
            if experts is not None:
                job.experts += experts[feed.packed][len(job.experts) - feed.start :].unbind()
        last, *others = logits.split([len(sampling), *(len(positions) for _, positions in scoring)])
        for (job, positions), rows in zip(scoring, others, strict=True):
            following = torch.tensor(job.tokens[positions.start + 1 : positions.stop + 1], device=rows.device)
            assert job.completion.prompt_logprobs is not None
            job.completion.prompt_logprobs += rows.log_softmax(-1).gather(1, following[:, None])[:, 0].tolist()
        if sampling:
            drawn = sample(last, [job.params for job in sampling], [job.random.random() for job in sampling])
            for job, (token, logprob) in zip(sampling, drawn, strict=True):
                job.append(token, logprob, label)
            self.generation_tokens += len(sampling)

    def _adapt(self, feeds: dict[Job, Feed], hooks: ExitStack) -> None:
        for adapter in {job.adapter for job in feeds if job.adapter}:
            parts = [feed.packed for job, feed in feeds.items() if job.adapter is adapter]
            tokens = torch.cat([torch.arange(part.start, part.stop) for part in parts])
            adapter.apply(self._network.model, tokens.to(self._network.device), hooks)

    def _embed_images(self, feeds: dict[Job, Feed], hooks: ExitStack) -> None:
        embeddings = {
            feed.offset + position - feed.start: job.embeddings[position]
            for job, feed in feeds.items()
            for position in range(feed.start, feed.end)
            if position in job.embeddings
        }

        def overwrite(module: Any, inputs: Any, output: torch.Tensor) -> None:
            output[0, list(embeddings)] = torch.stack(list(embeddings.values())).to(output.dtype)

        if embeddings:
            hooks.enter_context(self._network.model.get_input_embeddings().register_forward_hook(overwrite))

    def _retire(self, job: Job) -> None:
        assert job.row is not None
        states = [state.clone() for state in job.row.read(job.computed)]
        self._retired.append(_Retired(job.scope, job.tokens[: job.computed], states, job.experts))
        while len(self._retired) > _MOST_RETIRED or sum(len(each.tokens) for each in self._retired) > self.room // 4:
            self._retired.popleft()

    def _release(self, job: Job) -> None:
        if job.row:
            job.row.pool.remove(job.row)
        job.row, job.computed = None, 0

    def _remove(self, job: Job) -> None:
        self._release(job)
        self.jobs.remove(job)


def _unscored(job: Job, feed: Feed) -> range:
    """The positions in `feed` whose logits give a prompt logprob that is wanted and not yet known."""
    if (known := job.completion.prompt_logprobs) is None:
        return range(0)
    return range(max(feed.start, len(known)), min(feed.end, len(job.completion.prompt) - 1))


def _shared_length(one: Sequence[int], other: Sequence[int], least: int, most: int) -> int:
    """Of their common prefix, up to `most`; 0 if that is under `least`."""
    if one[:least] != other[:least]:
        return 0
    return next((at for at in range(least, most) if one[at] != other[at]), most)
