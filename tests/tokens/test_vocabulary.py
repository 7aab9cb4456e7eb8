from string import ascii_letters, punctuation

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from rollout_farm.tokens.vocabulary import Vocabulary


def sentencepiece(scheme):
    """As Phi-3's and Mistral's: a space before the first word, and control tokens among the ordinary pieces."""
    pieces = ["<unk>", "</s>", "\u2581", "\u2581hello", "hello", "\n", *ascii_letters, *punctuation]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme=scheme)
    tokenizer.add_special_tokens(["</s>", AddedToken("<|end|>", rstrip=True), AddedToken("<|go|>", lstrip=True)])
    return tokenizer


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
@pytest.mark.parametrize("text", ["hello</s>hello hello", "</s> hello<|end|>\n hello \n<|go|>\n", "<|end|> <|go|>"])
def test_template_text_is_tokenised_as_the_tokenizer_would(scheme, text):
    ids, _ = Vocabulary(sentencepiece(scheme)).encode(text)
    assert list(ids) == sentencepiece(scheme).encode(text).ids


def test_a_control_token_that_is_also_an_ordinary_piece_is_spelled_out():
    vocabulary = Vocabulary(sentencepiece("first"))
    ids, _ = vocabulary.encode(vocabulary.shield("hello</s>hello") + "</s>")
    assert ids.count(vocabulary.controls["</s>"]) == 1
    assert vocabulary.decode(ids) == "hello</s>hello</s>"


def test_a_space_after_a_control_token_survives_decoding():
    vocabulary = Vocabulary(sentencepiece("first"))
    assert vocabulary.decode(vocabulary.encode("hello</s> hello")[0]) == "hello</s> hello"
