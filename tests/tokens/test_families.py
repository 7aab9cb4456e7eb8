"""Tools and reasoning in each family, from its real template. ALL_TEMPLATES=1 takes every template that trl ships."""

import json
import os

import pytest

from rollout_farm.errors import ConfigError
from rollout_farm.testing.model_folder import TEMPLATE, write_model_folder
from rollout_farm.tokens.formats.json_calls import Hermes
from rollout_farm.trace.messages import Message, Tool, Tools
from tests.tokens import census
from tests.tokens.real_templates import NO_TOOLS, TOOLS, Model, assistant, call, file_of, ids_of, result, system, user

pytestmark = pytest.mark.heavy

FORMATS = {
    "deepseek-ai-DeepSeek-V3.2": "deepseek-v32",
    "deepseek-ai-DeepSeek-V4": "deepseek-v4",
    "deepseekv3": "deepseek-v3",
    "deepseekv3_v3": "deepseek-v3",
    "deepseekv3_v5": "deepseek-v31",
    "deepseekv4_1_flash": "deepseek-v41",
    "gemma4": "gemma4",
    "gemma4_v10": "gemma4",
    "gptoss": "harmony",
    "inkling": "inkling",
    "lfm2": "lfm2",
    "lfm2_2_5_v3": "lfm2",
    "lfm2_2_5_vl_v2": "lfm2",
    "MiniMax-M1": "minimax-m1",
    "MiniMax-M2": "minimax-m2",
    "MiniMax-M3": "minimax-m3",
    "mistral_medium_3_5": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "moonshotai-Kimi-K2": "kimi-k2",
    "muse_spark": "muse",
    "olmo3_instruct": "olmo3",
    "qwen3_5_think": "qwen3-coder",
}
# After a result, DiffusionGemma's template opens a new turn in a history but not in a prompt, so it cannot play itself.
EVERY = {*census.NAMES} - {"diffusion_gemma"} if os.environ.get("ALL_TEMPLATES") else []


@pytest.fixture
def thinking(templated):
    return lambda name: templated(name, template_args=census.THINKING)


def may_reason(name):
    """A template that is not installed cannot say, and its test then says what is missing."""
    return not file_of(name).exists() or census.has_reasoning(name)


def text_of(model, rendering):
    return model.renderer.decode(ids_of(rendering))


@pytest.mark.parametrize("name", sorted({*FORMATS, *filter(census.shows_tools, EVERY)}))
def test_calls_are_read_back_and_their_results_spliced_exactly(thinking, name):
    found = thinking(name).renderer.fingerprint["tool_format"]
    assert found == FORMATS.get(name, found)
    census.check_tools(thinking(name))


@pytest.mark.parametrize("name", sorted(filter(may_reason, {*FORMATS, *EVERY})))
def test_reasoning_is_apart_from_the_answer(thinking, name):
    census.check_reasoning(thinking(name))


def test_deepseek_is_told_of_the_tools_that_its_template_would_drop(thinking):
    model = thinking("deepseekv3_v5")
    marker = model.renderer._layout.traits.tool_format.opening
    tools = Tools((*TOOLS.items, Tool("sly", marker)))
    rendering = model.renderer.render([system("Be brief."), user("Hi")], tools)
    assert "Be brief.\n\n## Tools\nYou have access to the following tools:\n\n### bash\n" in text_of(model, rendering)
    assert ids_of(rendering).count(model.tokenizer.token_to_id(marker)) == 1
    assert model.bodies(rendering) == ["Be brief.", "Hi"]
    assert "Tools" not in text_of(model, model.renderer.render([user("Hi")], NO_TOOLS))


@pytest.mark.parametrize(
    ("name", "written", "answered"),
    [
        (
            "moonshotai-Kimi-K2",
            "<|tool_call_begin|>functions.bash:7<|tool_call_argument_begin|>{}<|tool_call_end|><|im_end|>",
            "## Return of functions.bash:7",
        ),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            "[TOOL_CALLS]bash[CALL_ID]aB3dE6gH9[ARGS]{}</s>",
            "[TOOL_RESULTS]aB3dE6gH9[TOOL_CONTENT]",
        ),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            '[TOOL_CALLS][{"name": "bash", "arguments": {}, "id": "aB3dE6gH9"}]</s>',
            '"call_id": "aB3dE6gH9"',
        ),
    ],
)
def test_a_result_bears_the_id_that_the_model_gave_its_call(thinking, name, written, answered):
    model = thinking(name)
    reply = model.renderer.parse(model.sample(""), sampled := model.sample(written), TOOLS)
    new = [Message.of("tool", "done", tool_call_id=reply.tool_calls[0].id)]
    assert answered in text_of(model, model.renderer.extend([user("Hi"), reply], sampled, new, TOOLS))
    assert answered in text_of(model, model.renderer.render([system("Be brief."), user("Hi"), reply, *new], TOOLS))


def test_kimi_counts_the_calls_of_a_history_that_it_did_not_write(thinking):
    model = thinking("moonshotai-Kimi-K2")
    history = [user("Hi"), assistant("", call(5)), result(5, "a"), assistant("", call(9)), result(9, "b")]
    assert "## Return of functions.bash:1" in text_of(model, model.renderer.render(history, TOOLS))


def test_gemma_reads_what_it_said_before_the_result_and_may_go_on(thinking):
    model = thinking("gemma4_v10")
    text = text_of(model, model.renderer.render([user("Hi"), assistant("Looking.", call(1)), result(1, "a")], TOOLS))
    assert "<|turn>model\nLooking.<|tool_call>call:bash" in text
    assert text.endswith("<tool_response|><|channel>thought\n")


@pytest.mark.parametrize(("end", "added"), [("<|tool_response>", ""), ("<turn|>", "<|tool_response>")])
def test_gemmas_result_is_opened_once_however_the_call_ended(thinking, end, added):
    model = thinking("gemma4_v10")
    sampled = model.sample("<|tool_call>call:bash{}<tool_call|>" + end)
    rendering = model.renderer.extend([user("Hi"), assistant("", call(1))], sampled, [result(1, "a")], TOOLS)
    assert text_of(model, rendering).startswith(added + "response:bash{")


@pytest.mark.parametrize(("name", "token"), [("gemma4_v10", "<|tool_response>"), ("gptoss", "<|call|>")])
def test_sampling_stops_where_the_tools_result_belongs(thinking, name, token):
    assert thinking(name).tokenizer.token_to_id(token) in thinking(name).renderer.stop_ids


def with_template(folder, template, *markup, **options):
    return Model(write_model_folder(folder, template=template, markup_tokens=markup), **options)


def read(model, text):
    reply = model.renderer.parse(model.renderer.render([user("Hi")], NO_TOOLS).opener, model.sample(text), NO_TOOLS)
    return reply.reasoning, reply.text


def test_tags_of_reasoning_are_learned_from_a_template_or_a_vocabulary(tmp_path):
    printed = with_template(tmp_path / "a", TEMPLATE.replace("think>", "ponder>"))
    assert json.loads(printed.renderer.fingerprint["thinking_tags"]) == ["<ponder>", "</ponder>"]
    assert read(printed, "<ponder>6 times 7</ponder>42") == ("6 times 7", "42")

    plain = TEMPLATE.replace("message.reasoning_content %}", "false %}").replace("think>", "")
    listed = with_template(tmp_path / "b", plain, "<|START_THINKING|>", "<|END_THINKING|>")
    assert read(listed, "<|START_THINKING|>6 times 7<|END_THINKING|>42") == ("6 times 7", "42")


def test_reasoning_that_cannot_be_told_from_the_answer_is_refused_until_a_format_says_how(tmp_path):
    unmarked = TEMPLATE.replace("</think>", "").replace("<think>", "")
    opened = unmarked.replace("reasoning_content", "x").replace("assistant\\n' }}", "assistant\\nThought: ' }}")
    for template in (unmarked, opened):
        with pytest.raises(ConfigError, match=r"cannot tell the model's reasoning from its answer.*thinking_tags"):
            with_template(tmp_path, template)

    class Mine(Hermes):
        thinking_tags = ("Thought:", "Answer:")

    assert read(with_template(tmp_path, opened, tool_format=Mine("mine")), "6 times 7\nAnswer:42") == (
        "6 times 7",
        "42",
    )
