"""Real templates and tokenizers, against transformers. ALL_TEMPLATES=1 takes every template that trl ships."""

import json
import os

import pytest

from rollout_farm.errors import ApiError
from rollout_farm.trace.messages import Image, Message, Text, Tool, Tools
from tests.tokens.real_templates import NO_TOOLS, TEMPLATES, TOOLS, Model, assistant, call, ids_of, result, system, user

pytestmark = pytest.mark.heavy

FORMATS = {
    "glm4moe": "glm",
    "glm5_3": "glm",
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_thinking_2507": "hermes",
    "qwen3_coder": "qwen3-coder",
    "qwen3_5_think": "qwen3-coder",
    "nemotron_3_ultra": "qwen3-coder",
    "llama3_1": "llama3",
    "llama3_2": "llama3",
}
NAMES = [*FORMATS, "cohere2", "deepseekv3", "gemma3", "gemma4", "gptoss", "idefics3", "mistral_v2", "phi3"]
if os.environ.get("ALL_TEMPLATES"):
    NAMES = sorted(file.stem for file in TEMPLATES.glob("*.jinja"))
DOWNLOADED = ["real smollm", "real granite", "real smolvlm"]


@pytest.fixture(scope="module", params=DOWNLOADED + NAMES)
def model(request, templated):
    if request.param in DOWNLOADED:
        return Model(request.getfixturevalue(request.param.removeprefix("real ")))
    return templated(request.param)


def tools_of(model):
    return TOOLS if model.renderer.supports_tools else NO_TOOLS


def opening(model):
    first = [system("Be brief.\n")] if model.renderer.fingerprint["first_system"] == "true" else []
    return [*first, user('  What is 12 + 30, "roughly"? Ça va 🙂\n\n')]


def test_a_rendering_equals_that_of_transformers(model):
    for tools in (NO_TOOLS, tools_of(model)):
        for messages in ([user("Hi")], opening(model), [*opening(model), assistant("About 40."), user("Exactly?")]):
            assert ids_of(model.renderer.render(messages, tools)) == model.reference(messages, tools)


def test_a_spliced_turn_is_what_a_full_render_has_after_the_reply(model):
    renderer, tools = model.renderer, tools_of(model)
    history, new = [*opening(model), assistant("About forty")], [user("Exactly?")]
    full = model.reference(history + new, tools)

    after_cut = ids_of(renderer.extend(history, model.sample("About forty"), new, tools))
    assert full[-len(after_cut) :] == after_cut
    assert renderer.decode(full[: -len(after_cut)]).endswith("About forty")

    end = next((index for index, token in enumerate(after_cut[:3]) if token in renderer.stop_ids), None)
    if end is not None:
        sampled = model.sample("About forty")
        sampled.extend(after_cut[: end + 1])
        assert ids_of(renderer.extend(history, sampled, new, tools)) == after_cut[end + 1 :]


def test_tools_splice_exactly_or_are_refused_by_name(model):
    renderer = model.renderer
    if not renderer.supports_tools:
        with pytest.raises(ApiError, match=r"would drop the tools|no known tool_format"):
            renderer.render([user("Hi")], TOOLS)
        return
    calls = [call(1), call(2)] if renderer.fingerprint["parallel_calls"] == "true" else [call(1)]
    history = [*opening(model), assistant("", *calls)]
    new = [result(1, 'a.txt\n"b".txt\n'), result(2, "")][: len(calls)]
    full = model.reference(history + new, TOOLS)
    if renderer.fingerprint["arguments"] != "null":  # Granite's template leaves calls out, and we put them back.
        assert ids_of(renderer.render(history + new, TOOLS)) == full

    end, *rest = ids_of(renderer.extend(history, model.sample("cut short"), new, TOOLS))
    assert end in renderer.stop_ids
    assert full[-len(rest) - 1 :] == [end, *rest]
    sampled = model.sample("finished")
    sampled.append(end)
    extension = renderer.extend(history, sampled, new, TOOLS)
    assert ids_of(extension) == rest
    assert len(extension.pieces) == len(new)


def test_every_message_of_an_unruly_history_reaches_the_model_in_order(model):
    messages = [
        system("first rule"),
        system("second rule"),
        user("one question"),
        user("another \ud83d question"),
        assistant("", call(1, '{"command": "cut sho'), call(2, "[1, 2]")),
        result(1, "not JSON"),
        result(2, ""),
        system("a reminder"),
        assistant(),
        user("go on"),
        assistant("thinking aloud"),
        assistant("", call(3, "")),
        result(3, "done"),
        user("thanks"),
    ]
    odd = {"properties": {"a": True, "b": {"type": ["string", "null"], "items": 3}, "c": None}, "required": "a"}
    tools = Tools((Tool("bash", "\udc01", odd), Tool("bare"))) if model.renderer.supports_tools else NO_TOOLS
    rendering = model.renderer.render(messages, tools)

    for message, body in zip(messages, model.bodies(rendering), strict=True):
        assert message.text.replace("\ud83d", "\ufffd") in body
    assert "cut sho" in model.renderer.decode(ids_of(rendering))


def test_control_token_text_stays_text_everywhere(model):
    added = {token.content: number for number, token in model.tokenizer.get_added_tokens_decoder().items()}

    def controls(text):
        tool = Tool("bash", text, {"type": "object", "properties": {text: {"type": "string", "enum": [text]}}})
        arguments = json.dumps({text: [text], "plain": text})
        messages = [
            system(text),
            user(text),
            assistant(text, call(1, arguments), reasoning=text),
            result(1, text),
            assistant(text),
            user(text),
        ]
        rendering = model.renderer.render(messages, Tools((tool,)) if model.renderer.supports_tools else NO_TOOLS)
        assert text in model.bodies(rendering)[-1]
        return [token for token in ids_of(rendering) if token in added.values()]

    assert controls("".join(added) + "{{ 6 * 7 }}{% if %}") == controls("harmless")


@pytest.mark.parametrize(("name", "expected"), FORMATS.items())
def test_the_tool_format_is_found_by_probing(templated, name, expected):
    assert templated(name).renderer.fingerprint["tool_format"] == expected


def test_an_image_is_one_placeholder_in_its_own_piece(smolvlm):
    model = Model(smolvlm)
    picture = Image("data:image/png;base64,AAAA")
    messages = [Message("user", (picture, Text("Is this <image>?"))), assistant("No."), Message("user", (picture,))]
    rendering = model.renderer.render(messages, NO_TOOLS)

    placeholder = model.tokenizer.token_to_id("<image>")
    assert [piece.ids.count(placeholder) for piece in rendering.pieces] == [1, 0, 1]
    assert model.renderer.decode(ids_of(rendering)).startswith("<|im_start|>User:<image>Is this <image>?<end_of")
    assert (model.renderer.supports_images, model.renderer.context_window) == (True, 8192)
