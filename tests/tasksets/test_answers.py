"""`number` and `math`, on replies as models write them."""

from types import SimpleNamespace

import pytest

from rollout_farm.scoring.scorer import Scorer
from rollout_farm.tasksets import answers
from rollout_farm.tasksets.final_answer import final_number
from rollout_farm.tasksets.numbers import parse_number
from rollout_farm.tasksets.source import iter_tasks, load_taskset
from rollout_farm.tasksets.task import Task
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Trace

QUESTION = "What do 16 glasses cost?"
WORK = "She keeps 16 - 3 - 4 = 9 eggs.\nThey sell for 9 * 2 = $18.\n"


def replying(text):
    return Trace.of(Message.of("user", "?"), Message.of("assistant", text))


def pays(reward, answer, reply):
    return reward(Task(id="t", prompt=QUESTION, answer=answer), replying(reply))


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("36", r"\boxed{36 \text{ cm}^2}"),
        ("36", r"\boxed{36\,\mathrm{m}^{2}}"),
        ("10000", r"\boxed{10\,000}"),
        ("10000", r"$\boxed{\$10{,}000.00}$"),
        ("10000", "It is 10 000 km."),
        ("5/2", r"\boxed{2\frac{1}{2}}"),
        ("5/2", r"\boxed{\dfrac52}"),
        ("5/2", "She needs 2 1/2 cups."),
        ("5/2", "She needs 2\N{VULGAR FRACTION ONE HALF} cups."),
        ("-5/2", r"\boxed{-2\frac{1}{2}}"),
        ("-0.5", r"\boxed{\frac{1}{-2}}"),
        ("-5", r"\boxed{x = -\$5}"),
        ("90", r"\boxed{90^\circ}"),
        ("25", r"\boxed{\textbf{25}\%}"),
        ("1200", r"\boxed{1.2 \times 10^{3}}"),
        ("1800000", "The answer is $1.8 million."),
        ("18", "**Final answer: 18** (9 eggs at $2 each)"),
        ("18", "She makes $18 (9 eggs at $2 each)."),
        ("18", "She makes **$18** from 9 eggs."),
        ("18", "The answer is 18, not 17."),
        ("18", "The answer is 18 dollars, since she sells 9 eggs at $2.\n\nCheck: 18 / 2 = 9."),
        ("18", "### Final Answer\n\n18\n\nAsk me if step 2 is unclear."),
        ("18", "Answer: 9 * 2 = 18"),
        ("18", "Answer: She has 16 eggs.\n" + WORK),
        ("18", WORK + "<answer>18</answer>"),
        ("18", '{"answer": 18, "confidence": 0.9}'),
        ("18", "She keeps 16 - 7 = 9\n18"),
        ("18", "After day 3, 18 eggs are left."),
        ("18", "It's 18!"),
        ("18", "The answer is 18 - a good sum."),
        ("18", "If the answer is 20, she needs 10 eggs. She has 9, so 9 * 2 = 18."),
        ("18", "\\[\n9 \\times 2 = 18\n\\]"),
        ("18", r"I will put it in \boxed{}. So \boxed{18}, and again \boxed{18.0}."),
        ("18", r"She keeps \boxed{9} eggs. Then 9 \times 2 = \boxed{18}."),
        ("18", r"\boxed{17}. Wait, that is wrong: \boxed{18}"),
        ("18", r"<think>\boxed{17}</think>18"),
        ("18", r"$\boxed 18$"),
        ("18", "#### 1. Add\n#### 2\N{EN DASH}3 more\nSo 18"),
        ("18", "Answer: 18\nAlternatively, 16 - 7 = 9. Then 9 * 2 = 18."),
        ("18", "The answer is not 17. It is 18."),
        ("18", "It adds up to 18."),
        ("64", "He pays $64 for the 16 glasses."),
    ],
)
def test_number_reads_the_answer_as_it_was_meant(answer, reply):
    assert final_number(reply, QUESTION) == parse_number(answer)
    assert pays(answers.number, answer, reply)


@pytest.mark.parametrize(
    "expression",
    [
        *(r"2\sqrt{5}", r"4\pi", r"\sqrt[3]{8}", r"\frac{\pi}{2}", r"\frac{2}{x}", r"\frac{1+\sqrt5}{2}", "2^{10}"),
        *("2x", "x + 2", "2 + x", "10-7", r"\pm 2", r"\log 2", r"\log_2 8", r"0.\overline{3}", "x > 2", "3:30"),
        *("(2, 5)", r"2 \times 5", "2\N{GREEK SMALL LETTER PI}", "sqrt(2)", "5\N{SUPERSCRIPT TWO}", "2**5", "2/x"),
    ],
)
@pytest.mark.parametrize("form", [r"\boxed{%s}", "The answer is $%s$.", "So we get %s"])
def test_a_part_of_an_expression_is_no_number(expression, form):
    assert final_number(form % expression) is None


@pytest.mark.parametrize("box", ["5!", "2 n", r"\text{none}", r"x=2, y=5", r"2 \text{ and } 5"])
def test_a_box_that_holds_no_one_number_is_not_passed_over(box):
    assert final_number(rf"Take 5 and 2. \boxed{{{box}}}") is None


HEDGES = [
    r"\boxed{17} or \boxed{18}",
    r"\boxed{17}\boxed{18}",
    r"\boxed{17, 18}",
    r"\boxed{17 \text{ or } 18}",
    r"17 or \boxed{18}",
    r"\boxed{17} (or maybe 18)",
    "\\boxed{17}\n\nAlternatively, if she eats one less, 9 * 2 = \\boxed{18}",
    "\\boxed{17}\n\nIt depends on how one reads the question, of course.\n\n\\boxed{18}",
    "\\boxed{17}\n#### 18",
    "#### 17\n#### 18",
    "#### 17 or 18",
    "Answer: 17\nAnswer: 18",
    "The answer is 17 or 18.",
    "The answer is either $17 or $18.",
    "The answer is 17 dollars, or perhaps 18 dollars.",
    "The answer is 17. Or maybe it is 18.",
    "**Final answer: 17** (or 18)",
    "It could be 17. It could also be 18.",
    "It is between 17 and 18.",
    "It is **17** or **18**.",
    "Answer: 18\nAlternatively, if she eats none, 17.",
    "She makes 18.\nAlternatively, if she eats none, 17.",
    "The answer is at least 18.",
    "The answer is 18 or more.",
    "The answer is not 18.",
    "It cannot be 18.",
    "16, 17, 18",
    "17-18",
    "- 17\n- 18",
    "17\n18",
]


@pytest.mark.heavy
@pytest.mark.parametrize("reward", [answers.number, answers.math])
def test_hedging_earns_nothing(reward):
    replies = [before + hedge for hedge in HEDGES for before in ("", WORK)]
    assert [reply for reply in replies if pays(reward, "17", reply) or pays(reward, "18", reply)] == []


def test_a_question_may_ask_for_a_bound():
    assert final_number("The answer is at least 18.", "What is the minimum score?") == 18


def test_math_pays_no_formula_that_is_denied_or_one_of_several():
    right = ["The answer is $F$.", "It is $F$, or about 4.24.", "When $x=2$, we get $F$.", "It is not $G$. It is $F$."]
    wrong = ["The answer is not $F$.", "It cannot be $F$. I give up.", "Maybe $G$. Or maybe $F$."]
    wrong += ["The answer is $F$. Or it could be $G$.", "The answer is at least $F$.", "It is $G$, not $F$."]
    written = {reply: reply.replace("F", r"3\sqrt2").replace("G", r"2\sqrt3") for reply in right + wrong}
    assert [reply for reply, text in written.items() if pays(answers.math, r"3\sqrt{2}", text)] == right
    assert pays(answers.math, "1, 2", "It is $1$ or $2$.")


def test_a_question_may_ask_for_millions():
    assert final_number("It is 2 million.", "How many million people are there?") == 2


@pytest.mark.parametrize(
    "piece", [r"\boxed{", "answer: 1 ", "1 ", "(a ", "1+", " ", "\n", r"\text{", "**", "or ", "1,"]
)
def test_a_reply_that_repeats_itself_without_end_is_read(piece):
    assert final_number(piece * 20_000 + "\nWait.\n#### 7") == 7


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (r"3\sqrt{2}", [r"\boxed{\sqrt{18}}", r"It is $3\sqrt2$.", r"3\sqrt{2}"], [r"\boxed{3}", "2", "", r"\boxed{"]),
        ("5", [r"\boxed{5}", "The answer is 5.", r"\boxed{\frac{10}{2}}"], [r"\boxed{2\sqrt{5}}", r"2\sqrt{5}"]),
        ("4", [r"\boxed{4}, that is \boxed{2^2}"], [r"\boxed{4\pi}"]),
        ("36", [r"\boxed{36 \text{ cm}^2}"], [r"\boxed{2}"]),
        ("10000", [r"\boxed{10\,000}", r"\boxed{10{,}000}"], [r"\boxed{10}"]),
        ("18", ["**Final answer: 18** (9 eggs at $2 each)", "She makes **$18** from 9 eggs."], ["Answer: 9 (not 18)"]),
        (r"$\frac{5}{2}$", [r"\boxed{2\frac{1}{2}}", r"\boxed{2.5}"], [r"\boxed{1}"]),
        (r"Expand it: $\boxed{x^2+2x+1}$.", [r"\boxed{(x+1)^2}"], [r"\boxed{(x-1)^2}"]),
        ("1, 2", [r"\boxed{2, 1}", r"\boxed{1} and \boxed{2}"], [r"\boxed{1}", r"\boxed{1}, \boxed{2}, \boxed{3}"]),
        (r"(0, \infty)", [r"\boxed{\left(0,\infty\right)}"], [r"\boxed{[0, \infty)}"]),
        (r"\text{Evelyn}", [r"\boxed{\text{Evelyn}}", r"\text{Evelyn}"], [r"\boxed{\text{Carla}}"]),
    ],
)
def test_math(answer, right, wrong):
    assert [reply for reply in right + wrong if pays(answers.math, answer, reply)] == right


def test_math_that_runs_out_of_time_raises(monkeypatch):
    from math_verify.errors import TimeoutException

    def slow(*_):
        raise TimeoutException

    monkeypatch.setattr("math_verify.grader.sympy_expr_eq", slow)
    with pytest.raises(TimeoutError):
        pays(answers.math, "1", r"\boxed{x}")


@pytest.mark.heavy
async def test_a_table_scores_with_math_in_a_reward_process(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\nSimplify.,3\\sqrt{2}\n")
    table = load_taskset({"id": "table", "path": "a.csv", "reward": "math"}, tmp_path, "")
    attempt = SimpleNamespace(task=next(iter_tasks(table, 0)), state={}, logs={})
    async with Scorer(tmp_path, 120) as scorer:
        assert (await scorer.score(table, attempt, replying(r"\boxed{\sqrt{18}}"))).rewards == {"math": 1}
