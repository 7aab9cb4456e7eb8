"""Tokenising by remembered words gives what the tokenizer gives."""

import argparse
import inspect
import random
from pathlib import Path

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from rollout_farm.tokens import words
from rollout_farm.tokens.marks import Span
from rollout_farm.tokens.vocabulary import Vocabulary

SOURCE = inspect.getsource(argparse)[:40_000]
PIECES = [*map(chr, range(128)), *" \n\r\t'" * 8, *"019" * 4, "'s", "'LL", "'Re", "the", "self", "    ", "\r\n", "2026"]
QWEN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_level(*first, use_regex=True, space=False):
    last = pre_tokenizers.ByteLevel(add_prefix_space=space, use_regex=use_regex)
    return pre_tokenizers.Sequence([*first, last]) if first else last


def split(pattern):
    return byte_level(pre_tokenizers.Split(Regex(pattern), "isolated"), use_regex=False)


KNOWN = {
    "gpt-2": byte_level(),
    "smollm2": byte_level(pre_tokenizers.Digits(individual_digits=True)),
    "qwen": split(QWEN),
    "llama-3": split(QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
}


def noise(draw, most=60):
    return "".join(draw.choices(PIECES, k=draw.randint(1, most)))


@pytest.fixture(scope="module")
def merges():
    """Learnt across words, so that a word cut in the wrong place gets other tokens."""
    tokenizer, draw = Tokenizer(models.BPE()), random.Random(0)
    tokenizer.pre_tokenizer = byte_level(use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*SOURCE.splitlines(keepends=True), *(noise(draw) for _ in range(2000))], trainer)
    return tokenizer.to_str()


def made(merges, splitter):
    tokenizer = Tokenizer.from_str(merges)
    tokenizer.pre_tokenizer = splitter
    return tokenizer


def agrees(tokenizer):
    """Compares ids and spans on source code and on noise, and gives the share that the quick path took."""
    quick, slow = (Vocabulary(Tokenizer.from_str(tokenizer.to_str())) for _ in range(2))
    slow._words, draw, taken = None, random.Random(1), 0
    for _ in range(600):
        start = draw.randrange(len(SOURCE) - 300)
        text = draw.choice([noise(draw), noise(draw), SOURCE[start : start + 300], noise(draw, 5) + "é\u2003"])
        cuts = sorted(draw.choices(range(len(text) + 1), k=4))
        spans, continues = [Span(*cuts[:2]), Span(*cuts[2:])], draw.random() < 0.5
        assert quick.encode(text, spans, continues=continues) == slow.encode(text, spans, continues=continues), text
        taken += bool(quick._words and quick._words.encode(text, ()))
    return taken / 600


@pytest.mark.heavy
@pytest.mark.parametrize("design", KNOWN)
def test_each_known_design_is_matched(merges, design, monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 500)
    tokenizer = made(merges, KNOWN[design])
    tokenizer.normalizer = normalizers.NFC()
    assert agrees(tokenizer) > 0.6


@pytest.mark.heavy
@pytest.mark.parametrize("model", ["smollm", "granite"])
def test_real_tokenizers_are_matched_where_their_vocabulary_lacks_bytes_too(model, request):
    assert agrees(Tokenizer.from_file(str(Path(request.getfixturevalue(model), "tokenizer.json")))) > 0.25


@pytest.mark.parametrize(
    "change",
    [
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", byte_level(space=True)),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", byte_level(use_regex=False)),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", byte_level(pre_tokenizers.Digits())),
        lambda tokenizer: setattr(tokenizer, "pre_tokenizer", split(r"\w+")),
        lambda tokenizer: setattr(tokenizer, "normalizer", normalizers.Lowercase()),
        lambda tokenizer: setattr(tokenizer.model, "dropout", 0.5),
        lambda tokenizer: tokenizer.add_tokens(["    "]),
    ],
)
def test_any_other_design_is_left_to_the_tokenizer(merges, change):
    change(tokenizer := made(merges, byte_level()))
    assert Vocabulary(tokenizer)._words is None


def test_the_words_kept_are_bounded(merges, monkeypatch):
    monkeypatch.setattr(words, "_MOST_WORDS", 50)
    vocabulary = Vocabulary(made(merges, byte_level()))
    vocabulary.encode(SOURCE[:10_000] + " " + "x" * 1000)
    assert 0 < len(vocabulary._words._cache) <= 50
    assert max(map(len, vocabulary._words._cache)) < 100
