"""A tokenizer from tiktoken's ranks. Kimi ships those and a Python class, but no tokenizer.json."""

import ast
import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

# A byte-level vocabulary writes each byte that is not printable as the next free letter from U+0100 on.
_SPELLING = {byte: 256 + rank for rank, byte in enumerate([*range(33), *range(127, 161), 173])}


def split_pattern(source: str) -> str:
    """The `pat_str` in the source of a tokenizer's class, which is read and never run. Raises ValueError."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign([ast.Name("pat_str")], ast.Call(ast.Attribute(ast.Constant("|"), "join"), [parts])):
                return "|".join(ast.literal_eval(parts))
            case ast.Assign([ast.Name("pat_str")], ast.Constant(str(pattern))):
                return pattern
    raise ValueError("its class has no pat_str")


def from_ranks(ranks: str, pattern: str, added: Mapping[str, Mapping[str, Any]]) -> Tokenizer:
    """`ranks` has a line for each token: its bytes in base64, and its id. `added` is `added_tokens_decoder`."""
    lines = (line.split() for line in ranks.splitlines() if line)
    ids = {base64.b64decode(token).decode("latin-1").translate(_SPELLING): int(rank) for token, rank in lines}
    # tiktoken joins whichever two neighbours make the token of lowest rank, so each way to cut a token is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ids, key=ids.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    by_id = {int(token_id): token for token_id, token in added.items()}
    taken = set(ids.values())
    reserved = [token_id for token_id in range(max(by_id, default=0) + 1) if token_id not in taken]
    others = [by_id.get(each) or {"content": f"<|reserved_token_{each}|>", "special": True} for each in reserved]
    ids |= {token["content"]: token_id for token_id, token in zip(reserved, others, strict=True)}

    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(t["content"], special=t.get("special", False), normalized=False) for t in others])
    return tokenizer
