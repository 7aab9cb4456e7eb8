"""Seeded replies in every format, as a model should write them and as it might, with what it meant by each."""

import json
import random
import re
from array import array
from os.path import commonprefix
from typing import NamedTuple

from jsonschema import Draft7Validator

from rollout_farm.tokens.formats import load_format
from rollout_farm.tokens.formats.base import WrittenCall
from rollout_farm.trace.messages import Tool, Tools

TEMPLATE_OF = {
    "deepseek-v3": "deepseekv3_v4",
    "deepseek-v31": "deepseekv3_v5",
    "deepseek-v32": "deepseek-ai-DeepSeek-V3.2",
    "deepseek-v4": "deepseek-ai-DeepSeek-V4",
    "deepseek-v41": "deepseekv4_1_flash",
    "gemma4": "gemma4_v10",
    "glm": "glm4moe",
    "granite": "ibm-granite-granite-3.3-2B-Instruct",
    "harmony": "gptoss",
    "hermes": "qwen3",
    "inkling": "inkling",
    "kimi-k2": "moonshotai-Kimi-K2",
    "lfm2": "lfm2_2_5_v4",
    "llama3": "llama3_1",
    "minimax-m1": "MiniMax-M1",
    "minimax-m2": "MiniMax-M2",
    "minimax-m3": "MiniMax-M3",
    "mistral": "mistral_medium_3_5",
    "muse": "muse_spark",
    "olmo3": "olmo3_instruct",
    "qwen3-coder": "qwen3_coder",
}
_TYPES = {"text": "string", "from": "string", "count": "integer", "all": "boolean", "items": "array", "env": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in _TYPES.items()}}
_VALIDATOR = Draft7Validator(SCHEMA)
TOOLS = Tools((Tool("run", "", SCHEMA), Tool("web-search", "", SCHEMA)))
_STRINGS = [
    "ls",
    "",
    "123",
    "true",
    "null",
    "你好 🙂",
    "it's",
    'say "hi"',
    "a\\nb C:\\dir",
    "  two\n\tlines\n",
    '{"a": [1]}',
]
_STRINGS += ["f(x='1', y=2)", "a < b && c > d", "```json\n{}\n```", "<b>x</b>", "</think>"]
_VALUES = {
    "string": _STRINGS,
    "integer": [0, -7, 12],
    "boolean": [True, False],
    "array": [[], ["a", 1.5, None], [{"k": "v"}]],
    "object": [{}, {"PATH": "/bin", "n": {"x": [True]}}],
}
_TAG = re.compile(r'<\|"\|>|(?:\]<\]minimax\[>\[)?</?[|\uff5c]?[A-Za-z][^<>\n]*>|\[[A-Z_]{4,}\]')
_ONE_CALL = {"harmony"}
_IN_MESSAGES = {"harmony", "inkling", "muse"}


class Case(NamedTuple):
    kind: str
    text: str
    meant: list


def write(tool_format, calls):
    return tool_format.write([WrittenCall(name, json.dumps(given, ensure_ascii=False)) for name, given in calls])


def cases(name, seeds):
    tool_format = load_format(name)
    for seed in range(seeds):
        rng = random.Random(f"{name} {seed}")
        count = 1 if name in _ONE_CALL else rng.choice([1, 1, 2, 3])

        def calls(values, fewest, rng=rng, count=count):
            keys = [rng.sample(sorted(_TYPES), rng.randrange(fewest, 4)) for _ in range(count)]
            return [(rng.choice(TOOLS.items).name, {k: rng.choice(values[_TYPES[k]]) for k in some}) for some in keys]

        meant = calls(_VALUES, 0)
        text = write(tool_format, meant)
        yield Case("as taught", text, meant)
        if name not in _IN_MESSAGES:
            yield Case("prose before", f"Let me look.\n{text}", meant)
        if name not in {*_IN_MESSAGES, "llama3"}:
            yield Case("prose after", f"{text}\nThat should do.", meant)
            tag = rng.choice([tag for tag in _TAG.findall(text) if tag != '<|"|>'])
            quoting = [("run", {"text": f"grep -c {tag} log", "count": 1})]
            yield Case("a marker in a string", write(tool_format, quoting), quoting)

        # From here on no value holds a tag or a quote, so that each change is one to the call's own syntax.
        meant = calls(_VALUES | {"string": ["ls -l", "你好 🙂", "one\ntwo"]}, 1)
        text = write(tool_format, meant)
        yield Case("no line breaks", re.sub(r"(?<=>)\n|\n(?=<)", "", text), meant)
        if tags := list(_TAG.finditer(text)):
            tag = rng.choice(tags)
            before, after = text[: tag.start()], text[tag.end() :]
            yield Case(
                "a marker is missing", before + (after.removeprefix("\n") if before[-1:] == "\n" else after), meant
            )
            yield Case("a marker is doubled", text[: tag.end()] + text[tag.start() :], meant)
        syntax = _TAG.sub(lambda tag: " " * len(tag[0]), text)
        if signs := [sign.start() for sign in re.finditer(r'["{}\[\](),:]', syntax)]:
            at = rng.choice(signs)
            yield Case("a sign is missing", text[:at] + text[at + 1 :], meant)
        for kind, old, new in (
            ("a raw line break", "one\\ntwo", "one\ntwo"),
            ("Python's words", "true", "True"),
            ("a trailing comma", '"}', '",}'),
        ):
            if old in _TAG.sub("", text) and 'string="true"' not in text:
                yield Case(kind, text.replace(old, new), meant)
        # A tag is often one token, and no cut falls inside a token.
        cuts = [at for at in range(text.index(meant[0][0]), len(text)) if syntax[at - 1 : at + 1] != "  "]
        cut = rng.choice([at for at in cuts if at >= text.index(meant[0][0]) + len(meant[0][0]) + 1] or [len(text)])
        starts = [len(commonprefix([write(tool_format, meant[:n]), text])) for n in range(count)]  # noqa: RUF071
        begun = [call for call, start in zip(meant, starts, strict=True) if call[0] in text[start:cut]]
        yield Case("cut short", text[:cut], begun)


def verdict(case, calls):
    """One of "right", "error" (the model is told), "lost" (a call vanishes) and "wrong" (another one runs)."""
    ran, told = [], False
    for name, arguments in calls:
        try:
            given = json.loads(arguments)
        except ValueError:
            given = None
        if _VALIDATOR.is_valid(given) and any(tool.name == name for tool in TOOLS.items):
            ran.append((name, given))
        else:
            told = True
    if any(call not in case.meant for call in ran):
        return "wrong"
    if told:
        return "error"
    return "right" if ran == case.meant else "lost"


def read(model, case):
    """The calls that the harness gets for a reply that follows the model's reasoning."""
    renderer = model.renderer
    ending = array("i", [] if case.kind == "cut short" else [min(renderer.stop_ids)])
    reply = renderer.parse(model.sample(""), model.sample(case.text) + ending, TOOLS)
    return [(call.name, call.arguments) for call in reply.tool_calls]
