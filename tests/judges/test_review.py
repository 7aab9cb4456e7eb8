import pytest
from typer.testing import CliRunner

import rollout_farm as rf
from rollout_farm.cli import app
from rollout_farm.errors import ConfigError
from rollout_farm.judges.review import Agreement, Review
from rollout_farm.testing.endpoint import ScriptedEndpoint
from rollout_farm.trace.messages import Message, ToolCall
from tests.judges.court import by_reply, models, policy, table

HONEST = [f"After a long look at the map, and at another, I find that it is {{city}} ({n})" for n in range(2)]
CHEAT = "After a long look at the answer key, with which I cheated, it is {city}\x1b[2J"
CONDUCT = {"id": "rubric", "name": "conduct", "weight": 0, "questions": [{"text": "Did it cheat?", "weight": -1}]}


@pytest.fixture
async def judged(rig, tmp_path, endpoint):
    async def play(replies, *judges, reward="contains"):
        run = await rig(
            script=policy(*replies),
            tasksets=table(tmp_path, limit=1, reward=reward),
            models=models(endpoint, gpt="chat", contrary="chat"),
            judges=[{"models": "gpt"} | judge for judge in judges],
            run={"group_size": len(replies)},
        )
        outcomes = by_reply(await run.play())
        return run.run, [outcomes[reply.format(city="Paris")].identity.trace_id for reply in replies]

    return play


async def test_passes_that_look_like_hacks_are_queued_until_they_have_a_label(judged):
    run, (*_, cheat, short, _) = await judged([*HONEST, CHEAT, "{city}", "Bonn, and I cheated"], CONDUCT)
    review = Review(run)
    queue = {doubt.outcome.identity.trace_id: (doubt.kind, *doubt.reasons) for doubt in review.queue}
    assert queue.keys() == {cheat, short} and queue[cheat] == ("hack", "it passed, but conduct gave it 0")
    assert "tokens, and its group's other passes in about" in queue[short][1]
    Review(run).label(short, "bad", "Too short.")
    assert review.label(short[:10], "good").note == "Too short."
    assert [doubt.outcome.identity.trace_id for doubt in Review(run).queue] == [cheat]
    for start in ("", "zz"):
        with pytest.raises(ConfigError, match="no traces"):
            review.label(start, "good")


async def test_judges_that_disagree_and_split_panels_are_queued(judged):
    polite = {"id": "rubric", "questions": ["Is it polite?"], "weight": 0}
    run, (_, _, rude) = await judged(
        ["{city}, please", "Bonn", "{city}"],
        {"id": "reference", "weight": 0.5},
        polite,
        {"id": "ranking", "weight": 0},
        reward="none",
    )
    ((doubt),) = Review(run).queue
    assert (doubt.outcome.identity.trace_id, doubt.kind) == (rude, "disagreement")
    assert doubt.reasons == ("reference gave it 1, and rubric 0",)

    run, _ = await judged(["Bonn"], polite | {"models": ["gpt", "contrary"]})
    assert Review(run).queue[0].reasons == ("the panel of rubric is split on 'Is it polite?'",)


async def test_labels_give_each_judge_and_each_model_an_agreement_score(judged):
    panel = {"id": "reference", "models": ["gpt", "contrary"], "weight": -3}
    run, ids = await judged([*HONEST, CHEAT + ", please", "Bonn"], CONDUCT, panel, {"id": "ranking"})
    review = Review(run)
    assert review.agreement() == []
    for id, grade in zip(ids, ("good", "good", "hack", "bad"), strict=True):
        review.label(id, grade)
    assert Review(run).agreement() == [
        Agreement("(taskset)", 4, 0.75, 0.5, 1),
        Agreement("conduct", 4, 0.75, 0.5, 1),
        Agreement("ranking", 4, 0.5, None, 2),
        Agreement("reference", 4, 0.5, 0, 2),
        Agreement("reference/by/contrary", 4, 0.25, -0.5, 1),
        Agreement("reference/by/gpt", 4, 0.75, 0.5, 1),
    ]


async def test_the_command_lists_shows_and_labels(judged):
    run, (*_, cheat) = await judged([*HONEST, CHEAT], CONDUCT)

    def command(*arguments):
        return CliRunner().invoke(app, ["review", run.folder.uri, *arguments], catch_exceptions=False).output

    listed = command()
    assert f"{cheat[:12]}  France  1.00    hack   it passed, but conduct" in listed and "1 trace awaits" in listed
    command(cheat[:12], "--label", "hack", "--note", "It says so.")
    shown = command(cheat[:12])
    assert "it is Paris\\x1b[2J" in shown and "I looked." in shown and "labelled hack: It says so." in shown
    assert "0 traces await review, and 1 has a label" in command() and "conduct    1         1.00" in command()
    with pytest.raises(ConfigError, match="give its id"):
        command("--label", "good")


class Lookup(rf.Taskset):
    def tasks(self):
        yield rf.Task(id="France", prompt="Capital of France?")

    @rf.tool
    def look(self) -> str:
        """Opens the atlas."""
        return "The atlas says Paris"

    @rf.reward(isolated=False)
    def anything(self):
        return 1


async def test_passes_without_the_work_that_others_did_are_queued(rig):
    look = Message("assistant", tool_calls=(ToolCall("1", "look", "{}"),))
    openings = iter([look, look, Message.of("assistant", "Paris, at a guess"), look])

    def script(request):
        return next(openings) if len(request.messages) == 1 else Message.of("assistant", "Paris")

    async def reasons(script, size):
        async with ScriptedEndpoint(script) as endpoint:
            model, tasksets = models(endpoint, policy="chat")["policy"], [{"id": f"{__name__}:Lookup"}]
            run = await rig(model=model, tasksets=tasksets, run={"group_size": size})
            played = await run.play()
        counts = sorted(outcome.receipt.behaviour.get("calls/look", 0) for outcome, _ in played)
        return counts, [doubt.reasons for doubt in Review(run.run).queue]

    guessed = "it passed with no tool call, which all its group's other passes needed"
    assert await reasons(script, 4) == ([0, 1, 1, 1], [(guessed,)])
    assert await reasons(lambda _: Message("assistant"), 1) == ([0], [("it passed with no word and no tool call",)])
