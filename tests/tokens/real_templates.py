"""The real chat templates that `trl` and llama.cpp ship, with stand-in tokenizers. transformers is the reference."""

import json
import re
from array import array
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from tokenizers import Tokenizer

from rollout_farm.testing.model_folder import write_model_folder
from rollout_farm.tokens.load import load_renderer
from rollout_farm.tokens.template import TODAY
from rollout_farm.trace.messages import Message, Tool, ToolCall, Tools
from tests import needs
from tests.needs import need

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
MAKERS = needs.TOOLS / "vocabularies"
PROPERTIES = {"command": {"type": "string", "description": "What to run."}, "timeout": {"type": "integer"}}
TOOLS = Tools((Tool("bash", "Run a command.", {"type": "object", "properties": PROPERTIES, "required": ["command"]}),))
NO_TOOLS = Tools()

CONTROL = re.compile(
    r"<\|[\w:]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>|\[gMASK\]|<sop>|<image>"
    r'|<\|"\|>|\]~!?b[\[\]]|\[e~\['
)
MARKUP = re.compile(
    r"</?(?:(?:mm:|seed:)?think|(?:minimax:)?tool_call|tool_response|arg_key|arg_value|function_calls)>|\uff5cDSML\uff5c|\]<\]minimax\[>\["
)
END_TOKENS = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|end|END_OF_TURN_TOKEN)\|>|<end_of_(?:turn|utterance)>|<turn\|>|<.end.of.sentence.>"
    r"|</assistant>|\[e~\[|<\|content_model_end_sampling\|>"
)


def user(text):
    return Message.of("user", text)


def system(text):
    return Message.of("system", text)


def assistant(text="", *calls, reasoning=""):
    return Message.of("assistant", text, tool_calls=calls, reasoning=reasoning)


def call(number, arguments='{"command": "ls"}'):
    return ToolCall(f"call_000{number}", "bash", arguments)


def result(number, text):
    return Message.of("tool", text, tool_call_id=f"call_000{number}")


def ids_of(rendering):
    return [token for piece in rendering.pieces for token in piece.ids] + list(rendering.opener)


def turns_of(messages, found):
    turns = []
    for message in messages:
        lists = found["content_lists"] == "true"
        turn = {
            "role": message.role,
            "content": [{"type": "text", "text": message.text}] if lists else message.text,
        }
        if message.reasoning:
            turn["reasoning_content"] = message.reasoning
        if message.role == "tool":
            turn |= {"tool_call_id": message.tool_call_id, "name": "bash"}
        for made in message.tool_calls:
            arguments = made.arguments if found["arguments"] == "string" else json.loads(made.arguments)
            function = {"name": made.name, "arguments": arguments}
            turn.setdefault("tool_calls", []).append({"id": made.id, "type": "function", "function": function})
        turns.append(turn)
    return turns


def schemas_of(tools):
    return [
        {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
        for t in tools.items
    ]


class Model:
    def __init__(self, folder, **options):
        self.folder = Path(folder)
        self.renderer = load_renderer(str(folder), **options)
        self.template_args = options.get("template_args", {})

    @cached_property
    def tokenizer(self):
        return Tokenizer.from_file(str(self.folder / "tokenizer.json"))

    @cached_property
    def transformers(self):
        from transformers import PreTrainedTokenizerFast

        return PreTrainedTokenizerFast.from_pretrained(self.folder)

    def sample(self, text):
        """The ids of a model that writes `text`, with real control tokens."""
        return array("i", self.tokenizer.encode(text, add_special_tokens=False).ids)

    def reference(self, messages, tools=NO_TOOLS):
        if tools and self.renderer.fingerprint["describes_tools"] == "true":
            lead = [message.text for message in messages[:1] if message.role == "system"]
            described = self.renderer._layout.traits.tool_format.describe(tools)
            messages = [system("\n\n".join([*lead, described])), *messages[len(lead) :]]
        turns, schemas = turns_of(messages, self.renderer.fingerprint), schemas_of(tools)
        with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: TODAY):
            return self.transformers.apply_chat_template(
                turns, tools=schemas or None, add_generation_prompt=True, return_dict=False, **self.template_args
            )

    def bodies(self, rendering):
        return [self.renderer.decode(piece.ids[piece.body_start : piece.body_end]) for piece in rendering.pieces]


def file_of(name):
    return file if (file := TEMPLATES / f"{name}.jinja").exists() else MAKERS / f"templates/{name}.jinja"


def template_of(name):
    need((file := file_of(name)).exists(), f"the template {name}, from .ci/install-vocabularies")
    return file.read_text(encoding="utf-8")


def stand_in(name, folder, **options):
    template = template_of(name)
    # LFM2's first templates print no calls, so only its tokenizer has these.
    unprinted = ["<|tool_call_start|>", "<|tool_call_end|>"] if name.startswith("lfm2") else []
    if name.startswith("glm"):
        ends = ["<|user|>", "<|observation|>", "</s>"]
    elif name.startswith("gptoss"):
        ends = ["<|return|>", "<|call|>"]
    else:
        ends = [*sorted(set(END_TOKENS.findall(template))), "</s>"]
    write_model_folder(
        folder,
        template=template,
        control_tokens=sorted({"<s>", *ends, *unprinted, *CONTROL.findall(template)}),
        markup_tokens=sorted(set(MARKUP.findall(template))),
        end_tokens=ends,
        bos_token="<s>",
    )
    return Model(folder, **options)
