"""What an engine sampled, checked as it arrives. A doubtful value is reported as a defect, and never repaired."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from rollout_farm.engines import wire
from rollout_farm.engines.truncation import kept_in
from rollout_farm.engines.weights import Policy
from rollout_farm.trace.experts import RoutedExperts
from rollout_farm.trace.trace import TokenIds, VersionSpan


@dataclass(slots=True)
class Generation:
    ids: TokenIds = field(default_factory=lambda: array("i"))
    logprobs: "array[float] | None" = field(default_factory=lambda: array("f"))
    """One for each of `ids`. It is None exactly when there is a defect."""
    defect: str | None = None
    finish: Literal["stop", "length"] = "stop"
    versions: tuple[VersionSpan, ...] = ()
    cached_tokens: int = 0
    expanded: "TokenIds | None" = None
    """With images: the prompt as the model saw it."""
    image_spans: tuple[tuple[int, int], ...] = ()
    """The offset and the length of each image in `expanded`."""
    experts: RoutedExperts | None = None
    """From position `experts_from` up to the last sampled token, which went through no expert."""
    experts_end: int | None = None
    """The first position after those."""
    kept_ids: TokenIds = field(default_factory=lambda: array("i"))
    kept_counts: TokenIds = field(default_factory=lambda: array("i"))
    """As in `Tokens`; both are empty if the engine told none."""

    def join(self, forced: TokenIds, later: "Generation") -> None:
        """Add tokens that were not sampled, with the logprob 0 and no version, and what was sampled after them."""
        start = len(self.ids) + len(forced)
        self.ids += forced + later.ids
        if self.logprobs is not None and later.logprobs is not None:
            self.logprobs += array("f", [0.0]) * len(forced) + later.logprobs
        else:
            self.logprobs, self.defect = None, self.defect or later.defect
        self.add_versions(VersionSpan(span.version, start + span.start, start + span.end) for span in later.versions)
        if later.kept_counts:
            self.kept_ids += later.kept_ids
            self.kept_counts += array("i", [0]) * (start - len(self.kept_counts)) + later.kept_counts
        if later.experts:
            self.add_experts(later.experts)
        self.finish, self.experts_end = later.finish, later.experts_end

    def add_versions(self, added: Iterable[VersionSpan]) -> None:
        spans = list(self.versions)
        for span in added:
            if spans and (spans[-1].version, spans[-1].end) == (span.version, span.start):
                spans[-1] = VersionSpan(span.version, spans[-1].start, span.end)
            elif span.end > span.start:
                spans.append(span)
        self.versions = tuple(spans)

    def add_experts(self, added: RoutedExperts) -> None:
        earlier = self.experts
        self.experts = msgspec.structs.replace(earlier, data=earlier.data + added.data) if earlier else added


class GenerationBuilder:
    """Joins the responses of one call: there are several if the engine aborted it on the way."""

    def __init__(self, experts_from: int | None, needs_kept_ids: bool = False) -> None:
        self.generation, self._needs_kept_ids = Generation(), needs_kept_ids
        self.experts_from = experts_from
        """The first position whose experts are still wanted."""

    def add(self, request: wire.Request, response: wire.Response, policy: Policy) -> None:
        whole, choice = self.generation, response.choices[0]
        before = len(whole.ids)
        whole.ids.extend(choice.token_ids or ())
        whole.finish = "length" if choice.finish_reason == "length" else "stop"
        seen = (response.prompt_token_ids if request.content_parts else None) or request.token_ids
        if not before:
            details = response.usage and response.usage.prompt_tokens_details
            whole.cached_tokens = (details.cached_tokens or 0) if details else 0
        try:
            if request.content_parts and not before:
                self._add_images(request, response)
            self._add_versions(choice, before, policy)
            logprobs = _checked_logprobs(response, len(seen))
            if whole.logprobs is not None:
                whole.logprobs.extend(logprobs)
            self._add_experts(choice, len(seen))
            self._add_kept_ids(request, choice)
        except ValueError as defect:
            whole.logprobs, whole.defect = None, whole.defect or str(defect)

    def _add_images(self, request: wire.Request, response: wire.Response) -> None:
        places = (response.mm_placeholders or {}).get("image", [])
        if not response.prompt_token_ids or len(places) != len(request.content_parts):
            raise ValueError("the engine did not say which tokens its images became")
        self.generation.expanded = array("i", response.prompt_token_ids)
        self.generation.image_spans = tuple((place.offset, place.length) for place in places)

    def _add_versions(self, choice: wire.Choice, before: int, policy: Policy) -> None:
        whole = self.generation
        # The engine's label describes its base weights. An adapter is the same for the whole of a request.
        if policy.adapter and any(
            wire.version_of(span.version) > policy.version for span in choice.weight_versions or ()
        ):
            raise ValueError("the weights under the adapter were replaced during this reply")
        if policy.adapter or not choice.weight_versions:
            added = [VersionSpan(policy.version, before, len(whole.ids))]
        else:
            count = len(whole.ids) - before
            added = [
                VersionSpan(wire.version_of(span.version), before + span.start, before + min(span.end, count))
                for span in choice.weight_versions
                if min(span.end, count) > span.start
            ]
            if [before, *(span.end for span in added)] != [*(span.start for span in added), len(whole.ids)]:
                raise ValueError("the engine did not give each sampled token one version of the weights")
        whole.add_versions(added)

    def _add_kept_ids(self, request: wire.Request, choice: wire.Choice) -> None:
        kept = kept_in(choice, listed=bool(request.sampling_params.logprobs))
        if kept is None and self._needs_kept_ids:
            raise ValueError("the engine did not say which ids top_p and top_k kept")
        for ids in kept or ():
            self.generation.kept_ids.extend(ids)
            self.generation.kept_counts.append(len(ids))

    def _add_experts(self, choice: wire.Choice, prompt_length: int) -> None:
        if self.experts_from is None:
            return
        if choice.routed_experts is None:
            if choice.finish_reason == "abort":
                return
            raise ValueError("the engine returned no routed experts")
        experts, count = wire.decode_experts(choice.routed_experts, self.experts_from)
        expected = prompt_length + len(choice.token_ids or ()) - 1 - self.experts_from
        if count != expected:
            raise ValueError(f"the engine returned routed experts for {count} tokens, not {expected}")
        self.generation.add_experts(experts)
        self.experts_from = self.generation.experts_end = self.experts_from + count


def _checked_logprobs(response: wire.Response, prompt_length: int) -> list[float]:
    choice, usage = response.choices[0], response.usage
    ids = choice.token_ids or []
    entries = (choice.logprobs.content or []) if choice.logprobs else []
    if usage and usage.completion_tokens != len(ids):
        raise ValueError(f"the engine returned {len(ids)} token ids but counted {usage.completion_tokens}")
    if usage and usage.prompt_tokens != prompt_length:
        raise ValueError(f"the engine counted {usage.prompt_tokens} tokens in a prompt of {prompt_length}")
    if len(entries) != len(ids):
        raise ValueError(f"the engine returned {len(entries)} logprobs for {len(ids)} tokens")
    logprobs = []
    for position, (token, entry) in enumerate(zip(ids, entries, strict=True)):
        if entry.token_id not in (token, None):
            raise ValueError(f"the logprob at sampled token {position} is for another token")
        if entry.logprob is None or not wire.LOGPROB_FLOOR < entry.logprob < 1e-3:
            raise ValueError(f"the logprob of sampled token {position} is {_describe_logprob(entry.logprob)}")
        logprobs.append(entry.logprob)
    return logprobs


def prompt_logprobs(request: wire.Request, response: wire.Response) -> "array[float]":
    """The logprob of each token of the prompt, with 0 for the first. Raises ValueError if any is missing."""
    ids = (response.prompt_token_ids if request.content_parts else None) or request.token_ids
    rows = response.prompt_logprobs or []
    if len(rows) != len(ids):
        raise ValueError(f"the engine returned {len(rows)} prompt logprobs for {len(ids)} tokens")
    logprobs = array("f", [0.0])
    for position in range(1, len(ids)):
        entry = (rows[position] or {}).get(str(ids[position]))
        value = entry.logprob if entry else None
        if value is None or not wire.LOGPROB_FLOOR < value < 1e-3:
            raise ValueError(f"the logprob of prompt token {position} is {_describe_logprob(value)}")
        logprobs.append(value)
    return logprobs


def _describe_logprob(logprob: float | None) -> str:
    if logprob is None:
        return "null"
    return "not finite" if math.isnan(logprob) or logprob <= wire.LOGPROB_FLOOR else f"{logprob}, above zero"
