"""The page of a stored trace."""

import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from rollout_farm.store.events import GroupsDropped
from rollout_farm.trace.messages import Message
from rollout_farm.trace.outcome import Blame
from rollout_farm.trace.trace import Trace
from tests.view.browsing import opened, visit
from tests.view.runs import MARKUP, Writer, rollout
from tests.view.traces import BURIED, FAILING, calling, extend, hundred_turns, of, result, scored

pytestmark = pytest.mark.heavy

TRACE = "trace?id=task-0.1.main"
PATCH = "diff --git a/a.sql b/a.sql\n--- a/a.sql\n+++ b/a.sql\n@@ -1,2 +1,2 @@\n kept\n--- old\n+new\n"


def run_of(path, *pairs, **fields):
    (writer := Writer(path)).commit(pairs, **fields)
    return writer


def heading(page, turn):
    return page.locator("article > .heading", has=page.get_by_text(f"turn {turn}", exact=True))


def test_a_long_trace_has_an_outline_in_view_and_a_link_for_each_message(web_browser, tmp_path):
    with opened(web_browser, run_of(tmp_path, scored(hundred_turns()))) as page:
        visit(page, TRACE, ".outline")
        expect(page.locator(".lines a")).to_have_count(101)
        expect(page.locator(".lines [data-failed] span")).to_have_text([f"bash make step-{turn}" for turn in FAILING])
        expect(page.locator("article[data-failed] .chip")).to_have_text(["exit 2"] * 2)
        for turn in FAILING:
            page.keyboard.press("f")
            expect(heading(page, turn)).to_be_in_viewport()
        for part in (".lines [aria-current]", "aside .score", ".toolbar"):
            expect(page.locator(part)).to_be_in_viewport()
        expect(page.locator(".lines [aria-current] small")).to_have_text("63")

        link = page.locator("article[data-failed] .link").first.get_attribute("href")
        visit(page, "review", ".strip")
        page.goto(link)
        expect(page.get_by_text("line 0 of step 17")).to_be_in_viewport()
        for address, turn in (("turn=70", 70), ("message=9", 5)):
            page.goto(f"#/{TRACE}&{address}")
            expect(heading(page, turn)).to_be_in_viewport()


def test_switching_to_a_log_or_the_tokens_and_back_keeps_the_turn(web_browser, tmp_path):
    with opened(web_browser, run_of(tmp_path, scored(hundred_turns(), logs={"tests": "Passed."}))) as page:
        visit(page, TRACE, ".outline")
        heading(page, 60).evaluate("heading => heading.parentElement.scrollIntoView()")
        page.get_by_role("link", name="tests log").click()
        page.get_by_role("link", name="Back to the trace").click()
        expect(heading(page, 60)).to_be_in_viewport()
        heading(page, 75).evaluate("heading => heading.parentElement.scrollIntoView()")
        expect(page.locator(".lines [aria-current] small")).to_have_text("75")
        page.keyboard.press("t")
        expect(page.locator(".pager span")).to_have_text("2 of 3")
        expect(heading(page, 75)).to_be_in_viewport()
        page.locator(".lines a", has_text="step-99").click()
        expect(page.locator(".pager span")).to_have_text("3 of 3")
        page.keyboard.press("t")
        expect(page.get_by_text("line 0 of step 99")).to_be_in_viewport()


def test_search_finds_the_middle_of_a_long_text_and_other_branches(web_browser, tmp_path):
    trace = hundred_turns()
    aside = (Message.of("user", "A title?"), Message.of("assistant", f"**Needle** in C:\\data {MARKUP}"))
    extend(trace, None, *aside, kind="side", cause="side_call")
    with opened(web_browser, run_of(tmp_path, scored(trace))) as page:
        visit(page, TRACE, ".outline")
        expect(page.locator("details.more:not([open])")).to_contain_text(BURIED)
        page.keyboard.press("/")
        page.keyboard.type(f"{BURIED.lower()}\n")
        expect(page.locator(".finder [role=status]")).to_have_text("1 of 2")
        expect(page.locator("mark")).to_have_text(BURIED)
        expect(page.locator("mark")).to_be_in_viewport()
        expect(page.locator(".lines [data-hit] small")).to_have_text(["80", ""])
        page.keyboard.press("Enter")
        expect(page.locator("mark")).to_have_text(["Needle", "in C:\\data"])
        expect(page.locator(".graph [aria-current]")).to_contain_text("side call")


def test_markdown_diffs_colours_and_arguments_are_drawn_and_stay_text(web_browser, tmp_path):
    said = (
        f"## Plan\n3. **Bold `{MARKUP}`** and *this*, not 2*3*4 or __init__\n- [here](http://x.invalid/a) "
        f"![it](http://x.invalid/a.png)\n\n| a | b |\n|---|--:|\n| {MARKUP} | 2 |\n```python\n# **kept**\n```"
    )
    arguments = '{"command": "ls\\npwd", "timeout": 12345678901234567890.10, "env": {"A": null}, "command": "rm"}'
    printed = f"\x1b[1;31mFAILED\x1b[0m \x1b[38;2;255;255;255;8m{MARKUP}\x1b[m\x1b[K plain \x1b[2J"
    trace = of(
        Message.of("user", "Go."),
        *(calling("bash", arguments, said), result(printed)),
        *(calling("bash", '{"cut": "sho'), result(f"- not a diff\n{PATCH}done\n+ nor this")),
        *(calling("bash", {}), result(json.dumps({"city": "città", "path": "C:\\data"}))),
        Message.of("assistant", "Done."),
    )
    with opened(web_browser, run_of(tmp_path, scored(trace))) as page:
        visit(page, TRACE, "article")
        for selector, texts in {
            "article h3": ["Plan"],
            "article strong code": [MARKUP],
            "article em": ["this"],
            "article .item": [
                re.compile(r"^3\. .* not 2\*3\*4 or __init__$"),
                re.compile(r"here \(http://x.invalid/a\)"),
            ],
            "article td": [MARKUP, "2"],
            ".code pre": ["# **kept**"],
            ".call dt": ["command", "timeout", "env", "A", "command"],
            ".call pre": ["ls\npwd", "12345678901234567890.10", "null", "rm", '{"cut": "sho', "{}"],
            "[data-role=tool] dd": ["città", "C:\\data"],
            "[data-ansi]": ["FAILED", MARKUP],
            "[data-diff=removed]": ["--- old"],
            "[data-diff=added]": ["+new"],
        }.items():
            expect(page.locator(selector)).to_have_text(texts)
        expect(page.locator("article[data-role=tool] pre").first).to_have_text(f"FAILED {MARKUP} plain \\u001b[2J")
        red, white = page.locator("[data-ansi]").evaluate_all("all => all.map(each => getComputedStyle(each).color)")
        assert red != white and red.startswith("oklch(0.5 0.17") and white.startswith("oklch(0.5 ")
        assert page.locator("#planted, .said :is(a, img, script)").count() == 0

        page.keyboard.press("r")
        expect(page.locator("article[data-role=assistant] pre").first).to_have_text(said)
        expect(page.locator(".call pre").first).to_have_text(arguments)


def test_the_reward_is_explained_and_the_patch_and_logs_are_there(web_browser, tmp_path):
    fields = {
        "rewards": {"tests": 1.0, "style": 0.5},
        "weights": {"tests": 2.0, "style": -0.5},
        "answer": MARKUP,
        "blame": Blame("grader", "it fails on the answer itself"),
        "artifacts": {"patch.diff": PATCH.encode(), "out/core": b"\0\xff"},
        "logs": {"tests": "\x1b[32m1 passed\x1b[0m"},
    }
    older = rollout("task", 1, 1.75, rewards=fields["rewards"])
    with opened(web_browser, run_of(tmp_path, rollout("task", 0, 1.75, **fields), older)) as page:
        visit(page, TRACE, ".score")
        expect(page.locator(".parts tr")).to_have_text(["tests1× 2= 2", "style0.5× -0.5= -0.25"])  # noqa: RUF001
        expect(page.locator(".answer pre")).to_have_text(MARKUP)
        expect(page.locator("aside")).to_contain_text("Blamethe graderit fails on the answer itself")
        page.get_by_role("link", name="patch.diff").click()
        expect(page.locator(".file [data-diff=added]")).to_have_text("+new")
        page.get_by_role("link", name="tests log").click()
        expect(page.locator(".file [data-ansi]")).to_have_text("1 passed")
        page.get_by_role("link", name="out/core").click()
        with page.expect_download() as saving:
            page.get_by_role("button", name="Download").click()
        assert (saving.value.suggested_filename, Path(saving.value.path()).read_bytes()) == ("core", b"\0\xff")
        page.keyboard.press(".")
        expect(page.locator(".parts tr")).to_have_text(["tests1", "style0.5"])


def test_tokens_that_no_step_took_say_so(web_browser, tmp_path):
    failed = rollout("task", 0, None)[0], rollout("task", 0, 1.0)[1]
    writer = run_of(tmp_path, failed, rollout("task", 0, 1.0, attempt=2), step=True)
    writer.commit(
        [rollout("stale", 0, 1.0), rollout("waiting", 0, 1.0)], events=(GroupsDropped({"gstale-0": "stale"}),)
    )
    with opened(web_browser, writer) as page:
        for id, meaning, why, step in (
            ("task-0.1", "never trained on", ["the attempt failed"], 0),
            ("stale-0.1", "never trained on", ["too old"], 0),
            ("waiting-0.1", "would take loss", [], 0),
            ("task-0.2", "takes loss", [], 1),
        ):
            visit(page, f"trace?id={id}.main&view=tokens", f".title code:text('{id}')")
            expect(page.locator("pre .token[data-paint]").first).to_have_attribute("title", re.compile(meaning))
            expect(page.locator(".toolbar .never")).to_have_text([re.compile(each) for each in why])
            expect(page.locator(".score dt", has_text="Step")).to_have_count(step)


def test_side_calls_and_subagents_are_named_and_linked_to_their_call(web_browser, tmp_path):
    trace, errands = Trace("", stop="done"), {"Read": "Read every file of a.", "Test": "Run all the tests of b."}
    extend(trace, None, Message.of("user", "A title?"), Message.of("assistant", "Chores"), kind="side")
    node = extend(trace, None, Message.of("user", "Do it."), cause="new_conversation")
    # The second is of a harness that does not say which calls are a subagent's.
    for (name, errand), cause in zip(errands.items(), ("subagent", "new_conversation"), strict=True):
        node = extend(trace, node, calling("Agent", {"description": name, "prompt": errand}))
        work = Message.of("user", f"<note>Be brief.</note>\n{errand}"), Message.of("assistant", f"{name} is done.")
        extend(trace, None, *work, kind="subagent" if cause == "subagent" else "main", cause=cause)
        node = extend(trace, node, result("Done."))
    extend(trace, node, Message.of("assistant", "All done."))
    with opened(web_browser, run_of(tmp_path, scored(trace))) as page:
        visit(page, TRACE, ".graph")
        names = ["side call", "main · final", "subagent: Read", "subagent: Test"]
        expect(page.locator(".graph nav span")).to_have_text(names)
        page.locator(".call").last.get_by_role("link").click()
        expect(page.locator("article").last).to_contain_text("Test is done.")
        page.get_by_role("link", name="Back to its call in turn 3").click()
        expect(page.locator("article[aria-current]")).to_contain_text(errands["Test"])


def ending(member, reward, parent=None, turn=None):
    turns = (Message.of(role, f"{role} {turn}") for turn in range(6) for role in ("user", "assistant"))
    outcome, trace = scored(of(*turns), member=member, reward=reward)
    began = {"parent": None if parent is None else f"task-{parent}.1.main", "parent_turn": turn}
    return replace(outcome, identity=replace(outcome.identity, **began)), trace


def test_a_tree_shows_each_turns_value(web_browser, tmp_path):
    members = ending(0, 0.0), ending(1, 1.0, 0, 2), ending(2, 0.5, 0, 4), ending(3, 0.7, 1, 4), ending(4, 0.1)
    with opened(web_browser, run_of(tmp_path, *members)) as page:
        visit(page, "trace?id=task-3.1.main", ".forks")
        # Turn 2 is the mean of the two forks that follow it.
        values = ["after turn 2", "0.55", "after turn 4", "0.85", "after turn 4", "0.25"]
        expect(page.locator(".fork > :is(a, b)")).to_have_text(values)
        expect(page.locator(".forks [aria-current]")).to_have_text("0.70")
        page.locator(".fork > a").last.click()
        expect(heading(page, 4)).to_contain_text("value 0.25")
        visit(page, "trace?id=task-4.1.main", ".title code:text('task-4')")
        expect(page.locator(".forks")).to_have_count(0)


def test_a_forks_endings_show_on_the_trace_that_they_began_from(web_browser, tmp_path):
    endings = ending(1, 1.0, 0, 2), ending(2, 0.0, 0, 2), ending(3, 0.2, 0, 4)
    with opened(web_browser, run_of(tmp_path / "old", ending(0, 0.0)), run_of(tmp_path / "fork", *endings)) as page:
        visit(page, TRACE, ".forks")
        expect(page.locator(".fork > b")).to_have_text(["0.50", "0.20"])
        expect(page.locator(".lines i")).to_have_text(["0.50", "0.20"])
        page.locator(".fork .members a").last.click()
        expect(page.locator(".title code")).to_have_text("task-3.1.main")
        page.locator(".forked a").click()
        expect(page.locator(".title code")).to_have_text("task-0.1.main")
