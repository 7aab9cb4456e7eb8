"""The real chat templates that `trl` ships, each with a stand-in tokenizer, and transformers as the reference."""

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

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
PROPERTIES = {"command": {"type": "string", "description": "What to run."}, "timeout": {"type": "integer"}}
TOOLS = Tools((Tool("bash", "Run a command.", {"type": "object", "properties": PROPERTIES, "required": ["command"]}),))
NO_TOOLS = Tools()

CONTROL = re.compile(
    r"<\|[\w:]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{3,}\]|<\w+_of_\w+>|\[gMASK\]|<sop>|<image>"
)
MARKUP = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
END_TOKENS = re.compile(
    r"<\|(?:im_end|eot_id|eom_id|eot|end|END_OF_TURN_TOKEN)\|>|<end_of_(?:turn|utterance)>|<turn\|>|<.end.of.sentence.>"
    r"|</assistant>"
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
        found = self.renderer.fingerprint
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
        schemas = [
            {"type": "function", "function": {"name": t.name, "description": t.description, "parameters": t.parameters}}
            for t in tools.items
        ]
        with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: TODAY):
            return self.transformers.apply_chat_template(
                turns, tools=schemas or None, add_generation_prompt=True, return_dict=False, **self.template_args
            )

    def bodies(self, rendering):
        return [self.renderer.decode(piece.ids[piece.body_start : piece.body_end]) for piece in rendering.pieces]


def stand_in(name, folder, **options):
    template = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    if name.startswith("glm"):
        ends = ["<|user|>", "<|observation|>", "</s>"]
    elif name.startswith("gptoss"):
        ends = ["<|return|>", "<|call|>"]
    else:
        ends = [*sorted(set(END_TOKENS.findall(template))), "</s>"]
    write_model_folder(
        folder,
        template=template,
        control_tokens=sorted({"<s>", *ends, *CONTROL.findall(template)}),
        markup_tokens=sorted(set(MARKUP.findall(template))),
        end_tokens=ends,
        bos_token="<s>",
    )
    return Model(folder, **options)
