"""A tokenizer that gives a control token only where the template wrote one."""

import random
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby, pairwise
from typing import Any

from tokenizers import AddedToken, Tokenizer

from rollout_farm.tokens.marks import GUARD, MarkedStr, Span, scrub, unguard
from rollout_farm.tokens.words import Edge, WordTokenizer
from rollout_farm.trace.trace import TokenIds

# Stands in for the control token before a stretch of text: SentencePiece adds a space only at the very start.
_ANCHOR = "\U0010fffe\ufdd0\U0010ffff"
_CACHED_LENGTHS = range(256, 200_000)
_CACHED_STRETCHES = 128
_LONG = 20_000
_LONGEST_CONTROL = 128
_SAMPLES, _SAMPLE_LENGTH = 64, 512
_MOST_CHARACTERS_PER_TOKEN = 16
"""In an estimate. Only a run of one character has more, and tokenising it costs as much as any text."""


class Vocabulary:
    """Control tokens are the added ones, special or not, except plain words and runs of whitespace."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in added.items() if _is_control(token)}
        self.controls: dict[str, int] = {token.content: token_id for token_id, token in controls.items()}
        self._spellings = {token_id: text for text, token_id in self.controls.items()}
        self._special = frozenset(token.content for token in controls.values() if token.special)
        self._eats_left = frozenset(token.content for token in controls.values() if token.lstrip)
        self._eats_right = frozenset(token.content for token in controls.values() if token.rstrip)
        self.pattern = re.compile(_any_of(self.controls) or "(?!)")

        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.post_processor = None  # It would trim the offsets.
        tokenizer.add_special_tokens([AddedToken(text, special=True, normalized=False) for text in self.controls])
        tokenizer.add_tokens([AddedToken(_ANCHOR, normalized=False)])
        tokenizer.encode_special_tokens = True  # That is, as ordinary text.
        self._tokenizer = tokenizer
        self._anchor = tokenizer.encode(_ANCHOR, add_special_tokens=False).ids[0]
        self._words = WordTokenizer.of(tokenizer, (token.content for token in added.values() if not _is_control(token)))
        self._cached_stretch = lru_cache(_CACHED_STRETCHES)(self._stretch)

    def shield(self, text: str) -> str:
        """`text`, with a guard inside each spelling of a control token, so that it is tokenised as plain text."""
        text, count = scrub(text), 1
        while count:  # Spellings may overlap.
            text, count = self.pattern.subn(lambda match: match[0][0] + GUARD + match[0][1:], text)
        return MarkedStr(text) if GUARD in text else text

    def shield_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.shield(value)
        if isinstance(value, dict):
            return {self._shield_key(str(key)): self.shield_json(item) for key, item in value.items()}
        return [self.shield_json(item) for item in value] if isinstance(value, list | tuple) else value

    def _shield_key(self, key: str) -> str:
        # Qwen3-Coder and Nemotron print the keys of a schema as tags.
        is_tag = f"<{key}>" in self.controls or f"</{key}>" in self.controls
        return MarkedStr(GUARD + self.shield(key)) if is_tag else self.shield(key)

    def with_markup(self, text: str, inside: Iterable[Span], tags: Iterable[str]) -> tuple[str, list[int]]:
        """`text`, in which markup is its tokens again within each span, and where the guards stood that this removes.

        Markup is `tags`, and the control tokens that are not special. A special one could forge a turn.
        """
        markup, guards = self.controls.keys() - self._special.difference(tags), []
        for start, end in sorted(set(inside)):
            while (start := text.find(GUARD, start + 1, end)) >= 0:
                spelled = self.pattern.match(text[start - 1] + text[start + 1 : min(start + _LONGEST_CONTROL, end)])
                if spelled and spelled[0] in markup:
                    guards.append(start)
        return "".join(text[start + 1 : end] for start, end in pairwise([-1, *guards, len(text)])), guards

    def fewest_tokens(self, texts: Sequence[str]) -> int:
        """A low estimate for long texts, from samples of them. It takes the same time however long they are."""
        ends, counts = list(accumulate(map(len, texts))), []
        stride, chance = ends[-1] // _SAMPLES, random.Random(0)
        for first in range(0, stride * _SAMPLES, stride):
            position = first + chance.randrange(stride)
            text = texts[index := bisect_right(ends, position)]
            start = max(min(position - ends[index], -_SAMPLE_LENGTH) + len(text), 0)
            sample = scrub(text[start : start + _SAMPLE_LENGTH])
            # Cutting may add a token at each end.
            counts.append(max((len(self._encoding(sample)) - 2) / len(sample), 1 / _MOST_CHARACTERS_PER_TOKEN))
        # The densest quarter counts for nothing, so that samples which happen to be dense cannot make it too high.
        return int(stride * sum(sorted(counts)[: _SAMPLES * 3 // 4]))

    def encode(
        self, text: str, spans: Sequence[Span] = (), *, continues: bool = False, shared: int = 0
    ) -> tuple[TokenIds, list[Span]]:
        """The ids of rendered text, and the tokens that each of the ordered `spans` touches.

        `continues` says that other tokens come before. The first `shared` characters are worth caching.
        """
        edges = [edge for span in spans for edge in ((span.start, False), (span.end, span.end > span.start))]
        ids, found = array("i"), list[int]()
        for start, end, control in self._split(text):
            inside: list[Edge] = []
            while (next_edge := len(found) + len(inside)) < len(edges) and edges[next_edge][0] < end:
                inside.append((max(edges[next_edge][0] - start, 0), edges[next_edge][1]))
            if control is None:
                cached = start < shared and end - start in _CACHED_LENGTHS
                encode = self._cached_stretch if cached else self._stretch
                new, indices = encode(text[start:end], continues or start > 0, tuple(inside))
            else:
                new, indices = array("i", [control]), [0] * len(inside)
            found += [len(ids) + index for index in indices]
            ids += new
        found += [len(ids)] * (len(edges) - len(found))
        return ids, [Span(*pair) for pair in zip(found[::2], found[1::2], strict=True)]

    def _split(self, text: str) -> Iterator[tuple[int, int, int | None]]:
        """Control tokens and the stretches between them, less the whitespace that a control token swallows."""
        start, previous = 0, ""
        for match in (*self.pattern.finditer(text), None):
            end = match.start() if match else len(text)
            if previous in self._eats_right:
                start = end - len(text[start:end].lstrip())
            if match and match[0] in self._eats_left:
                end = start + len(text[start:end].rstrip())
            if start < end:
                yield start, end, None
            if match:
                yield match.start(), match.end(), self.controls[match[0]]
                start, previous = match.end(), match[0]

    def _stretch(self, text: str, continues: bool, edges: tuple[Edge, ...]) -> tuple[TokenIds, list[int]]:
        if self._words and len(text) < _LONG and (encoded := self._words.encode(text, edges)):
            return encoded
        anchor = _ANCHOR if continues else ""
        plain = anchor + scrub(unguard(text)).replace(_ANCHOR, "\ufffd" * len(_ANCHOR))
        encoding = self._encoding(plain)
        ids = encoding.ids[continues:]
        tokens = range(continues, len(encoding))
        indices = []
        for position, is_end in edges:
            position += len(anchor) - text.count(GUARD, 0, position)
            if is_end:
                indices.append(bisect_left(tokens, position, key=lambda token: encoding.token_to_chars(token)[0]))
            else:
                indices.append(bisect_right(tokens, position, key=lambda token: encoding.token_to_chars(token)[1]))
        if GUARD in text and not self._spellings.keys().isdisjoint(ids):
            # Some models hold control tokens among their ordinary pieces too.
            spelled = [self._letters(token_id) if token_id in self._spellings else [token_id] for token_id in ids]
            indices = [sum(map(len, spelled[:index])) for index in indices]
            ids = [token_id for letters in spelled for token_id in letters]
        return array("i", ids), indices

    def _encoding(self, plain: str) -> Any:
        if len(plain) < _LONG:
            return self._tokenizer.encode(plain, add_special_tokens=False)
        # Only the batch call releases the GIL, so that a long text in a thread does not stall the event loop.
        return self._tokenizer.encode_batch([plain], add_special_tokens=False)[0]

    def _letters(self, control: int) -> list[int]:
        letters = (_ANCHOR + letter for letter in self._spellings[control])
        return [
            token_id
            for letter in letters
            for token_id in self._tokenizer.encode(letter, add_special_tokens=False).ids[1:]
        ]

    def decode(self, ids: Sequence[int]) -> str:
        return unguard(self.decode_shielded(ids))

    def decode_shielded(self, ids: Sequence[int]) -> str:
        """Text in which a control token's spelling stands only for the token itself."""
        parts: list[str] = []
        # A model's output layer is often wider than its vocabulary, and the anchor took the first spare id.
        known = (token_id for token_id in ids if 0 <= token_id != self._anchor)
        for is_control, group in groupby(known, self._spellings.__contains__):
            run = list(group)
            if is_control:
                parts += map(self._spellings.__getitem__, run)
            else:
                text = self._tokenizer.decode([self._anchor, *run] if parts else run, skip_special_tokens=False)
                parts.append(self.shield(text.removeprefix(_ANCHOR)))
        return "".join(parts)

    def pieces(self, ids: Sequence[int]) -> list[int | str]:
        """The control tokens among `ids`, and the text between them. Other tokens come before."""
        pieces: list[int | str] = []
        for is_control, group in groupby(ids, self._spellings.__contains__):
            if is_control:
                pieces += group
            else:
                text = self._tokenizer.decode([self._anchor, *group], skip_special_tokens=False)
                pieces.append(text.removeprefix(_ANCHOR))
        return pieces

    def prose(self, shielded: str) -> str:
        """What a client is shown of decoded text: all but the special tokens."""
        return unguard(self.pattern.sub(lambda match: "" if match[0] in self._special else match[0], shielded))


def _is_control(token: AddedToken) -> bool:
    return len(token.content) > 1 and (token.special or not re.fullmatch(r"[\w\s▁]+", token.content))


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words`, shaped as a trie because some vocabularies add thousands."""
    branches, optional = [], False
    for first, group in groupby(sorted(words), lambda word: word[:1]):
        if first:
            branches.append(re.escape(first) + _any_of(word[1:] for word in group))
        else:
            optional = True
    if len(branches) > 1 or (branches and optional):
        return f"(?:{'|'.join(branches)}){'?' * optional}"
    return "".join(branches)
