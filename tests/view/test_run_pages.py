"""The overview, the list of rollouts and the training pages, in a browser."""

import asyncio
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from rollout_farm.store.format import encode_record
from rollout_farm.store.spool import TraceSpool
from rollout_farm.store.status import write_status
from rollout_farm.store.turns import TurnLog
from rollout_farm.trace.messages import Message, ToolCall
from tests.store.runs import reply, say
from tests.view.browsing import opened, visit
from tests.view.runs import MARKUP, Writer, rollout
from tests.view.training_runs import training_run

pytestmark = pytest.mark.heavy


def cells(rows):
    return [[cell.strip() for cell in row.split("\t")] for row in rows.all_inner_texts()]


def test_tokens_have_the_fates_that_the_summary_gives_them(web_browser, tmp_path):
    writer, summary = training_run(tmp_path)
    expected = {}
    for row in summary["spending"]:
        fate = row["fate"].replace("_", " ")
        expected[fate] = expected.get(fate, 0) + row["output_tokens"]
    assert {"truncated", "untrainable", "too few"} < expected.keys()
    with opened(web_browser, writer) as page:
        visit(page, "overview", ".fates")
        shown = {row[0].partition(" · ")[0]: int(row[2]) for row in cells(page.locator(".fates tbody tr"))}
    assert shown == expected | {"in a step, with advantage 0": 4}


def test_a_training_run_is_shown_by_step_and_a_task_over_the_steps(web_browser, tmp_path):
    with opened(web_browser, training_run(tmp_path)[0]) as page:
        visit(page, "overview", ".stats")
        page.get_by_role("link", name="Training", exact=True).click()
        expect(page.locator(".chart")).to_have_count(7)
        waste = page.get_by_role("img", name="Waste by step")
        expect(waste.locator(".change")).to_have_count(1)
        said = f"Step 1\neasy: 50%\nhard: 50%\nsampling.temperature = 0.8\n{MARKUP} removed"
        assert waste.locator("title").nth(1).text_content() == said
        expect(page.locator("td code").first).to_have_text("sampling.temperature = 0.8")
        page.get_by_role("link", name="easy", exact=True).click()
        expect(waste.locator("polyline")).to_have_count(1)
        waste.locator("rect").first.click()
        expect(page.locator(".group")).to_contain_text(["easy · chat · step 0"])

        page.get_by_role("link", name="history").click()
        expect(page.locator(".history tbody tr")).to_have_count(3)
        assert [(row[0], row[1], row[3]) for row in cells(page.locator(".history tbody tr"))] == [
            ("0", "trained", "0.50"),
            ("1", "dropped: equal rewards", "1.00"),
            ("2", "trained", "0.58"),
        ]
        assert page.locator("#planted").count() == 0


def test_a_group_keeps_its_real_mean_and_single_rows_say_where_they_are_from(web_browser, tmp_path):
    (writer := Writer(tmp_path)).commit(
        [rollout(f"task-{task}", member, member * task / 20) for task in (10, 1, 2) for member in (0, 1)]
    )
    with opened(web_browser, writer) as page:
        visit(page, "rollouts?min=0.4", ".group")
        assert cells(page.locator(".group"))[0][:2] == ["task-10sums · chat · 1 of 2 shown", "0.25"]
        page.goto("#/rollouts?flat=1&sort=task_id")
        tasks = [f"task-{task} · sums · chat" for task in (1, 1, 2, 2, 10, 10)]
        expect(page.locator(".opens td:nth-child(2)")).to_have_text(tasks)


def test_a_search_finds_text_in_json_by_role_and_opens_at_its_message(web_browser, tmp_path):
    outcome, trace = rollout(1, 0, 1.0)
    node = say(
        trace, 1, "tool", [3], Message.of("tool", json.dumps({"city": "Città", "path": "C:\\data", "b": MARKUP}))
    )
    reply(trace, node, [4], Message.of("assistant", "Done."))
    (writer := Writer(tmp_path)).commit([(outcome, trace), rollout(2, 0, 1.0, "La città è bella.")])
    with opened(web_browser, writer) as page:
        visit(page, "rollouts", ".rollouts")
        page.get_by_role("searchbox").fill("CITTÀ")
        expect(page.locator(".found mark")).to_have_text(["Citt\\u00e0", "città"])
        page.get_by_label("Any role").select_option("assistant")
        expect(page.locator(".found a")).to_have_text(["La città è bella."])
        page.get_by_label("Any role").select_option("tool")
        page.get_by_role("searchbox").fill("C:\\data")
        expect(page.locator(".found mark")).to_have_text(["C:\\\\data"])
        assert page.locator("#planted").count() == 0
        page.locator("tr.opens").click()
        expect(page.locator("article:has(.sought)")).to_have_attribute("data-role", "tool")


def test_a_folder_that_is_deleted_and_filled_again_shows_the_new_run(web_browser, tmp_path):
    (old := Writer(tmp_path / "out", run_id="old")).commit([rollout(1, 0, 0.25, "Before")])
    with opened(web_browser, old) as page:
        visit(page, "rollouts?q=after", ".empty")
        shutil.rmtree(tmp_path / "out")
        Writer(tmp_path / "new", run_id="new").commit([rollout(1, 0, 0.75, "After")])
        (tmp_path / "new").rename(tmp_path / "out")
        expect(page.locator(".reward")).to_have_text("0.75")
        page.reload()
        expect(page.locator(".reward")).to_have_text("0.75")
        expect(page.locator("#notice")).to_be_hidden()


def test_a_run_says_that_it_is_starting_what_is_under_way_and_why_it_ended(web_browser, tmp_path, monkeypatch):
    writer, lease = Writer(tmp_path, command="eval"), {"holder": "driver"}
    monkeypatch.setattr("rollout_farm.store.status._watch_lease", lambda *_: (lease, True))
    progress = {"planned": 80, "finished": 0, "running": 0, "waiting_for": "Ray to start", "stages": {}}

    def report(state, error=None, **changes):
        write_status(writer.folder, "driver", {"state": state, "error": error, "progress": progress | changes})

    async def log_turns():
        log = TurnLog(writer.folder, TraceSpool(writer.folder))
        for outcome, trace in pairs:
            log.follow(outcome.identity, replace(trace, id=outcome.identity.trace_id))
        async with log:
            await log.flush()

    pairs = [rollout(task, 0, 1.0) for task in (1, 2)]
    reply(pairs[1][1], 1, [5], Message.of("assistant", "", tool_calls=(ToolCall("1", "bash", MARKUP),)))
    report("running")
    with opened(web_browser, writer) as page:
        visit(page, "overview", ".empty")
        expect(page.locator("header .chip")).to_have_text("starting")
        expect(page.locator(".run-state")).to_have_text("The run is starting. It is waiting for Ray to start.")

        with ThreadPoolExecutor(1) as pool:  # Playwright has this thread's event loop.
            pool.submit(asyncio.run, log_turns()).result()
        report("running", running=2, waiting_for=None, stages={"agent": 2})
        page.get_by_role("link", name="Watch the 2 under way").click()
        expect(page.locator(".latest")).to_have_text(["Hello", f"bash {MARKUP}"])
        writer.commit(pairs[:1])
        expect(page.locator(".latest")).to_have_count(1)
        page.locator("tr.opens").click()
        expect(page.locator("article").first).to_contain_text("user 0")

        report("failed", "the engine is gone", finished=1)
        visit(page, "overview", ".stats")
        ended = "The run failed, with 1 of 80 planned rollouts ended. the engine is gone"
        expect(page.locator(".run-state")).to_have_text(ended)
        writer.folder.put("summary.json", encode_record({"budget_spent": True}))
        report("stopped", finished=1)
        expect(page.locator(".run-state")).to_contain_text("stopped because its [budget] was spent, with 1 of 80")
