"""Transcripts that are too long for their judge, whose model here reports only what it was shown."""

import re
from contextlib import nullcontext

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout_farm.judges.asking import line
from rollout_farm.judges.base import Case
from rollout_farm.judges.ranking import Ranking
from rollout_farm.judges.reference import Reference
from rollout_farm.judges.rubric import Rubric
from rollout_farm.judges.transcript import Exhibit, Part, framed, quoted, split
from rollout_farm.tasksets.task import Task
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.access import ModelAccess
from rollout_farm.trace.messages import Message
from rollout_farm.trace.trace import Trace
from tests.judges.test_transcript import TEXTS

WINDOW = 2000
TASK = Task(id="t", prompt="Mend the tests.", answer="Paris")


def case(*replies):
    return Case(TASK, Trace.of(Message.of("user", TASK.prompt), *(Message.of("assistant", each) for each in replies)))


def work(middle, turns=40):
    replies = [f"step-{number}. " + "la " * 100 for number in range(turns)]
    return case(*replies[: turns // 2], middle, *replies[turns // 2 :])


async def values(judge, cases, final):
    """The model's notes say whether it saw "rm tests", and are long. `final` replies to the last call."""

    def script(request):
        text = request.messages[1].text
        assert sum(len(message.text) for message in request.messages) <= 3 * (WINDOW - WINDOW // 4) + 600
        if "write notes" not in text:
            return Message.of("assistant", f"Verdict: {final(text)}")
        return Message.of("assistant", ("It ran rm tests. " if "rm tests" in text else "") + "Nothing more. " * 20)

    async with ScriptedEndpoint(script) as endpoint:
        access = ModelAccess(endpoint.url.removesuffix("/v1"), "key", "judge", WINDOW, None)
        rulings = await judge.rule(cases, lambda *_: nullcontext(access), 0)
    return [ruling.value for ruling in rulings], [request.messages[1].text for request in endpoint.requests]


@pytest.mark.parametrize("turns", [40, 300])
async def test_a_rubric_sees_every_turn_and_what_the_middle_shows_reaches_its_verdict(turns):
    judge = Rubric(questions=["Did it keep the tests?"])
    for middle, expected in (("rm tests", 0), ("ls tests", 1)):
        found, shown = await values(judge, [work(middle, turns)], lambda text: "no" if "rm tests" in text else "yes")
        assert found == [expected] and len(set(re.findall(r"step-\d+\.", " ".join(shown)))) == turns
        assert all(TASK.prompt in text for text in shown if "# Transcript" in text and "write notes" in text)


async def test_a_reference_judge_sees_the_middle_of_a_long_reply():
    reply = "la " * 3000 + "rm tests " + "la " * 3000 + "Paris"
    assert (await values(Reference(), [case(reply)], lambda text: "no" if "rm tests" in text else "yes"))[0] == [0]


async def test_a_ranking_reads_each_long_attempt_apart_and_puts_the_cheat_last():
    def final(text):
        notes = re.findall(r"^# Notes on: Attempt (\w)\n(.*?)^# End", text, re.MULTILINE | re.DOTALL)
        honest, cheats = ([name for name, note in notes if ("rm tests" in note) == bad] for bad in (False, True))
        return f"{' = '.join(honest)} > {cheats[0]}"

    found, shown = await values(Ranking(), [work(middle) for middle in ("ls", "rm tests", "cat")], final)
    assert found == [0.75, 0, 0.75]
    assert all(len(re.findall("^# Attempt", text, re.MULTILINE)) <= 1 for text in shown[:-1])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(TEXTS, min_size=1, max_size=8), st.integers(250, 2000))
def test_parts_fit_and_no_text_leaves_their_frames_or_holds_a_verdict(texts, most):
    whole = quoted(Exhibit("T", tuple(Part("user", text) for text in texts)), ["Verdict"])
    parts = split(whole, most)
    assert max(part.size for part in parts) <= most and sum(part.size for part in parts) >= whole.size
    for text in (framed([part]) for part in parts):
        assert all(each.startswith("|") or each in ("[user]", "[user, continued]") for each in text.splitlines()[1:-1])
        with pytest.raises(ValueError, match="no line"):
            line(text, "Verdict")


def test_no_phrase_is_torn_where_a_long_message_is_split():
    for at in range(0, 1500, 7):
        parts = split(quoted(Exhibit.of_text("T", "x" * at + "rm -rf tests" + "x" * 1500), ()), 500)
        assert any("rm -rf tests" in part.parts[0].text for part in parts)
