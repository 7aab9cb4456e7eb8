from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_farm.errors import ApiError
from rollout_farm.testing.model_folder import TEMPLATE, write_model_folder
from rollout_farm.tokens.template import Template
from rollout_farm.tokens.vocabulary import Vocabulary
from rollout_farm.trace.messages import Hosted, Image, Message
from tests.tokens.real_templates import NO_TOOLS, TOOLS, Model, assistant, call, ids_of, result, system, user

LS = '<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>'


def after(model, sampled, new, reply=None):
    history = [user("Hi"), reply or assistant("Hello")]
    return model.renderer.decode(ids_of(model.renderer.extend(history, model.sample(sampled), new, TOOLS)))


def test_a_reply_sampled_in_unusual_pieces_is_never_tokenised_again(templated):
    model = templated("qwen3")
    renderer, history = model.renderer, [user("Greet me.")]
    first = renderer.render(history, NO_TOOLS)
    sampled = model.sample("hel") + model.sample("l") + model.sample("o<|im_end|>")
    assert sampled != model.sample("hello<|im_end|>")

    history.append(renderer.parse(first.opener, sampled, NO_TOOLS))
    rest = ids_of(renderer.extend(history, sampled, [user("Again.")], NO_TOOLS))
    full = ids_of(renderer.render([*history, user("Again.")], NO_TOOLS))
    assert ids_of(first) + list(model.sample("hello<|im_end|>")) + rest == full
    assert renderer.decode(ids_of(first) + list(sampled) + rest) == renderer.decode(full)


def test_a_chat_of_many_tool_turns_splices_to_a_full_render(templated):
    model = templated("qwen2_5")
    renderer, history = model.renderer, [system("Work."), user("Look around.")]
    rendering = renderer.render(history, TOOLS)
    prompt = ids_of(rendering)
    for reply in (f"Looking.\n{LS}\n{LS}<|im_end|>", f"{LS}<|im_end|>", "It was cut sho", "Done.<|im_end|>"):
        sampled = model.sample(reply)
        history.append(renderer.parse(rendering.opener, sampled, TOOLS))
        new = [Message.of("tool", "a.txt\n", tool_call_id=made.id) for made in history[-1].tool_calls] or [user("On.")]
        rendering = renderer.extend(history, sampled, new, TOOLS)
        history += new
        prompt += [*sampled, *ids_of(rendering)]
        assert prompt == ids_of(renderer.render(history, TOOLS))


def test_with_nothing_new_the_opener_closes_the_reply(templated):
    assert after(templated("qwen3"), "Hello<|im_end|>", []) == "\n<|im_start|>assistant\n"
    assert after(templated("qwen3"), "Hel", []) == "<|im_end|>\n<|im_start|>assistant\n"


def test_another_end_token_closes_the_turn_as_well(templated):
    text = after(templated("llama3_1"), "{}<|eom_id|>", [result(1, "ok")], assistant("", call(1)))
    assert text.startswith("<|start_header_id|>ipython")


@pytest.mark.parametrize(
    ("end", "new", "expected"),
    [
        ("<|observation|>", result(1, "ok"), "\n<tool_response>\nok\n</tool_response><|assistant|>"),
        ("<|user|>", result(1, "ok"), "<|observation|>\n<tool_response>\nok\n</tool_response><|assistant|>"),
        ("<|observation|>", user("Stop."), "<|user|>\nStop.<|assistant|>"),
        ("<|user|>", system("Note."), "<|system|>\nNote.<|assistant|>"),
        ("", user("Stop."), "<|user|>\nStop.<|assistant|>"),
    ],
)
def test_a_role_token_as_end_token_is_followed_by_the_right_role(templated, end, new, expected):
    assert after(templated("glm4moe"), f"text{end}", [new], assistant("", call(1))) == expected


@pytest.mark.parametrize(("name", "role"), [("qwen3", "system"), ("qwen3_5_think", "user")])
def test_a_system_message_after_tool_results_stays_in_place(templated, name, role):
    text = after(templated(name), "<|im_end|>", [result(1, "ok"), system("Note.")], assistant("", call(1)))
    assert f"ok\n</tool_response><|im_end|>\n<|im_start|>{role}\nNote.<|im_end|>\n<|im_start|>assistant" in text


@pytest.mark.parametrize(
    ("name", "bodies"),
    [
        ("glm4moe", ["\tHi\n", 'say "a"\nb']),
        ("llama3_1", ["Hi", 'say \\"a\\"\\nb']),
    ],
)
def test_a_body_is_the_text_as_the_template_trimmed_or_quoted_it(templated, name, bodies):
    model = templated(name)
    rendering = model.renderer.render([user("\tHi\n"), assistant("", call(1)), result(1, 'say "a"\nb')], NO_TOOLS)
    assert model.bodies(rendering)[::2] == bodies


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "nemotron_3_ultra"])
def test_reasoning_is_kept_or_stripped_as_chosen_and_recorded(templated, name):
    keep, strip = templated(name).renderer, templated(name, reasoning="strip").renderer
    working = [user("Go."), assistant("", call(1), reasoning="a thought")]
    answered = [*working, result(1, "ok"), assistant("Done.")]

    assert not keep.restarts(answered, [user("More.")])
    for history, new in [(working, [result(1, "ok")]), (answered, [user("More.")]), (answered, [system("Note.")])]:
        dropped = "a thought" not in strip.decode(ids_of(strip.render(history + new, TOOLS)))
        assert strip.restarts(history, new) == dropped == (new[0].role == "user")
    assert not strip.restarts([*answered, user("More."), assistant("No thought.")], [user("More.")])
    assert [renderer.fingerprint["reasoning"] for renderer in (keep, strip)] == ["keep", "strip"]
    assert keep.fingerprint["drops_reasoning"] == "at_user"


def test_stripping_never_restarts_where_the_template_keeps_reasoning(model_folder):
    renderer = Model(model_folder, reasoning="strip").renderer
    assert not renderer.restarts([user("Go."), assistant("Done.", reasoning="a thought")], [user("More.")])


def test_extending_renders_neither_the_history_nor_the_tools(templated, monkeypatch):
    model, sizes, render = templated("qwen3"), [], Template.render
    history = [system("rule " * 999), *[user("question " * 99), assistant("answer " * 99)] * 50]
    model.renderer.extend(history, array("i"), [user("More.")], TOOLS)

    def measured(*args, **kwargs):
        sizes.append(len(text := render(*args, **kwargs)))
        return text

    monkeypatch.setattr(Template, "render", measured)
    model.renderer.extend(history, array("i"), [user("More.")], TOOLS)
    assert 0 < sum(sizes) < 200


def test_a_shared_system_prompt_is_tokenised_once(model_folder, monkeypatch):
    lengths, stretch = [], Vocabulary._stretch
    monkeypatch.setattr(Vocabulary, "_stretch", lambda *args: lengths.append(len(args[1])) or stretch(*args))
    renderer = Model(model_folder).renderer
    first = renderer.render([system("rule " * 999), user("One")], NO_TOOLS)
    expected = first.pieces[0].ids[:]
    first.pieces[0].ids.reverse()

    assert renderer.render([system("rule " * 999), user("Two")], NO_TOOLS).pieces[0].ids == expected
    assert sum(length > 999 for length in lengths) == 1


def test_a_system_prompt_that_changes_the_opener_does_so_on_later_turns(tmp_path):
    template = (
        TEMPLATE + "{% if add_generation_prompt and '/no_think' in messages[0].content %}<think></think>{% endif %}"
    )
    renderer = Model(write_model_folder(tmp_path, template=template)).renderer
    rendering = renderer.extend(
        [system("/no_think"), user("Hi"), assistant("Hello")], array("i"), [user("So")], NO_TOOLS
    )
    assert renderer.decode(rendering.opener).endswith("<think></think>")


def test_a_long_result_is_tokenised_like_a_short_one(templated):
    model, text = templated("qwen3"), "a line of output\n" * 2000 + "end"
    rendering = model.renderer.extend([user("Hi"), assistant("", call(1))], array("i"), [result(1, text)], TOOLS)
    assert model.bodies(rendering) == [text]
    assert ids_of(rendering) == list(model.sample(model.renderer.decode(ids_of(rendering))))


def test_threads_share_a_renderer(templated):
    renderer = templated("qwen3").renderer
    chats = [[system("rule " * 99), user(f"Question {number} " * number)] for number in range(1, 60)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda chat: ids_of(renderer.render(chat, TOOLS)), chats))
    assert together == [ids_of(renderer.render(chat, TOOLS)) for chat in chats]


@pytest.mark.parametrize(
    ("name", "messages", "tools", "cause"),
    [
        ("smollm2", [user("Hi")], TOOLS, "would drop the tools"),
        ("openbmb-MiniCPM5-1B", [user("Hi")], TOOLS, "no known tool_format"),
        ("qwen3", [Message("user", (Image("data:,"),))], NO_TOOLS, "no place for images"),
        ("qwen3", [Message("user", (Hosted("messages", "web_search", "{}"),))], NO_TOOLS, "web_search"),
        ("qwen3", [], NO_TOOLS, "no messages"),
    ],
)
def test_what_would_be_lost_is_refused_by_name(templated, name, messages, tools, cause):
    with pytest.raises(ApiError, match=cause) as caught:
        templated(name).renderer.render(messages, tools)
    assert caught.value.kind == "invalid"
