"""What the model plainly meant reaches the harness, and what is broken reaches it as a call that fails."""

import json

import pytest

from rollout_farm.tokens.formats import installed_formats, load_format
from tests.tokens import mutations
from tests.tokens.census import THINKING, calls_of
from tests.tokens.real_templates import NO_TOOLS
from tests.tokens.test_replies import parse

LS = ("bash", {"command": "ls"})
JSON = '{"name": "bash", "arguments": {"command": "ls"}}'
FUNCTION = "<function=bash>\n<parameter=command>\nls\n</parameter>\n</function>"
XML = f"<tool_call>\n{FUNCTION}\n</tool_call>"
TO_BASH = '<|channel|>commentary to=functions.bash <|constrain|>json<|message|>{"command": "ls"}'
GEMMA = '<|tool_call>call:bash{command:<|"|>ls<|"|>}<tool_call|>'
NEXT = "<|end|><|start|>assistant"
MAY_FAIL = {"a marker is missing", "a marker is doubled", "a sign is missing", "cut short", "a marker in a string"}


def command(text):
    return "bash", {"command": text}


@pytest.mark.parametrize(
    ("name", "text", "prose", "calls"),
    [
        ("qwen3_coder", f"Let me look.\n{FUNCTION}\n</tool_call>", "Let me look.", [LS]),
        ("qwen3_coder", f"{FUNCTION}\n{FUNCTION}", "", [LS, LS]),
        ("qwen3_coder", f"<tool_call>\n{FUNCTION}\n{FUNCTION}\n</tool_call>", "", [LS, LS]),
        ("qwen3_coder", XML.replace("</parameter>\n", ""), "", [LS]),
        ("qwen3_coder", XML.partition("</function>")[0], "", [LS]),
        ("qwen3_coder", XML.replace("<parameter=command>", "<parameter=command>" * 2), "", [LS]),
        ("qwen3_coder", XML.replace("<function=bash>", "<function=bash>" * 2), "", [LS]),
        ("qwen3", f"<tool_call>{JSON.replace(',', '')}</tool_call>", "", [LS]),
        ("gemma4_v10", '<|tool_call>call:bash{command:<|"|>ls<|"|><|"|><tool_call|>', "", [LS]),
        ("qwen3_coder", XML.replace("</function>\n", ""), "", [LS]),
        ("qwen3_coder", f"<tool_call>\n{JSON}\n</tool_call>", "", [LS]),
        ("qwen3_coder", XML.replace("ls", "echo </tool_call>"), "", [command("echo </tool_call>")]),
        ("qwen3_coder", XML.replace("ls", f"cat <<E\n{XML}\nE") + XML, "", [command(f"cat <<E\n{XML}\nE"), LS]),
        (
            "qwen3_coder",
            XML.replace("</parameter>", "<parameter=timeout>\n5\n</parameter>"),
            "",
            [("bash", {"command": "ls", "timeout": 5})],
        ),
        ("qwen3_coder", "Write `<function=name>` in `<tool_call>`.", "Write `<function=name>` in `<tool_call>`.", []),
        ("qwen3", f"<tool_call>\n{JSON.replace('ls', '</tool_call>')}\n</tool_call>", "", [command("</tool_call>")]),
        ("qwen3", f"<tool_call>\n{JSON.replace('ls', '</think>')}\n</tool_call>", "", [command("</think>")]),
        ("qwen3", f"Looking.\n{JSON}\n</tool_call>", "Looking.", [LS]),
        ("qwen3", f"<tool_call>\n{JSON}\n<tool_call>\n{JSON}", "", [LS, LS]),
        ("qwen3", f"<tool_call>\n[{JSON}, {JSON}]\n</tool_call>", "", [LS, LS]),
        ("qwen3", f"```json\n{JSON}\n```", "", [LS]),
        ("qwen3", f"It would be {JSON}", f"It would be {JSON}", []),
        ("qwen3", f"<tool_call>{json.loads(JSON)}</tool_call>", "", [LS]),
        ("qwen3", '<tool_call>{"name": "bash", "command": "ls"}</tool_call>', "", [LS]),
        ("qwen3", f'<tool_call>{{"type": "function", "function": {JSON}}}</tool_call>', "", [LS]),
        ("qwen3", f"<tool_call>[{JSON[:-1]}]</tool_call>", "", [LS]),
        (
            "gemma4_v10",
            '<|tool_call>call:bash{command:<|"|>ls<|"|>env:[{a:1]}<tool_call|>',
            "",
            [("bash", {"command": "ls", "env": [{"a": 1}]})],
        ),
        ("gemma4_v10", 'Looking.\ncall:bash{command:<|"|>ls<|"|>}', "Looking.", [LS]),
        ("gemma4_v10", "Write `x call:bash{}`.", "Write `x call:bash{}`.", []),
        ("glm4moe", "bash\n<arg_key>command</arg_key>\n<arg_value>ls</arg_value>", "", [LS]),
        ("moonshotai-Kimi-K2", 'functions.bash:0<|tool_call_argument_begin|>{"command": "ls"}', "", [LS]),
        ("llama3_1", f"Looking. {JSON}", "Looking.", [LS]),
        ("llama3_1", '<function=bash>{"command": "ls"}</function>', "", [LS]),
        ("gptoss", f"<|channel|>commentary<|message|>Looking.{NEXT}{TO_BASH}", "Looking.", [LS]),
        ("gptoss", TO_BASH.replace("ls", f"a<|channel|>final{NEXT}b"), "", [command(f"a<|channel|>final{NEXT}b")]),
        ("gptoss", TO_BASH.replace("commentary", "analysis"), "", [LS]),
        ("gptoss", TO_BASH.replace(" <|constrain|>json", "<|channel|>commentary"), "", [LS]),
        ("lfm2_2_5", "<|tool_call_start|>[bash('ls')]<|tool_call_end|>Looking.", "Looking.", [LS]),
        ("lfm2_2_5", "<|tool_call_start|>[bash(command='p('a')\nb')]<|tool_call_end|>", "", [command("p('a')\nb")]),
        ("mistral_medium_3_5", '[TOOL_CALLS]bash{"command": "ls"}', "", [LS]),
    ],
)
def test_what_was_plainly_meant(templated, name, text, prose, calls):
    reply = parse(templated(name), text)
    assert (reply.text, calls_of(reply)) == (prose, calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<tool_call>\n</tool_call>"),
        ("qwen3", "bash ls\n</tool_call>"),
        ("qwen3", '<tool_call>{"name": "bash", "arguments": {"command": "echo "}}"}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "bash", "arguments": {"command": "ls"}, "timeout": 5}</tool_call>'),
        ("qwen3", r'<tool_call>{"name": "bash", "arguments": {"command": "dir C:\dir\new"}}</tool_call>'),
        ("qwen3", '{"name": "bash", "arguments": {"command": ls}}'),
        ("qwen3_coder", XML.replace("</parameter>", "</parameter")),
        ("qwen3_coder", XML.replace("</parameter>", "</parameter>\nparameter=timeout>\n5\n</parameter>")),
        ("qwen3_coder", XML.replace("</parameter>", "</parameter>\n<parameter=command>\nrm\n</parameter>")),
        ("llama3_1", "<|python_tag|>print(6 * 7)"),
        ("gptoss", TO_BASH.replace(" to=functions.bash", "")),
        ("olmo3_instruct", '<function_calls>bash(command="ls" timeout="5")</function_calls>'),
        ("olmo3_instruct", "<function_calls>bash(command=ls)</function_calls>"),
        ("gemma4_v10", '<|tool_call>call:bash{command:<|"|>ls}<tool_call|>'),
        ("gemma4_v10", 'I might say call:bash{command:<|"|>ls<|"|>}'),
        ("olmo3_instruct", """<function_calls>bash(command='<function_calls>bash(command="ls")</function_calls>"""),
        ("gemma4_v10", GEMMA.replace("ls", "a" + GEMMA.partition("ls")[2] + " b")),
        ("gemma4_v10", GEMMA.replace("ls", GEMMA)),
        ("gemma4_v10", GEMMA.partition("ls")[0] + GEMMA),
        ("qwen3", f"<tool_call>{JSON.replace('ls', f'<tool_call>{JSON}</tool_call>')}</tool_call>"),
        ("qwen3_coder", XML.partition("ls")[0] + XML),
        ("qwen3_coder", XML.replace("ls", "a = '</parameter></function>'; b = '<function=bash><parameter=command>'")),
        ("qwen3_coder", XML.partition("ls")[0] + "END = '</parameter></function>'\npri"),
    ],
)
def test_what_is_broken_is_a_call_that_no_tool_runs(templated, name, text):
    [made] = parse(templated(name), text).tool_calls
    if made.name != "unknown":
        with pytest.raises(json.JSONDecodeError):
            json.loads(made.arguments)


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "prose", "calls"),
    [
        ("qwen3_5_think", f"Hmm.\n{XML}", "Hmm.", "", [LS]),
        ("qwen3_5_think", XML, "", "", [LS]),
        ("qwen3_5_think", f"Hmm.\n{XML}\n</think>\n", "Hmm.", "", [LS]),
        ("qwen3_5_think", f"Not {XML} but\n{XML}\n{XML}", f"Not {XML} but", "", [LS, LS]),
        ("qwen3_5_think", f"Not {XML}\n</think>\n\n42", f"Not {XML}", "42", []),
        ("qwen3_5_think", "<think>\nHmm.</think>42", "Hmm.", "42", []),
        ("qwen3", "Seven times 6\n</think>\n\n42", "Seven times 6", "42", []),
        ("qwen3", "<think>6</think>\n<think>7</think>42", "6\n7", "42", []),
        ("qwen3", "<think>6</think>End it with </think>.", "6", "End it with </think>.", []),
        ("qwen3", "Use <think> and </think>.", "", "Use <think> and </think>.", []),
        ("gemma4_v10", "<|channel>thought\nSeven times 6<channel|>42", "Seven times 6", "42", []),
        ("gemma4_v10", '<|channel>thought\nHmm.<|tool_call>call:bash{command:<|"|>ls<|"|>}', "Hmm.", "", [LS]),
        (
            "gptoss",
            f"<|channel|>analysis<|message|>7 times 6{NEXT}<|channel|>final<|message|>42",
            "7 times 6",
            "42",
            [],
        ),
        ("gptoss", "<|channel|>analysis<|message|>7 times 6<|channel|>final<|message|>42", "7 times 6", "42", []),
        ("gptoss", f"<|channel|>commentary<|message|>6{NEXT}<|channel|>final<|message|>42", "6", "42", []),
        ("gptoss", f"<|channel|>analysis<|message|>Hmm.{NEXT}{TO_BASH}", "Hmm.", "", [LS]),
        ("gptoss", "42", "", "42", []),
    ],
)
def test_reasoning_is_neither_glued_to_the_answer_nor_hides_a_call(templated, name, text, reasoning, prose, calls):
    reply = parse(templated(name, template_args=THINKING), text)
    assert (reply.reasoning, reply.text, calls_of(reply)) == (reasoning, prose, calls)


@pytest.mark.parametrize(
    ("name", "value_end", "call_end"),
    [
        ("qwen3-coder", "</parameter>", "</function>"),
        ("qwen3-coder", "</parameter>", "</function></tool_call>"),
        ("minimax-m2", "</parameter>", "</invoke>"),
        ("glm", "</arg_value>", "</tool_call>"),
        ("deepseek-v32", "</\uff5cDSML\uff5cparameter>", "</\uff5cDSML\uff5cinvoke>"),
    ],
)
@pytest.mark.parametrize("form", ["END = '{0}{1}'\nprint(END)", "end with {0} then {1} ok", "a {0}{1} b {0}{1} c"])
def test_an_argument_may_hold_the_end_of_a_call(name, value_end, call_end, form):
    tool_format = load_format(name)
    meant = [("run", {"text": form.format(value_end, call_end), "count": 1}), ("run", {"text": "ls"})]
    prose, calls = tool_format.read(mutations.write(tool_format, meant), mutations.TOOLS)
    assert (prose, [(tool, json.loads(arguments)) for tool, arguments in calls]) == ("", meant)


def test_a_stop_string_cuts_the_answer_and_not_the_reasoning(templated):
    reply = parse(templated("qwen3"), "<think>a END b</think>c END d", NO_TOOLS, stop=["END"])
    assert (reply.reasoning, reply.text) == ("a END b", "c ")


def test_every_format_has_mutated_replies():
    assert {each.name for each in installed_formats()} == set(mutations.TEMPLATE_OF)


@pytest.mark.heavy
@pytest.mark.parametrize("name", mutations.TEMPLATE_OF)
def test_no_mutated_reply_loses_a_call_or_runs_another(templated, name):
    model = templated(mutations.TEMPLATE_OF[name], template_args=THINKING)
    assert model.renderer.fingerprint["tool_format"] == name
    verdicts = [(mutations.verdict(case, mutations.read(model, case)), case) for case in mutations.cases(name, 50)]
    assert [
        pair for pair in verdicts if pair[0] != "right" and (pair[0] != "error" or pair[1].kind not in MAY_FAIL)
    ] == []
