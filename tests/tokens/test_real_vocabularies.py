"""Whole tool conversations in the makers' own vocabularies. The reference is transformers' text in tiktoken's ids."""

import base64
import json
import random
import sys
from functools import cache
from unittest import mock

import pytest
from tokenizers import Tokenizer

from rollout_farm.tokens.replies import label_of
from rollout_farm.tokens.template import TODAY
from rollout_farm.tokens.tiktoken_model import from_ranks, split_pattern
from rollout_farm.trace.messages import Message, ToolCall
from tests.needs import need
from tests.tokens import census
from tests.tokens.real_templates import (
    CONTROL,
    MAKERS,
    MARKUP,
    TOOLS,
    Model,
    assistant,
    ids_of,
    schemas_of,
    system,
    template_of,
    turns_of,
    user,
)

pytestmark = pytest.mark.heavy

PACKAGES = MAKERS / "packages"
TEXTS = [
    "def f(x):\n    return {'a': x ** 2}  # it's 100000\n\n\n\tprint(\"ok\")",
    "请列出当前目录。日本語のテキスト、한국어도.",
    "🙂👩\u200d👩\u200d👧 🇯🇵 naïve",
    "a.txt\r\nb.txt   \n/usr/bin\n...",
    "I'LL say 3.14159, CamelCase and snake_case",
]
# Kimi's own ranks are in no package. Its pattern, its template and its way of shipping them are tested on Qwen's.
KIMI_CLASS = r"""
class TikTokenTokenizer:
    pat_str = "|".join([r"[\p{Han}]+", r"[^\r\n\p{L}\p{N}]?[\p{L}\p{M}&&[^\p{Han}]]+", r"\p{N}{1,3}", r"\s+", r"."])
"""
MODELS = {
    "qwen3": ("qwen", "<|im_end|>", None),
    "qwen3_5_think": ("qwen", "<|im_end|>", None),
    "llama3_1": ("llama", "<|eot_id|>", "<|begin_of_text|>"),
    "mistral_medium_3_5": ("mistral", "</s>", "<s>"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", "</s>", "<s>"),
    "moonshotai-Kimi-K2": ("kimi", "<|im_end|>", None),
}


@cache
def vocabulary(maker):
    """The maker's ranks and pattern, and the control tokens of its templates."""
    need((MAKERS / "installed").exists(), "the makers' vocabularies (run .ci/install-vocabularies)")
    if maker == "mistral":
        tekken = json.loads((PACKAGES / "mistral_common/data/tekken_240911.json").read_bytes())
        first, size = tekken["config"]["default_num_special_tokens"], tekken["config"]["default_vocab_size"]
        ranks = "\n".join(f"{each['token_bytes']} {first + each['rank']}" for each in tekken["vocab"][: size - first])
        pattern, first = tekken["config"]["pattern"], 0
    else:
        llama = maker == "llama"
        ranks = PACKAGES / ("llama_models/llama3/tokenizer.model" if llama else "dashscope/resources/qwen.tiktoken")
        ranks = ranks.read_text()
        source = PACKAGES / ("llama_models/llama3/tokenizer.py" if llama else "dashscope/tokenizers/qwen_tokenizer.py")
        pattern = split_pattern(KIMI_CLASS if maker == "kimi" else source.read_text().replace("PAT_STR", "pat_str"))
        first = len(ranks.splitlines())
    own = {name: tokens for name, (whose, *tokens) in MODELS.items() if whose == maker}
    templates = "".join(map(template_of, own))
    controls = {*CONTROL.findall(templates), *(token for tokens in own.values() for token in tokens if token)}
    listed = sorted(controls | set(MARKUP.findall(templates)))
    # Real models leave ids free between their tokens.
    return ranks, pattern, {str(first + 2 * n): {"content": t, "special": t in controls} for n, t in enumerate(listed)}


@cache
def reference(maker):
    ranks, pattern, added = vocabulary(maker)
    with mock.patch.object(sys, "path", [*sys.path, str(PACKAGES)]):
        from tiktoken import Encoding
    mergeable = {base64.b64decode(token): int(rank) for token, rank in map(str.split, ranks.splitlines())}
    special = {token["content"]: int(number) for number, token in added.items()}
    return Encoding(maker, pat_str=pattern, mergeable_ranks=mergeable, special_tokens=special)


@cache
def tokenizer_json(maker):
    return Tokenizer.to_str(from_ranks(*vocabulary(maker)))


@pytest.fixture(scope="module", autouse=True)
def _forget_the_vocabularies():
    yield
    for cached in (vocabulary, reference, tokenizer_json):
        cached.cache_clear()


@pytest.mark.parametrize("name", MODELS)
def test_a_conversation_has_the_ids_that_the_makers_tokenizer_gives(tmp_path, name):
    from transformers.utils.chat_template_utils import render_jinja_template

    maker, end, start = MODELS[name]
    ranks, _, added = vocabulary(maker)
    files = {"tiktoken.model": ranks, "tokenization_kimi.py": KIMI_CLASS} if maker == "kimi" else {}
    files = files or {"tokenizer.json": tokenizer_json(maker)}
    files["tokenizer_config.json"] = json.dumps({"eos_token": end, "bos_token": start, "added_tokens_decoder": added})
    for file, content in (files | {"chat_template.jinja": template_of(name)}).items():
        (tmp_path / file).write_text(content, encoding="utf-8")
    model = Model(tmp_path)
    renderer, rng = model.renderer, random.Random(name)
    model.sample = lambda text: reference(maker).encode(text, allowed_special="all")

    def served(messages):
        """The calls bear the ids that the model gave them, as when it is served."""
        layout = renderer._layout
        turns = turns_of(messages, renderer.fingerprint)
        for turn in turns:
            for part, key in [(made, "id") for made in turn.get("tool_calls", [])] + [(turn, "tool_call_id")]:
                if key in part:
                    part[key] = layout.traits.tool_format.shown_id(part[key], "bash", label_of(part[key]), 0)
        with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: TODAY):
            [text], _ = render_jinja_template(
                [turns],
                tools=schemas_of(TOOLS),
                chat_template=template_of(name),
                add_generation_prompt=True,
                bos_token=start,
                eos_token=end,
            )
        return model.sample(text)

    for _ in range(8):
        history = [system(rng.choice(TEXTS)), user(f"{rng.choice(TEXTS)} FIRST")]
        branch = ids_of(renderer.render(history, TOOLS))
        assert branch == served(history)
        if "Nemo" in name:  # Its template drops the system prompt once a tool has spoken, and we keep it where it was.
            history = [user(f"{history[0].text}\n\n{history[1].text}")]
        for turn in range(3):
            given = {"command": rng.choice(TEXTS), "timeout": turn}
            meant = assistant("", ToolCall(f"id{turn}abcdef", "bash", json.dumps(given)), reasoning=rng.choice(TEXTS))
            opener, sampled = census.sampled_for(model, history, meant, TOOLS)
            reply = renderer.parse(opener, sampled, TOOLS)
            assert census.calls_of(reply) == [("bash", given)]
            new = [Message.of("tool", f"{rng.choice(TEXTS)} turn {turn}", tool_call_id=reply.tool_calls[0].id)]
            branch += [*sampled, *ids_of(renderer.extend([*history, reply], sampled, new, TOOLS))]
            history += [reply, *new]
            assert renderer.decode(branch) == renderer.decode(served(history))
            assert branch == served(history) == ids_of(renderer.render(history, TOOLS))
