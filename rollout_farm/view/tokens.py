"""A stretch of one branch, token by token, laid out by the code that writes shards."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rollout_farm.errors import ConfigError
from rollout_farm.store.layout import lay_out
from rollout_farm.store.signals import Signals
from rollout_farm.trace.branches import branches
from rollout_farm.trace.outcome import Outcome
from rollout_farm.view.detail import outcome_of, trace_of
from rollout_farm.view.index import Index
from rollout_farm.view.query import Query, number, page_of

_PAGE_TOKENS = 4000
_LEAD_IN = 4
"""Tokens decoded before a page, which may begin inside a character."""


def tokens(index: Index, query: Query) -> dict[str, Any]:
    """Without a `page`, the one on which `node` begins."""
    outcome = outcome_of(index, query.get("id", ""))
    trace, wanted = trace_of(index, outcome), int(number(query, "branch") or 0)
    branch = next((each for each in branches(trace) if each.index == wanted), None) if trace else None
    if trace is None or branch is None or not branch.num_tokens:
        raise ConfigError(f"this trace has no tokens in branch {wanted}")
    columns = lay_out(trace, branch, set(), Signals())
    node = number(query, "node")
    start = next((span["start"] for span in columns["spans"] if span["node"] == node), 0)
    part, place = page_of(
        {"page": query.get("page") or str(start // _PAGE_TOKENS + 1)}, branch.num_tokens, _PAGE_TOKENS
    )
    tokenizer, lead_in = _tokenizer_for(index, outcome), min(part.start, _LEAD_IN)
    ids = columns["token_ids"][part.start - lead_in : part.stop].tolist()
    per_token = ("token_ids", "sampled_mask", "loss_mask", "logprobs", "ref_logprobs")
    return place | {
        **{name: None if columns[name] is None else columns[name][part].tolist() for name in per_token},
        "start": part.start,
        "texts": _token_texts(tokenizer, ids)[lead_in:] if tokenizer else None,
        "spans": [span for span in columns["spans"] if span["end"] > part.start and span["start"] < part.stop],
        "versions": sorted({span["policy_version"] for span in columns["spans"]} - {None}),
    }


def _token_texts(tokenizer: Tokenizer, ids: list[int]) -> list[str | None]:
    """A character that takes several tokens goes to the last of them. None for an id that the tokenizer lacks."""
    texts: list[str | None] = []
    stream = DecodeStream(skip_special_tokens=False)
    for id in ids:
        if id < 0 or tokenizer.id_to_token(id) is None:
            texts.append(None)
            continue
        try:
            texts.append(stream.step(tokenizer, id) or "")
        except Exception:  # The library raises nothing narrower when a token changes the text before it.
            stream = DecodeStream(skip_special_tokens=False)
            texts.append(tokenizer.decode([id], skip_special_tokens=False))
    return texts


def _tokenizer_for(index: Index, outcome: Outcome) -> Tokenizer | None:
    """That of [model], if it is on this machine and is the one that the run used. Nothing is downloaded."""
    model = index.config.get("model") or {}
    others = (each for each in index.config.get("models", {}).values() if each.get("engine") != "endpoint")
    if not model or (not outcome.trainable and any(_source(each) != _source(model) for each in others)):
        return None  # A trace does not say which model it is of.
    source, local = _source(model), index.run.folder.local
    # A relative folder starts from the config's, which is not stored, but usually holds the run.
    files = [folder / source / "tokenizer.json" for folder in (Path.cwd(), *(local.parents if local else ()))]
    digest = index.manifest.get("fingerprint", {}).get("tokenizer")
    file = next((file for file in files if file.is_file()), None) or _cached(source)
    return _loaded(file, digest) if file else None


def _source(model: dict[str, Any]) -> str:
    return str(model.get("tokenizer") or model["name"])


def _cached(source: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(source, "tokenizer.json")
    except ValueError:
        return None
    return Path(found) if isinstance(found, str) else None


@lru_cache(2)
def _loaded(file: Path, digest: str | None) -> Tokenizer | None:
    try:
        content = file.read_text(encoding="utf-8-sig")
        return Tokenizer.from_str(content) if digest in (None, xxhash.xxh3_64_hexdigest(content.encode())) else None
    except Exception:  # The library raises nothing narrower. The ids can still be shown.
        return None
