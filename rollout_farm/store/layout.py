"""Lays a branch out as columns in which position i describes token i."""

import base64
from collections.abc import Iterator
from operator import itemgetter
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
from numpy.typing import NDArray

from rollout_farm.store.signals import Signals
from rollout_farm.trace.branches import Branch
from rollout_farm.trace.credit import Parts
from rollout_farm.trace.experts import PackedExperts, pack
from rollout_farm.trace.trace import Tokens, Trace

Placed = list[tuple[int, int, Tokens]]
"""A branch's nodes: the index of each, where it starts in the sample, and its tokens."""


def lay_out(trace: Trace, branch: Branch, earlier: set[int], signals: Signals) -> dict[str, Any]:
    """The columns that come from tokens. `earlier` holds the nodes that an earlier sample of the trace has."""
    placed: Placed = []
    length = 0
    for index in branch.nodes:
        if tokens := trace.nodes[index].tokens:
            placed.append((index, length, tokens))
            length += len(tokens.ids)

    sampled, loss, content, constrained = np.zeros((4, length), np.bool_)
    logprobs, ce_weights, ref_logprobs, ref_kl_weights = np.zeros((4, length), np.float32)
    replied = taught = False
    for index, start, tokens in placed:
        node = trace.nodes[index]
        body = slice(start + tokens.body_start, start + tokens.body_end)
        content[body] = True
        if tokens.logprobs:
            sampled[body], loss[body], logprobs[body] = True, index in branch.trained, tokens.logprobs
        if tokens.ref_logprobs:
            ref_logprobs[body], ref_kl_weights[body], taught = tokens.ref_logprobs, index in branch.trained, True
        for stretch in tokens.forced:
            for column in (sampled, loss, ref_logprobs, ref_kl_weights):
                column[body.start + stretch.start : body.start + stretch.end] = 0
        for stretch in tokens.constrained:
            constrained[body.start + stretch.start : body.start + stretch.end] = True
        if node.call is not None:
            replied = True
        elif replied and index not in earlier:
            ce_weights[body] = signals.echo.get(trace.messages[node.message].role, 0.0)

    images = _images(trace, placed, length)
    if images:
        # Nobody can predict a picture from its placeholders.
        ce_weights[images["mm_token_type_ids"] == 1] = 0.0
    spans = [span for index, start, tokens in placed for span in _spans(trace, index, start, tokens)]
    versions = [span["policy_version"] for span in spans if span["policy_version"] is not None]
    return {
        "token_ids": np.concatenate([np.frombuffer(tokens.ids, np.int32) for _, _, tokens in placed]),
        "sampled_mask": sampled,
        "loss_mask": loss,
        "constrained_mask": constrained if constrained.any() else None,
        "logprobs": logprobs,
        "is_content": content,
        "prompt_length": int(sampled.argmax()),
        "spans": spans,
        "policy_start": min(versions, default=None),
        "policy_end": max(versions, default=None),
        "ce_weights": ce_weights if signals.echo else None,
        "ref_logprobs": ref_logprobs if taught else None,
        "ref_kl_weights": ref_kl_weights if taught else None,
        **images,
        **_routed_experts(placed, length, signals.pack_experts),
        **_kept(placed, length),
    }


def by_reply(trace: Trace, cut: list[Branch], whole: float, parts: Parts | None) -> dict[int, NDArray[np.float32]]:
    """For each reply that takes loss, by node: the value of a Credit for each of its sampled tokens."""
    trained = {index for branch in cut for index in branch.trained}
    values, used = {}, 0
    for turn, index in enumerate(trace.turn_nodes, 1):
        if index in trained and (tokens := trace.nodes[index].tokens):
            count = tokens.body_end - tokens.body_start - tokens.num_forced
            own = parts[used : used + count] if isinstance(parts, list) else (parts or {}).get(turn, whole)
            values[index], used = np.full(count, own, np.float32), used + count
    return values


def on_loss_mask(values: dict[int, NDArray[np.float32]], branch: Branch, mask: NDArray[np.bool_]) -> NDArray[Any]:
    """A column of a sample, from what `by_reply` gives."""
    column = np.zeros(len(mask), np.float32)
    column[mask] = np.concatenate([values[index] for index in branch.nodes if index in branch.trained])
    return column


def _kept(placed: Placed, length: int) -> dict[str, Any]:
    replies = [(start, tokens) for _, start, tokens in placed if tokens.kept_ids and tokens.logprobs]
    if not replies:
        return {}
    counts = np.zeros(length, np.int32)
    for start, tokens in replies:
        counts[start + tokens.body_start : start + tokens.body_end] = np.asarray(tokens.kept_counts)
    return {"kept_ids": np.concatenate([np.asarray(tokens.kept_ids) for _, tokens in replies]), "kept_counts": counts}


def _spans(trace: Trace, index: int, start: int, tokens: Tokens) -> Iterator[dict[str, Any]]:
    """They tile the node. Only those of sampled tokens have a temperature and a version."""
    node = trace.nodes[index]
    pieces: list[tuple[int, float | None, int | None]] = []
    if node.call is not None and tokens.logprobs:
        temperature = trace.calls[node.call].sampling.temperature
        pieces.append((tokens.body_start, None, None))
        ends: list[tuple[int, float | None, int | None]] = [(each.end, None, None) for each in tokens.forced]
        ends += [(span.end, temperature, span.version) for span in tokens.versions]
        pieces += [(tokens.body_start + end, heat, version) for end, heat, version in sorted(ends, key=itemgetter(0))]
        pieces.append((tokens.body_end, temperature, None))
    at = 0
    for end, temperature, version in (*pieces, (len(tokens.ids), None, None)):
        if end > at:
            yield {
                "node": index,
                "start": start + at,
                "end": start + end,
                "role": trace.messages[node.message].role,
                "temperature": temperature,
                "policy_version": version,
            }
            at = end


def _routed_experts(placed: Placed, length: int, packs: bool) -> dict[str, Any]:
    pieces = [tokens.experts for _, _, tokens in placed if tokens.experts]
    if not pieces:
        return {}
    shape, dtype = (length, pieces[0].layers, pieces[0].top_k), pieces[0].dtype
    experts, packed, filled = None if packs else np.zeros(shape, dtype), [], 0
    for piece in pieces:
        if piece.start > filled:
            break
        # Where calls overlap, the earlier one has the routing under which its tokens were sampled.
        if (count := min(piece.start + piece.rows, length) - filled) <= 0:
            continue
        part = slice(filled - piece.start, filled - piece.start + count)
        if experts is not None:
            experts[filled : filled + count] = piece.array()[part]
        elif isinstance(piece, PackedExperts) and (piece.rows, piece.dtype) == (count, dtype):
            packed.append({"rows": count, "data": piece.packed})
        else:
            packed.append({"rows": count, "data": pack(piece.array()[part].astype(dtype))})
        filled += count
    return {
        **({"packed_experts": packed} if experts is None else {"routed_experts": experts.data.cast("B")}),
        "routed_experts_dtype": dtype,
        "routed_experts_shape": list(shape),
        "routed_experts_rows": filled,
    }


def _images(trace: Trace, placed: Placed, length: int) -> dict[str, Any]:
    urls = [image.url for index, _, _ in placed for image in trace.messages[trace.nodes[index].message].images]
    if not urls or all(tokens.unexpanded is None for _, _, tokens in placed):
        return {}
    kinds = np.zeros(length, np.int8)
    for _, start, tokens in placed:
        if tokens.unexpanded is not None:
            ids = np.frombuffer(tokens.ids, np.int32)
            kinds[start : start + len(ids)] = _is_image_token(ids, np.frombuffer(tokens.unexpanded, np.int32))
    distinct = {url: number for number, url in enumerate(dict.fromkeys(urls))}
    return {
        "images": [_image_bytes(url) for url in distinct],
        "image_order": [distinct[url] for url in urls],
        "mm_token_type_ids": kinds,
    }


def _is_image_token(ids: NDArray[np.int32], unexpanded: NDArray[np.int32]) -> NDArray[np.bool_]:
    """Expansion repeats one token for each patch. It may add a few markers too, which a model reads as text."""
    size = int(ids.max(initial=0)) + 1
    gained = np.bincount(ids, minlength=size) - np.bincount(unexpanded, minlength=size)[:size]
    return np.asarray((ids == gained.argmax()) & (gained.max() > 0))


def _image_bytes(url: str) -> bytes | None:
    head, _, payload = url.partition(",")
    if not head.startswith("data:"):
        return None
    data = unquote_to_bytes(payload)
    return base64.b64decode(data + b"==", altchars=b"-_") if head.endswith(";base64") else data
