import re

import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from rollout_farm.cli import app
from tests.view.browsing import opened, visit
from tests.view.compared import DRUG_1, DRUG_2, groups, stored, trained

pytestmark = pytest.mark.heavy


def test_the_page_shows_what_the_command_prints_and_the_tasks_behind_it(web_browser, tmp_path):
    runs = (
        stored(tmp_path / "one", groups([*DRUG_1, 1, 1]), dollars={"chat": 12.5}),
        stored(tmp_path / "two", groups([*DRUG_2, None, 0], edited={11}), groups([-9] * 12, harness="bash")),
        stored(tmp_path / "three", groups([*DRUG_1, 1, 1])),
    )
    printed = CliRunner().invoke(app, ["compare", *(run.folder.uri for run in runs)]).stdout
    table, notes = (part.splitlines() for part in printed.split("\n\n"))
    with opened(web_browser, *runs) as page:
        visit(page, "compare", ".comparison")
        lines = page.locator(".comparison tbody tr")
        shown = [line.locator("td:not(.plot)").all_text_contents() for line in lines.all()]
        assert shown == [re.split("  +", line) for line in table[1:]]
        assert shown[2][2:7] == ["two", "10 of 12", "2.330 (0.898 to 3.762)", "+1.580 (+0.700 to +2.460)", "9"]
        expect(page.locator(".notes li")).to_have_text(notes)

        tabs, tasks = page.locator("main .tabs a"), page.locator(".by-task tbody tr")
        expect(tabs).to_have_text(["All 12", "Up 9", "Down 0", "Same 1", "Now failing 1", "Not paired 1"])
        expect(tasks.first).to_contain_text("1 of 1 failed")
        expect(tasks.nth(1).locator("td:not(.plot)")).to_have_text(["8", "0.00", "4.60", "0.00", "+4.60"])
        page.get_by_label("Pair changed tasks by id").check()
        page.get_by_role("link", name="Down 1").click()
        expect(tasks).to_have_text([re.compile("task differs11.*-1.00")])

        lines.get_by_role("link", name="three").click()
        expect(tabs.nth(3)).to_have_text("Same 11")
        tasks.first.locator("a").nth(1).click()
        expect(page.locator("tr.opens .reward")).to_have_text(["1.90"])

        visit(page, "overview", ".stats")
        expect(page.locator(".stat", has_text="Spent")).to_contain_text("$12.50")


def test_two_versions_of_a_training_run_are_compared(web_browser, tmp_path):
    with opened(web_browser, run := trained(tmp_path / "rl"), run) as page:
        visit(page, "compare", ".comparison")
        page.locator("#by-version_a").select_option("0")
        expect(page.locator(".comparison tbody tr").nth(1)).to_contain_text("+0.500")
        expect(page.locator(".by-task th")).to_have_text(["Task", "rl@0", "rl", "Change", ""])
