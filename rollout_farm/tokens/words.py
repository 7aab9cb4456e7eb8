"""Tokenises ASCII text a word at a time, and remembers the words. It gives exactly what the tokenizer gives.

A byte-level BPE cuts text into words with a pattern, and no token spans two words. Most words recur, and looking one up
takes a tenth of the time that the library needs for it. Beyond ASCII, regex engines disagree on what a letter is.
"""

import json
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from rollout_farm.trace.trace import TokenIds

Edge = tuple[int, bool]
"""A position in a text, and whether a span ends there."""

_MOST_WORDS = 50_000
_LONGEST_KEPT = 40
_ID_BYTES = array("i").itemsize
# A byte-level vocabulary writes each byte that is not printable as the next free letter from U+0100 on.
_SPELLING = {byte: 256 + rank for rank, byte in enumerate([*range(33), 127])}

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?[A-Za-z]+| ?[0-9]+| ?[^\sA-Za-z0-9]+|\s+(?!\S)|\s+"
# As above, where each digit was cut out first, as in SmolLM2.
_GPT2_DIGITS = r"'s|'t|'re|'ve|'m|'ll|'d| ?[A-Za-z]+|[0-9]| ?[^\sA-Za-z0-9]+|\s+(?![^\s0-9])|\s+"
# Qwen 2 and 3 take one digit at a time; Llama 3 and those that follow it take three.
_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n%s%s]?%s+|%s| ?[^\s%s%s]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITS = {
    _SPLIT % (r"\p{L}", r"\p{N}", r"\p{L}", r"\p{N}" + run, r"\p{L}", r"\p{N}"): _SPLIT
    % ("A-Za-z", "0-9", "[A-Za-z]", "[0-9]" + run, "A-Za-z", "0-9")
    for run in ("", "{1,3}")
}


class _UnspelledWord(Exception):
    """A word whose tokens do not spell it, as when the vocabulary lacks one of its bytes."""


class _WordCache(dict[str, bytes]):
    """From a word to the bytes of its ids."""

    def __init__(self, model: models.BPE) -> None:
        self._model = model

    def __missing__(self, word: str) -> bytes:
        ids = array("i", [token.id for token in self.tokens(word)]).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_KEPT:
            self[word] = ids
        return ids

    def tokens(self, word: str) -> list[Any]:
        tokens: list[Any] = self._model.tokenize(spelled := word.translate(_SPELLING))
        if "".join([token.value for token in tokens]) != spelled:
            raise _UnspelledWord
        return tokens


class WordTokenizer:
    def __init__(self, model: models.BPE, pattern: str) -> None:
        self._cache, self._pattern = _WordCache(model), re.compile(pattern, re.ASCII)

    @classmethod
    def of(cls, tokenizer: Tokenizer, plain_added: Iterable[str]) -> "WordTokenizer | None":
        """None for a tokenizer of any other design. `plain_added` are the added tokens that it finds in any text."""
        model, pattern = tokenizer.model, _ascii_pattern(tokenizer.pre_tokenizer)
        keeps_ascii = tokenizer.normalizer is None or isinstance(tokenizer.normalizer, normalizers.NFC)
        if pattern and keeps_ascii and isinstance(model, models.BPE) and not model.dropout:
            return None if any(text.isascii() for text in plain_added) else cls(model, pattern)
        return None

    def encode(self, text: str, edges: Iterable[Edge]) -> tuple[TokenIds, list[int]] | None:
        """The ids, and how many come before each edge. None if only the tokenizer can tell.

        A token with an edge inside it counts as before an end, and as after a start.
        """
        if not text.isascii():
            return None
        words = self._pattern.findall(text)
        try:
            pieces = list(map(self._cache.__getitem__, words))
        except _UnspelledWord:
            return None
        ids, indices = array("i", b"".join(pieces)), []
        for position, is_end in edges:
            # Find the word that holds it, from the nearer end of the text: an edge is seldom far from one.
            word, start, index = (0, 0, 0) if 2 * position < len(text) else (len(words), len(text), len(ids))
            while start > position:
                word -= 1
                start, index = start - len(words[word]), index - len(pieces[word]) // _ID_BYTES
            while word < len(words) and start + len(words[word]) <= position:
                start, index = start + len(words[word]), index + len(pieces[word]) // _ID_BYTES
                word += 1
            if word < len(words) and (within := position - start):
                ends = list(accumulate(len(token.value) for token in self._cache.tokens(words[word])))
                index += bisect_right(ends, within) + (is_end and within not in ends)
            indices.append(index)
        return ids, indices


def _ascii_pattern(splitter: pre_tokenizers.PreTokenizer | None) -> str | None:
    described = json.loads(splitter.__getstate__()) if splitter is not None else {}
    match described.get("pretokenizers", [described]):
        case [*first, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": use_regex}]:
            match first, use_regex:
                case [], True:
                    return _GPT2
                case [{"type": "Digits", "individual_digits": True}], True:
                    return _GPT2_DIGITS
                case [
                    {"type": "Split", "pattern": {"Regex": str(regex)}, "behavior": "Isolated", "invert": False}
                ], False:
                    return _SPLITS.get(regex)
    return None
