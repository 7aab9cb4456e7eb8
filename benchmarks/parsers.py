"""Our tool-call parsers beside vLLM's, on the same seeded and mutated replies.

    python -m benchmarks.parsers [SEEDS]

It prints a table, and the replies on which we do worse. It needs .ci/install-vllm and .ci/install-vocabularies.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.needs import TOOLS
from tests.tokens import mutations
from tests.tokens.real_templates import stand_in

THEIRS = {
    "glm": "glm47",
    "harmony": "openai",
    "llama3": "llama3_json",
    "minimax-m1": None,
    "muse": "muse_glimmer",
}
"""vLLM's name for a format, where it is not ours with underscores."""
VERDICTS = ("right", "error", "lost", "wrong")
IN_VLLM = """
import json, logging, sys
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

logging.disable()
work, results = json.load(open(sys.argv[1])), {}
for name, (parser, folder, texts) in work["formats"].items():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    encode = lambda text: tokenizer.encode(text, add_special_tokens=False)
    off = {"enable_thinking": False, "thinking": False}
    request = ChatCompletionRequest(messages=[], tools=work["tools"], tool_choice="auto", chat_template_kwargs=off)
    try:
        if name == "harmony":
            from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
            encoding = get_encoding()
            encode = lambda text: encoding.encode(text + "<|call|>", allowed_special="all")
        make = ParserManager.get_parser(parser, enable_auto_tools=True, is_harmony=name == "harmony")
        make(tokenizer, request.tools, chat_template_kwargs=off)
    except Exception as error:
        print(f"vLLM's {parser} cannot be loaded: {error}")
        continue
    results[name] = []
    for text in texts:
        try:
            reader = make(tokenizer, request.tools, chat_template_kwargs=off)
            calls = reader.parse(text, request, enable_auto_tools=True, model_output_token_ids=encode(text))[2]
        except Exception:
            calls = None
        results[name].append([(call.name, call.arguments) for call in calls or []])
json.dump(results, open(sys.argv[1], "w"))
"""


def main(folder: Path, seeds: int) -> None:
    parsers = {name: THEIRS.get(name, name.replace("-", "_")) for name in mutations.TEMPLATE_OF}
    cases = {name: list(mutations.cases(name, seeds)) for name, parser in parsers.items() if parser}
    models = {name: stand_in(mutations.TEMPLATE_OF[name], folder / name) for name in cases}
    functions = [{"name": tool.name, "parameters": tool.parameters} for tool in mutations.TOOLS.items]
    work = {
        "tools": [{"type": "function", "function": function} for function in functions],
        "formats": {name: (parsers[name], str(folder / name), [case.text for case in cases[name]]) for name in cases},
    }
    (file := folder / "work.json").write_text(json.dumps(work))
    subprocess.run([TOOLS / "vllm/bin/python", "-c", IN_VLLM, file], check=True)

    tallies: dict[str, Counter[tuple[str, str]]] = {}
    for name, results in json.loads(file.read_text()).items():
        tally = tallies[name] = Counter()
        for case, theirs in zip(cases[name], results, strict=True):
            ours = mutations.read(models[name], case)
            pair = mutations.verdict(case, ours), mutations.verdict(case, theirs)
            tally[pair] += 1
            if VERDICTS.index(pair[0]) > VERDICTS.index(pair[1]):
                print(f"{name}, {case.kind}: we are {pair[0]}, vLLM is {pair[1]}: {case.text!r}")
    tallies["all"] = sum(tallies.values(), Counter())
    print(f"\n| format | replies | ours: {' / '.join(VERDICTS)} | vLLM's | we do worse |\n|---|---|---|---|---|")
    for name, tally in tallies.items():
        sides = [[sum(n for pair, n in tally.items() if pair[side] == v) for v in VERDICTS] for side in (0, 1)]
        worse = sum(n for (ours, theirs), n in tally.items() if VERDICTS.index(ours) > VERDICTS.index(theirs))
        print("|", " | ".join([name, str(tally.total()), *(" / ".join(map(str, s)) for s in sides), str(worse)]), "|")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 50)
