"""Continuous batching: each step decodes a token for each running sequence, and reads a piece of the new prompts."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from rollout_farm.engines.local.cache import Attention, Cache, Segment, capacity_for
from rollout_farm.engines.local.network import Network
from rollout_farm.engines.local.sampling import sample
from rollout_farm.engines.local.sequence import ActiveSequence

PREFILL_TOKENS = 512
_SHORTEST_REUSE = 16
_MOST_FINISHED = 256


@dataclass(frozen=True, slots=True, eq=False)
class _FinishedCache:
    """A finished sequence's cache, for the next turn of its rollout."""

    scope: tuple[object, ...]
    tokens: list[int]
    states: list[torch.Tensor]
    experts: list[torch.Tensor]


class Batch:
    """Not thread-safe. The oldest sequences are served first. The rest wait, and give up their rows."""

    def __init__(self, network: Network, max_sequences: int) -> None:
        self.sequences: list[ActiveSequence] = []
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self._network = network
        self._max_sequences = max_sequences
        self._cache = Cache(network.examples)
        self._finished: deque[_FinishedCache] = deque()
        # A pool may have twice the rows in use, and the machine has other work.
        self.room = network.free_bytes() // 5 // self._cache.bytes_per_token
        """How many tokens the cache may hold."""

    def forget(self) -> None:
        """Drop all that was computed. Sequences carry on from their tokens."""
        self._cache = Cache(self._network.examples)
        self._finished.clear()
        for seq in self.sequences:
            seq.row, seq.computed = None, 0

    def step(self, label: str) -> list[ActiveSequence]:
        """Returns the sequences that finished."""
        for seq in [seq for seq in self.sequences if seq.result.done()]:
            self._remove(seq)
        if segments := self._schedule():
            self._compute(segments, label)
        finished = [seq for seq in segments if seq.completion.finish]
        for seq in finished:
            self._keep_cache(seq)
            self._remove(seq)
        return finished

    def _schedule(self) -> dict[ActiveSequence, Segment]:
        running, used = [], 0
        for count, seq in enumerate(self.sequences):
            used += capacity_for(len(seq.tokens))
            if count == 0 or (count < self._max_sequences and used <= self.room):
                running.append(seq)
            else:
                self._release(seq)

        segments: dict[ActiveSequence, Segment] = {}
        reading: list[ActiveSequence] = []
        budget, offset = PREFILL_TOKENS, 0
        for seq in running:
            # The members of a group let the first read their prompt, and then copy it.
            if seq.row is None and (not budget or any(seq.tokens == other.tokens for other in reading)):
                continue
            new = seq.row is None
            seq.row = self._cache.fit(seq.row, len(seq.tokens))
            if new:
                self._reuse_prefix(seq)
            if (count := len(seq.tokens) - seq.computed) > 1:
                count = min(count, budget)
                budget -= count
                reading.append(seq)
            if count:
                segments[seq] = Segment(seq.row, seq.computed, seq.computed + count, offset)
                offset += count
        return segments

    def _reuse_prefix(self, seq: ActiveSequence) -> None:
        if seq.completion.prompt_logprobs is not None:
            return
        sources: list[tuple[ActiveSequence | _FinishedCache, int]] = [
            (other, other.computed) for other in self.sequences
        ]
        sources += [(other, len(other.tokens)) for other in self._finished]
        best, length = None, _SHORTEST_REUSE - 1
        for other, available in sources:
            if other.scope == seq.scope and (most := min(available, len(seq.tokens) - 1)) > length:
                shared = _shared_length(seq.tokens, other.tokens, length + 1, most)
                best, length = (other, shared) if shared else (best, length)
        if best is None:
            return
        assert seq.row is not None
        if isinstance(best, _FinishedCache):
            seq.row.write([state[:, :length] for state in best.states])
        elif best.row:
            seq.row.write(best.row.read(length))
        seq.computed = length
        seq.experts += best.experts[len(seq.experts) : length]
        if not seq.completion.ids:
            seq.completion.cached_tokens = length

    def _compute(self, segments: dict[ActiveSequence, Segment], label: str) -> None:
        network = self._network
        sampling = [seq for seq, segment in segments.items() if segment.end == len(seq.tokens)]
        scoring = [(seq, positions) for seq, segment in segments.items() if (positions := _unscored(seq, segment))]
        keep = [segments[seq].packed.stop - 1 for seq in sampling]
        keep += [segments[seq].offset + at - segments[seq].start for seq, positions in scoring for at in positions]
        with ExitStack() as hooks:
            self._apply_adapters(segments, hooks)
            self._embed_images(segments, hooks)
            chosen = hooks.enter_context(network.recording_experts())
            logits = network.forward(
                [token for seq, segment in segments.items() for token in seq.tokens[segment.start : segment.end]],
                [position for segment in segments.values() for position in range(segment.start, segment.end)],
                keep,
                Attention(list(segments.values()), network.device),
            )

        experts = torch.stack(chosen, 1).to("cpu", torch.int16) if chosen else None
        for seq, segment in segments.items():
            seq.computed = segment.end
            self.prompt_tokens += max(0, min(segment.end, len(seq.completion.prompt)) - segment.start)
            if experts is not None:
                seq.experts += experts[segment.packed][len(seq.experts) - segment.start :].unbind()
        last, *others = logits.split([len(sampling), *(len(positions) for _, positions in scoring)])
        for (seq, positions), rows in zip(scoring, others, strict=True):
            following = torch.tensor(seq.tokens[positions.start + 1 : positions.stop + 1], device=rows.device)
            assert seq.completion.prompt_logprobs is not None
            seq.completion.prompt_logprobs += rows.log_softmax(-1).gather(1, following[:, None])[:, 0].tolist()
        if sampling:
            drawn = sample(last, [seq.params for seq in sampling], [seq.random.random() for seq in sampling])
            for seq, (token, logprob, kept) in zip(sampling, drawn, strict=True):
                seq.append(token, logprob, label, kept)
            self.generation_tokens += len(sampling)

    def _apply_adapters(self, segments: dict[ActiveSequence, Segment], hooks: ExitStack) -> None:
        for adapter in {seq.adapter for seq in segments if seq.adapter}:
            parts = [segment.packed for seq, segment in segments.items() if seq.adapter is adapter]
            tokens = torch.cat([torch.arange(part.start, part.stop) for part in parts])
            adapter.apply(self._network.model, tokens.to(self._network.device), hooks)

    def _embed_images(self, segments: dict[ActiveSequence, Segment], hooks: ExitStack) -> None:
        embeddings = {
            segment.offset + position - segment.start: seq.embeddings[position]
            for seq, segment in segments.items()
            for position in range(segment.start, segment.end)
            if position in seq.embeddings
        }

        def overwrite(module: Any, inputs: Any, output: torch.Tensor) -> None:
            output[0, list(embeddings)] = torch.stack(list(embeddings.values())).to(output.dtype)

        if embeddings:
            hooks.enter_context(self._network.model.get_input_embeddings().register_forward_hook(overwrite))

    def _keep_cache(self, seq: ActiveSequence) -> None:
        assert seq.row is not None
        states = [state.clone() for state in seq.row.read(seq.computed)]
        self._finished.append(_FinishedCache(seq.scope, seq.tokens[: seq.computed], states, seq.experts))
        while len(self._finished) > _MOST_FINISHED or sum(len(each.tokens) for each in self._finished) > self.room // 4:
            self._finished.popleft()

    def _release(self, seq: ActiveSequence) -> None:
        if seq.row:
            seq.row.pool.remove(seq.row)
        seq.row, seq.computed = None, 0

    def _remove(self, seq: ActiveSequence) -> None:
        self._release(seq)
        self.sequences.remove(seq)


def _unscored(seq: ActiveSequence, segment: Segment) -> range:
    """The positions in `segment` whose logits give a prompt logprob that is wanted and not yet known."""
    if (known := seq.completion.prompt_logprobs) is None:
        return range(0)
    return range(max(segment.start, len(known)), min(segment.end, len(seq.completion.prompt) - 1))


def _shared_length(one: Sequence[int], other: Sequence[int], least: int, most: int) -> int:
    """The length of their common prefix, up to `most`; 0 if that is under `least`."""
    if one[:least] != other[:least]:
        return 0
    return next((at for at in range(least, most) if one[at] != other[at]), most)
