"""Plays a model by its own template: what the template prints for a reply is what the model samples.

`python -m tests.tokens.census` counts the templates of `trl` in which tools and reasoning work.
"""

import json
import sys
import tempfile
from array import array
from os.path import commonprefix
from pathlib import Path

from rollout_farm.errors import ConfigError
from rollout_farm.tokens.template import Template
from rollout_farm.trace.messages import Message
from tests.tokens.real_templates import NO_TOOLS, TEMPLATES, TOOLS, assistant, call, ids_of, stand_in, template_of, user

NAMES = sorted(file.stem for file in TEMPLATES.glob("*.jinja") if not file.stem.endswith("_training"))
CODE = {"command": "if [ \"$a\" ]; then\n\techo 你好 🙂 | grep -c '好' # é\nfi", "timeout": 5}
THINKING = {"enable_thinking": True, "thinking": True, "thinking_mode": "thinking"}


def sampled_for(model, history, reply, tools):
    """The opener after `history`, and the ids of a model that goes on to write `reply` and an end token."""
    renderer, layout = model.renderer, model.renderer._layout
    prompt = layout.render(history, tools.items).text
    results = [Message.of("tool", "RESULT", tool_call_id=made.id) for made in reply.tool_calls]
    whole = layout.render([*history, reply, *results], tools.items, opener=False).text
    # What follows the last message, as the template may print earlier turns differently by now.
    opener, text = (each.rpartition(history[-1].text.strip()[-6:])[2] for each in (prompt, whole))
    shared = commonprefix([list(model.sample(each)) for each in (opener, text)])  # noqa: RUF071
    ids = list(model.sample(text)[len(shared) :])
    tags = layout.traits.thinking_tags
    if tags and opener.rfind(tags[0].strip()) > opener.rfind(tags[1]) and tags[1] not in renderer.decode(ids):
        ids = [*model.sample(tags[1]), *ids]  # The template leaves out the reasoning that its opener begins.
    end = next((index for index, token in enumerate(ids) if token in renderer.stop_ids), None)
    ids = [*ids, min(renderer.stop_ids)] if end is None else ids[: end + 1]
    return renderer.render(history, tools).opener, array("i", ids)


def calls_of(reply):
    return [(made.name, json.loads(made.arguments)) for made in reply.tool_calls]


def check_tools(model):
    """Three rounds of calls are read back, and each round's results are spliced as a whole rendering has them."""
    renderer = model.renderer
    history = [user("What is in 文件夹? FIRST")]
    count = 2 if renderer.fingerprint["parallel_calls"] == "true" else 1
    for turn in range(3):
        calls = [call(2 * turn + each, json.dumps(CODE, ensure_ascii=False)) for each in range(count)]
        opener, sampled = sampled_for(model, history, assistant("", *calls), TOOLS)
        reply = renderer.parse(opener, sampled, TOOLS)
        assert (calls_of(reply), reply.text) == ([("bash", CODE)] * count, ""), renderer.decode(sampled)

        history.append(reply)
        new = [Message.of("tool", f"好 🙂\n\tturn {turn}", tool_call_id=made.id) for made in reply.tool_calls]
        spliced = [sampled[-1], *ids_of(renderer.extend(history, sampled, new, TOOLS))]
        # The whole of a longer history is no reference, as DeepSeek's first templates forget to open later results.
        whole = ids_of(renderer.render([history[0], reply, *new], TOOLS))
        assert renderer.decode(whole[-len(spliced) :]) == renderer.decode(spliced)
        assert whole[-len(spliced) :] == spliced
        history += new


def check_reasoning(model):
    renderer, history = model.renderer, [user("Seven times six? FIRST")]
    opener, sampled = sampled_for(model, history, assistant("42", reasoning="Seven times 6"), NO_TOOLS)
    if "Seven times 6" not in renderer.decode(sampled):  # The template never prints reasoning again.
        opening, closing = json.loads(renderer.fingerprint["thinking_tags"])
        opened = renderer.decode(opener).rstrip().endswith(opening.strip())
        sampled = model.sample(f"{'' if opened else opening}Seven times 6{closing}42")
    reply = renderer.parse(opener, sampled, NO_TOOLS)
    assert (reply.reasoning, reply.text.strip()) == ("Seven times 6", "42"), renderer.decode(sampled)


def shows_tools(name):
    tool = {"name": "zebra", "description": "", "parameters": {"type": "object", "properties": {}}}
    template = Template(template_of(name), {"bos_token": "", "eos_token": ""})
    for content in ("Hi", [{"type": "text", "text": "Hi"}]):
        try:
            if "zebra" in template.render(
                [{"role": "user", "content": content}], [{"type": "function", "function": tool}]
            ):
                return True
        except Exception:
            continue
    return False


def has_reasoning(name):
    return any(word in template_of(name).lower() for word in ("think", "reasoning_content"))


def main(folder):
    tallies = {"tools": [], "reasoning": [], "tools that we describe": []}
    for name in sys.argv[1:] or NAMES:
        try:
            model = stand_in(name, folder / name, template_args=THINKING)
        except ConfigError as error:
            print(name, "is refused:", error)
            model = None
        described = bool(model) and model.renderer.fingerprint["describes_tools"] == "true"
        checks = (shows_tools(name), check_tools), (has_reasoning(name), check_reasoning), (described, check_tools)
        for (kind, tally), (applies, check) in zip(tallies.items(), checks, strict=True):
            if applies:
                try:
                    tally.append(check(model) is None)
                except Exception as error:
                    tally.append(False)
                    print(name, kind, repr(error))
    for kind, tally in tallies.items():
        print(f"{kind}: {sum(tally)} of {len(tally)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
